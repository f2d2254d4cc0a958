"""Opens, compiles and checks the ONNX files named on the command line, without torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tcc import compiler
from tcc.cli.arrays import made_up_inputs
from tcc.cli.model_files import Race, Step
from tcc.frontend.onnx.elements import numpy_type
from tcc.frontend.onnx.importer import model_inputs
from tcc.frontend.onnx.loading import data_files, read_model
from tcc.input_shapes import InputShape, example_shapes, match_names
from tcc.module import Module
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.program import Entry
from tcc.verify.onnx.engines import engine_for
from tcc.verify.onnx.reference import OnnxReference
from tcc.verify.trial import Trial


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    shapes: list[InputShape] | None

    def compile(self, **options: Any) -> Module:
        model, examples, dynamic_shapes = self._open()
        return compiler.compile(model, examples, dynamic_shapes=dynamic_shapes, **options)

    def capture(self) -> Entry:
        return compiler.capture_model(*self._open())[0]

    def other_files(self) -> list[Path]:
        return data_files(self.path)

    def like(self, saved: Module, shapes: list[InputShape] | None) -> "OnnxFile":
        arrays = zip(saved.inputs, made_up_inputs(saved, shapes), strict=True)
        return OnnxFile(self.path, [InputShape(spec.name, x.shape, None) for spec, x in arrays])

    def compare(self, module: Module, rtol: float | None, atol: float | None, step: Step) -> tuple[str, float]:
        step("comparing with the reference")
        reference = OnnxReference(self.path, self._inputs(module), is_made_up=True)
        return reference.name, Trial(reference, rtol, atol).judge(module, step)

    @contextmanager
    def race(self, module: Module) -> Iterator[Race]:
        inputs = self._inputs(module)
        arrays = list(inputs.values())
        rival, run = engine_for(self.path, inputs, module.threads, optimize=True)
        yield Race(lambda: module.run(*arrays), rival, lambda: run(inputs))

    def sample(self, module: Module, real: bool) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        inputs = self._inputs(module)
        results = engine_for(self.path, inputs)[1](inputs)
        return (), inputs, results[0] if len(results) == 1 else tuple(results)

    def _open(self) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """The model, its example inputs and its dynamic shapes."""
        model = read_model(self.path)
        declared = {x.name: x.type.tensor_type.elem_type for x in model_inputs(model)}
        given = match_names(self.shapes or [], declared)
        for name, entry in given.items():
            if entry.dtype not in (None, dtype := numpy_type(declared[name]).name):
                raise TccError(f"input '{name}' is {dtype} in the model, not {entry.dtype}.\nLeave the dtype out.")
        sizes = example_shapes(list(given.values()), [()] * len(given))
        examples = {name: np.broadcast_to(0, shape) for name, shape in zip(given, sizes, strict=True)}
        return model, examples, {name: entry.shape for name, entry in given.items()}

    def _inputs(self, module: Module) -> dict[str, np.ndarray]:
        return dict(zip((spec.name for spec in module.inputs), made_up_inputs(module, self.shapes), strict=True))
