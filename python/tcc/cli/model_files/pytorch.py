"""Opens, compiles and checks the PyTorch files named on the command line. No other part of the CLI needs torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tcc import compiler
from tcc.cli.arrays import made_up_inputs
from tcc.cli.model_files import Race, Step
from tcc.frontend.pytorch.copies import copy_inputs, copy_model
from tcc.frontend.pytorch.files.archives import Archive, read_archive
from tcc.frontend.pytorch.files.examples import stand_ins
from tcc.frontend.pytorch.sources import Inputs, Source, inspect_model, open_source, split_inputs
from tcc.input_shapes import InputShape, example_shapes, make_arrays, match_names
from tcc.module import Module
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.program import Entry
from tcc.verify.pytorch.examples import tensors_of
from tcc.verify.pytorch.reference import Eager, as_example_inputs
from tcc.verify.trial import Trial


@dataclass(frozen=True)
class TorchFile:
    """A loaded model, and the example inputs that `--input-shapes` asks for, if it was given."""

    archive: Archive
    examples: tuple[Any, ...] | dict[str, Any] | None
    dynamic_shapes: dict[str, Any] | None

    @staticmethod
    def open(path: Path, shapes: list[InputShape] | None) -> "TorchFile":
        archive = read_archive(path)
        return TorchFile(archive, None, None) if shapes is None else with_shapes(archive, shapes)

    def compile(self, **options: Any) -> Module:
        return compiler.compile(self.archive, self.examples, dynamic_shapes=self.dynamic_shapes, **options)

    def capture(self) -> Entry:
        return compiler.capture_model(self.archive, self.examples, self.dynamic_shapes)[0]

    def other_files(self) -> list[Path]:
        return []

    def like(self, saved: Module, shapes: list[InputShape] | None) -> "TorchFile":
        return TorchFile(self.archive, as_example_inputs(self.archive, _inputs_for(saved, self.archive, shapes)), None)

    def compare(self, module: Module, rtol: float | None, atol: float | None, step: Step) -> tuple[str, float]:
        source = self._source()
        inputs = source.args, source.kwargs
        reference = Eager(self.archive.model, source.eager, inputs, tensors_of(inputs), self.dynamic_shapes)
        step("comparing with eager PyTorch")
        return "eager PyTorch", Trial(reference, rtol, atol).judge(module, step)

    @contextmanager
    def race(self, module: Module) -> Iterator[Race]:
        source = self._source()
        args, kwargs = source.args, source.kwargs
        torch.set_num_threads(module.threads)
        with torch.no_grad():
            yield Race(lambda: module(*args, **kwargs), "eager", lambda: source.eager(*args, **kwargs))

    def sample(self, module: Module, real: bool) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        source, fault = self._source(), "all its results are NaN"
        example = source.args, source.kwargs
        candidates = []
        for inputs in [example] if real else stand_ins(example):
            args, kwargs = copy_inputs(inputs)
            try:
                with torch.no_grad():
                    expected = copy_model(source.eager)(*args, **kwargs)
            except (RuntimeError, IndexError, ValueError, AssertionError, torch.jit.Error) as error:
                if real:
                    raise
                fault = str(error).strip().partition("\n")[0]
                continue
            candidates.append((_worth(expected), (*inputs, expected)))
            if candidates[-1][0] == 1:
                break
        worth, sample = max(candidates, key=lambda candidate: candidate[0], default=(0, ((), {}, None)))
        if not worth and not real:
            raise TccError(
                f"the model cannot be checked on made-up inputs: {fault}.\n"
                "Pass --real-sample to put the example input that its file holds into the folder."
            )
        return sample

    def _source(self) -> Source:
        return open_source(self.archive, self.examples)


def _worth(results: Any) -> float:
    """As a check, from 0 to 1: the share of the numbers that are not NaN, halved if they are all zero."""
    tensors = [leaf for leaf in tree_flatten(results)[0] if isinstance(leaf, torch.Tensor) and leaf.numel()]
    if not tensors:
        return 1
    share = sum(int((~x.isnan()).sum()) for x in tensors) / sum(x.numel() for x in tensors)
    return share if any(x.ne(0).any() for x in tensors) else share / 2


def with_shapes(archive: Archive, shapes: list[InputShape]) -> TorchFile:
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
    return TorchFile(archive, examples, dynamic if any(dynamic.values()) else None)


def _dtype_name(recorded: Any) -> str:
    return str(recorded.dtype).removeprefix("torch.") if isinstance(recorded, torch.Tensor) else "float32"


def _inputs_for(module: Module, archive: Archive, shapes: list[InputShape] | None) -> Inputs:
    """Made-up inputs that suit both the model in a file and a module saved from it."""
    source, has_inputs = inspect_model(archive)
    leaves, structure = tree_flatten((source.args, source.kwargs))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors, _ = split_inputs(made_up_inputs(module, shapes))
    if has_inputs and len(places) == len(tensors):
        for index, tensor in zip(places, tensors, strict=True):
            leaves[index] = tensor
        return tree_unflatten(leaves, structure)
    named = {spec.name: tensor for spec, tensor in zip(module.inputs, tensors, strict=True)}
    skips_some = named.keys() <= set(source.parameters) and tuple(named) != source.parameters[: len(named)]
    return ((), named) if skips_some else (tensors, {})
