"""Opens a PyTorch model for verification: a copy in eval mode, with the inputs that it is compiled for."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tcc.frontend.pytorch.copies import borrowed, copy_inputs, copy_model, owner_of
from tcc.frontend.pytorch.files.archives import Archive, read_archive
from tcc.frontend.pytorch.sources import Inputs, inspect_model, split_inputs
from tcc.verify.guesses import guess_inputs
from tcc.verify.pytorch.reference import Eager


def open_pytorch(model: Any, input_data: Any, dynamic_shapes: Any) -> list[Eager]:
    """One reference, or one for each shape that is guessed."""
    if isinstance(model, str | os.PathLike):
        model = read_archive(model)
    source, has_inputs = inspect_model(model, input_data)
    model = _in_eval_mode(model.model if isinstance(model, Archive) else model)
    eager = source.eager if isinstance(model, torch.export.ExportedProgram) else model
    if has_inputs:
        examples: list[Inputs] = [(source.args, source.kwargs)]
    else:
        examples = [(args, {}) for args in guess_inputs(inspect_model(model)[0])]
    return [Eager(model, eager, x, tensors_of(x) if input_data is None else (), dynamic_shapes) for x in examples]


def open_traced(model: Any, inputs: Any) -> Eager:
    eager, example = _in_eval_mode(model), split_inputs(inputs)
    args, kwargs = copy_inputs(example)
    examples = {"example_kwarg_inputs": kwargs} if kwargs else {"example_inputs": args}
    with warnings.catch_warnings(), borrowed(eager) as spare:
        warnings.filterwarnings("ignore", message=r".*torch\.jit\..*")
        traced = torch.jit.trace(spare, check_trace=False, strict=False, **examples)
    if isinstance(eager, nn.Module):
        # Tracing ran the model once, which must not count as a step of its state.
        traced.load_state_dict(eager.state_dict(), strict=False)
    return Eager(traced, eager, example)


def open_scripted(model: Any, input_shapes: Sequence[Any]) -> Eager:
    eager = _in_eval_mode(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*torch\.jit\..*")
        scripted = torch.jit.script(copy_model(eager))
    generator = torch.Generator().manual_seed(0)
    args = tuple(x if torch.is_tensor(x) else torch.randn(x, generator=generator) for x in input_shapes)
    return Eager(
        scripted, eager, (args, {}), [x for x, given in zip(args, input_shapes, strict=True) if x is not given]
    )


def tensors_of(inputs: Inputs) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]


def _in_eval_mode(model: Any) -> Any:
    model = copy_model(model)
    if (owner := owner_of(model)) is not None:
        # The module of an exported program has its mode built in, and refuses.
        with contextlib.suppress(NotImplementedError):
            owner.eval()
    return model
