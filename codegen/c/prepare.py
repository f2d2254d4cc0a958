"""The C target's own pass: picks a schedule for each anchor, and gives its operands the layouts that it wants."""

from __future__ import annotations

import functools
from dataclasses import astuple, replace

from tcc.codegen.c.cpu import Cpu
from tcc.codegen.c.depthwise import WIDEST_KERNEL, Depthwise
from tcc.codegen.c.matmul import packed_matmul
from tcc.codegen.c.serial import Top
from tcc.codegen.c.winograd import choose_sizes, winograd_conv
from tcc.codegen.unfolding import unfold_conv, windows
from tcc.relay_ir.graph import Graph, Node, Value
from tcc.relay_ir.ops.linear import Attention, Conv, Matmul, channels_last
from tcc.relay_ir.ops.movement import Copy, pad
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import Slice, reshape, squeeze, unsqueeze
from tcc.relay_ir.passes.layout import Layouts
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.symbolic import free, typical

_FEW_CHANNELS = 16


def prepare(graph: Graph, cpu: Cpu) -> Graph:
    layouts, sizes = Layouts(graph), choose_sizes(graph, cpu) if cpu.winograd else {}

    def rule(old: Node, new: Node) -> Value | None:
        op = new.op
        if isinstance(op, Slice) and isinstance(sort := (x := new.operands[0]).op, Sort):
            if (op.axis, op.start, op.step) == (sort.axis, 0, 1):
                return Top(sort.axis, sort.descending, op.size).results(*x.operands)[x.number]
        if isinstance(op, Matmul):
            return packed_matmul(cpu, *new.operands)
        if isinstance(op, Conv):
            return _convolution(cpu, op, *new.operands, layouts.strides(old.operands[0])[1] == 1, sizes.get(old))
        if isinstance(op, Attention):
            return op(*new.operands[:3], *map(_along_queries, new.operands[3:]))
        return None

    return rewrite(graph, rule, functools.partial(prepare, cpu=cpu))


def _along_queries(bias: Value) -> Value:
    varies = bias.rank > 1 and 1 not in bias.shape[-2:]
    return Copy((*range(bias.rank - 2), bias.rank - 1, bias.rank - 2))(bias) if varies else bias


def _convolution(cpu: Cpu, op: Conv, x: Value, w: Value, is_channels_last: bool, winograd: int | None) -> Value:
    relaid = Copy(channels_last(x.rank))
    if winograd:
        return winograd_conv(cpu, op, winograd, x if is_channels_last else relaid(x), w)
    if op.groups == x.shape[1] == w.shape[0] != 1:
        return _depthwise(op, x if is_channels_last else relaid(x), Copy((*range(1, w.rank), 0))(w))
    if typical(x.shape[1]) < _FEW_CHANNELS and any(map(any, op.padding)):
        # With the padding in memory, a whole row of the kernel is one contiguous run, and not several short ones.
        x, op = relaid(pad(x, op.padding)), replace(op, padding=((0, 0),) * len(op.padding))
    elif not is_channels_last and x.shape[1] != 1:
        x = relaid(x)
    return unfold_conv(op, x, w, functools.partial(packed_matmul, cpu, is_conv=True))


def _depthwise(op: Conv, x: Value, w: Value) -> Value:
    kernel = w.shape[2:]
    if len(kernel) > 2 or free(*kernel) or typical(kernel[-1]) > WIDEST_KERNEL:
        products = windows(op, x, kernel).widened() * reshape(w, (w.shape[0], *[1] * len(kernel), *kernel)).widened()
        taps = range(x.rank, products.rank)
        return squeeze(fold("add", products, taps), taps)
    if len(kernel) == 1:
        over_rows = Conv((1, *op.stride), ((0, 0), *op.padding), (1, *op.dilation), op.groups)
        return squeeze(_depthwise(over_rows, unsqueeze(x, 2), unsqueeze(w, 2)), [2])
    return Depthwise(*astuple(op))(x, w)
