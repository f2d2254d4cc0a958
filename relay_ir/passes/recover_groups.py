"""Gives the 4-bit kernels a matrix that the model itself dequantises, with a scale for each group along the sum."""

from __future__ import annotations

import numpy as np

from tcc.relay_ir.dtypes import FLOAT32
from tcc.relay_ir.graph import Cast, Elementwise, Graph, Input, Node, Value
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.ops.grouped import LARGEST_CODE, Grouped
from tcc.relay_ir.ops.linear import Matmul
from tcc.relay_ir.ops.measures import symbols_of
from tcc.relay_ir.ops.views import View, expand, transpose
from tcc.relay_ir.passes.rewrite import rewrite

_GROUPS = (256, 128, 64, 32, 16)
_USUAL_ZERO = 8


def recover_groups(graph: Graph) -> Graph:
    """It must run before constants are folded, which would dequantise the weights."""

    def rule(old: Node, new: Node) -> Value | None:
        if not isinstance(new.op, Matmul) or new.operands[1].rank != 2 or not (factors := _factors(new.operands[1])):
            return None
        parts = Graph((), tuple(map(transpose, factors)))
        if 0 in factors[0].shape or any(isinstance(node.op, Input) or symbols_of(node) for node in parts.nodes):
            return None
        matrix = _grouped(*map(np.asarray, interpret(parts, [])))
        return matrix and matrix.multiply(new.operands[0], rounds=False)

    return rewrite(graph, rule, recover_groups) if any(_is_dequantized(Value(node)) for node in graph.nodes) else graph


def _factors(x: Value) -> tuple[Value, Value] | None:
    """A float32 tensor as integers and their scales, both of its shape."""
    views: list[View] = []
    while isinstance(x.op, View):
        views.append(x.op)
        x = x.operands[0]
    if not _is_dequantized(x):
        return None
    steps, scales = x.operands[0].operands[0], expand(x.operands[1], x.shape)
    for view in reversed(views):
        steps, scales = view(steps), view(scales)
    return steps, scales


def _is_dequantized(x: Value) -> bool:
    if x.dtype is not FLOAT32 or x.op != Elementwise("mul"):
        return False
    steps, scales = x.operands
    is_integer = isinstance(steps.op, Cast) and steps.operands[0].dtype.is_integer
    return is_integer and steps.shape == x.shape and scales.numel != 1


def _grouped(steps: np.ndarray, scales: np.ndarray) -> Grouped | None:
    """From [columns, depth], by the largest groups that have one scale and span no more than 4 bits."""
    depth = steps.shape[1]
    for group in (size for size in _GROUPS if size <= depth):
        starts, owner = np.arange(0, depth, group), np.arange(depth) // group
        low, high = (extreme.reduceat(steps, starts, 1).astype(np.float64) for extreme in (np.minimum, np.maximum))
        if (high - low <= LARGEST_CODE).all() and np.array_equal(scales[:, starts][:, owner], scales):
            zeros = np.clip(_USUAL_ZERO, -low, LARGEST_CODE - high)
            return Grouped.pack((steps + zeros[:, owner]).astype(np.uint8), scales[:, starts], zeros, group)
    return None
