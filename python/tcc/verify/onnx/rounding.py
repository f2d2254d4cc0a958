"""Rewrites a quantised model so that ONNX Runtime computes just what it means, and shows where it rounds."""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tcc.frontend.onnx.loading import all_nodes
from tcc.frontend.onnx.registry import MICROSOFT

# For each product, the place of its input's zero point, and the places of its weights and of their zero points.
_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (2, [(1, 3)])),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (2, [(3, 5)])),
    "MatMulIntegerToFloat": (4, [(1, 5)]),
    "QAttention": (6, [(1, 7)]),
    "DynamicQuantizeLSTM": (None, [(1, 9), (2, 11)]),
}
_LARGEST_SAFE_WEIGHT = 64


def with_plain_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy, or the very same model if there is nothing to change.

    The quantiser in a DynamicQuantizeMatMul becomes a node, and a MatMulNBits is asked for full accuracy. Weights
    become unsigned, since without VNNI its products of uint8 and int8 saturate.
    """
    if not (accuracy_levels(model) or any(map(_is_dynamic_product, model.graph.node)) or any(_saturating(model))):
        return model
    plain = deepcopy(model)
    for level in accuracy_levels(plain):
        level.i = 0
    for number, node in reversed(list(enumerate(plain.graph.node))):
        if _is_dynamic_product(node):
            x, w, *rest = list[str](node.input)
            codes, scale, zero = (f"{node.output[0]} ({part})" for part in ("codes", "scale", "zero point"))
            node.op_type, node.input[:] = "MatMulIntegerToFloat", [codes, w, scale, rest[0], zero, *rest[1:]]
            plain.graph.node.insert(number, helper.make_node("DynamicQuantizeLinear", [x], [codes, scale, zero]))
    for node, arrays in list(_saturating(plain)):
        for place, array in arrays.items():
            node.input.extend([""] * (place + 1 - len(node.input)))
            node.input[place] = name = f"{next(filter(None, node.output))} (unsigned operand {place})"
            plain.graph.initializer.append(numpy_helper.from_array(np.asarray(array.view(np.uint8) ^ 128), name))
    return plain


def accuracy_levels(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
    """Those that allow less than float32."""
    nodes = (node for node in all_nodes(model) if node.domain == MICROSOFT)
    return [a for node in nodes for a in node.attribute if a.name == "accuracy_level" and a.i > 1]


def _is_dynamic_product(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == (MICROSOFT, "DynamicQuantizeMatMul")


def _saturating(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, dict[int, np.ndarray]]]:
    """Each product of unsigned codes and large int8 weights, with the weights and zero points by their places."""
    signed = {x.name: x for x in model.graph.initializer if x.data_type == x.INT8}
    signed[""] = numpy_helper.from_array(np.array(0, np.int8))
    dynamic = {name for node in model.graph.node if node.op_type == "DynamicQuantizeLinear" for name in node.output}
    unsigned = dynamic | {x.name for x in model.graph.initializer if x.data_type == x.UINT8}
    for node in (node for node in model.graph.node if node.op_type in _PRODUCTS):
        (zero, pairs), names = _PRODUCTS[node.op_type], dict(enumerate(node.input))
        operands = {place: names.get(place, "") for pair in pairs for place in pair}
        if (zero is None or names.get(zero) in unsigned) and all(name in signed for name in operands.values()):
            arrays = {place: numpy_helper.to_array(signed[name]) for place, name in operands.items()}
            if any(np.abs(arrays[place], dtype=np.int16).max(initial=0) > _LARGEST_SAFE_WEIGHT for place, _ in pairs):
                yield node, arrays
