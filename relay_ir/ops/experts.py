"""Weights that an index picks from a constant stack, as in a mixture of experts.

Whatever is done to a weight ahead of time is done to the whole stack, and the same index then picks from the result.
"""

from __future__ import annotations

from collections.abc import Callable

from tcc.relay_ir.graph import Cast, Constant, Node, Value
from tcc.relay_ir.ops.movement import Gather
from tcc.relay_ir.ops.views import Permute, Reshape, along, reshape, transpose

Pick = Callable[[Value], Value]


def picks_matrices(node: Node) -> bool:
    """Whether it takes whole matrices of a constant, which are then as easily read where they lie."""
    if not (isinstance(node.op, Gather) and node.op.axes == (0,)):
        return False
    stack, indices = node.operands
    return isinstance(stack.op, Constant) and stack.rank > 2 and stack.shape[0] != 1 and indices.shape[-2:] == (1, 1)


def unpick(w: Value) -> tuple[Value, Pick]:
    """The stack, and what picks the same from anything that is made of it. Any other weight stands for itself."""
    gather = w.operands[0] if isinstance(w.op, Cast) else w
    if not (picks_matrices(gather.node) and gather.rank == 3):
        return w, lambda made: made
    stack, indices = gather.operands
    return stack.cast(w.dtype), lambda made: gather.op(made, along(indices, 0, made.rank))


def as_picked(w: Value) -> Value | None:
    """A matmul's right operand in the form that `unpick` knows, if it is one of the ways to spell that."""
    is_turned = w.op == Permute((0, 2, 1))
    matrices = w.operands[0] if is_turned else w
    gather = matrices.operands[0] if isinstance(matrices.op, Reshape) else matrices
    if gather == w or w.rank != 3 or not picks_matrices(gather.node) or gather.shape[-2:] != matrices.shape[1:]:
        return None
    stack, indices = gather.operands
    if set(stack.shape[1:-2]) - {1}:
        return None
    stack = reshape(stack, (stack.shape[0], *stack.shape[-2:]))
    return gather.op(transpose(stack) if is_turned else stack, along(indices, 0, 3))
