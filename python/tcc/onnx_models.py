"""Opens an ONNX model for `tcc.compile`, with the shapes of the example inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tcc.frontend.onnx.importer import import_onnx, model_inputs
from tcc.frontend.onnx.loading import Source, read_model
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.program import Entry


def capture_onnx(source: Source, example_inputs: Any, dynamic_shapes: Any) -> tuple[Entry, str]:
    """The entry, and the type of device that its inputs are on."""
    model = read_model(source)
    names = [x.name for x in model_inputs(model)]
    examples = {} if example_inputs is None else name_inputs(names, example_inputs, partial=True)
    on_gpu = any(getattr(x, "is_cuda", False) for x in examples.values())
    sizes = {name: shape_of(x) for name, x in examples.items()}
    return import_onnx(model, sizes, dynamic_shapes), "cuda" if on_gpu else "cpu"


def name_inputs(names: Sequence[str], inputs: Any, partial: bool = False) -> dict[str, Any]:
    """Inputs by name and in the model's order, from one tensor, several, or a dict. `partial` lets a dict lack some."""
    if not isinstance(inputs, Mapping):
        inputs = inputs if isinstance(inputs, tuple | list) else [inputs]
        if len(inputs) == len(names):
            return dict(zip(names, inputs, strict=True))
        problem = f"{len(inputs)} inputs were given"
    elif unknown := [name for name in inputs if name not in names]:
        problem = f"the model has no input named '{unknown[0]}'"
    elif not partial and (missing := [name for name in names if name not in inputs]):
        problem = f"input '{missing[0]}' is missing"
    else:
        return {name: inputs[name] for name in names if name in inputs}
    raise TccError(f"{problem}.\nThe model's inputs are: {', '.join(names) or 'none'}.")


def shape_of(x: Any) -> Any:
    """Of a tensor, of each one in a sequence, or None for an empty optional."""
    return [shape_of(part) for part in x] if isinstance(x, list) else None if x is None else tuple(np.shape(x))
