"""A convolution as a matmul over a view of its input's windows. The schedule reads that view in place."""

from __future__ import annotations

from collections.abc import Callable

from tcc.relay_ir.graph import Value
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.ops.linear import Conv
from tcc.relay_ir.ops.movement import pad
from tcc.relay_ir.ops.views import Windows, permute, reshape
from tcc.relay_ir.symbolic import product


def windows(op: Conv, x: Value, kernel: Shape) -> Value:
    """[images, channels, *pixels, *taps]"""
    size, x = op.output_size(x.shape[2:], kernel), pad(x, op.padding)
    for axis, count in enumerate(size):
        x = Windows(2 + axis, count, kernel[axis], op.stride[axis], op.dilation[axis])(x)
    return x


def unfold_conv(op: Conv, x: Value, w: Value, matmul: Callable[[Value, Value], Value]) -> Value:
    """`matmul` gets [groups, pixels, taps × channels] and [groups, taps × channels, outputs]."""
    rank, groups = len(op.stride), op.groups
    images, channels, outputs, kernel = x.shape[0], w.shape[1], w.shape[0] // groups, w.shape[2:]
    size = op.output_size(x.shape[2:], kernel)
    x = windows(op, x, kernel)
    x = permute(reshape(x, (images, groups, channels, *size, *kernel)), (1, 0, *range(3, 3 + 2 * rank), 2))
    w = permute(reshape(w, (groups, outputs, channels, *kernel)), (0, *range(3, 3 + rank), 2, 1))
    depth = channels * product(kernel)
    y = matmul(reshape(x, (groups, images * product(size), depth)), reshape(w, (groups, depth, outputs)))
    y = permute(reshape(y, (groups, images, *size, outputs)), (1, 0, 2 + rank, *range(2, 2 + rank)))
    return reshape(y, (images, groups * outputs, *size))
