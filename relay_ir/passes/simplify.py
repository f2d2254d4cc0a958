"""Local simplification and common subexpressions. No rule changes a result, not even the sign of a zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tcc.relay_ir.dtypes import Number
from tcc.relay_ir.graph import Cast, Elementwise, Graph, Node, Op, Pointwise, Scalar, Value, as_value
from tcc.relay_ir.ops.checks import Check, Rescue
from tcc.relay_ir.ops.linear import Attention, Conv, Matmul
from tcc.relay_ir.ops.movement import Concat, Copy, Overlay
from tcc.relay_ir.ops.views import Expand, Permute, Reshape, Roll, Slice, View
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.symbolic import Dim, at_most

Make = Callable[..., Value]  # (op, *operands), simplified in turn
_DEEPEST_SPLAT = 16  # views; every view asks, so a longer walk would be quadratic along a chain
_RULES: list[tuple[Any, Callable[..., Value | None]]] = []


def simplify(graph: Graph) -> Graph:
    seen: dict[tuple[Op, tuple[Value, ...]], list[Value]] = {}

    def visit(node: Node) -> list[Value]:
        # Only the first test of a condition can fail, whatever has been written since.
        key = (Rescue(()), node.operands[:1]) if isinstance(node.op, Rescue) else (node.op, node.operands)
        if key not in seen:
            rules = (rule for kind, rule in _RULES if isinstance(node.op, kind))
            simpler = next(filter(None, (rule(make, Value(node), node.op, *node.operands) for rule in rules)), None)
            seen[key] = [simpler] if simpler else node.results
        return seen[key]

    def make(op: Op, *operands: Value) -> Value:
        return visit(op(*operands).node)[0]

    return rewrite(graph, lambda _, node: visit(node), simplify)


def splat(x: Value) -> Value | None:
    """The scalar that fills the whole tensor, if one plainly does."""
    for _ in range(_DEEPEST_SPLAT):
        if not isinstance(x.op, View):
            break
        x = x.operands[0]
    return x if isinstance(x.op, Scalar) else None


def number(x: Value) -> Number | None:
    fill = splat(x)
    return fill.op.term.number if fill and isinstance(fill.op, Scalar) and fill.op.term.op == "const" else None


def _rule(kind: Any) -> Callable[[Callable[..., Value | None]], None]:
    return lambda function: _RULES.append((kind, function))


@_rule(View | Pointwise | Matmul | Conv | Attention | Overlay)
def _nothing_to_compute(make: Make, y: Value, op: Op, *operands: Value) -> Value | None:
    """An empty result, or a sum of no products."""
    sums_nothing = isinstance(op, Matmul | Conv) and 0 in operands[1].shape
    if (0 in y.shape or sums_nothing) and not (isinstance(op, Expand) and isinstance(operands[0].op, Scalar)):
        return make(Expand(y.shape), as_value(0, y.dtype))
    return None


@_rule(View)
def _view_of_splat(make: Make, y: Value, op: Op, x: Value) -> Value | None:
    fill = splat(x)
    return make(Expand(y.shape), fill) if fill and not (isinstance(op, Expand) and x == fill) else None


@_rule(Reshape | Expand)
def _repeated_view(make: Make, y: Value, op: Op, x: Value) -> Value | None:
    if y.shape == x.shape:
        return x
    if type(x.op) is type(op):
        return make(op, *x.operands)
    return make(Reshape(y.shape), x) if isinstance(op, Expand) and x.numel == y.numel and not splat(x) else None


@_rule(Permute)
def _permute(make: Make, y: Value, op: Permute, x: Value) -> Value | None:
    if isinstance(x.op, Permute):
        return make(Permute(tuple(x.op.axes[axis] for axis in op.axes)), *x.operands)
    moved = [axis for axis in op.axes if x.shape[axis] != 1]
    return make(Reshape(y.shape), x) if moved == sorted(moved) else None


@_rule(Roll)
def _roll(make: Make, y: Value, op: Roll, x: Value) -> Value | None:
    return x if op.shift % x.shape[op.axis] == 0 else None


@_rule(Slice)
def _slice(make: Make, y: Value, op: Slice, x: Value) -> Value | None:
    if y.shape == x.shape and op.start == 0 and op.step == 1:
        return x
    if isinstance(x.op, Slice) and x.op.axis == op.axis:
        return make(Slice(op.axis, x.op.start + op.start * x.op.step, op.size, op.step * x.op.step), *x.operands)
    if isinstance(x.op, Concat) and x.op.axis == op.axis and op.step == 1:
        start: Dim = op.start
        for part in x.operands:
            if at_most(0, start) and at_most(start + op.size, part.shape[op.axis]):
                return make(Slice(op.axis, start, op.size), part)
            start -= part.shape[op.axis]
    return None


@_rule(Overlay)
def _covered(make: Make, y: Value, op: Overlay, base: Value, patch: Value) -> Value | None:
    if 0 in patch.shape:
        return base
    return patch if patch.shape == base.shape and set(op.starts) <= {0} and set(op.steps) <= {1} else None


@_rule(Pointwise)
def _expand_last(make: Make, y: Value, op: Op, *operands: Value) -> Value | None:
    """Computes before broadcasting, not after."""
    if isinstance(op, Copy) or not any(isinstance(x.op, Expand) for x in operands):
        return None
    return make(Expand(y.shape), make(op, *(x.operands[0] if isinstance(x.op, Expand) else x for x in operands)))


@_rule(Cast)
def _exact_cast(make: Make, y: Value, op: Cast, x: Value) -> Value | None:
    if x.dtype is y.dtype:
        return x
    if isinstance(x.op, Cast) and x.operands[0].dtype is y.dtype:
        wider = x.dtype.size > y.dtype.size and x.dtype.is_float == y.dtype.is_float
        return x.operands[0] if wider or y.dtype.numpy == np.bool_ else None
    return None


@_rule(Elementwise)
def _identity(make: Make, y: Value, op: Elementwise, *operands: Value) -> Value | None:
    numbers = [number(x) for x in operands]
    if op.primitive == "where" and numbers[0] is not None:
        return make(Expand(y.shape), operands[1 if numbers[0] else 2])
    neutral = {"mul": 1, "div": 1, "sub": 0, "add": None if y.dtype.is_float else 0}.get(op.primitive)
    if neutral is not None and str(numbers[1]) != "-0.0":
        if numbers[1] == neutral:
            return make(Expand(y.shape), operands[0])
        if numbers[0] == neutral and op.primitive in ("mul", "add"):
            return make(Expand(y.shape), operands[1])
    return None


@_rule(Check | Rescue)
def _never_fails(make: Make, y: Value, op: Op, condition: Value, *kept: Value) -> Value | None:
    return splat(condition) if number(condition) else None


@_rule(Attention)
def _attention_bias(make: Make, y: Value, op: Attention, *operands: Value) -> Value | None:
    """The bias broadcasts by itself, and zeros do nothing."""
    biases = [x.operands[0] if isinstance(x.op, Expand) else x for x in operands[3:] if op.fills or number(x) != 0]
    return None if tuple(biases) == operands[3:] else make(op, *operands[:3], *biases)
