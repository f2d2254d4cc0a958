"""Notices the calls whose meaning may depend on how the caller's tensors lie in memory."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tcc.frontend.pytorch.sizes.copies import Copies
from tcc.frontend.pytorch.sizes.symbols import Sizes
from tcc.frontend.pytorch.tracing.storage import Cell, Handle
from tcc.relay_ir.graph import Value

_QUESTIONS = frozenset(("is_contiguous", "stride", "sym_stride", "dim_order", "as_strided", "as_strided_", "_is_view"))
_VIEW_OR_COPY = frozenset(("contiguous", "reshape", "reshape_as", "flatten", "ravel"))


class Layouts:
    def __init__(self, handle: Callable[[torch.Tensor], Handle], sizes: Sizes) -> None:
        self.copies = Copies(sizes)
        self.may_matter = False
        self.compacted: set[Cell] = set()
        """The storage of which `contiguous` gave a view."""
        self._handle = handle
        self._before: dict[Cell, Value] = {}

    def notice(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        name = getattr(func, "__name__", "").partition(".")[0]
        self.may_matter |= name in _QUESTIONS and not _is_asked_by_the_tracer()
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
            if old is new and (name == "contiguous" or has_format):
                self.compacted.add(old)

    def settle(self) -> None:
        """At the end of a call. A view and a copy differ only to one who writes."""
        self.may_matter |= any(cell.value != value for cell, value in self._before.items())
        self._before = {}


def _is_asked_by_the_tracer() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name != "__torch_function__" and not module.startswith("torch."):
            return module.startswith(__package__ or __name__)
    return False
