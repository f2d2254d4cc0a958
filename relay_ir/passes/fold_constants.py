"""Evaluates at compile time what depends on no input."""

from __future__ import annotations

import numpy as np

from tcc.relay_ir.graph import Constant, Graph, Input, Node, Scalar, Value, as_value, constant
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.ops.checks import Check, Exit
from tcc.relay_ir.ops.measures import symbols_of
from tcc.relay_ir.ops.movement import Copy
from tcc.relay_ir.ops.views import Expand, View, expand
from tcc.relay_ir.passes.rewrite import rewrite

# A result may be this much larger than the weights that it comes from, or else this small.
_GROWTH = 1.5
_SMALL_BYTES = 1 << 20
_SPLAT_ELEMENTS = 1 << 16


def fold_constants(graph: Graph) -> Graph:
    """Only the values that the rest of the graph reads are kept. A `Copy` is always folded: that packs weights."""
    source_bytes: dict[Node, int] = {}  # for each node that depends on no input
    for node in graph.nodes:
        if all(x.node in source_bytes for x in node.operands) and _is_static(node):
            own = node.op.array.nbytes if isinstance(node.op, Constant) else 0
            source_bytes[node] = max([own, *(source_bytes[x.node] for x in node.operands)])

    folded: dict[Value, None] = {}
    read = {*graph.outputs, *graph.measures, *graph.checks}
    for node in reversed(graph.nodes):
        results = [value for value in node.results if value in read]
        if node in source_bytes and all(_is_worth_folding(value, source_bytes[node]) for value in results):
            folded |= dict.fromkeys(results)
        elif results:
            read.update(node.operands)
    arrays = dict(zip(folded, interpret(Graph((), tuple(folded)), []), strict=True))

    def rule(old: Node, new: Node) -> list[Value]:
        return [_literal(arrays[x], y) if x in arrays else y for x, y in zip(old.results, new.results, strict=True)]

    return rewrite(graph, rule, fold_constants)


def _is_static(node: Node) -> bool:
    return not (isinstance(node.op, Input | Check | Exit) or node.op.regions or symbols_of(node))


def _is_worth_folding(value: Value, source_bytes: int) -> bool:
    if isinstance(value.op, Scalar | Expand):
        return False
    if isinstance(value.op, Copy):
        return True
    growth = 1 if isinstance(value.op, View) else _GROWTH
    return value.typical_numel * value.dtype.size <= max(growth * source_bytes, _SMALL_BYTES)


def _literal(array: np.ndarray, like: Value) -> Value:
    if isinstance(like.op, Copy):
        return Constant(array, like.op.order)()
    if 0 < array.size <= _SPLAT_ELEMENTS and not (isinstance(like.op, Constant) and like.op.order):
        bits = array.view(f"u{array.itemsize}")
        if (bits == bits.flat[0]).all():
            return expand(as_value(array.flat[0].item(), like.dtype), like.shape)
    return like if isinstance(like.op, Constant) else constant(array)
