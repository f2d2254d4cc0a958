"""Reads a torch.export file, in place of `torch.export.load`, which unpickles it and opens the libraries in it."""

import io
import json
import math
import pickle
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.utils._pytree import tree_unflatten

from tcc.frontend.pytorch.files.errors import NeedsTrust
from tcc.frontend.pytorch.files.examples import Recorded, make_up
from tcc.frontend.pytorch.files.exported_text import check_attribute, check_program

Read = Callable[[str], bytes]

_OLD_PROGRAM = "serialized_exported_program.json"  # the layout up to torch 2.7
_ARCHIVE_VERSION = b"0"


def read_exported(names: Collection[str], read: Read) -> ExportedProgram:
    """`read` gives the content of each of `names`. The program's guards stay text."""
    if _OLD_PROGRAM in names:
        text, examples = read(_OLD_PROGRAM), "serialized_example_inputs.pt"
        weights, constants = (
            _unpickled(read(f"{stem}.pt" if f"{stem}.pt" in names else f"{stem}.json"), what) or {}
            for stem, what in (("serialized_state_dict", "weights"), ("serialized_constants", "constants"))
        )
    else:
        if (version := read("archive_version")) != _ARCHIVE_VERSION:
            raise ValueError(f"its layout has version {version.decode()}")
        if "models/model.json" not in names:
            raise ValueError("it holds no exported program named 'model'")
        text, examples = read("models/model.json"), "data/sample_inputs/model.pt"
        weights, constants = (_tensors(names, read, kind) for kind in ("weights", "constants"))
    described = serialize._bytes_to_dataclass(schema.ExportedProgram, text)
    check_program(described)
    for name in (*weights, *constants):
        check_attribute(name)
    if b"quantized_decomposed" in text:
        # These operators exist only once this module is imported.
        import_module("torch.ao.quantization.fx._decomposed")
    # It would unpickle anything but a dict.
    program = serialize.ExportedProgramDeserializer().deserialize(described, dict(weights), dict(constants))
    try:
        program._example_inputs = _unpickled(read(examples), "example inputs")
    except NeedsTrust:
        program._example_inputs = _like_the_examples(program)
    return program


def _unpickled(content: bytes, what: str) -> Any:
    """Tensors in plain containers."""
    try:
        return torch.load(io.BytesIO(content), weights_only=True) if content else None
    except pickle.UnpicklingError as error:
        raise NeedsTrust(f"a pickled Python object in its {what}") from error


def _tensors(names: Collection[str], read: Read, kind: str) -> dict[str, Any]:
    """The weights or the constants. Those that lie in one file share their memory."""
    folder = f"data/{kind}"
    if f"{folder}/model.pt" in names:
        return _unpickled(read(f"{folder}/model.pt"), kind) or {}
    listing = serialize._dict_to_dataclass(schema.PayloadConfig, json.loads(read(f"{folder}/model_{kind}_config.json")))
    found: dict[str, Any] = {}
    memories: dict[str, torch.Tensor] = {}
    for name, entry in listing.config.items():
        file, meta = f"{folder}/{entry.path_name}", entry.tensor_meta
        if entry.use_pickle or meta is None:
            if not entry.path_name.startswith(("weight_", "tensor_")):
                raise NeedsTrust(f"the pickled object '{name}'")
            found[name] = _unpickled(read(file), f"tensor '{name}'")
            continue
        shape, strides = serialize.deserialize_size(meta.sizes), serialize.deserialize_stride(meta.strides)
        dtype, device = serialize.deserialize_scalar_type(meta.dtype), serialize.deserialize_device(meta.device)
        if not math.prod(shape):
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        else:
            if file not in memories:
                if not (content := bytearray(read(file))):
                    raise ValueError(f"'{name}' has no values, as when a model is exported with fake or meta weights")
                memories[file] = torch.frombuffer(content, dtype=torch.uint8).to(device, copy=True)
            offset = serialize.deserialize_storage_offset(meta.storage_offset)
            tensor = memories[file].new_empty(0, dtype=dtype).set_(memories[file].untyped_storage())
            tensor = tensor.as_strided(shape, strides, offset)
        found[name] = torch.nn.Parameter(tensor, meta.requires_grad) if entry.is_param else tensor
    return found


def _like_the_examples(program: ExportedProgram) -> Any:
    """Made-up inputs, of the sizes that the program was exported at."""

    def example(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return Recorded([*map(example, value.shape)], [*map(example, value.stride())], value.dtype, value.device)
        return value.node.hint if isinstance(value, torch.SymInt) else value

    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    kind = torch.export.graph_signature.InputKind.USER_INPUT
    leaves = [example(node.meta["val"]) for node, spec in inputs if spec.kind is kind]
    return tree_unflatten(make_up(leaves), program.call_spec.in_spec)
