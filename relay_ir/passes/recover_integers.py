"""Turns a product of dequantised tensors, as QDQ models spell it, into a product of integers that is then scaled."""

from __future__ import annotations

from tcc.relay_ir.dtypes import FLOAT32, INT8, INT32, UINT8
from tcc.relay_ir.graph import Cast, Elementwise, Graph, Node, Value, as_value
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.ops.linear import Conv, Matmul
from tcc.relay_ir.ops.views import Permute, Reshape, View, along, expand, reshape
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.passes.simplify import number
from tcc.relay_ir.symbolic import bounds, product

_DEEPEST = 2**31 // 255**2  # the most products whose sum cannot overflow


def recover_integers(graph: Graph) -> Graph:
    """It must run before constants are folded, which would dequantise the weights."""

    def rule(old: Node, new: Node) -> Value | None:
        op = new.op
        if not isinstance(op, Matmul | Conv) or not (left := _scaled(new.operands[0])):
            return None
        if not (right := _scaled(new.operands[1])):
            return None
        (x, x_scale), (w, w_scale) = left, right
        summed: Shape
        if isinstance(op, Matmul):
            depth, summed = x.shape[-1], (x_scale.shape[-1], w_scale.shape[-2])
        else:
            depth, summed = product(w.shape[1:]), (*x_scale.shape[1:], *w_scale.shape[1:])
            w_scale = along(w_scale, 1, x.rank)
        if set(summed) != {1} or bounds(depth)[1] > _DEEPEST:
            return None
        sums = op(x, w).cast(FLOAT32)
        return sums * (x_scale * w_scale) if x_scale.numel == 1 else sums * x_scale * w_scale

    has_codes = any(result.dtype in (INT8, UINT8) for node in graph.nodes for result in node.types)
    return rewrite(graph, rule, recover_integers) if has_codes else graph


def _scaled(x: Value) -> tuple[Value, Value] | None:
    """A float32 tensor as int32 steps of 8-bit codes, and a scale of the same rank."""
    op = x.op
    if x.dtype is not FLOAT32:
        return None
    if isinstance(op, Cast) and _is_steps(x.operands[0]):
        return x.operands[0], reshape(as_value(1, FLOAT32), [1] * x.rank)
    if op == Elementwise("mul"):
        steps, scale = x.operands
        if isinstance(steps.op, Cast) and _is_steps(steps.operands[0]) and steps.shape == x.shape:
            return steps.operands[0], reshape(scale, (*[1] * (x.rank - scale.rank), *scale.shape))
    if isinstance(op, View) and (found := _scaled(x.operands[0])):
        steps, scale = found
        if scale.numel == 1:
            return op(steps), reshape(scale, [1] * x.rank)
        if isinstance(op, Permute):
            return op(steps), op(scale)
        if isinstance(op, Reshape) and scale.shape[-1] == 1 and steps.shape[-1:] == x.shape[-1:]:
            return op(steps), reshape(expand(scale, (*steps.shape[:-1], 1)), (*x.shape[:-1], 1))
    return None


def _is_steps(x: Value) -> bool:
    """Whether it is a code, less a zero point of the same type if there is one."""
    code, zero = x.operands if x.op == Elementwise("sub") else (x, None)
    if x.dtype is not INT32 or not isinstance(code.op, Cast) or (dtype := code.operands[0].dtype) not in (INT8, UINT8):
        return False
    if zero is None:
        return True
    fill = number(zero)
    is_code = isinstance(zero.op, Cast) and zero.operands[0].dtype is dtype
    return is_code or (fill is not None and dtype.lowest <= fill <= dtype.highest)
