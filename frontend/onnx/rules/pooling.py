"""Pooling, and the operators that put windows back."""

from collections.abc import Sequence
from typing import Any

from tcc.frontend.onnx.folding import conform, dims
from tcc.frontend.onnx.registry import computes, moves
from tcc.frontend.onnx.rules.windows import ends, per_axis, slide
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.indexing import dense_strides
from tcc.relay_ir.ops import pooling as ops
from tcc.relay_ir.ops.movement import Scatter, pad, put
from tcc.relay_ir.ops.pointwise import absolute, power
from tcc.relay_ir.ops.reductions import fold, mean
from tcc.relay_ir.ops.selection import unravel
from tcc.relay_ir.ops.views import along, full, iota, permute, reshape
from tcc.relay_ir.symbolic import product


@computes("MaxPool")
def max_pool(x: Value, *, storage_order: int = 0, **sliding: Any) -> tuple[Value, Value]:
    size = x.shape[2:]
    best, at = ops.max_pool(x, slide(size, **sliding))
    if storage_order:
        steps = zip(unravel(at, size), dense_strides(size, range(len(size))[::-1]), strict=True)
        at = sum((index * by_columns for index, by_columns in steps), as_value(0))
    return best, at + (iota(x.shape[0], 0, x.rank) * x.shape[1] + iota(x.shape[1], 1, x.rank)) * product(size)


@computes("AveragePool")
def average_pool(x: Value, *, count_include_pad: int, **sliding: Any) -> Value:
    return ops.average_pool(x, slide(x.shape[2:], **sliding), bool(count_include_pad))


@computes("LpPool")
def lp_pool(x: Value, *, p: int, **sliding: Any) -> Value:
    return power(ops.pool("add", power(absolute(x), p), slide(x.shape[2:], **sliding), 0), 1 / p)


@computes("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return mean(x, range(2, x.rank))


@computes("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return fold("max", x, range(2, x.rank))


@computes("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int) -> Value:
    return power(fold("add", power(absolute(x), p), range(2, x.rank)), 1 / p)


@moves("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> Value:
    axes = zip(x.shape[2:], kernel_shape, per_axis(strides, x.rank - 2), ends(pads, x.rank - 2), strict=True)
    shape = (*x.shape[:2], *((n - 1) * stride + size - sum(padding) for n, size, stride, padding in axes))
    return put(full(shape if output_shape is None else dims(output_shape), 0, x.dtype), indices, x)


@computes("Col2Im")
def col_to_im(x: Value, image_shape: Value, block_shape: Value, **sliding: Any) -> Value:
    size, block = dims(image_shape), dims(block_shape)
    windows, pixels, rank = slide(size, block, **sliding), product(size), len(size)
    # What falls on the padding is added to one spare pixel, which is then cut off.
    at = permute(ops.sliding(reshape(iota(pixels), size), windows, -1) + 1, [*range(rank, 2 * rank), *range(rank)])
    batch, channels = x.shape[0], x.shape[1] // product(block)
    columns = reshape(conform(x, 2, product(w.count for w in windows)), (batch, channels, at.numel))
    image = Scatter(2, "add")(full((batch, channels, pixels + 1), 0, x.dtype), along(at, 0, 1), columns)
    return reshape(pad(image, [(-1, 0)]), (batch, channels, *size))
