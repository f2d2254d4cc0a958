"""Folds batch norm, and any other constant scale of a layer's output channels, into its weights and bias."""

from __future__ import annotations

import numpy as np

from tcc.relay_ir.dtypes import FLOAT32, FLOAT64
from tcc.relay_ir.graph import Constant, Elementwise, Graph, Node, Value, located
from tcc.relay_ir.ops.linear import Conv, Matmul
from tcc.relay_ir.ops.views import Reshape, along, reshape
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.passes.simplify import number

# Beyond this, scaled weights might overflow or lose precision where the scaled result would not.
_LARGEST_SCALE = 1e6


def fold_scales(graph: Graph) -> Graph:
    # Values that are a layer's output and have one user, as (the layer, the bias added to it).
    layers: dict[Value, tuple[Value, Value | None]] = {}

    def rule(old: Node, new: Node) -> Value | None:
        found = _as_layer(Value(new), layers) if new.types else None
        if found is None:
            return None
        layer, bias = found
        result = reshape(layer, new.types[0].shape)
        result = result if bias is None else result + bias
        if len(graph.users[Value(old)]) == 1:
            layers[result] = found
        return result

    return rewrite(graph, rule, fold_scales)


def _as_layer(y: Value, layers: dict[Value, tuple[Value, Value | None]]) -> tuple[Value, Value | None] | None:
    """`y` as a matmul or convolution with constant weights, and a constant bias."""
    if isinstance(y.op, Matmul | Conv):
        weight = y.operands[1]
        return (y, None) if isinstance(weight.op, Constant) and weight.dtype in (FLOAT32, FLOAT64) else None
    if isinstance(y.op, Reshape) and y.operands[0] in layers:
        layer, bias = layers[y.operands[0]]
        return (layer, bias) if isinstance(layer.op, Matmul) and y.shape[-1:] == layer.shape[-1:] else None
    if not isinstance(y.op, Elementwise) or y.op.primitive not in ("add", "mul"):
        return None
    x, other = y.operands if y.operands[0] in layers else y.operands[::-1]
    if x not in layers or x.shape != y.shape:
        return None
    layer, bias = layers[x]
    inner_axes = layer.rank - 2 if isinstance(layer.op, Conv) else 0
    per_channel = other.numel == 1 or (other.rank > inner_axes and other.shape[-1 - inner_axes] == other.numel)
    values = other.op.array if isinstance(other.op, Constant) else number(other)
    if not per_channel or values is None:
        return None
    other = reshape(other, (other.numel, *[1] * inner_axes))
    if y.op.primitive == "add":
        return layer, other if bias is None else bias + other
    if not ((np.abs(values) < _LARGEST_SCALE) & ((np.abs(values) > _LARGEST_SCALE**-2) | np.equal(values, 0))).all():
        return None
    data, weight = layer.operands
    scale = along(other, 0, weight.rank) if isinstance(layer.op, Conv) else other
    with located(layer.node.location):
        scaled = layer.op(data, weight * scale)
    return scaled, bias and bias * other
