"""Prepares what only training has: the gradients of anchors, and convolutions whose weights arrive at run time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tcc.codegen.c.choices.gradients import key_panel_choices, outer_choices
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.schedules.gradients.attention import AttentionParts
from tcc.codegen.c.schedules.gradients.filters import FilterParts
from tcc.codegen.c.schedules.gradients.panels import FilterPanels
from tcc.codegen.c.schedules.matmul import PackedMatmul, pack
from tcc.codegen.c.schedules.winograd.schedule import Patches, Winograd
from tcc.codegen.c.schedules.winograd.suspects import LARGEST_WEIGHT, LEAST_GAIN
from tcc.relay_ir.graph import Input, Node, Value
from tcc.relay_ir.ops.attention_gradients import AttentionGradient
from tcc.relay_ir.ops.conv_gradients import FilterGradient
from tcc.relay_ir.ops.linear import Conv, channels_last
from tcc.relay_ir.ops.movement import Copy, concat
from tcc.relay_ir.ops.pointwise import maximum
from tcc.relay_ir.ops.reductions import fold, mean
from tcc.relay_ir.ops.views import beneath_views, permute, reshape, split
from tcc.relay_ir.passes.layout import Layouts
from tcc.relay_ir.symbolic import free, product, typical

_FAINTEST = 1e-37  # a sum of squares whose reciprocal is finite


def prepare_gradient(cpu: Cpu, pick: Callable[[Sequence[Any]], Any], layouts: Layouts, old: Node, new: Node) -> Value:
    """Tasks that add to the same elements each get a part of their own, and the parts are then summed."""
    if isinstance(new.op, AttentionGradient):
        return _of_attention(AttentionParts(new.op, pick(key_panel_choices(cpu, *new.operands[:2]))), *new.operands)
    assert isinstance(new.op, FilterGradient)

    def relaid(before: Value, x: Value) -> Value:
        is_ready = (x.shape[1] == 1 or layouts.strides(before)[1] == 1) and x.dtype is new.types[0].dtype
        return x if is_ready else Copy(channels_last(x.rank))(x.cast(new.types[0].dtype))

    x, gradient = map(relaid, old.operands, new.operands)
    parts = FilterParts(new.op, pick(outer_choices(cpu, new.op, x, gradient)))(x, gradient)
    return reshape(fold("add", parts, [0]), new.types[0].shape)


def _of_attention(op: AttentionParts, q: Value, k: Value, *rest: Value) -> Value:
    (*batch, queries, depth), keys, count = q.shape, k.shape[2], op.config.parts
    by_key, by_value, parts = split(op(q, k, *rest), 2, [keys, keys, count * queries])
    by_query = reshape(fold("add", reshape(parts, (*batch, count, queries, depth)), [2]), q.shape)
    return concat([by_key, by_value, by_query], 2)


def packing_at_run_time(matmul: Value, w: Value) -> Value:
    """A convolution's packed matmul, with a schedule to pack its weights if they are an input."""
    if not (isinstance(matmul.op, PackedMatmul) and isinstance(beneath_views(w).op, Input) and w.dtype is matmul.dtype):
        return matmul
    (windows, panels), taps = matmul.operands, typical(product(w.shape[2:]))
    is_plain = isinstance(panels.op, Copy) and panels.shape[2] == product(w.shape[1:]) and not free(*w.shape)
    return matmul.op(windows, FilterPanels(taps)(*panels.operands)) if is_plain and taps > 1 else matmul


def winograd_at_run_time(conv: Conv, patches: Patches, x: Value, w: Value) -> Value:
    """For weights that are an input. If one is too large to transform, the gains make every patch a suspect."""
    outputs, channels = map(typical, w.shape[:2])
    matrix = reshape(permute(w, (2, 3, 1, 0)), (1, 9 * channels, outputs))
    panels = FilterPanels(9, patches.size)(*pack(matrix, patches.tile.columns).operands)
    squares = fold("add", w * w, [2, 3])
    totals = fold("add", squares, [1])
    factors = (totals <= LARGEST_WEIGHT**2).where(1 / maximum(totals, _FAINTEST), math.nan)
    gains = maximum(mean(squares * factors, [0]), LEAST_GAIN)
    return Winograd(conv, patches, outputs)(x, reshape(panels, panels.shape[1:]), reshape(gains, (channels,)))
