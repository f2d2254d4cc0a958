"""Computes only the rows that a slice keeps, as far back as each row depends on no other.

A decoder reads only its last token's logits, and many classifiers only their first token's, so most of the last layer
is needed for one row alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tcc.relay_ir.graph import Bitcast, Cast, Elementwise, Graph, Node, Value, located
from tcc.relay_ir.ops.grouped import GroupedMatmul
from tcc.relay_ir.ops.linear import Anchor, Matmul
from tcc.relay_ir.ops.reductions import Reduce
from tcc.relay_ir.ops.views import Reshape, Slice, reshape
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.symbolic import product


def slice_early(graph: Graph) -> Graph:
    cones = {end: cone for end, cone in _cones(graph).items() if any(isinstance(x.op, Anchor) for x in cone)}
    renewed = {x: x for x in graph.inputs}

    def rule(old: Node, new: Node) -> Sequence[Value]:
        results = [_sliced(old, cones[old], renewed)] if old in cones else new.results
        renewed.update(zip(old.results, results, strict=True))
        return results

    return rewrite(graph, rule, lambda region: region) if cones else graph


def _cones(graph: Graph) -> dict[Node, list[Node]]:
    """For each slice of one row, the nodes that work row by row and serve nothing else, the last first."""
    readers: dict[Value, set[Node | None]] = defaultdict(set)  # the slices for which it is read, or None if whole
    for x in (*graph.outputs, *graph.measures, *graph.checks):
        readers[x].add(None)
    cones: dict[Node, list[Node]] = defaultdict(list)
    for node in reversed(graph.nodes):
        ends, by_rows = {end for y in node.results for end in readers[y]}, _by_rows(node)
        end = ends.pop() if len(ends) == 1 else None
        if isinstance(node.op, Slice) and node.op.size == 1 and node.op.axis < node.operands[0].rank - 1:
            end, by_rows = node, [True]
        elif end and by_rows:
            cones[end].append(node)
        for number, x in enumerate(node.operands):
            readers[x].add(end if by_rows and by_rows[number] else None)
    return cones


def _by_rows(node: Node) -> list[bool] | None:
    """If each row of the result comes from that row of some operands, and from all of the others: which are which."""
    op, operands = node.op, node.operands
    if isinstance(op, Matmul | GroupedMatmul):
        return [number == 0 for number in range(len(operands))] if operands[0].rank == 2 else None
    if isinstance(op, Reshape):
        return [True] if op.shape[-1:] == operands[0].shape[-1:] and min(len(op.shape), operands[0].rank) > 1 else None
    if isinstance(op, Reduce):
        return [True] if op.axes == (operands[0].rank - 1,) else None
    if not isinstance(op, Elementwise | Cast | Bitcast):
        return None
    by_rows = [x.shape[:-1] == Value(node).shape[:-1] for x in operands]
    return by_rows if all(own or product(x.shape[:-1]) == 1 for own, x in zip(by_rows, operands, strict=True)) else None


def _sliced(end: Node, cone: list[Node], renewed: Mapping[Value, Value]) -> Value:
    """The cone is made again, of matrices that hold the kept rows."""
    (source,), result, kept = end.operands, Value(end), dict[Value, Value]()

    def rows_of(x: Value) -> Value:
        if x not in kept:
            rows = end.op(reshape(renewed[x], (*source.shape[:-1], x.shape[-1])))
            kept[x] = reshape(rows, (product(result.shape[:-1]), x.shape[-1]))
        return kept[x]

    for node in reversed(cone):
        op = Reduce(node.op.combine, (1,)) if isinstance(node.op, Reduce) else node.op
        with located(node.location):
            pairs = zip(node.operands, _by_rows(node) or (), strict=True)
            operands = [rows_of(x) if by_rows else renewed[x] for x, by_rows in pairs]
            if not isinstance(op, Anchor):
                operands = [reshape(x, x.shape[-2:]) for x in operands]
            kept[Value(node)] = operands[0] if isinstance(op, Reshape) else op(*operands)
    return reshape(rows_of(source), result.shape)
