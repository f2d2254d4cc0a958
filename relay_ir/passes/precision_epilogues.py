"""Shortens the arithmetic between lowered layers, which can take longer than their products."""

from __future__ import annotations

import functools
from collections.abc import Container

from tcc.relay_ir.dtypes import FLOAT32
from tcc.relay_ir.graph import Elementwise, Graph, Node, Value, as_value
from tcc.relay_ir.ops.pointwise import clamp
from tcc.relay_ir.ops.views import Reshape, View, reshape
from tcc.relay_ir.passes.simplify import number

# erf(x) / x in powers of x², highest first: a minimax fit up to 2.7, beyond which the product only grows.
_ERF = (6.4768691e-06, -0.00020227659, 0.0027185296, -0.020971246, 0.1052073, -0.37161321, 1.1275949)
_LONGEST_CHAIN = 8  # of products and views, from a GELU's erf to the layer after it


def shortened(graph: Graph, old: Node, new: Node, scaled: Container[Node], rounding: Container[Node]) -> Value | None:
    """A quicker form of a sum. The results of the `scaled` nodes have become products of integers and a scale, and the
    `rounding` layers keep at most 8 bits of their inputs."""
    if new.op != Elementwise("add") or new.types[0].dtype is not FLOAT32:
        return None
    for before, x, other in zip(old.operands, new.operands, new.operands[::-1], strict=True):
        if x.op == Elementwise("erf") and number(other) == 1 and _is_only_rounded(graph, Value(old), rounding):
            return _one_plus_erf(*x.operands)
        source = before.operands[0] if isinstance(before.op, Reshape) else before
        if source.node in scaled and len(graph.users[source]) == 1 == len(graph.users[before]):
            return add_to_product(x, other)
        if before.node in scaled and x.op == Elementwise("mul") and not x.operands[1].rank:  # codes are read anyway
            return add_to_product(x, other)
    return None


def add_to_product(x: Value, addend: Value) -> Value:
    """`x + addend`, as one operation if `x` is a product, or a reshaped one whose factor goes by the last axis."""
    if x.op == Elementwise("mul"):
        return Value.apply("fma", *x.operands, addend)
    if isinstance(x.op, Reshape) and (y := x.operands[0]).op == Elementwise("mul"):
        steps, scales = y.operands
        if steps.shape == y.shape and y.shape[-1:] == x.shape[-1:] == scales.shape[-1:] == (scales.numel,):
            return Value.apply("fma", x.op(steps), reshape(scales, x.shape[-1:]), addend)
    return x + addend


def _is_only_rounded(graph: Graph, x: Value, rounding: Container[Node], depth: int = _LONGEST_CHAIN) -> bool:
    def rounds(user: Node) -> bool:
        if user in rounding:
            return True
        passes_on = isinstance(user.op, View) or user.op == Elementwise("mul")
        return passes_on and depth > 0 and _is_only_rounded(graph, Value(user), rounding, depth - 1)

    return all(user and rounds(user) for user in graph.users[x])


def _one_plus_erf(x: Value) -> Value:
    """Within 1.4e-4, which is a fiftieth of the step between bfloat16s above 1, and exact at both ends."""
    square, first = x * x, as_value(_ERF[0], FLOAT32)
    ratio = functools.reduce(lambda total, factor: Value.apply("fma", total, square, factor), _ERF[1:], first)
    return clamp(Value.apply("fma", ratio, x, 1), 0, 2)
