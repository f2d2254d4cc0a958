"""Steers PyTorch's own layers, and libraries that ask, onto the paths that can be traced."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.modules import transformer


@contextmanager
def unfused_transformers() -> Iterator[None]:
    """The fused encoder chooses by the padding mask's values. Elsewhere than under that mask, both paths agree."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """A mask that turns out to be causal does the same without the hint."""
    return is_causal is True


def _unless_packed(check: Any) -> Any:
    """For packed sequences, generated code compares the batch with the hidden state's."""
    return lambda layer, x, hidden, counts: (
        check(layer, x, hidden, counts) if counts is None else layer.check_input(x, counts)
    )


@contextmanager
def plain_paths(as_export: bool) -> Iterator[None]:
    with unfused_transformers(), ExitStack() as stack:
        stack.enter_context(patch.object(transformer, "_detect_is_causal_mask", _is_said_to_be_causal))
        for kind in (torch.nn.RNNBase, torch.nn.LSTM):
            stack.enter_context(patch.object(kind, "check_forward_args", _unless_packed(kind.check_forward_args)))
        if "torch._dynamo" in sys.modules:  # or else nothing in the model can have been given to torch.compile
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if as_export:
            stack.enter_context(patch.multiple(torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True))
        yield
