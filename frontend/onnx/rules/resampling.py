"""Resizing."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tcc.frontend.assumptions import is_at_most
from tcc.frontend.onnx import integers
from tcc.frontend.onnx.folding import dims, number, numbers
from tcc.frontend.onnx.registry import axes_of, computes, one_of
from tcc.relay_ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import resampling as ops
from tcc.relay_ir.ops.pointwise import ceil, floor
from tcc.relay_ir.ops.views import along, iota, select
from tcc.relay_ir.symbolic import Dim, typical

_ROUNDINGS = {
    "round_prefer_floor": lambda at: ceil(at - 0.5),
    "round_prefer_ceil": lambda at: floor(at + 0.5),
    "floor": floor,
    "ceil": ceil,
}
# Opset 10 leaves the rounding open. ONNX Runtime rounds up along an axis that shrinks, and otherwise down.
_INWARDS = "by the scale"
_KEEP_SIZE_MEANS_IDENTITY = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
_MOST_PIXELS_IN_FLOAT32 = 2**23  # whose centres it can still tell apart


class _Axis(NamedTuple):
    old: Dim
    new: Dim
    scale: float | None  # None where it is the ratio of the sizes


def _scaled(size: Dim, scale: float) -> _Axis:
    if not scale > 0:
        raise ValueError("the scales must be positive")
    return _Axis(size, dims(floor(as_value(size, _precision(size, scale)) * scale).cast(INT64))[0], scale)


def _precision(size: Dim, scale: float) -> DType:
    """A scale such as 1.1 is rounded, and only float32 arithmetic then lands on the pixels that were meant."""
    return FLOAT32 if typical(size) * max(scale, 1) <= _MOST_PIXELS_IN_FLOAT32 else FLOAT64


def _plan(old: Sequence[Dim], scales: Any, sizes: Value | None, policy: str) -> list[_Axis]:
    if sizes is None or sizes.numel == 0:
        return [_scaled(*pair) for pair in zip(old, numbers(scales), strict=True)]
    if policy == "stretch":
        return [_Axis(a, b, None) for a, b in zip(old, dims(sizes), strict=True)]
    fixed = [number(as_value(size)) for size in old]
    scale = one_of(policy, {"not_larger": min, "not_smaller": max})(map(operator.truediv, numbers(sizes), fixed))
    return [_Axis(size, math.floor(scale * size + 0.5), scale) for size in fixed]


def _coordinates(axis: _Axis, mode: str, dtype: DType, roi: Sequence[Value]) -> Value:
    """Where each element of the result lies on the input's axis."""
    at, old, new = iota(axis.new).cast(dtype), as_value(axis.old, dtype), as_value(axis.new, dtype)
    exact = new if axis.scale is None else old * axis.scale  # the new size before it is rounded down

    def unscaled(x: Value) -> Value:
        return x * old / new if axis.scale is None else x / axis.scale

    centred, spread = unscaled(at + 0.5) - 0.5, at * (old - 1) / (new - 1)
    if mode == "tf_crop_and_resize":
        start, end = (x.cast(dtype) for x in roi)
        return (new > 1).where(start * (old - 1) + (end - start) * spread, (start + end) * (old - 1) / 2)
    modes = {
        "half_pixel": centred,
        "half_pixel_symmetric": old / 2 * (1 - new / exact) + centred,
        "pytorch_half_pixel": (new > 1).where(centred, 0),
        "align_corners": (new > 1).where(spread, 0),
        "asymmetric": unscaled(at),
        "tf_half_pixel_for_nn": unscaled(at + 0.5),
    }
    return one_of(mode, modes)


def _stretched_taps(at: Value, axis: _Axis, cubic: float | None) -> ops.Taps:
    """Those that shrink an axis without aliasing."""
    scale = axis.scale or number(as_value(axis.new)) / number(as_value(axis.old))
    reach = math.ceil((1 if cubic is None else 2) / scale)
    steps, centre = (iota(2 * reach) + (1 - reach)).cast(at.dtype), along(at, 0, 2)
    weights = ops.antialiasing_weights((floor(centre) + steps - centre) * scale, as_value(True, BOOL), cubic)
    return [(floor(at) + (n + 1 - reach), select(weights, 1, n)) for n in range(2 * reach)]


def _inside_only(taps: ops.Taps, size: Dim) -> ops.Taps:
    taps = [(at, ((at >= 0) & (at < size)).where(weight, 0)) for at, weight in taps]
    total = functools.reduce(operator.add, (weight for _, weight in taps))
    return [(at, weight / total.eq(0).where(1, total)) for at, weight in taps]


def _repeats(axis: _Axis, transformation: str, rounding: str) -> int | None:
    """How often the nearest neighbour is simply repeated, if it is."""
    times = typical(axis.new) // max(typical(axis.old), 1)
    fits = (
        rounding == "floor"
        if transformation == "asymmetric"
        else "half_pixel" in transformation and "round" in rounding
    )
    fits &= transformation != "tf_half_pixel_for_nn"
    return times if fits and axis.new == axis.old * times and axis.scale in (None, times) else None


def _resize(
    x: Value,
    roi: Value | None,
    scales: Any,
    sizes: Value | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    chosen, transformation = axes_of(axes or range(x.rank), x.rank), coordinate_transformation_mode
    cubic = one_of(mode, {"nearest": None, "linear": None, "cubic": cubic_coeff_a})
    crops, weights_dtype = transformation == "tf_crop_and_resize", x.dtype if x.dtype.is_float else FLOAT64
    taps: dict[int, Sequence[tuple[Value, Value]]] = {}
    blurred, outside = [], []
    plan = _plan([x.shape[n] for n in chosen], scales, sizes, keep_aspect_ratio_policy)
    for place, (n, axis) in enumerate(zip(chosen, plan, strict=True)):
        if axis.new == axis.old and axis.scale in (None, 1) and transformation in _KEEP_SIZE_MEANS_IDENTITY:
            continue
        rounding = nearest_mode if nearest_mode != _INWARDS else "ceil" if (axis.scale or 1) < 1 else "floor"
        if mode == "nearest" and (times := _repeats(axis, transformation, rounding)):
            x = ops.repeat_each(x, n, times)
            continue
        precision = _precision(axis.old, axis.scale or 1) if mode == "nearest" and sizes is None else FLOAT64
        ends = [select(roi, 0, place + k * len(chosen)) for k in range(2)] if roi and crops else []
        at = _coordinates(axis, transformation, precision, ends)
        outside += [along((at < 0) | (at > axis.old - 1), n, x.rank)] * crops
        if mode == "nearest":
            x = ops.sample(x, n, one_of(rounding, _ROUNDINGS)(at))
            continue
        if blurs := antialias and not is_at_most(axis.old, axis.new):
            found = _stretched_taps(at, axis, cubic)
        else:
            found = ops.linear_taps(at, axis.old) if cubic is None else ops.cubic_taps(at, cubic)
        if exclude_outside:
            found = _inside_only(found, axis.old)
        taps[n] = [(i, weight.cast(weights_dtype)) for i, weight in found]
        if blurs:
            blurred.append({n: taps.pop(n)})

    def interpolate(x: Value) -> Value:
        return functools.reduce(ops.interpolate, [*blurred, taps], x)

    if (taps or blurred) and not x.dtype.is_float:
        x = integers.weighted(interpolate, x.dtype, x, towards_zero=False)
    else:
        x = interpolate(x)
    if mode != "nearest" and x.dtype.is_integer and outside:
        extrapolation_value = round(min(max(extrapolation_value, x.dtype.lowest), x.dtype.highest))
    for mask in outside:
        x = mask.where(extrapolation_value, x)
    return x


@computes("Resize")
def resize(
    x: Value, roi: Value | None = None, scales: Value | None = None, *sizes: Value, opset: int, **options: Any
) -> Value:
    if opset < 11:
        return _resize(x, None, roi, nearest_mode=_INWARDS, **options)  # its second input is the scales
    return _resize(x, roi, scales, *sizes, **options)


@computes("Upsample")
def upsample(x: Value, scales: Value | Sequence[float], *, mode: str) -> Value:
    return _resize(x, None, scales, mode=mode)
