"""Float32 arithmetic over weights that stay in 16 bits, as their checkpoint has them, to save memory."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_HALVES = (torch.float16, torch.bfloat16)
_PIECE = 1 << 20  # elements of a matrix that are widened at a time


def narrow_tensors(model: Any) -> list[torch.Tensor]:
    return [x for x in (*model.parameters(), *model.buffers()) if x.dtype in _HALVES]


@contextmanager
def replaced(model: Any, others: dict[int, torch.Tensor]) -> Iterator[None]:
    """Gives the model other parameters and buffers, in place of those with these ids."""
    with ExitStack() as stack:
        for module in model.modules() if others else ():
            for table in (module._parameters, module._buffers):
                if old := {name: x for name, x in table.items() if id(x) in others}:
                    stack.callback(table.update, old)
                    table.update({name: others[id(x)] for name, x in old.items()})
        yield


class Widening(TorchFunctionMode):
    """For an eager run. Each of the tensors is widened where it is used, and the copy is not kept."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.narrow = set(map(id, tensors))

    def _wide(self, x: Any) -> Any:
        return x.float() if id(x) in self.narrow else x

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) == 3 and id(args[1]) in self.narrow:
            x, weight, bias = args
            # Small results that stayed between the copies would keep the allocator from reusing their memory.
            y, count = x.new_empty(*x.shape[:-1], len(weight)), -(-_PIECE // weight.shape[1])
            for part, rows in zip(y.split(count, -1), weight.split(count), strict=True):
                part.copy_(func(x, rows.float()))
            return y if bias is None else y + self._wide(bias)
        is_query = getattr(func, "__name__", "") in ("__get__", "size", "dim", "is_floating_point")
        if func is torch.nn.functional.embedding or (is_query and id(args[0]) in self.narrow):
            result = func(*args, **kwargs or {})
            return result.float() if torch.is_tensor(result) else torch.float32 if result in _HALVES else result
        return func(*tree_map(self._wide, args), **tree_map(self._wide, kwargs or {}))
