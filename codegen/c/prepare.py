"""The C target's own pass: picks a schedule for each anchor, and gives its operands the layouts that it wants."""

from __future__ import annotations

import functools
from dataclasses import replace

from tcc.codegen.c.depthwise import WIDEST_KERNEL, Depthwise, Skew
from tcc.codegen.c.dots import choose_dot, dot_product, store_shorts
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.matmul import packed_matmul
from tcc.codegen.c.rounding import longest_sum, magnified_convolutions
from tcc.codegen.c.serial import Shuffle, Top
from tcc.codegen.c.winograd.choice import choose_sizes
from tcc.codegen.c.winograd.schedule import winograd_conv
from tcc.codegen.instructions import Instruction
from tcc.codegen.products import lies_channels_last, unfold_conv, windows
from tcc.relay_ir.dtypes import DType
from tcc.relay_ir.graph import Constant, Graph, Node, Value
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.ops.linear import Attention, Conv, Matmul, channels_last
from tcc.relay_ir.ops.movement import Copy, pad
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.random import Sample
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import Slice, beneath_views, reshape, squeeze, transpose, unsqueeze
from tcc.relay_ir.passes.layout import Layouts
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.symbolic import free, typical

_FEW_CHANNELS = 16
_FEW_LINES = 12
_CACHED_L2S = 2  # a tensor is shared among the threads' caches
_DEEPEST_PRODUCT = 1 << 14


def prepare(graph: Graph, cpu: Cpu) -> Graph:
    graph = store_shorts(graph, cpu)
    layouts, magnified = Layouts(graph), magnified_convolutions(graph)
    sizes = choose_sizes(graph, cpu, magnified) if cpu.winograd else {}

    def rule(old: Node, new: Node) -> Value | list[Value] | None:
        op = new.op
        if isinstance(op, Sort) and _only_permutes(graph, old):
            return [Value(new), Shuffle()(*new.operands)]
        if isinstance(op, Slice):
            return _top(op, *new.operands)
        if dot := choose_dot(cpu, new):
            return dot_product(dot, new, functools.partial(_narrow_product, cpu, dot, old, layouts))
        if isinstance(op, Matmul):
            return _matmul(cpu, *new.operands)
        if isinstance(op, Conv):
            (x, w), longest = new.operands, longest_sum(new, sizes.get(old), old in magnified)
            return _convolution(cpu, op, x, w, layouts.strides(old.operands[0])[1] == 1, sizes.get(old), longest)
        if isinstance(op, Attention):
            return op(*new.operands[:3], *map(_along_queries, new.operands[3:]))
        return None

    return rewrite(graph, rule, functools.partial(prepare, cpu=cpu))


def _only_permutes(graph: Graph, sort: Node) -> bool:
    """Whether it orders random bits that nothing else reads."""
    (keys,) = sort.operands
    is_noise = isinstance(keys.op, Sample) and keys.op.distribution == "bits" and keys.rank == 1
    return is_noise and graph.users[keys] == [sort] and not graph.users[Value(sort)]


def _top(op: Slice, x: Value) -> Value | None:
    if isinstance(x.op, Sort) and (op.axis, op.start, op.step) == (x.op.axis, 0, 1):
        return Top(x.op.axis, x.op.descending, op.size).results(*x.operands)[x.number]
    return None


def _matmul(cpu: Cpu, a: Value, b: Value) -> Value:
    (rows, depth), source = a.shape[-2:], beneath_views(b)
    if rows == 1 and a.dtype.is_float and not isinstance(source.op, Constant):  # packing would cost more than it saves
        return fold("add", transpose(a.widened()) * b.cast(a.dtype.widened), [a.rank - 2])
    if isinstance(depth, int) and depth > _DEEPEST_PRODUCT:
        # In pieces, whose panels stay in cache and which threads can share.
        piece = next((n for n in range(_DEEPEST_PRODUCT // 16, 128, -1) if depth % n == 0), None)
        if piece and typical(rows) < piece // 4:
            a = transpose(reshape(a, (*a.shape[:-1], depth // piece, piece)), -3, -2)
            parts = packed_matmul(cpu, a, reshape(b, (*b.shape[:-2], depth // piece, piece, b.shape[-1])))
            return squeeze(fold("add", parts, [parts.rank - 3]), [parts.rank - 3])
    return packed_matmul(cpu, a, b)


def _along_queries(bias: Value) -> Value:
    varies = bias.rank > 1 and 1 not in bias.shape[-2:]
    return Copy((*range(bias.rank - 2), bias.rank - 1, bias.rank - 2))(bias) if varies else bias


def _narrow_product(
    cpu: Cpu, dot: Instruction, node: Node, layouts: Layouts, op: Matmul | Conv, x: Value, w: Value
) -> Value:
    if isinstance(op, Matmul):
        return packed_matmul(cpu, x, w, dot=dot)
    return _convolution(cpu, op, x, w, lies_channels_last(layouts, node, x), dot=dot)


def _convolution(
    cpu: Cpu,
    op: Conv,
    x: Value,
    w: Value,
    is_channels_last: bool,
    winograd: int | None = None,
    longest: int | None = None,
    dot: Instruction | None = None,
) -> Value:
    relaid = Copy(channels_last(x.rank))
    if winograd:
        return winograd_conv(cpu, op, winograd, longest, x if is_channels_last else relaid(x), w)
    is_narrow = w.shape[1] == 1 or (not dot and _is_narrow(cpu, op.infer(x.type, w.type).dtype, w))
    if op.groups != 1 and x.shape[1] == w.shape[0] and is_narrow:
        skewed = w if w.shape[1] == 1 else Skew()(w)
        return _depthwise(cpu, op, x if is_channels_last else relaid(x), Copy((*range(1, w.rank), 0))(skewed))
    if typical(x.shape[1]) < _FEW_CHANNELS and any(map(any, op.padding)):
        # With the padding in memory, a whole row of the kernel is one contiguous run, and not several short ones.
        x, op = relaid(pad(x, op.padding)), replace(op, padding=((0, 0),) * len(op.padding))
    elif not is_channels_last and x.shape[1] != 1:
        x = relaid(x)
    return unfold_conv(op, x, w, functools.partial(packed_matmul, cpu, is_conv=True, dot=dot, longest_sum=longest))


def _is_unrolled(kernel: Shape) -> bool:
    return len(kernel) <= 2 and not free(*kernel) and typical(kernel[-1]) <= WIDEST_KERNEL


def _is_narrow(cpu: Cpu, dtype: DType, w: Value) -> bool:
    """Whether a vector holds whole groups, so that a matmul for each would be too small."""
    size = w.shape[1]
    return dtype.is_float and size in (2, 4, 8, 16) and cpu.lanes(dtype) % size == 0 and _is_unrolled(w.shape[2:])


def _depthwise(cpu: Cpu, op: Conv, x: Value, w: Value) -> Value:
    kernel = w.shape[2:]
    if not _is_unrolled(kernel):
        products = windows(op, x, kernel).widened() * reshape(w, (w.shape[0], *[1] * len(kernel), *kernel)).widened()
        taps = range(x.rank, products.rank)
        return squeeze(fold("add", products, taps), taps)
    if len(kernel) == 1:
        over_rows = Conv((1, *op.stride), ((0, 0), *op.padding), (1, *op.dilation), op.groups)
        return squeeze(_depthwise(cpu, over_rows, unsqueeze(x, 2), unsqueeze(w, 2)), [2])
    # A ring is filled a line at a time: short lines waste its tiles, and with few lines it holds nearly all.
    spills = (
        x.typical_numel * x.dtype.size > _CACHED_L2S * cpu.l2_bytes and min(map(typical, x.shape[2:])) >= _FEW_LINES
    )
    return Depthwise(op.stride, op.padding, op.dilation, op.groups, spills)(x, w)
