"""Checks that a compiled model computes what the original eager model does."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from tcc import compiler
from tcc.frontend.onnx import is_onnx
from tcc.frontend.pytorch.archives import Archive, read_archive
from tcc.frontend.pytorch.sources import Inputs, inspect_model, split_inputs
from tcc.verify.diagnosis import diagnose
from tcc.verify.pytorch import assert_agrees, copy_inputs, copy_model
from tcc.verify.samples import as_example_inputs, guess_inputs, widen


def verify_model(
    model: Any,
    input_data: Any = None,
    *,
    targets: str | Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Compile a copy of `model` in eval mode for each target, and raise AssertionError unless it agrees with eager.

    `input_data` is a tensor, a tuple or a dict of keyword arguments. Without it, inputs are made up: of the shapes
    that the model records, or else of several shapes that it accepts. `targets` defaults to all that can run here.
    Where float32 results differ beyond tolerance, tcc still passes if it is as close to a float64 run as eager is.
    """
    if is_onnx(model):
        from tcc.verify import onnx

        onnx.verify_model(model, input_data, targets=targets, rtol=rtol, atol=atol)
        return
    if isinstance(model, str | os.PathLike):
        model = read_archive(model)
    source, has_inputs = inspect_model(model, input_data)
    if isinstance(model, Archive):
        model = model.model
    model = _in_eval_mode(model)
    if has_inputs:
        inputs = source.args, source.kwargs
        samples = [widen(inputs) if input_data is None else inputs]
    else:
        samples = [(args, {}) for args in guess_inputs(inspect_model(model)[0])]
    eager = source.eager if isinstance(model, torch.export.ExportedProgram) else model
    chosen = compiler.targets_to_verify(targets)
    for sample in samples:
        _verify(model, eager, sample, chosen, rtol, atol)


def verify_trace_model(
    model: Any,
    inputs: Any,
    targets: str | Sequence[str] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Trace a copy of `model` on `inputs`, compile the trace, and compare that with the model itself."""
    eager = _in_eval_mode(model)
    sample = split_inputs(inputs)
    args, kwargs = copy_inputs(sample)
    examples = {"example_kwarg_inputs": kwargs} if kwargs else {"example_inputs": args}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*torch\.jit\..*")
        traced = torch.jit.trace(copy_model(eager), check_trace=False, strict=False, **examples)
    if isinstance(eager, nn.Module):
        # Tracing ran the model once, which must not count as a step of its state.
        traced.load_state_dict(eager.state_dict(), strict=False)
    _verify(traced, eager, sample, targets, rtol, atol)


def verify_script_model(
    model: Any,
    input_shapes: Sequence[Any],
    targets: str | Sequence[str] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Script a copy of `model`, compile that once for each target, and compare it with the model itself.

    `input_shapes` has a shape for each float32 input, or else a tensor. Shapes are filled several times over, with
    numbers of other signs and sizes, so that a branch on data is likely to go both ways.
    """
    eager = _in_eval_mode(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*torch\.jit\..*")
        scripted = torch.jit.script(copy_model(eager))
    generator = torch.Generator().manual_seed(0)

    def sample(centre: float, spread: float) -> Inputs:
        made = [
            x if torch.is_tensor(x) else torch.randn(x, generator=generator) * spread + centre for x in input_shapes
        ]
        return tuple(made), {}

    _verify(scripted, eager, sample(0, 1), targets, rtol, atol, [sample(2, 0.5), sample(-2, 0.5), sample(0, 10)])


def _verify(
    model: Any,
    eager: Any,
    sample: Inputs,
    targets: str | Sequence[str] | None,
    rtol: float | None,
    atol: float | None,
    further: Sequence[Inputs] = (),
) -> None:
    examples = as_example_inputs(model, sample)
    for target in compiler.targets_to_verify(targets):
        module = compiler.compile(model, copy_inputs(examples), target=target)
        for inputs in (sample, *further):
            call = module.context() if target == "cuda" else partial(_call_on_cpu, module.context())
            try:
                assert_agrees(call, eager, *inputs, rtol=rtol, atol=atol)
            except AssertionError as error:
                cause = diagnose(model, eager, inputs, target, rtol, atol)
                raise AssertionError(f"on target '{target}', {error}.\n{cause}") from None


def _call_on_cpu(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Lets a target that runs on the CPU take a GPU's tensors, and write to them."""
    moved = {x: x.cpu() for x in tree_leaves((args, kwargs)) if getattr(x, "is_cuda", False)}
    if moved:
        args, kwargs = tree_map_only(torch.Tensor, lambda x: moved.get(x, x), (args, kwargs))
    result = module(*args, **kwargs)
    for original, copy in moved.items():
        if copy._version:
            original.copy_(copy)
    return result


def _in_eval_mode(model: Any) -> Any:
    model = copy_model(model)
    if isinstance(owner := getattr(model, "__self__", model), nn.Module):
        # The module of an exported program has its mode built in, and refuses.
        with contextlib.suppress(NotImplementedError):
            owner.eval()
    return model
