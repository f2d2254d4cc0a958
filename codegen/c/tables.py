"""Reads an embedding table from the panels of the matmul whose weights it is."""

from __future__ import annotations

from dataclasses import dataclass

from tcc.relay_ir.dtypes import INT8, INT32, UINT8
from tcc.relay_ir.graph import Cast, Graph, Node, Op, Operand, TensorType, Value, placeholder
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.ops.linear import Matmul
from tcc.relay_ir.symbolic import Dim
from tcc.relay_ir.terms import Term, checked_index, with_checks

_ROWS = 96  # for which a matmul in another entry is expected to have its tile chosen


@dataclass(frozen=True)
class PanelLookup(Op):
    """A `Lookup` in a matrix of [depth, columns], packed in panels so wide, with so many steps side by side."""

    depth: Dim
    columns: Dim
    width: int
    group: int

    def infer(self, panels: TensorType, indices: TensorType) -> TensorType:
        return TensorType(panels.dtype, (indices.shape[0], self.depth))

    def element(self, index: Index, panels: Operand, indices: Operand) -> Term:
        n, k = checked_index(indices[index[0], 0], self.columns), index[1]
        return with_checks(panels[n // self.width, k // self.group, n % self.width * self.group + k % self.group], [n])


def matmul_by(graph: Graph, matrix: Value) -> Node:
    """The graph's own, or else one like that which another entry has."""
    for node in graph.nodes:
        if isinstance(node.op, Matmul):
            w = node.operands[1]
            if (w.operands[0] if isinstance(w.op, Cast) else w).op is matrix.op:
                return node
    if matrix.dtype is INT8:
        return Matmul()(placeholder("rows", UINT8, (_ROWS, matrix.shape[0])).cast(INT32), matrix.cast(INT32)).node
    return Matmul()(placeholder("rows", matrix.dtype, (_ROWS, matrix.shape[0])), matrix).node
