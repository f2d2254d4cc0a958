"""Reads an ONNX file and the tensors in it, those in external files too."""

import copy
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import numpy_helper

from tcc.frontend.onnx.external_data import read_external
from tcc.frontend.onnx.ordering import Owner, is_in_order, sort_nodes
from tcc.relay_ir.errors import TccError

Source = onnx.ModelProto | str | os.PathLike[str]


def read_model(source: Source) -> onnx.ModelProto:
    """The model, with its external data read in and its nodes in order. One that is given is never changed."""
    if isinstance(source, onnx.ModelProto):
        model, path, subject = source, None, "the model"
    else:
        model, path, subject = _parse(Path(source)), Path(source), f"'{source}'"
    if not model.HasField("graph") or not model.graph.output or not model.opset_import:
        raise TccError(f"{subject} is not a whole ONNX model: it lacks a graph, outputs or opsets.\nExport it again.")
    if not _has_valid_text(model):
        raise TccError(f"{subject} is damaged: a name in it is not UTF-8.\nCopy or export it again.")
    read_external((x for x in _tensors(model) if x.data_location == onnx.TensorProto.EXTERNAL), path)
    if not all(map(is_in_order, _owners(model))):
        model = model if path else copy.deepcopy(model)
        for owner in reversed(_owners(model)):  # inner graphs first, since sorting copies them
            sort_nodes(owner)
    return model


def data_files(path: Path) -> list[Path]:
    """Those that a model's external data is in."""
    entries = (entry for tensor in _tensors(_parse(path)) for entry in tensor.external_data)
    return [path.parent / name for name in {entry.value for entry in entries if entry.key == "location"}]


def _parse(path: Path) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise TccError(f"cannot read '{path}': {error.strerror}.\nCheck the path.") from error
    except DecodeError as error:
        raise TccError(f"'{path}' is cut short, or is not an ONNX model.\nCopy or export it again.") from error


def _has_valid_text(model: onnx.ModelProto) -> bool:
    """Protobuf gives bytes for a string that it cannot decode."""
    ports = (*model.graph.input, *model.graph.output)
    texts = [*(x.name for x in ports), *(d.dim_param for x in ports for d in x.type.tensor_type.shape.dim)]
    texts += (text for node in all_nodes(model) for text in (node.op_type, node.domain, node.name, *node.output))
    texts += (entry.value for tensor in _tensors(model) for entry in tensor.external_data)
    return all(isinstance(text, str) for text in texts)


def _owners(model: onnx.ModelProto) -> list[Owner]:
    defaults = (a.g for function in model.functions for a in function.attribute_proto if a.HasField("g"))
    outer: list[Owner] = [model.graph, *model.functions, *defaults]
    return [*outer, *subgraphs(node for owner in outer for node in owner.node)]


def all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for owner in _owners(model) for node in owner.node]


def subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """The graphs that these nodes hold, at any depth."""
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
                yield from subgraphs(attribute.g.node)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    attributes = [a for node in all_nodes(model) for a in node.attribute]
    attributes += (a for function in model.functions for a in function.attribute_proto)
    for graph in (model.graph, *(a.g for a in attributes if a.HasField("g"))):
        yield from graph.initializer
        yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    for attribute in attributes:
        yield from (attribute.t, attribute.sparse_tensor.values, attribute.sparse_tensor.indices)


def to_array(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> np.ndarray:
    sparse = isinstance(tensor, onnx.SparseTensorProto)
    try:
        if isinstance(tensor, onnx.TensorProto):
            return numpy_helper.to_array(tensor)
        values, indices = to_array(tensor.values), to_array(tensor.indices)
        dense = np.zeros(math.prod(tensor.dims), values.dtype)
        dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), tensor.dims)] = values
        return dense.reshape(tensor.dims)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        name = tensor.values.name if sparse else tensor.name
        raise TccError(
            f"the data of '{name}' is cut short or damaged: it does not fit its type and shape ({error}).\n"
            "Copy, download or export it again."
        ) from error
