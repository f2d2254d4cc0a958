"""The CUDA target's own pass: picks a schedule for each anchor, and gives its operands the layouts that it wants."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tcc.codegen.cuda.machine import Gpu
from tcc.codegen.cuda.printer import WORD_BYTES
from tcc.codegen.cuda.schedules.attention import gpu_attention
from tcc.codegen.cuda.schedules.matmul import gpu_matmul
from tcc.codegen.cuda.schedules.ordered import MergeSort, gpu_scatter
from tcc.codegen.integers import as_bytes, byte_product, fits, is_integer_product
from tcc.codegen.unfolding import unfold_conv
from tcc.relay_ir.dtypes import INT8
from tcc.relay_ir.graph import Constant, Graph, Node, Value
from tcc.relay_ir.ops.linear import Attention, Conv, Matmul, channels_last
from tcc.relay_ir.ops.movement import Copy, Scatter, pad
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.passes.layout import Layouts
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.symbolic import typical

_FEW_OUTPUTS = 8  # in a group, below which a convolution is not worth a tile


def prepare(graph: Graph, gpu: Gpu) -> Graph:
    layouts = Layouts(graph)

    def rule(old: Node, new: Node) -> Value | Sequence[Value] | None:
        op = new.op
        has_bytes = is_integer_product(new) and fits(new.operands[1], INT8)
        if has_bytes and isinstance(op, Matmul | Conv) and (codes := as_bytes(op, new.operands[0], INT8)):
            return byte_product(op, *codes, new.operands[1], functools.partial(_of_bytes, gpu, old, layouts))
        if isinstance(op, Matmul):
            a, b = new.operands
            return gpu_matmul(gpu, a, _depth_last(b) if isinstance(b.op, Constant) else b)
        if isinstance(op, Conv):
            return _convolution(gpu, op, new.operands[0], new.operands[1], layouts.strides(old.operands[0])[1] == 1)
        if isinstance(op, Attention):
            return gpu_attention(gpu, op, *new.operands)
        if isinstance(op, Scatter):
            return gpu_scatter(op, *new.operands)
        if isinstance(op, Sort):
            return MergeSort(op.axis, op.descending).results(*new.operands)[:2]
        return None

    return rewrite(graph, rule, functools.partial(prepare, gpu=gpu))


def _depth_last(b: Value) -> Value:
    return Copy((*range(b.rank - 2), b.rank - 1, b.rank - 2))(b)


def _of_bytes(gpu: Gpu, node: Node, layouts: Layouts, op: Matmul | Conv, x: Value, w: Value) -> Value:
    if isinstance(op, Matmul):
        return gpu_matmul(gpu, x, _depth_last(w), of_bytes=True)
    is_unpadded = x.shape == node.operands[0].shape
    return _convolution(gpu, op, x, w, is_unpadded and layouts.strides(node.operands[0])[1] == 1, of_bytes=True)


def _convolution(gpu: Gpu, op: Conv, x: Value, w: Value, is_channels_last: bool, of_bytes: bool = False) -> Value:
    relaid, channels = Copy(channels_last(x.rank)), x.shape[1]
    if op.groups > 1 and typical(w.shape[0]) < _FEW_OUTPUTS * op.groups and not of_bytes:
        # Each thread takes a word of neighbouring channels, as in any pointwise kernel.
        return op(x if is_channels_last else relaid(x), Copy((*range(1, w.rank), 0))(w))
    if not is_channels_last:
        if op.groups == 1 and isinstance(channels, int):
            # Channels of zeros, which cost little in a copy that is made anyway, let tiles be filled by whole words.
            padding = [(0, -channels % (WORD_BYTES // x.dtype.size)), *[(0, 0)] * len(op.stride)]
            x, w = pad(x, padding), pad(w, padding)
        x = relaid(x)
    return unfold_conv(op, x, w, lambda a, b: gpu_matmul(gpu, a, _depth_last(b), is_conv=True, of_bytes=of_bytes))
