"""A list of tensors to which a branch or a loop appends, so that its length is not known until the model runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from tcc.frontend.aten.checks import check
from tcc.frontend.pytorch.tracing.control import ACTIVE, Detour
from tcc.relay_ir.errors import InvalidGraphError, TccError
from tcc.relay_ir.graph import Value, as_value, located
from tcc.relay_ir.ops.lists import TensorList, common_sizes
from tcc.relay_ir.ops.regions import mark
from tcc.relay_ir.ops.views import move_axis


class Grows(Detour):
    """A region has appended to a plain list, and has to be traced again with a `GrowingList` in its place."""

    def __init__(self, items: list[Any], like: Any) -> None:
        self.items, self.like = items, like


def appended(before: Sequence[Any], after: Sequence[Any]) -> torch.Tensor | None:
    """The first tensor that was added to the end of a list of tensors, if that is all that happened to it."""
    is_kept = len(after) > len(before) and all(a is b for a, b in zip(before, after, strict=False))
    return after[len(before)] if is_kept and all(isinstance(x, torch.Tensor) for x in after) else None


class GrowingList(list):
    """It is a list so that `torch.stack` and `torch.cat` take it. All that it holds as one is a tensor without a value.

    Its contents are storage of the tracer's, which regions pass on as they do any that they write to.
    """

    def __init__(self, items: Sequence[torch.Tensor], like: torch.Tensor | GrowingList, start: Value) -> None:
        """`like` may come from a region after the mark `start`."""
        self.control = ACTIVE.get()
        tracer = self.tracer = self.control.tracer
        self.device: torch.device = like.device
        first = TensorList.of([], like.value if isinstance(like, GrowingList) else tracer.handle(like).read(), start)
        self.sizes, self.start = first.sizes, mark()
        self.cells = [tracer.handle(tracer.fresh(x, self.device)).cell for x in (first.elements, first.table)]
        super().__init__([tracer.fake((), (), torch.float32, self.device)])
        self.control.lists.append(self)
        self.extend(items)

    @property
    def value(self) -> TensorList:
        return TensorList(self.cells[0].value, self.cells[1].value, self.sizes)

    @property
    def length(self) -> Any:
        return self.tracer.sizes.number(self.value.length)

    def append(self, item: Any) -> GrowingList:  # type: ignore[override]
        if not isinstance(item, torch.Tensor):
            self._refuse()
        handle = self.tracer.handle(item)
        try:
            with located(self.tracer.locate()):
                new = self.value.appended(handle.read())
        except InvalidGraphError as error:
            raise self.control.error(str(error)) from None
        self.cells[0].value, self.cells[1].value, self.sizes = (
            new.elements,
            new.table,
            common_sizes(self.start, new.sizes),
        )
        self._share(handle.cell)
        return self

    def extend(self, items: Any) -> GrowingList:  # type: ignore[override]
        for item in items:
            self.append(item)
        return self

    __iadd__ = extend

    def __getitem__(self, index: Any) -> torch.Tensor:  # type: ignore[override]
        if type(index) not in (int, torch.SymInt):
            self._refuse()
        start = mark()
        position = self.tracer.sizes.value(index) if type(index) is torch.SymInt else as_value(index)
        with located(self.tracer.locate()):
            item = self.value.item(position)
        self.tracer.checks.note_failures([item], start)
        tensor = self.tracer.fresh(item, self.device)
        self._share(self.tracer.handle(tensor).cell)
        return tensor

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def joined(self, dim: int = 0, *, is_stacked: bool) -> torch.Tensor:
        value, rank = self.value, len(self.sizes) + is_stacked
        if not -rank <= dim < rank:
            raise IndexError(f"Dimension out of range: {dim} of {rank}")
        self.tracer.checks.note_writes()
        with located(self.tracer.locate()):
            check(as_value(value.length) > 0, "an empty list of tensors cannot be joined.", ValueError, RuntimeError)
            value.require_alike(check, None if is_stacked else dim % rank)
            whole = move_axis(value.stacked(), 0, dim % rank) if is_stacked else value.joined(dim % rank)
        return self.tracer.fresh(whole, self.device)

    def _share(self, cell: Any) -> None:
        """The list holds a copy where eager's holds the tensor itself, so a write to that tensor spoils the list."""
        cell.rivals.add(self.cells[0])

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TccError(
            f"the length of a list at {self.tracer.locate() or 'the top of the model'} is not known until the model "
            "runs.\nSuch a list takes append, len, an index, torch.stack and torch.cat: join it into one tensor first."
        )

    __iter__ = __reversed__ = __contains__ = __setitem__ = __delitem__ = __eq__ = __ne__ = _refuse
    __len__ = __add__ = __radd__ = __mul__ = __rmul__ = __imul__ = __repr__ = __reduce_ex__ = _refuse
    clear = copy = count = index = insert = pop = remove = reverse = sort = _refuse
