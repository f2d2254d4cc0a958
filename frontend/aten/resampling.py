"""Resizing. Coordinates are computed with PyTorch's own roundings, so that the same pixels are picked."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tcc.frontend.aten.table import Refusal, kept
from tcc.relay_ir.dtypes import FLOAT32, DType
from tcc.relay_ir.graph import TensorType, Value, as_value
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.ops import resampling as ops
from tcc.relay_ir.ops.pointwise import floor, maximum
from tcc.relay_ir.ops.views import iota
from tcc.relay_ir.symbolic import Dim, typical


def resized_axes(old: Shape, new: Shape, factors: Sequence[Any]) -> Iterator[tuple[int, Dim, Dim, float | None]]:
    """Each spatial axis with both sizes and its scale factor. The `vec` overloads give the factors as one list."""
    factors = factors[0] if factors and isinstance(factors[0], Sequence) else factors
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


def nearest(exact: bool, x: Value, size: Any, *factors: Any, out: TensorType) -> Value:
    for axis, old, new, factor in resized_axes(x.shape, out.shape, factors):
        times = typical(new) // max(typical(old), 1)
        if new == old * times and factor in (None, times) and times & (times - 1) == 0:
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
    x = x.widened()
    return ops.interpolate(x, taps(cubic, x.shape, out.shape, corners, factors, x.dtype))


for _axes, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    kept(f"upsample_nearest{_axes}d")(partial(nearest, False))
    kept(f"_upsample_nearest_exact{_axes}d")(partial(nearest, True))
    kept(f"upsample_{_linear}{_axes}d")(partial(interpolate, False))
kept("upsample_bicubic2d")(partial(interpolate, True))
