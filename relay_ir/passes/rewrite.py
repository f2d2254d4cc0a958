"""The driver that passes share: rebuilds a graph node by node."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tcc.relay_ir.graph import Graph, Input, Node, Scalar, Value, located

Rule = Callable[[Node, Node], Value | Sequence[Value] | None]
"""Given a node as it was, and its copy over the rewritten operands, says what replaces it. None keeps the copy."""


def rewrite(graph: Graph, rule: Rule, inner: Callable[[Graph], Graph]) -> Graph:
    """Applies the rule to each node in order, which the new graph keeps. `inner` is the pass to run on regions."""
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        if isinstance(node.op, Input):
            new[Value(node)] = Value(node)
            continue
        op = node.op.with_regions(*map(inner, node.op.regions))
        copy = Node(op, tuple(new[operand] for operand in node.operands), node.types, node.location)
        with located(node.location):
            result = rule(node, copy)
        results = copy.results if result is None else [result] if isinstance(result, Value) else result
        new.update(zip(node.results, results, strict=True))
    checks = tuple(dict.fromkeys(new[x] for x in graph.checks if not isinstance(new[x].op, Scalar)))
    return Graph(graph.inputs, tuple(new[x] for x in graph.outputs), tuple(new[x] for x in graph.measures), checks)
