"""Chooses the order in memory of each tensor's axes: anchors say what suits them, and the rest follow their operands.

Views have no memory, so what passes through them is strides, worked out at the example's sizes.
"""

from __future__ import annotations

from collections.abc import Sequence

from tcc.relay_ir.graph import Constant, Graph, Input, Value
from tcc.relay_ir.indexing import dense_strides
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.ops.movement import Copy, Gather, Overlay
from tcc.relay_ir.ops.views import Expand, View
from tcc.relay_ir.symbolic import Dim, typical

Strides = tuple[int, ...]


class Layouts:
    def __init__(self, graph: Graph) -> None:
        self._strides: dict[Value, Strides] = {}
        for node in graph.nodes:
            for value in node.results:
                self._strides[value] = self._propose(value)

    def strides(self, value: Value) -> Strides:
        return self._strides[value]

    def order(self, value: Value) -> tuple[int, ...]:
        """The axes from the outermost to the innermost."""
        return _order(value.shape, self._strides[value], value.rank)

    def _propose(self, value: Value) -> Strides:
        op = value.op
        if isinstance(op, Input):
            return tuple(map(typical, op.strides))
        if isinstance(op, View) and not isinstance(op, Expand):
            return self._through(op, value)
        if isinstance(op, Anchor):
            order = op.order(value.rank)
        elif isinstance(op, Copy | Constant) and op.order is not None:
            order = op.order
        else:
            order = self._follow(value)
        return tuple(map(typical, dense_strides([max(2, typical(n)) if n != 1 else 1 for n in value.shape], order)))

    def _through(self, op: View, value: Value) -> Strides:
        (x,) = value.operands

        def offset(moved: int) -> int:
            source = op.source(tuple(int(axis == moved) for axis in range(value.rank)), x.shape)
            return sum(typical(i) * stride for i, stride in zip(source, self._strides[x], strict=True))

        start = offset(-1)
        return tuple(0 if size == 1 else offset(axis) - start for axis, size in enumerate(value.shape))

    def _follow(self, value: Value) -> tuple[int, ...]:
        """The order of the largest operand, and among equals, of the one computed last."""
        operands = value.operands[-1:] if isinstance(value.op, Overlay) and value.operands[1].rank else value.operands
        if isinstance(value.op, Gather):
            operands = operands[:1]
        leaders = [x for x in operands if x.rank <= value.rank and not isinstance(x.op, Constant)]
        if not leaders or value.op.regions:
            return tuple(range(value.rank))
        leader = max(leaders, key=lambda x: (sum(n != 1 for n in x.shape), x.typical_numel, x.node.serial))
        return _order(leader.shape, self._strides[leader], value.rank)


def _order(shape: Sequence[Dim], strides: Strides, rank: int) -> tuple[int, ...]:
    """An axis that has no stride of its own goes just inside the one before it."""
    steps = dict(enumerate((0 if n == 1 else abs(s) for n, s in zip(shape, strides, strict=True)), rank - len(shape)))
    order = sorted((axis for axis, step in steps.items() if step), key=lambda axis: -steps[axis])
    for axis in range(rank):
        if axis not in order:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return tuple(order)
