"""Does long reductions in two stages, so that threads can share them and rounding errors stay small."""

from __future__ import annotations

from tcc.relay_ir.dtypes import FLOAT64
from tcc.relay_ir.graph import Graph, Node, Value
from tcc.relay_ir.ops.reductions import PartialReduce, Reduce, count, fold
from tcc.relay_ir.passes.layout import Layouts
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.symbolic import typical

_LONGEST = 1 << 14
_PIECE = 1 << 12


def split_reductions(graph: Graph) -> Graph:
    if not any(_is_long(node) or node.op.regions for node in graph.nodes):
        return graph
    layouts = Layouts(graph)

    def rule(old: Node, new: Node) -> Value | None:
        if not (_is_long(new) and isinstance(new.op, Reduce)):
            return None
        (x,) = new.operands
        axes = [axis for axis in layouts.order(old.operands[0]) if axis in new.op.axes]
        while typical(count(x, axes[1:])) >= _PIECE:
            del axes[0]
        piece = max(1, _PIECE // typical(count(x, axes[1:])))
        # Pieces do not help a product, whose relative errors add up in any order.
        wide = x.cast(FLOAT64) if new.op.combine == "mul" and x.dtype.is_float else x
        pieces = PartialReduce(new.op.combine, tuple(axes), piece)(wide)
        return fold(new.op.combine, pieces, new.op.axes).cast(x.dtype)

    return rewrite(graph, rule, split_reductions)


def _is_long(node: Node) -> bool:
    return isinstance(node.op, Reduce) and typical(count(node.operands[0], node.op.axes)) > _LONGEST
