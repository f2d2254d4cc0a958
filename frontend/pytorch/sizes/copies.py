"""Whether `contiguous` or `reshape` copies can depend on the sizes: a transposed row of one is contiguous.

Torch is kept from asking, since each question costs a trace at size 1. Those that prove to matter are asked afterwards.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tcc.frontend.pytorch.sizes.symbols import Sizes
from tcc.frontend.pytorch.tracing.storage import Cell, Handle
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.views import Slice, Strided, Windows
from tcc.relay_ir.symbolic import free


@dataclass(frozen=True)
class _Choice:
    source: Handle
    made: Cell
    values: tuple[Value, Value]
    """What the two cells held at the time."""
    memory_format: torch.memory_format | None
    """None for a reshape."""

    def ask(self) -> None:
        tensor = self.source.tensor
        tensor.is_contiguous(memory_format=self.memory_format or torch.contiguous_format)
        if self.made is not self.source.cell:
            for size in tensor.shape:
                bool(size == 1)

    def ask_for_gaps(self) -> None:
        """A window may leave none at the example's sizes. Torch remembers its first answer, which left no guard."""
        axes = list(zip(self.source.tensor.shape, self.source.tensor.stride(), strict=True))
        if self.memory_format in (torch.channels_last, torch.channels_last_3d):
            axes.append(axes.pop(1))
        for (_, outer), (size, inner) in pairwise(axis for axis in axes if not statically_known_true(axis[0] == 1)):
            bool(outer == size * inner)


class Copies:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._choices: list[_Choice] = []

    def unasked(self, func: Callable[..., Any]) -> AbstractContextManager[Any]:
        """The tracer does the same for the operators, but this method asks before it calls one."""
        return self._sizes.unguarded() if func is torch.Tensor.contiguous and self._sizes.symbols else nullcontext()

    def note(self, name: str, kwargs: Mapping[str, Any], source: Handle, made: Cell) -> None:
        if free(*source.value.shape):
            memory_format = kwargs.get("memory_format", torch.contiguous_format if name == "contiguous" else None)
            self._choices.append(_Choice(source, made, (source.cell.value, made.value), memory_format))

    def settle(self, seen: Collection[Cell], is_inspected: bool) -> None:
        """At the end of a call. The caller has `seen` some storage, and the model may have inspected its tensors."""
        for choice in self._choices:
            cells = choice.source.cell, choice.made
            is_written = tuple(cell.value for cell in cells) != choice.values
            is_shown = choice.memory_format is not None and (is_inspected or any(cell in seen for cell in cells))
            if (is_written or is_shown) and not any(map(self._sizes.depends_on_data, choice.source.tensor.shape)):
                choice.ask()
                if is_written and any(isinstance(op, Slice | Strided | Windows) for op in choice.source.views):
                    choice.ask_for_gaps()
        self._choices = []
