"""The C target's own pass: picks a configuration for each anchor, and gives its operands the layouts for it."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import replace

from tcc.codegen.c.choices.convolutions import Channelwise, Convolutions
from tcc.codegen.c.choices.fourier import FOURIER
from tcc.codegen.c.choices.matrices import AnyPacking, with_matrices
from tcc.codegen.c.choices.paired import with_pairs
from tcc.codegen.c.choices.products import depth_choices, packing_choices
from tcc.codegen.c.dots import choose_dot, dot_product, store_shorts
from tcc.codegen.c.gradients import packing_at_run_time, prepare_gradient, winograd_at_run_time
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.schedules.depthwise import Depthwise, Skew
from tcc.codegen.c.schedules.grouped import in_blocks
from tcc.codegen.c.schedules.matmul import PackedMatmul, pack
from tcc.codegen.c.schedules.matrices.matmul import MatrixMatmul, MatrixPacking
from tcc.codegen.c.schedules.matrices.split import SplitMatmul, SplitPacking, SplitRows
from tcc.codegen.c.schedules.paired.schedule import Pairing, paired_matmul
from tcc.codegen.c.schedules.paired.weights import paired_weights
from tcc.codegen.c.schedules.serial import Shuffle, Top
from tcc.codegen.c.schedules.winograd.schedule import Patches, winograd_conv
from tcc.codegen.c.tables import PanelLookup, matmul_by
from tcc.codegen.instructions import Instruction
from tcc.codegen.memory.storage import SharedLayouts
from tcc.codegen.options import Options
from tcc.codegen.products import lies_channels_last, unfold_conv, windows
from tcc.relay_ir.graph import Constant, Graph, Node, Value
from tcc.relay_ir.ops.attention_gradients import AttentionGradient
from tcc.relay_ir.ops.conv_gradients import FilterGradient
from tcc.relay_ir.ops.experts import unpick
from tcc.relay_ir.ops.fourier import Fourier
from tcc.relay_ir.ops.grouped import GroupedMatmul
from tcc.relay_ir.ops.linear import Attention, Conv, Matmul, channels_last
from tcc.relay_ir.ops.movement import Copy, Lookup, pad
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.random import Sample
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import Slice, beneath_views, reshape, squeeze, transpose, unsqueeze
from tcc.relay_ir.passes.layout import Layouts
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.symbolic import ceil_div


def prepare(graph: Graph, cpu: Cpu, options: Options, shared: SharedLayouts | None = None) -> Graph:
    graph, again = store_shorts(graph, cpu), functools.partial(prepare, cpu=cpu, options=options, shared=shared)
    return rewrite(graph, _Preparer(graph, cpu, options, shared).rule, again)


class _Preparer:
    def __init__(self, graph: Graph, cpu: Cpu, options: Options, shared: SharedLayouts | None) -> None:
        self.graph, self.cpu, self.pick, self.focus = graph, cpu, options.pick, options.focus
        self.pick_for = functools.partial(shared.pick, options) if shared else lambda w, choices, _: self.pick(choices)
        self.layouts, self.convolutions = Layouts(graph), Convolutions(graph, cpu, options.winograd)
        # Pairs lay weights out in a way of their own, which neither another entry nor a lookup could share.
        self.may_pair, self.paired = options.winograd and not shared, functools.cache(paired_weights)
        self.tables = {beneath_views(node.operands[0]).op for node in graph.nodes if isinstance(node.op, Lookup)}

    def rule(self, old: Node, new: Node) -> Value | list[Value] | None:
        self.focus(old)
        op = new.op
        if isinstance(op, Sort) and _only_permutes(self.graph, old):
            return [Value(new), Shuffle()(*new.operands)]
        if isinstance(op, Fourier):
            return FOURIER(op, *new.operands)
        if isinstance(op, Slice):
            return _top(op, *new.operands)
        if dot := choose_dot(self.cpu, new):
            return dot_product(dot, new, functools.partial(self.product, old, dot))
        if isinstance(op, Matmul | Conv):
            return self.product(old, None, op, *new.operands)
        if isinstance(op, FilterGradient | AttentionGradient):
            return prepare_gradient(self.cpu, self.pick, self.layouts, old, new)
        if isinstance(op, GroupedMatmul):
            return in_blocks(op, *new.operands)
        if isinstance(op, Lookup) and new.operands[0].shape[0] != 1:
            return self.lookup(*new.operands)
        if isinstance(op, Attention):
            return op(*new.operands[:3], *map(_along_queries, new.operands[3:]))
        return None

    def lookup(self, matrix: Value, indices: Value) -> Value | None:
        """Packs the matrix as its matmul will, which makes the two copies one."""
        node = matmul_by(self.graph, matrix)
        product = self.rule(node, node)
        assert isinstance(product, Value)
        made = (x.op for x in Graph((), (product,)).nodes)  # of the old graph, where no other is packed
        made = (op.plain if isinstance(op, SplitMatmul) else op for op in made)
        if not (op := next((op for op in made if isinstance(op, PackedMatmul | MatrixMatmul)), None)):
            return None
        (depth, columns), tile = matrix.shape, op.tile
        step = op.tile.step if isinstance(op, MatrixMatmul) else tile.group
        panels = pack(pad(matrix, [(0, -depth % step), (0, 0)]), tile.columns, tile.group)
        return PanelLookup(depth, columns, tile.columns, tile.group)(panels, indices)

    def product(self, node: Node, dot: Instruction | None, op: Matmul | Conv, x: Value, w: Value) -> Value:
        if isinstance(op, Matmul):
            return self.packed(x, w, dot) if dot else self.matmul(x, w)
        method = self.pick_for(w, self.convolutions.choices(node, op, x, w, bool(dot)), _filter_layout)
        is_channels_last, relaid = lies_channels_last(self.layouts, node, x), Copy(channels_last(x.rank))
        if isinstance(method, Patches):
            transform = winograd_conv if isinstance(w.op, Constant) else winograd_at_run_time
            return transform(op, method, x if is_channels_last else relaid(x), w)
        if isinstance(method, Channelwise):
            skewed = w if w.shape[1] == 1 else Skew()(w)
            return _depthwise(op, method, x if is_channels_last else relaid(x), Copy((*range(1, w.rank), 0))(skewed))
        if method.pads_first:
            x, op = relaid(pad(x, op.padding)), replace(op, padding=((0, 0),) * len(op.padding))
        elif not is_channels_last and x.shape[1] != 1:
            x = relaid(x)
        packed = functools.partial(self.packed, dot=dot, longest_sum=method.longest_sum, is_conv=True)
        return unfold_conv(op, x, w, lambda a, b: packing_at_run_time(packed(a, b), w))

    def matmul(self, a: Value, b: Value) -> Value:
        parts = self.pick(depth_choices(a, b)) if unpick(b)[0] == b else 1
        if parts is None:
            return fold("add", transpose(a.widened()) * b.cast(a.dtype.widened), [a.rank - 2])
        if parts == 1:
            return self.packed(a, b)
        piece = a.shape[-1] // parts
        a = transpose(reshape(a, (*a.shape[:-1], parts, piece)), -3, -2)
        sums = self.packed(a, reshape(b, (*b.shape[:-2], parts, piece, b.shape[-1])))
        return squeeze(fold("add", sums, [sums.rank - 3]), [sums.rank - 3])

    def packed(
        self, a: Value, b: Value, dot: Instruction | None = None, longest_sum: int | None = None, is_conv: bool = False
    ) -> Value:
        b, pick = unpick(b)
        choices = with_matrices(self.cpu, a, b, dot, packing_choices(self.cpu, a, b, dot, longest_sum))
        form = b.shape[-1], is_conv and a.shape[0] != 1, "conv" if is_conv else "matmul"
        may_pair = self.may_pair and not dot and beneath_views(b).op not in self.tables
        packing = self.pick_for(
            b, with_pairs(self.cpu, a, b, longest_sum, choices) if may_pair else choices, _panel_layout
        )
        if isinstance(packing, Pairing):
            if weights := self.paired(b, packing.pieces, packing.tile.vectors, packing.tile.lanes):
                return paired_matmul(packing, a, weights, form[-1])
            packing = choices[0]
        if isinstance(packing, MatrixPacking):
            return MatrixMatmul(packing, *form)(a, pick(packing.panels(b)))
        if isinstance(packing, SplitPacking):
            split = SplitMatmul(packing, PackedMatmul(packing.again, *form))
            return split(a, pick(pack(b, packing.tile.columns)), SplitRows()(a))
        if dot:
            extra = ceil_div(a.shape[-1], dot.group) * dot.group - a.shape[-1]
            a, b = pad(a, [(0, extra)]), pad(b, [(0, extra), (0, 0)])
        op = PackedMatmul(packing, *form)
        return op(a, pick(pack(b, op.tile.columns, op.tile.group)))


def _filter_layout(method: object) -> Hashable:
    return (method.size, method.tile.columns) if isinstance(method, Patches) else type(method).__name__


def _panel_layout(packing: AnyPacking) -> Hashable:
    return packing.tile.columns, 1 if isinstance(packing, SplitPacking) else packing.tile.group


def _only_permutes(graph: Graph, sort: Node) -> bool:
    """Whether it orders random bits that nothing else reads."""
    (keys,) = sort.operands
    is_noise = isinstance(keys.op, Sample) and keys.op.distribution == "bits" and keys.rank == 1
    return is_noise and graph.users[keys] == [sort] and not graph.users[Value(sort)]


def _top(op: Slice, x: Value) -> Value | None:
    if isinstance(x.op, Sort) and (op.axis, op.start, op.step) == (x.op.axis, 0, 1):
        return Top(x.op.axis, x.op.descending, op.size).results(*x.operands)[x.number]
    return None


def _along_queries(bias: Value) -> Value:
    varies = bias.rank > 1 and 1 not in bias.shape[-2:]
    return Copy((*range(bias.rank - 2), bias.rank - 1, bias.rank - 2))(bias) if varies else bias


def _depthwise(op: Conv, method: Channelwise, x: Value, w: Value) -> Value:
    kernel = w.shape[2:]
    if not method.is_unrolled:
        products = windows(op, x, kernel).widened() * reshape(w, (w.shape[0], *[1] * len(kernel), *kernel)).widened()
        taps = range(x.rank, products.rank)
        return squeeze(fold("add", products, taps), taps)
    if len(kernel) == 1:
        over_rows = Conv((1, *op.stride), ((0, 0), *op.padding), (1, *op.dilation), op.groups)
        return squeeze(_depthwise(over_rows, method, unsqueeze(x, 2), unsqueeze(w, 2)), [2])
    return Depthwise(op.stride, op.padding, op.dilation, op.groups, method.spills)(x, w)
