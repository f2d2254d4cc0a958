"""Operators that sample an image at coordinates which another tensor gives."""

from collections.abc import Sequence
from typing import Any

from tcc.frontend.onnx import integers
from tcc.frontend.onnx.folding import conform
from tcc.frontend.onnx.registry import computes, one_of
from tcc.frontend.onnx.rules.linear import with_bias
from tcc.frontend.onnx.rules.shapes import concat
from tcc.frontend.onnx.rules.windows import slide
from tcc.relay_ir.dtypes import FLOAT64
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import sampling as ops
from tcc.relay_ir.ops.linear import matmul
from tcc.relay_ir.ops.movement import stack
from tcc.relay_ir.ops.views import along, iota, reshape, select, squeeze
from tcc.relay_ir.symbolic import product

_MODES = {"linear": ops.LINEAR, "nearest": ops.NEAREST, "cubic": ops.CUBIC}
_PADDINGS = {"zeros": ops.ZEROS, "border": ops.BORDER, "reflection": ops.REFLECTION}


@computes("GridSample")
def grid_sample(x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int) -> Value:
    dtype = x.dtype if x.dtype.is_float else FLOAT64
    grid = conform(conform(grid, 0, x.shape[0]), -1, x.rank - 2).cast(dtype)
    options = one_of(mode.removeprefix("bi"), _MODES), one_of(padding_mode, _PADDINGS), bool(align_corners)
    if x.dtype.is_integer and x.dtype.size == 8:
        return integers.weighted(lambda part: ops.grid_sample(part, grid, *options), x.dtype, x, towards_zero=True)
    return ops.grid_sample(x.cast(dtype), grid, *options).cast(x.dtype)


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
    aligned = one_of(coordinate_transformation_mode, {"half_pixel": True, "output_half_pixel": False})
    boxes = concat(along(images.cast(x.dtype), 0, 2), rois, axis=1)
    size, combine = (output_height, output_width), one_of(mode, {"avg": "add", "max": "max"})
    y = ops.roi_align(x, boxes, spatial_scale, *size, sampling_ratio, aligned, combine)
    return reshape(y, (boxes.shape[0], x.shape[1], *size))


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
    offsets, units = reshape(offsets, (images, 1, *kernel, rank, *pixels)), []
    for axis, window in enumerate(windows):
        regular = iota(window.size, axis, 2 * rank) * window.dilation + iota(window.count, axis, rank) * window.stride
        at = select(offsets, 2 + rank, axis) + (regular - window.before).cast(x.dtype)
        # In float64, so that the way to the grid's range and back loses nothing.
        units.append((at.cast(FLOAT64) * 2 + 1) / size[axis] - 1)
    x = reshape(x.cast(FLOAT64), (images, channels // offset_group, *size))
    grid = stack([squeeze(unit, [1]) for unit in units[::-1]], 1 + 2 * rank)
    columns = ops.grid_sample(x, grid, ops.LINEAR, ops.ZEROS, False).cast(w.dtype)
    columns = columns if mask is None else columns * reshape(mask, (images, 1, *kernel, *pixels))
    depth = product(w.shape[1:])
    y = matmul(
        reshape(w, (group, w.shape[0] // group, depth)), reshape(columns, (batch, group, depth, product(pixels)))
    )
    return with_bias(reshape(y, (batch, w.shape[0], *pixels)), bias)
