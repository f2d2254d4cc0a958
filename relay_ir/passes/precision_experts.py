"""Finds the layers of a mixture of experts: each row of the input meets the matrix of a stack that it chose."""

from __future__ import annotations

from typing import NamedTuple

from tcc.relay_ir.dtypes import FLOAT32
from tcc.relay_ir.graph import Cast, Elementwise, Node, Value
from tcc.relay_ir.ops.movement import Gather
from tcc.relay_ir.ops.reductions import Reduce
from tcc.relay_ir.ops.views import Reshape, reshape


class Experts(NamedTuple):
    """The sum along the last axis of `gather(weights, indices) * x`."""

    gather: Gather
    weights: Value  # [experts, columns, depth], perhaps with axes of 1 after the first
    indices: Value  # one for each row
    x: Value  # [rows, 1, depth]

    def chosen(self, stack: Value) -> Value:
        """Each row's part of a tensor whose leading axes are those of the weights."""
        rows = self.x.shape[0]
        picked = self.gather(stack, reshape(self.indices, (rows, *[1] * (stack.rank - 1))))
        return reshape(picked, (rows, *stack.shape[self.weights.rank - 2 :]))

    def multiply(self, weights: Value) -> Value:
        return Reduce("add", (2,))(self.chosen(weights).cast(self.x.dtype) * self.x)


def experts_of(node: Node) -> Experts | None:
    if node.op != Reduce("add", (2,)) or (product := node.operands[0]).op != Elementwise("mul") or product.rank != 3:
        return None
    rows, columns, depth = product.shape
    for picked, x in (product.operands, product.operands[::-1]):
        if picked.shape != product.shape or x.type != (FLOAT32, (rows, 1, depth)):
            continue
        while isinstance(picked.op, Reshape) or (isinstance(picked.op, Cast) and picked.dtype is FLOAT32):
            picked = picked.operands[0]
        if isinstance(picked.op, Gather) and picked.op.axes == (0,) and picked.rank > 2:
            weights, indices = picked.operands
            is_stack = weights.shape[1:] == (*[1] * (weights.rank - 3), columns, depth)
            if is_stack and indices.shape[-2:] == (1, 1):
                return Experts(picked.op, weights, indices, x)
    return None
