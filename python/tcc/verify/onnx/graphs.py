"""Variants of an ONNX model that show more of a run: with other outputs, cut short, or in float64."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tcc.frontend.onnx.loading import subgraphs


def with_outputs(model: onnx.ModelProto, names: Iterable[str], nodes: int | None = None) -> onnx.ModelProto:
    """A copy that returns these values, and that may keep only its first nodes."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    if nodes is not None:
        del copy.graph.node[nodes:]
    return copy


def output_names(model: onnx.ModelProto) -> list[str]:
    return [x.name for x in model.graph.output]


def describe_input(name: str, x: np.ndarray) -> onnx.ValueInfoProto:
    """Of any shape."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)


def table_sizes(model: onnx.ModelProto) -> dict[str, int]:
    """For each value that indexes constant tables, the rows of the shortest."""
    shapes, sizes = {x.name: x.dims for x in model.graph.initializer}, dict[str, int]()
    for node in model.graph.node:
        if node.op_type in ("Gather", "GatherBlockQuantized") and node.input[0] in shapes:
            rows = shapes[node.input[0]][next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)]
            sizes[node.input[1]] = min(rows, sizes.get(node.input[1], rows))
    return {name: rows for name, rows in sizes.items() if rows}


def alive(model: onnx.ModelProto, nodes: int) -> list[str]:
    """The values of the first nodes that the rest of the model reads."""
    rest = model.graph.node[nodes:]
    read = {*output_names(model), *(name for node in rest for name in node.input)}
    for graph in subgraphs(rest):
        read |= {*(x.name for x in graph.output), *(name for node in graph.node for name in node.input)}
    return [name for node in model.graph.node[:nodes] for name in node.output if name and name in read]


def in_float64(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = with_outputs(model, output_names(model))
    outer = [node for owner in (copy.graph, *copy.functions) for node in owner.node]
    graphs = [copy.graph, *subgraphs(outer)]
    attributes = [
        a for node in (*outer, *(node for graph in graphs[1:] for node in graph.node)) for a in node.attribute
    ]
    for tensor in (*(x for graph in graphs for x in graph.initializer), *(a.t for a in attributes)):
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    for graph in graphs:
        del graph.value_info[:]
        for port in (*graph.input, *graph.output):
            if port.type.tensor_type.elem_type == TensorProto.FLOAT:
                port.type.tensor_type.elem_type = TensorProto.DOUBLE
    return copy
