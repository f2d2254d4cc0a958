"""Resizing, one axis at a time. A caller says where each output element lies on the input axis."""

from __future__ import annotations

from collections.abc import Sequence

from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Value
from tcc.relay_ir.indexing import replaced
from tcc.relay_ir.ops.movement import take
from tcc.relay_ir.ops.pointwise import absolute, clamp, floor
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import along, expand, reshape, unsqueeze
from tcc.relay_ir.symbolic import Dim

Taps = Sequence[tuple[Value, Value]]  # (positions, weights), each a vector over the output axis


def repeat_each(x: Value, axis: int, times: Dim) -> Value:
    repeated = expand(unsqueeze(x, axis + 1), replaced(x.shape, axis, x.shape[axis], times))
    return reshape(repeated, replaced(x.shape, axis, x.shape[axis] * times))


def sample(x: Value, axis: int, positions: Value) -> Value:
    """The elements at whole positions, which are held to the axis."""
    return take(x, axis, clamp(positions.cast(INT64), 0, x.shape[axis] - 1), trusted=True)


def linear_taps(coordinates: Value, size: Dim) -> Taps:
    coordinates = clamp(coordinates, 0)
    left = clamp(floor(coordinates), None, size - 1)
    fraction = clamp(coordinates - left, 0, 1)
    return [(left, 1 - fraction), (left + 1, fraction)]


def _keys_near(distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel, up to a distance of 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _keys_far(distance: Value, a: float) -> Value:
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def cubic_taps(coordinates: Value, a: float = -0.75) -> Taps:
    left = floor(coordinates)
    t = coordinates - left
    near, far = [_keys_near(d, a) for d in (t, 1 - t)], [_keys_far(d, a) for d in (t + 1, 2 - t)]
    return [(left - 1, far[0]), (left, near[0]), (left + 1, near[1]), (left + 2, far[1])]


def antialiasing_weights(offsets: Value, counted: Value, cubic: float | None) -> Value:
    """For a triangle, or Keys' kernel with the coefficient `cubic`, that is stretched by as much as the axis shrinks.

    `offsets` is [new, taps]: how far each tap is from its centre, in the stretched kernel's units. Rows sum to 1.
    """
    d = absolute(offsets)
    kernel = 1 - d if cubic is None else (d < 1).where(_keys_near(d, cubic), _keys_far(d, cubic))
    weights = (counted & (d < (1 if cubic is None else 2))).where(kernel, 0)
    total = fold("add", weights, [1])
    return weights / total.eq(0).where(1, total)


def interpolate(x: Value, taps: dict[int, Taps]) -> Value:
    """The weighted sum over the taps of each axis. The input is only gathered, so this is a single kernel."""
    if not taps:
        return x
    (axis, first), *rest = taps.items()
    parts = [interpolate(sample(x, axis, at), dict(rest)) * along(weights, axis, x.rank) for at, weights in first]
    return sum(parts[1:], parts[0])
