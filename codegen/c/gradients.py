"""Prepares what only training has: the gradients of weights, and convolutions whose weights arrive at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tcc.codegen.c.choices.gradients import outer_choices
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.schedules.gradients.filters import FilterParts, Outer
from tcc.codegen.c.schedules.gradients.panels import FilterPanels
from tcc.codegen.c.schedules.matmul import PackedMatmul
from tcc.relay_ir.graph import Input, Node, Value
from tcc.relay_ir.ops.conv_gradients import FilterGradient
from tcc.relay_ir.ops.linear import channels_last
from tcc.relay_ir.ops.movement import Copy
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import beneath_views, reshape
from tcc.relay_ir.passes.layout import Layouts
from tcc.relay_ir.symbolic import product, typical


def filter_gradient(
    cpu: Cpu, pick: Callable[[Sequence[Outer]], Outer], layouts: Layouts, old: Node, new: Node
) -> Value:
    assert isinstance(new.op, FilterGradient)

    def relaid(before: Value, x: Value) -> Value:
        is_ready = (x.shape[1] == 1 or layouts.strides(before)[1] == 1) and x.dtype is new.types[0].dtype
        return x if is_ready else Copy(channels_last(x.rank))(x.cast(new.types[0].dtype))

    x, gradient = map(relaid, old.operands, new.operands)
    parts = FilterParts(new.op, pick(outer_choices(cpu, new.op, x, gradient)))(x, gradient)
    return reshape(fold("add", parts, [0]), new.types[0].shape)


def packing_at_run_time(matmul: Value, w: Value) -> Value:
    """A convolution's packed matmul, with a schedule to pack its weights if they are an input."""
    if not (isinstance(matmul.op, PackedMatmul) and isinstance(beneath_views(w).op, Input) and w.dtype is matmul.dtype):
        return matmul
    (windows, panels), taps = matmul.operands, typical(product(w.shape[2:]))
    is_plain = isinstance(panels.op, Copy) and panels.shape[2] == product(w.shape[1:])
    return matmul.op(windows, FilterPanels(taps)(*panels.operands)) if is_plain and taps > 1 else matmul
