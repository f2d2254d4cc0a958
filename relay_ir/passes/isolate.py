"""Gives a value of its own to everything that must be written to a particular place.

Those places are the graph's outputs, the parts of a concatenation and the base of a scatter. Where the copies made
here fuse with what they copy, the producer writes straight to the place.
"""

from __future__ import annotations

from tcc.relay_ir.graph import Graph, Node, Value, located
from tcc.relay_ir.ops.control import While
from tcc.relay_ir.ops.movement import Concat, Copy, Scatter
from tcc.relay_ir.passes.rewrite import rewrite


def written_in_place(node: Node) -> tuple[Value, ...]:
    """The operands that start out in the memory of the node's results."""
    if isinstance(node.op, Concat):
        return node.operands
    return node.operands[: len(node.types)] if isinstance(node.op, Scatter | While) else ()


def isolate(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> list[Value] | None:
        copies = [Copy()(x) for x in written_in_place(node)]
        return node.op.results(*copies, *node.operands[len(copies) :]) if copies else None

    graph = rewrite(graph, rule, isolate)
    outputs: dict[Value, None] = {}
    for value in graph.outputs:
        with located(value.node.location):
            outputs[Copy()(value) if value in outputs or not value.operands else value] = None
    return graph.with_outputs(list(outputs))
