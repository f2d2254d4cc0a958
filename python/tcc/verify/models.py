"""`verify_model` and its kin. Only a PyTorch model imports torch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tcc.frontend.onnx import is_onnx
from tcc.frontend.transformers.names import is_pretrained
from tcc.targets import targets_to_verify
from tcc.verify.reference import Reference
from tcc.verify.trial import Trial

Targets = str | Sequence[str] | None


def verify_model(
    model: Any,
    input_data: Any = None,
    *,
    targets: Targets = None,
    dynamic_shapes: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Compile a copy of `model` in eval mode for each target, and raise AssertionError unless it agrees with eager.

    `input_data` is a tensor, a tuple or a dict of keyword arguments. Without it, inputs are made up: of the shapes
    that the model records, or else of several shapes that it accepts. `targets` defaults to all that can run here.
    Several calls in a row are compared, on other values too, and at other sizes of the axes that are dynamic.

    A model of transformers that generates with a cache, or its name or folder, is compiled as a generator. The logits
    of each step are compared, after made-up prompts and after `input_data` if that is given.
    """
    references: Sequence[Reference]
    chosen = targets_to_verify(targets)
    if dynamic_shapes is None and _is_for_generator(model, input_data):
        from tcc.verify.generation.models import verify_generator

        verify_generator(model, input_data, chosen, rtol, atol)
        return
    if is_onnx(model):
        from tcc.verify.onnx.reference import open_onnx

        references = [open_onnx(model, input_data, dynamic_shapes, chosen[0])]
    else:
        from tcc.verify.pytorch.examples import open_pytorch

        references = open_pytorch(model, input_data, dynamic_shapes)
    _verify(references, chosen, rtol, atol)


def verify_trace_model(
    model: Any, inputs: Any, targets: Targets = None, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Trace a copy of `model` on `inputs`, compile the trace, and compare that with the model itself."""
    from tcc.verify.pytorch.examples import open_traced

    _verify([open_traced(model, inputs)], targets, rtol, atol)


def verify_script_model(
    model: Any,
    input_shapes: Sequence[Any],
    targets: Targets = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Script a copy of `model`, compile that once for each target, and compare it with the model itself.

    `input_shapes` has a shape for each float32 input, or else a tensor. Shapes are filled several times over, with
    numbers of other signs and sizes, so that a branch on data is likely to go both ways.
    """
    from tcc.verify.pytorch.examples import open_scripted

    _verify([open_scripted(model, input_shapes)], targets, rtol, atol)


def _is_for_generator(model: Any, inputs: Any) -> bool:
    """Any other input than a prompt and its mask asks for the model's own call."""
    if isinstance(model, str | os.PathLike):
        return is_pretrained(Path(model))
    if not (hasattr(type(model), "can_generate") and model.can_generate()):
        return False
    if isinstance(inputs, Mapping):
        is_prompt = inputs.keys() - {"attention_mask"} == {model.main_input_name}
    else:
        is_prompt = not isinstance(inputs, tuple | list) or len(inputs) == 1
    return is_prompt and bool(getattr(model.config.get_text_config(decoder=True), "use_cache", False))


def _verify(references: Sequence[Reference], targets: Targets, rtol: float | None, atol: float | None) -> None:
    chosen = targets_to_verify(targets)
    for reference in references:
        trial = Trial(reference, rtol, atol)
        trial.check_repeats()
        for target in chosen:
            module = reference.compile(target)
            try:
                trial.judge(module)
            except AssertionError as error:
                raise AssertionError(f"on target '{target}', {error}") from None
