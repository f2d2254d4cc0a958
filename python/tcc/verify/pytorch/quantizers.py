"""Finds the quantisers among a PyTorch model's calls: to return tcc's codes, and to let eager go on from them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tcc import compiler
from tcc.frontend.pytorch.capture import capture
from tcc.frontend.pytorch.sources import Source, inspect_model, split_inputs
from tcc.frontend.pytorch.tensors import to_array
from tcc.module import Module
from tcc.verify.quantizers import Codes

_QUANTIZERS = (
    "quantize_per_tensor",
    "quantize_per_channel",
    "fake_quantize_per_tensor_affine",
    "fake_quantize_per_channel_affine",
    "round",
)


class _Quantizers(TorchFunctionMode):
    """Replaces each by `handle(name, x, quantize)`."""

    def __init__(self, handle: Callable[[str, torch.Tensor, Any], torch.Tensor]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name in _QUANTIZERS and args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
            return self.handle(name, args[0], lambda x: func(x, *args[1:], **kwargs))
        return func(*args, **kwargs)


def compile_probe(source: Source, target: str) -> Module | None:
    """A module that returns the model's result and a list of what each quantiser gives, if the model has any."""

    def probed(*args: Any, **kwargs: Any) -> tuple[Any, list[torch.Tensor]]:
        codes = []

        def keep(name: str, x: torch.Tensor, quantize: Any) -> torch.Tensor:
            codes.append((y := quantize(x)).clone())
            return y

        with _Quantizers(keep):
            return source.function(*args, **kwargs), codes

    entry = capture(replace(source, function=probed, eager=probed))
    returns: Any = entry.signature.returns
    return compiler.compile_program(entry, target=target) if returns[1] else None


def following(model: Any, codes: Codes, call: int) -> Callable[..., Any]:
    """The model, as it goes on from tcc's codes in one call."""

    def run(*args: Any, **kwargs: Any) -> Any:
        numbers, inputs = count(), tree_leaves((args, kwargs))

        def follow(name: str, x: torch.Tensor, quantize: Any) -> torch.Tensor:
            def on_array(values: np.ndarray) -> np.ndarray:
                return to_array(quantize(_to_tensor(values).to(x.device)))

            number, own = next(numbers), quantize(x)
            is_exact = any(x is each for each in inputs)
            codes.check(call, number, f"{number + 1} ({name})", to_array(x), on_array, is_exact)
            return own.copy_(_to_tensor(codes.calls[call][number]))

        with _Quantizers(follow):
            return function(*args, **kwargs)

    # TorchScript makes no Python calls unless it is walked.
    function = inspect_model(model)[0].function
    return run


def _to_tensor(values: np.ndarray) -> torch.Tensor:
    return split_inputs(values)[0][0]
