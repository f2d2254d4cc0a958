"""Finds the quantisers in an ONNX graph, and runs it on from tcc's codes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tcc.frontend.onnx.registry import MICROSOFT
from tcc.verify.onnx.engines import engine_for
from tcc.verify.onnx.graphs import describe_input, output_names, with_outputs
from tcc.verify.quantizers import Codes

_DYNAMIC = "DynamicQuantizeLinear"
# The operand that is moved within its tolerance. A product of integers is exact, up to its division by the scale.
_MOVED = {"QuantizeLinear": 0, _DYNAMIC: 0, "Round": 0, "QLinearMatMul": 6, "QLinearConv": 6}
_MOVED |= {"QLinearAdd": 6, "QLinearMul": 6, "QGemm": 7, "QLinearWhere": 7, "QLinearConcat": 0}
_MOVED |= {f"QLinear{name}": 3 for name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")}


def code_names(model: onnx.ModelProto) -> list[str]:
    """The values that come from rounding."""
    return [name for node in _quantizers(model) for name in _rounded(node)]


def follow(model: onnx.ModelProto, calls: Sequence[Mapping[str, Any]], codes: Codes) -> Iterator[list[Any]]:
    """The model's outputs in each call, when tcc's codes are fed in for its quantisers' own."""
    names, outputs, nodes = code_names(model), output_names(model), _quantizers(model)
    scales = [node.output[1] for node in nodes if node.op_type == _DYNAMIC]
    shown = list(dict.fromkeys([*outputs, *scales, *(name for node in nodes for name in node.input if name)]))
    opened = with_outputs(model, shown)
    for node in _quantizers(opened):
        node.output[:] = [f"{name} (unused)" if name in names else name for name in node.output]
    opened.graph.input.extend(map(describe_input, names, codes.calls[0]))
    feeds = [{**inputs, **dict(zip(names, each, strict=True))} for inputs, each in zip(calls, codes.calls, strict=True)]
    run = engine_for(opened, feeds[0])[1]
    for call, feed in enumerate(feeds):
        values = feed | dict(zip(shown, run(feed), strict=True))
        for node in nodes:
            for name, x, quantize, is_exact in _steps(model, node, values, node.input[0] in calls[call]):
                codes.check(call, names.index(name), f"'{name}'", np.asarray(x), quantize, is_exact)
        yield [values[name] for name in outputs]


def _quantizers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    known = (node for node in model.graph.node if node.op_type in _MOVED and node.domain in ("", "ai.onnx", MICROSOFT))
    return [node for node in known if any(node.input[_MOVED[node.op_type] :][:1])]  # a QGemm may give floats


def _rounded(node: onnx.NodeProto) -> list[str]:
    """The codes, and a zero point that is computed."""
    return [name for name in node.output[::2] if name]


def _steps(
    model: onnx.ModelProto, node: onnx.NodeProto, values: dict[str, Any], reads_input: bool
) -> Iterator[tuple[str, Any, Callable[..., np.ndarray], bool]]:
    """For each of a node's roundings: its name, its operand, its function, and whether that operand is exact."""
    x = values[node.input[place := _MOVED[node.op_type]]]
    if node.op_type != _DYNAMIC:
        yield node.output[0], x, partial(_run_alone, model, node, values), reads_input and not place
        return
    codes, scale, zero = node.output
    yield zero, x.min(initial=0), lambda low: _saturate(np.rint(-low / values[scale])), False
    yield codes, x, lambda x: _saturate(np.rint(x / values[scale]) + values[zero]), reads_input


def _saturate(steps: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(np.nan_to_num(steps), 0, 255), np.uint8)


def _run_alone(model: onnx.ModelProto, node: onnx.NodeProto, values: dict[str, Any], moved: np.ndarray) -> np.ndarray:
    alone = onnx.NodeProto()
    alone.CopyFrom(node)
    # Several operands may be one tensor, and only one is to move.
    alone.input[:] = [name and f"operand {number}" for number, name in enumerate(node.input)]
    alone.output[:] = ["codes"]
    feed = {own: np.asarray(values[name]) for own, name in zip(alone.input, node.input, strict=True) if name}
    feed[alone.input[_MOVED[node.op_type]]] = moved
    inputs = [describe_input(name, x) for name, x in feed.items()]
    graph = helper.make_graph([alone], "quantiser", inputs, [onnx.ValueInfoProto(name="codes")])
    single = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return np.asarray(engine_for(single, feed, threads=1)[1](feed)[0])
