"""Lists of tensors whose length is not known until the model runs. The items have one dtype and one rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.errors import InvalidGraphError
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.indexing import replaced
from tcc.relay_ir.ops.measures import measure
from tcc.relay_ir.ops.movement import Concat, Scatter, stack, take, wrap_negative
from tcc.relay_ir.ops.reductions import Scan, fold
from tcc.relay_ir.ops.regions import Round, is_measured_after, loop
from tcc.relay_ir.ops.views import full, iota, move_axis, narrow, reshape, select, unsqueeze
from tcc.relay_ir.symbolic import Dim, product

Sizes = tuple[Dim | None, ...]
_USUAL_SIZE = 16


def common_sizes(sizes: Sizes, item: Value, start: Value) -> Sizes:
    """What is left of the sizes that all items share once another joins. Those measured after the mark do not last."""
    if len(sizes) != item.rank:
        raise InvalidGraphError(f"it puts tensors of {len(sizes)} and of {item.rank} dimensions in one list")
    return tuple(a if a == b and not is_measured_after(start, b) else None for a, b in zip(sizes, item.shape, strict=True))


class TensorList(NamedTuple):
    """Whoever joins the items must first see to it that `agree` holds."""

    elements: Value
    """Of all items, end to end."""
    table: Value
    """A row for each item: its sizes, and then their product."""
    sizes: Sizes
    """Those that all items are known to share."""

    @staticmethod
    def of(items: Sequence[Value], like: Value, start: Value) -> TensorList:
        """With room for items like another. `start` marks the point after which items may come from regions."""
        nothing = full((0,), 0, like.dtype), full((0, like.rank + 1), 0, INT64)
        result = TensorList(*nothing, common_sizes(like.shape, like, start))
        for item in items:
            result = result.appended(item, start)
        return result

    @property
    def length(self) -> Dim:
        return self.table.shape[0]

    def appended(self, item: Value, start: Value) -> TensorList:
        if item.dtype is not self.elements.dtype:
            raise InvalidGraphError(f"it puts {item.dtype} and {self.elements.dtype} in one list")
        sizes, row = common_sizes(self.sizes, item, start), stack([*map(as_value, (*item.shape, item.numel))], 0)
        elements = Concat(0)(self.elements, reshape(item, (item.numel,)))
        return TensorList(elements, Concat(0)(self.table, unsqueeze(row, 0)), sizes)

    def item(self, position: Value) -> Value:
        """It is an index error if there is none. A negative position counts from the end."""
        at = wrap_negative(position, self.length)
        if None not in self.sizes:
            return take(self.stacked(), 0, at)
        row, ends = take(self.table, 0, at), Scan("add", 0)(select(self.table, 1, len(self.sizes)))
        shape = [measure(select(row, 0, n), _USUAL_SIZE) if size is None else size for n, size in enumerate(self.sizes)]
        first = take(ends, 0, at) - product(shape)
        return reshape(take(self.elements, 0, iota(product(shape)) + first, trusted=True), shape)

    def agree(self, spared: int | None = None) -> Value:
        """Whether there are items, and they have the same size along all axes but one."""
        holds = as_value(self.length) > 0
        for axis, size in enumerate(self.sizes):
            if size is None and axis != spared:
                holds &= self._over("min", axis).eq(self._over("max", axis))
        return holds

    def stacked(self, insist: Callable[[Value], None] | None = None) -> Value:
        """Along a new first axis. `insist` is given what must hold for that, as it is in `joined`."""
        if insist:
            insist(self.agree())
        shape = (self.length, *self._shape(None))
        return reshape(narrow(self.elements, 0, 0, product(shape)), shape)

    def joined(self, axis: int, insist: Callable[[Value], None]) -> Value:
        insist(self.agree(axis))
        shape = self._shape(axis)
        if axis == 0:
            return reshape(narrow(self.elements, 0, 0, product(shape)), shape)
        if (each := self.sizes[axis]) is not None:
            items = reshape(self.elements, (self.length, *replaced(shape, axis, each)))
            return reshape(move_axis(items, 0, axis), shape)
        alike = self._replace(sizes=(*shape[:axis], None, *shape[axis + 1 :]))

        def place(number: Value, first: Value, whole: Value) -> Round:
            item = alike.item(number)
            whole = Scatter(axis)(whole, iota(item.shape[axis], axis, item.rank) + first, item)
            return Round(number + 1 < self.length, [number + 1, first + item.shape[axis], whole])

        return loop(as_value(self.length) > 0, [as_value(0), as_value(0), full(shape, 0, self.elements.dtype)], place)[2]

    def _over(self, combine: str, axis: int) -> Value:
        return reshape(fold(combine, select(self.table, 1, axis), [0]), ())

    def _shape(self, summed: int | None) -> tuple[Dim, ...]:
        """Where items disagree it has their least size, so that it never reaches past the elements."""
        shape: list[Dim] = []
        for axis, size in enumerate(self.sizes):
            if size is None:
                found = self._over("add" if axis == summed else "min", axis)
                shape.append(measure((as_value(self.length) > 0).where(found, 0), _USUAL_SIZE))
            else:
                shape.append(size * self.length if axis == summed else size)
        return tuple(shape)
