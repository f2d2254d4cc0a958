"""Runs a model in a wider type than its weights have, without the memory of a wider copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tcc.relay_ir.pages import release

_aten = torch.ops.aten
_BLOCK = 1 << 20  # elements that are widened at a time; a smaller weight is simply copied
_LOOKUPS = (_aten.embedding.default, _aten.index.Tensor, _aten.index_select.default)
_PRODUCTS = (_aten.mm.default, _aten.bmm.default)


@contextmanager
def widened(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Inside, the model is in eval mode and its floats are of this type. Afterwards it is as it was."""
    layers = [(layer, layer.training) for layer in model.modules()]
    tables: list[Any] = [table for layer, _ in layers for table in (layer._parameters, layer._buffers)]
    before = [dict(table) for table in tables]
    try:
        model.eval()
        for table in tables:
            for name, x in table.items():
                if x is not None and x.is_floating_point():
                    table[name] = _Wide(x.detach(), dtype) if x.numel() > _BLOCK else x.detach().to(dtype)
        with torch.no_grad():
            yield
    finally:
        for table, old in zip(tables, before, strict=True):
            table.update(old)
        for layer, training in layers:
            layer.training = training


class _Wide(Tensor):
    """A weight that is converted only as it is read, and whose pages then go back to its file."""

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor, dtype: torch.dtype) -> "_Wide":
        self = cls._make_wrapper_subclass(cls, stored.shape, stored.stride(), dtype=dtype, device=stored.device)
        self.stored = stored
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if isinstance(first := args[0], cls) and func.is_view:
            return tree_map_only(Tensor, lambda x: cls(x, first.dtype), func(first.stored, *args[1:], **kwargs))
        if isinstance(first, cls) and func in _LOOKUPS:
            return func(first.stored, *args[1:], **kwargs).to(first.dtype)
        if func in _PRODUCTS and isinstance(weight := args[1], cls):
            # Small results that stayed between the copies would keep the allocator from reusing their memory.
            count = max(1, _BLOCK * weight.shape[-1] // max(weight.numel(), 1))
            y = torch.empty(*first.shape[:-1], weight.shape[-1], dtype=first.dtype, device=first.device)
            for part, block in zip(y.split(count, -1), weight.stored.split(count, -1), strict=True):
                part.copy_(func(first, _read(block, weight.dtype)))
            return y
        args, kwargs = tree_map_only(cls, lambda x: _read(x.stored, x.dtype), (args, kwargs))
        return func(*args, **kwargs)


def _read(stored: Tensor, dtype: torch.dtype) -> Tensor:
    copy = stored.to(dtype, copy=True)
    if stored.is_cpu:
        release((stored.view(torch.int16) if stored.dtype == torch.bfloat16 else stored).numpy())
    return copy
