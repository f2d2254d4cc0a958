"""Reads an embedding table from a matmul's weights where those are its transpose, so that it is stored once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tcc.relay_ir.formulas import blocks
from tcc.relay_ir.graph import Constant, Graph, Node, Value
from tcc.relay_ir.ops.linear import Matmul
from tcc.relay_ir.ops.movement import Gather, Lookup
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.program import Entry


def is_table_lookup(node: Node) -> bool:
    """Whether it takes whole rows of a constant matrix."""
    if not (isinstance(node.op, Gather) and node.op.axes == (0,)):
        return False
    table, indices = node.operands
    return isinstance(table.op, Constant) and table.rank == 2 and indices.shape[1] == 1


def tie_tables(entries: Sequence[Entry]) -> list[Entry]:
    """The matmul may be in another entry. One in the same entry is preferred."""
    is_transpose = functools.cache(_is_transpose)

    def weights(graph: Graph) -> list[Value]:
        return [x for node in graph.nodes if isinstance(node.op, Matmul) for x in node.operands[1:]]

    def tied(graph: Graph) -> Graph:
        found = {}
        for node in filter(is_table_lookup, graph.nodes):
            table = node.operands[0]
            for w in (x for each in (graph, *(entry.graph for entry in entries)) for x in weights(each)):
                is_alike = isinstance(w.op, Constant) and w.type == (table.dtype, table.shape[::-1])
                if is_alike and is_transpose(table.op, w.op):
                    found[node] = w.op
                    break

        def rule(old: Node, new: Node) -> Value | None:
            return Lookup()(found[old](), new.operands[1]) if old in found else None

        return rewrite(graph, rule, lambda region: region) if found else graph

    return [replace(entry, graph=tied(entry.graph)) for entry in entries]


def _is_transpose(a: Constant, b: Constant) -> bool:
    pairs = zip(blocks(a.contents, 0), blocks(b.contents.transpose((1, 0)), 0), strict=True)
    return all(np.array_equal(x.view(f"u{x.itemsize}"), y.view(f"u{y.itemsize}")) for x, y in pairs)
