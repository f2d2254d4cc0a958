"""Opens and compiles the model files named on the command line. This is the part of the CLI that needs torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tcc import compiler
from tcc.cli.arrays import made_up_inputs
from tcc.comparison import copy_inputs, copy_model
from tcc.frontend.pytorch.archives import Archive, read_archive
from tcc.frontend.pytorch.sources import Inputs, Source, inspect_model, open_source, split_inputs
from tcc.input_shapes import InputShape, example_shapes, make_arrays, match_names
from tcc.module import Module
from tcc.relay_ir.program import Program


@dataclass(frozen=True)
class ModelFile:
    """A loaded model, and the example inputs that `--input-shapes` asks for, if it was given."""

    archive: Archive
    examples: tuple[Any, ...] | dict[str, Any] | None
    dynamic_shapes: dict[str, Any] | None

    @staticmethod
    def open(path: Path, shapes: list[InputShape] | None) -> "ModelFile":
        archive = read_archive(path)
        return ModelFile(archive, None, None) if shapes is None else _with_shapes(archive, shapes)

    def compile(self, **options: Any) -> Module:
        return compiler.compile(self.archive, self.examples, dynamic_shapes=self.dynamic_shapes, **options)

    def capture(self) -> Program:
        return compiler.capture_model(self.archive, self.examples, self.dynamic_shapes)[0]

    def source(self) -> Source:
        return open_source(self.archive, self.examples)

    def sample(self, module: Module) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The example's arguments, and what the original model returns for them."""
        source = self.source()
        args, kwargs = copy_inputs((source.args, source.kwargs))
        with torch.no_grad():
            return source.args, source.kwargs, copy_model(source.eager)(*args, **kwargs)


def _with_shapes(archive: Archive, shapes: list[InputShape]) -> ModelFile:
    """Inputs of the given shapes. Where the file records an input, that supplies what the user left out."""
    source, _ = inspect_model(archive)
    recorded = dict(zip(source.parameters, source.args, strict=False)) | source.kwargs
    given = match_names(shapes, source.parameters)
    sizes = example_shapes(list(given.values()), [getattr(recorded.get(name), "shape", ()) for name in given])
    types = zip(sizes, [entry.dtype or _dtype_name(recorded.get(name)) for name, entry in given.items()], strict=True)
    values = recorded | dict(zip(given, make_arrays(types), strict=True))
    leading = source.parameters[: len(values)]
    examples = tuple(values[name] for name in leading) if values.keys() == set(leading) else values
    dynamic = {
        name: {axis: torch.export.Dim(size) for axis, size in enumerate(entry.shape) if isinstance(size, str)}
        for name, entry in given.items()
    }
    return ModelFile(archive, examples, dynamic if any(dynamic.values()) else None)


def _dtype_name(recorded: Any) -> str:
    return str(recorded.dtype).removeprefix("torch.") if isinstance(recorded, torch.Tensor) else "float32"


def source_for(module: Module, archive: Archive, shapes: list[InputShape] | None) -> tuple[Callable[..., Any], Inputs]:
    """The eager model in a file, and inputs that suit both it and a module saved from it."""
    source, has_inputs = inspect_model(archive)
    leaves, structure = tree_flatten((source.args, source.kwargs))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    if has_inputs and shapes is None and any(isinstance(size, str) for spec in module.inputs for size in spec.shape):
        return source.eager, (source.args, source.kwargs)
    tensors, _ = split_inputs(made_up_inputs(module, shapes))
    if has_inputs and len(places) == len(tensors):
        for index, tensor in zip(places, tensors, strict=True):
            leaves[index] = tensor
        return source.eager, tree_unflatten(leaves, structure)
    named = {spec.name: tensor for spec, tensor in zip(module.inputs, tensors, strict=True)}
    skips_some = named.keys() <= set(source.parameters) and tuple(named) != source.parameters[: len(named)]
    return source.eager, ((), named) if skips_some else (tensors, {})
