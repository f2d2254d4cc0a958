"""Gives a value of its own to everything that must be written to a particular place.

Those places are the graph's outputs, the parts of a concatenation, the base of a scatter and the two halves of a
patch. Where the copies made here fuse with what they copy, the producer writes straight to the place.
"""

from __future__ import annotations

from collections.abc import Iterator

from tcc.relay_ir.graph import Graph, Input, Node, Value, located
from tcc.relay_ir.ops.control import Box, Unbox, While
from tcc.relay_ir.ops.movement import Concat, Copy, Overlay, Patch, Scatter
from tcc.relay_ir.ops.views import Bijection
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.symbolic import typical

_DEEPEST_EDIT = 64


def written_in_place(node: Node) -> tuple[Value, ...]:
    """The operands that start out in the memory of the node's results."""
    if isinstance(node.op, Concat | Patch):
        return node.operands
    return node.operands[: len(node.types)] if isinstance(node.op, Scatter | While) else ()


def isolate(graph: Graph) -> Graph:
    patches = {node for output in graph.outputs for node in _edits_of_input(output) if _lies_inside(node)}

    def rule(old: Node, node: Node) -> Value | list[Value] | None:
        if old in patches:
            return _patched(Value(node))
        copies = [*map(_own, written_in_place(node))]
        return node.op.results(*copies, *node.operands[len(copies) :]) if copies else None

    graph = rewrite(graph, rule, isolate)
    outputs: dict[Value, None] = {}
    for value in graph.outputs:
        with located(value.node.location):
            has_place = value in outputs or not value.operands or isinstance(value.op, Box | Unbox)
            outputs[_own(value) if has_place else value] = None
    return graph.with_outputs(list(outputs))


def _own(x: Value) -> Value:
    return x.op(Copy()(*x.operands)) if isinstance(x.op, Box) else Copy()(x)


def _edits_of_input(value: Value) -> Iterator[Node]:
    """The nodes that lead to a value, if it is an input with some elements changed."""
    chain = []
    while isinstance(value.op, Overlay | Scatter | While | Bijection):
        chain.append(value.node)
        value = value.operands[value.number]
    yield from chain if isinstance(value.op, Input) else ()


def _lies_inside(node: Node) -> bool:
    """Whether it is an overlay that cuts nothing off. The checks on sizes keep that true beyond the example."""
    if not isinstance(node.op, Overlay):
        return False
    axes = zip(node.op.starts, node.op.steps, *(x.shape for x in node.operands), strict=True)
    return all(typical(at) >= 0 and typical(at + (n - 1) * step) < typical(size) for at, step, size, n in axes)


def _patched(value: Value, depth: int = 0) -> Value:
    """The value made again, with each base copied before all that is written over it.

    `x[i, j] = y` is an edit of `x[i]` within an edit of `x`, and both can then be made in the memory of `x`.
    """
    op, operands = value.op, value.operands
    if depth > _DEEPEST_EDIT:
        return value
    if isinstance(op, Bijection):
        return op(_patched(operands[0], depth + 1))
    if isinstance(op, Scatter):
        return op(Copy()(*operands[0].operands), *operands[1:])
    if isinstance(op, Overlay) and not isinstance(op, Patch) and _lies_inside(value.node):
        base = Copy()(operands[0])
        return Patch(op.starts, op.steps)(base, Copy()(_patched(operands[1], depth + 1)))
    return value
