"""Sees a model's Python calls to torch, before the dispatcher does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tcc.relay_ir.errors import TccError

_ESCAPES = {
    torch.Tensor.numpy: "converts a tensor to numpy",
    torch.Tensor.__array__: "converts a tensor to numpy",
    torch.Tensor.__dlpack__: "hands a tensor to another library",
    torch.Tensor.data.__set__: "assigns to a tensor's `data`",  # type: ignore[attr-defined]
}


class Escape(TccError):
    """The model does something to a tensor that no operator shows."""


class PythonCalls(TorchFunctionMode):
    """Keeps composite operators whole, and catches the methods that reach a tensor's data without an operator.

    Its mere presence also turns off the fused paths of `nn.MultiheadAttention` and `nn.TransformerEncoder`.
    """

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.tolist:
            return _to_list(args[0])
        if func.__hash__ and func in _ESCAPES:
            raise Escape(_ESCAPES[func])
        if torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        # Autograd is what splits composites such as attention, before any dispatch mode sees them.
        with torch._C._AutoDispatchBelowAutograd():
            return func(*args, **kwargs or {})


def _to_list(tensor: torch.Tensor) -> Any:
    return [_to_list(part) for part in tensor.unbind()] if tensor.dim() else tensor.item()
