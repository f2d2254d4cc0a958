"""Operators that sample an image at coordinates which another tensor gives."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from tcc.frontend.onnx.folding import conform
from tcc.frontend.onnx.registry import computes, one_of
from tcc.frontend.onnx.rules.linear import with_bias
from tcc.frontend.onnx.rules.windows import slide
from tcc.relay_ir.dtypes import FLOAT64, INT64
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import resampling as ops
from tcc.relay_ir.ops.linear import matmul
from tcc.relay_ir.ops.movement import Gather
from tcc.relay_ir.ops.pointwise import absolute, clamp, floor, maximum, remainder, rint
from tcc.relay_ir.ops.reductions import fold, mean
from tcc.relay_ir.ops.views import along, iota, reshape, select, squeeze, unsqueeze
from tcc.relay_ir.symbolic import Dim, product


def _neighbours(at: Value) -> list[tuple[Value, Value]]:
    left = floor(at)
    return [(left, left + 1 - at), (left + 1, at - left)]


def _zero_outside(taps: ops.Taps, size: Dim) -> ops.Taps:
    return [(i, ((i >= 0) & (i < size)).where(weight, 0)) for i, weight in taps]


def _mix(x: Value, image: Value | None, taps: Sequence[ops.Taps]) -> list[Value]:
    """The weighted corners for [N, C, ...] at positions of x's rank. `image` picks from the batch."""
    corners, first = [], () if image is None else (image,)
    for corner in itertools.product(*taps):
        at = [clamp(i.cast(INT64), 0, size - 1) for (i, _), size in zip(corner, x.shape[2:], strict=False)]
        pixels = Gather((*[0] * len(first), *range(2, 2 + len(at))), trusted=image is None)(x, *first, *at)
        corners.append(pixels * functools.reduce(operator.mul, (weight for _, weight in corner)))
    return corners


@computes("GridSample")
def grid_sample(x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int) -> Value:
    dtype, grid = x.dtype, conform(grid, 0, x.shape[0])
    x = x if dtype.is_float else x.cast(FLOAT64)
    mode = one_of(mode.removeprefix("bi"), {name: name for name in ("linear", "nearest", "cubic")})

    def held(at: Value, size: Dim) -> Value:
        if one_of(padding_mode, {"zeros": False, "border": False, "reflection": True}):
            low, span = (0.0, as_value(size - 1, x.dtype)) if align_corners else (-0.5, as_value(size, x.dtype))
            at = span.eq(0).where(0, span - absolute(remainder(at - low, span * 2) - span) + low)
        return at if padding_mode == "zeros" else clamp(at, 0, size - 1)

    def axis_taps(unit: Value, size: Dim) -> ops.Taps:
        at = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        if mode == "cubic":
            taps = [(held(i, size), weight) for i, weight in ops.cubic_taps(at)]
        else:
            at = held(at, size)
            taps = [(rint(at), as_value(1, x.dtype))] if mode == "nearest" else _neighbours(at)
        return _zero_outside(taps, size)

    units = [unsqueeze(select(grid, grid.rank - 1, n), 1).cast(x.dtype) for n in reversed(range(x.rank - 2))]
    taps = [axis_taps(unit, size) for unit, size in zip(units, x.shape[2:], strict=True)]
    return functools.reduce(operator.add, _mix(x, None, taps)).cast(dtype)


@computes("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    if sampling_ratio <= 0:
        raise ValueError("with sampling_ratio 0 the number of samples depends on data, so set that attribute")
    shift = one_of(coordinate_transformation_mode, {"half_pixel": 0.5, "output_half_pixel": 0})
    taps = []
    for axis, bins, corner in ((2, output_height, 1), (3, output_width, 0)):
        start, end = (along(select(rois, 1, n), 0, 6) * spatial_scale - shift for n in (corner, corner + 2))
        within = (iota(sampling_ratio, axis + 2, 6).cast(x.dtype) + 0.5) / sampling_ratio
        at = start + (iota(bins, axis, 6).cast(x.dtype) + within) * (
            (end - start if shift else maximum(end - start, 1)) / bins
        )
        inside = (at >= -1) & (at <= x.shape[axis])
        taps.append([(i, inside.where(weight, 0)) for i, weight in ops.linear_taps(at, x.shape[axis])])
    corners = _mix(reshape(x, (*x.shape, 1, 1)), along(conform(images, 0, rois.shape[0]), 0, 6), taps)
    if one_of(mode, {"avg": False, "max": True}):
        return squeeze(fold("max", functools.reduce(maximum, corners), [4, 5]), [4, 5])
    return squeeze(mean(functools.reduce(operator.add, corners), [4, 5]), [4, 5])


@computes("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] | None = None,
    **sliding: Any,
) -> Value:
    """Samples [N * offset_group, channels, *kernel, *pixels], which is then multiplied by the weights."""
    (batch, channels, *size), kernel = x.shape, w.shape[2:]
    windows, rank = slide(size, kernel, **sliding), len(size)
    pixels, images = [window.count for window in windows], batch * offset_group
    offsets, taps = reshape(offsets, (images, 1, *kernel, rank, *pixels)), []
    for axis, window in enumerate(windows):
        regular = iota(window.size, axis, 2 * rank) * window.dilation + iota(window.count, axis, rank) * window.stride
        at = select(offsets, 2 + rank, axis) + (regular - window.before).cast(x.dtype)
        taps.append(_zero_outside(_neighbours(at), size[axis]))
    x = reshape(x, (images, channels // offset_group, *size, *[1] * rank))
    columns = functools.reduce(operator.add, _mix(x, None, taps))
    columns = columns if mask is None else columns * reshape(mask, (images, 1, *kernel, *pixels))
    depth = product(w.shape[1:])
    y = matmul(
        reshape(w, (group, w.shape[0] // group, depth)), reshape(columns, (batch, group, depth, product(pixels)))
    )
    return with_bias(reshape(y, (batch, w.shape[0], *pixels)), bias)
