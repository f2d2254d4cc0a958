"""Moves the conditions on sizes that depend on data into generated code, since no call can check them first."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tcc.relay_ir.graph import Graph, Node, Value
from tcc.relay_ir.ops.measures import Measure, Measured, defined_in, measured, needed_measures
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.program import Condition, Entry
from tcc.relay_ir.terms import Term, nonnegative


def demand_conditions(entry: Entry) -> Entry:
    """A front end's last step. It also gives the graph the measures that its nodes need."""
    graph, signature = entry.graph, entry.signature
    graph = replace(graph, measures=needed_measures([*graph.outputs, *graph.measures, *graph.checks]))
    defined = set(defined_in(graph))
    demands: dict[Measured, list[Term]] = defaultdict(list)
    for condition in signature.conditions:
        if (symbols := measured(condition.dim)) and defined.issuperset(symbols):
            demands[symbols[-1]].append(_as_term(condition))

    def rule(_: Node, node: Node) -> Value | None:
        if isinstance(node.op, Measure):
            return Measure(node.op.symbol, tuple(demands[node.op.symbol]))(*node.operands)
        return None

    def attach(graph: Graph) -> Graph:
        return rewrite(graph, rule, attach)

    conditions = tuple(condition for condition in signature.conditions if not measured(condition.dim))
    return replace(
        entry, graph=attach(graph) if demands else graph, signature=replace(signature, conditions=conditions)
    )


def _as_term(condition: Condition) -> Term:
    if condition.relation == ">=":
        return nonnegative(condition.dim)
    is_zero = nonnegative(condition.dim) & nonnegative(-condition.dim)
    return is_zero if condition.relation == "==" else ~is_zero
