"""Finds the quantisers among a PyTorch model's calls: to return tcc's codes, and to let eager go on from them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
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
_DYNAMIC = ("linear_dynamic", "linear_relu_dynamic")
_SLIDING = ("stride", "padding", "dilation", "output_padding")
_PER_TENSOR = (torch.per_tensor_affine, torch.per_tensor_symmetric)


class _Quantizers(TorchFunctionMode):
    """Replaces each by `handle(name, x, quantize)`, and a quantised result by `handle(name, codes, None)`."""

    def __init__(self, handle: Callable[[str, torch.Tensor, Any], torch.Tensor]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name in _QUANTIZERS and args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
            return self._replaced(name, args[0], lambda x: func(x, *args[1:], **kwargs))
        if name in _DYNAMIC:
            args = self._moved(name, args[0], kwargs.get("reduce_range", any(args[2:]))), *args[1:]
        result = func(*args, **kwargs)
        if not _is_quantized(result):
            return result
        if isinstance(result, FakeTensor) or (exact := _unrounded(name, func, args, kwargs)) is None:
            return _with_codes(result, self.handle(name, result.int_repr(), None))
        grid = result.q_scale(), result.q_zero_point(), result.dtype
        return _with_codes(result, self.handle(name, exact, lambda x: torch.quantize_per_tensor(x, *grid).int_repr()))

    def _replaced(self, name: str, x: torch.Tensor, quantize: Any) -> torch.Tensor:
        if not _is_quantized(result := quantize(x)):
            return self.handle(name, x, quantize)
        return _with_codes(result, self.handle(name, x, lambda x: quantize(x).int_repr()))

    def _moved(self, name: str, x: torch.Tensor, reduce_range: bool) -> torch.Tensor:
        """The input of a layer that quantises it, with the elements that are to round the other way moved there."""
        if isinstance(x, FakeTensor):
            self.handle(name, x, lambda x: torch.quantize_per_tensor_dynamic(x, torch.quint8, reduce_range).int_repr())
            return x
        scale, zero = torch._choose_qparams_per_tensor(x, reduce_range)

        def quantize(x: torch.Tensor) -> torch.Tensor:
            return (x.double() * float(1 / np.float32(scale)) + zero).float().round().clamp(0, 255).to(torch.uint8)

        codes = self.handle(name, x, quantize)
        return x.where(codes == quantize(x), (codes.float() - zero) * scale)


def _unrounded(name: str, func: Any, args: Sequence[Any], kwargs: Any) -> torch.Tensor | None:
    """A layer in floats, where its codes are no guide: averages have many ties, and without VNNI products saturate."""
    if "mean" in name or "avg_pool" in name:
        return func(args[0].dequantize(), *args[1:], **kwargs)
    if not re.fullmatch(r"(linear|conv(_transpose)?\dd)(_relu)?", name):
        return None
    x, packed, rank = args[0].dequantize(), args[1], args[0].dim() - 2
    if name.startswith("linear"):
        weight, bias = torch.ops.quantized.linear_unpack(packed)
        y = torch.nn.functional.linear(x, weight.dequantize(), bias)
    else:
        weight, bias = packed.unpack()
        *sliding, extra = (getattr(packed, each)()[-rank:] for each in _SLIDING)
        kernel = weight.dequantize().squeeze(2) if rank == 1 else weight.dequantize()
        y = torch.convolution(x, kernel, bias, *sliding, packed.transpose(), extra, packed.groups())  # type: ignore[call-arg]
    return y.relu() if name.endswith("_relu") else y


def _is_quantized(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_quantized and (isinstance(x, FakeTensor) or x.qscheme() in _PER_TENSOR)


def _with_codes(x: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    if isinstance(x, FakeTensor) or codes.equal(x.int_repr()):
        return x
    return x.copy_(torch._make_per_tensor_quantized_tensor(codes, x.q_scale(), x.q_zero_point()))


def compile_probe(source: Source, target: str) -> Module | None:
    """A module that returns the model's result and a list of what each quantiser gives, if the model has any."""

    def probed(*args: Any, **kwargs: Any) -> tuple[Any, list[torch.Tensor]]:
        codes = []

        def keep(name: str, x: torch.Tensor, quantize: Any) -> torch.Tensor:
            codes.append((y := quantize(x) if quantize else x).clone())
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

            number, own = next(numbers), quantize(x) if quantize else x
            if quantize:
                is_exact = any(x is each for each in inputs) and name not in _DYNAMIC
                codes.check(call, number, f"{number + 1} ({name})", to_array(x), on_array, is_exact)
            else:
                codes.check_result(call, number, f"{number + 1} ({name})", to_array(x))
            return own.copy_(_to_tensor(codes.calls[call][number]))

        with _Quantizers(follow):
            return function(*args, **kwargs)

    # TorchScript makes no Python calls unless it is walked.
    function = inspect_model(model)[0].function
    return run


def _to_tensor(values: np.ndarray) -> torch.Tensor:
    return split_inputs(values)[0][0]
