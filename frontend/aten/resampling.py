"""Resizing and its backward passes. Coordinates are computed with PyTorch's own roundings, to pick its pixels."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tcc.frontend.assumptions import assume_nonempty, is_equal
from tcc.frontend.aten.table import Refusal, aten, kept
from tcc.relay_ir.dtypes import FLOAT32, INT64, DType
from tcc.relay_ir.graph import TensorType, Value, as_value
from tcc.relay_ir.indexing import Shape, replaced
from tcc.relay_ir.ops import resampling as ops
from tcc.relay_ir.ops.adjoints import spread, weighted_sum
from tcc.relay_ir.ops.movement import stack
from tcc.relay_ir.ops.pointwise import clamp, floor, maximum, minimum
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import iota, reshape, squeeze, unsqueeze
from tcc.relay_ir.symbolic import Dim, ceil_div, typical
from tcc.relay_ir.symbolic import maximum as larger


def resized_axes(old: Shape, new: Shape, factors: Sequence[Any]) -> Iterator[tuple[int, Dim, Dim, float | None]]:
    """Each spatial axis with both sizes and its scale factor. The `vec` overloads give the factors as one list."""
    factors = factors[0] if factors and isinstance(factors[0], Sequence) else factors
    assume_nonempty(old[2:])
    for axis in range(2, len(old)):
        yield axis, old[axis], new[axis], (factors[axis - 2] or None) if axis - 2 < len(factors) else None


def step(old: Dim, new: Dim, factor: float | None, align_corners: bool, dtype: DType) -> Value:
    """The distance on the input between neighbours of the output."""
    if align_corners:
        return (as_value(new) > 1).where(as_value(old - 1, dtype) / maximum(as_value(new - 1, dtype), 1), 0)
    return as_value(1 / factor, dtype) if factor else as_value(old, dtype) / as_value(new, dtype)


def coordinates(old: Dim, new: Dim, factor: float | None, align_corners: bool, dtype: DType) -> Value:
    at, scale = iota(new).cast(dtype), step(old, new, factor, align_corners, dtype)
    return at * scale if align_corners else (at + 0.5) * scale - 0.5


def nearest_positions(old: Dim, new: Dim, factor: float | None, exact: bool) -> Value:
    at, scale = iota(new).cast(FLOAT32), step(old, new, factor, False, FLOAT32)
    return floor((at + 0.5 if exact else at) * scale)


def _repeats(old: Dim, new: Dim, factor: float | None) -> int:
    """How often each element is simply repeated, or 0. Only a power of two is safe from rounding."""
    times = typical(new) // max(typical(old), 1)
    return times if new == old * times and factor in (None, times) and times & (times - 1) == 0 else 0


def nearest(exact: bool, x: Value, size: Any, *factors: Any, out: TensorType) -> Value:
    for axis, old, new, factor in resized_axes(x.shape, out.shape, factors):
        if times := _repeats(old, new, factor):
            x = ops.repeat_each(x, axis, times)
        else:
            x = ops.sample(x, axis, nearest_positions(old, new, factor, exact))
    return x


def taps(cubic: bool, old: Shape, new: Shape, corners: bool, factors: Any, dtype: DType) -> dict[int, ops.Taps]:
    result = {}
    for axis, before, after, factor in resized_axes(old, new, factors):
        if cubic:
            result[axis] = ops.cubic_taps(coordinates(before, after, factor, corners, dtype))
        elif before != after:
            at = coordinates(before, after, factor, corners, dtype)
            result[axis] = ops.linear_taps(as_value(before).eq(after).where(iota(after).cast(dtype), at), before)
    return result


def interpolate(cubic: bool, x: Value, size: Any, corners: bool, *factors: Any, out: TensorType) -> Value:
    if not x.dtype.is_float:
        raise Refusal(str(x.dtype))
    return ops.interpolate(x, taps(cubic, x.shape, out.shape, corners, factors, x.dtype))


def _filter(cubic: bool, old: Dim, new: Dim, corners: bool, factor: float | None, dtype: DType) -> tuple[Value, Value]:
    """The positions and weights, as [new, taps], of a kernel that is stretched when shrinking so as not to alias."""
    scale, radius = step(old, new, factor, corners, dtype), 2 if cubic else 1
    stretch = maximum(scale, 1)
    centre = scale * (iota(new, 0, 2).cast(dtype) + 0.5)
    first = maximum((centre - stretch * radius + 0.5).cast(INT64), 0)
    end = minimum((centre + stretch * radius + 0.5).cast(INT64), old)
    most = ceil_div(old, larger(new - 1, 1)) if corners else math.ceil(1 / factor) if factor else ceil_div(old, new)
    at = first + iota(2 * radius * larger(most, 1) + 1)
    offsets = (at.cast(dtype) - centre + 0.5) / stretch
    return minimum(at, old - 1), ops.antialiasing_weights(offsets, at < end, -0.5 if cubic else None)


def antialiased(cubic: bool, x: Value, size: Any, corners: bool, *factors: Any, out: TensorType) -> Value:
    if not x.dtype.is_float:
        raise Refusal(str(x.dtype))
    for axis, old, new, factor in reversed(list(resized_axes(x.shape, out.shape, factors))):
        if not is_equal(old, new):
            positions, weights = _filter(cubic, old, new, corners, factor, x.dtype)
            x = weighted_sum(x, axis, positions, weights, weights.ne(0))
    return x


def antialiased_backward(cubic: bool, gradient: Value, size: Any, shape: Shape, corners: bool, *factors: Any) -> Value:
    if all(is_equal(old, new) for old, new in zip(shape, gradient.shape, strict=True)):
        return gradient
    for axis, old, new, factor in resized_axes(shape, gradient.shape, factors):
        gradient = spread(gradient, axis, *_filter(cubic, old, new, corners, factor, gradient.dtype), old)
    return gradient


def nearest_backward(exact: bool, gradient: Value, size: Any, shape: Shape, *factors: Any) -> Value:
    for axis, old, new, factor in resized_axes(shape, gradient.shape, factors):
        # Eager's backward pass ignores the factor where an axis stays as it is or doubles.
        if times := _repeats(old, new, None if not exact and new in (old, 2 * old) else factor):
            split = reshape(gradient, replaced(gradient.shape, axis, old, times))
            gradient = squeeze(fold("add", split, [axis + 1]), [axis + 1])
        else:
            positions = minimum(nearest_positions(old, new, factor, exact).cast(INT64), old - 1)
            gradient = spread(gradient, axis, unsqueeze(positions, 1), as_value(1, gradient.dtype), old)
    return gradient


def interpolate_backward(cubic: bool, gradient: Value, size: Any, shape: Shape, corners: bool, *factors: Any) -> Value:
    if tuple(shape) == gradient.shape:
        return gradient
    for axis, each in taps(cubic, shape, gradient.shape, corners, factors, gradient.dtype).items():
        positions, weights = (stack(column, 1) for column in zip(*each, strict=True))
        gradient = spread(gradient, axis, clamp(positions.cast(INT64), 0, shape[axis] - 1), weights, shape[axis])
    return gradient


for _axes, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _exact, _name in enumerate((f"upsample_nearest{_axes}d", f"_upsample_nearest_exact{_axes}d")):
        kept(_name)(partial(nearest, bool(_exact)))
        aten(f"{_name}_backward")(partial(nearest_backward, bool(_exact)))
    aten(f"upsample_{_linear}{_axes}d")(partial(interpolate, False))
    aten(f"upsample_{_linear}{_axes}d_backward")(partial(interpolate_backward, False))
aten("upsample_bicubic2d")(partial(interpolate, True))
aten("upsample_bicubic2d_backward")(partial(interpolate_backward, True))
for _cubic, _name in enumerate(("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")):
    aten(_name)(partial(antialiased, bool(_cubic)))
    aten(f"{_name}_backward")(partial(antialiased_backward, bool(_cubic)))
