"""Notices the calls whose meaning may depend on how the caller's tensors lie in memory."""

import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor

from tcc.frontend.pytorch import tensors
from tcc.frontend.pytorch.sizes.copies import Copies
from tcc.frontend.pytorch.sizes.symbols import Sizes
from tcc.frontend.pytorch.tracing.storage import Cell, Handle
from tcc.relay_ir.graph import Value

_QUESTIONS = frozenset(("is_contiguous", "stride", "sym_stride", "dim_order", "as_strided", "as_strided_", "_is_view"))
_VIEW_OR_COPY = frozenset(("contiguous", "reshape", "reshape_as", "flatten", "ravel"))


class Layouts:
    def __init__(self, handle: Callable[[torch.Tensor], Handle], handles: Mapping[int, Handle], sizes: Sizes) -> None:
        self.copies = Copies(sizes)
        self.may_matter = False
        self.compacted: set[Cell] = set()
        """The storage of which `contiguous` gave a view."""
        self._handle, self._handles = handle, handles
        self._before: dict[Cell, Value] = {}
        self._pairs: list[tuple[Cell, Cell]] = []  # the storage of each source, and of what may be its copy
        self._heirs: dict[Cell, set[int]] = {}  # the ids of the last such result in a storage, and of its views
        self._reused: set[Cell] = set()  # the sources that the model went on using beside the result

    def notice(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        name = getattr(func, "__name__", "").partition(".")[0]
        args, result = [*map(_unbatched, args)], _unbatched(result)
        self.may_matter |= name in _QUESTIONS and not _is_asked_by_the_tracer()
        if self._heirs:
            self._follow([*args, *kwargs.values()], result)
        has_format = kwargs.get("memory_format") not in (None, torch.preserve_format) and name != "clone"
        if (
            (name in _VIEW_OR_COPY or has_format)
            and args
            and all(isinstance(x, torch.Tensor) for x in (args[0], result))
        ):
            old, new = self._handle(args[0]).cell, self._handle(result).cell
            self.copies.note(name, kwargs, self._handle(args[0]), new)
            for cell in (old, new):
                self._before.setdefault(cell, cell.value)
            self._pairs.append((old, new))
            self._heirs[old] = {id(result)} - {id(args[0])}
            if old is new and (name == "contiguous" or has_format):
                self.compacted.add(old)

    def _follow(self, used: Sequence[Any], made: Any) -> None:
        for tensor in _flat(used):
            if (handle := self._handles.get(id(tensor))) and (heirs := self._heirs.get(handle.cell)) is not None:
                heirs.update(map(id, _flat([made]))) if id(tensor) in heirs else self._reused.add(handle.cell)

    def settle(
        self, returned: Sequence[Any], given: Collection[Cell], own: Collection[Cell], keeps_any: Callable[[], bool]
    ) -> None:
        """At the end of a call. A view and a copy differ only if one is written to, and the source is still seen.

        The model's `own` tensors lie as they do whatever it is `given`.
        """
        self._follow(returned, None)
        pairs = [pair for pair in self._pairs if pair[0] not in own]
        written = [pair[0] for pair in pairs if any(cell.value != self._before[cell] for cell in pair)]
        self.may_matter |= any(cell in self._reused or cell in given for cell in written) or (
            bool(written) and keeps_any()
        )
        self._before, self._pairs, self._heirs, self._reused = {}, [], {}, set()


def _unbatched(x: Any) -> Any:
    """Under `vmap`, the tensor that has the storage."""
    while isinstance(x, torch.Tensor) and is_functorch_wrapped_tensor(x):
        x = get_unwrapped(x)
    return x


def _flat(values: Sequence[Any]) -> list[Any]:
    return [part for value in values for part in (value if type(value) in (list, tuple) else [value])]


def _is_asked_by_the_tracer() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name != "__torch_function__" and not module.startswith("torch."):
            return module.startswith((__package__ or __name__, tensors.__name__))
    return False
