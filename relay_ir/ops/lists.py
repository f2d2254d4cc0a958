"""Lists of tensors whose length is not known until the model runs. The items have one dtype and one rank."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.errors import InvalidGraphError
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.indexing import replaced
from tcc.relay_ir.ops.measures import measure
from tcc.relay_ir.ops.movement import Concat, Scatter, stack, take, wrap_negative
from tcc.relay_ir.ops.reductions import Scan, fold
from tcc.relay_ir.ops.regions import Round, is_measured_after, loop, mark
from tcc.relay_ir.ops.views import expand, full, iota, move_axis, narrow, reshape, select, unsqueeze
from tcc.relay_ir.symbolic import Dim, product

Sizes = tuple[Dim | None, ...]
_USUAL_SIZE = 16


def common_sizes(start: Value, *shapes: Sizes) -> Sizes:
    """The sizes on which the shapes agree, except for those that were measured after the mark."""
    if len({*map(len, shapes)}) > 1:
        raise InvalidGraphError("it puts tensors of different ranks in one list")
    shared = (first if {first} == {*rest, first} else None for first, *rest in zip(*shapes, strict=True))
    return tuple(None if size is None or is_measured_after(start, size) else size for size in shared)


@dataclass(frozen=True)
class TensorList:
    elements: Value
    """Of all items, end to end."""
    table: Value
    """A row for each item: its sizes, and then their product."""
    sizes: Sizes
    """Those that all items are known to share."""

    @staticmethod
    def of(items: Sequence[Value], like: Value | TensorList, start: Value) -> TensorList:
        """With room for items like another, or like another list's, which may come from a region after the mark."""
        dtype, sizes = like.type if isinstance(like, Value) else (like.elements.dtype, like.sizes)
        empty = TensorList(full((0,), 0, dtype), full((0, len(sizes) + 1), 0, INT64), common_sizes(start, sizes))
        return functools.reduce(TensorList.appended, items, empty)

    @staticmethod
    def split(x: Value, axis: int, lengths: Value | None, keeps_axis: bool = True) -> TensorList:
        """Pieces of some lengths along the first axis, or slices along any."""
        if lengths is None:
            count, sizes = x.shape[axis], cast(Sizes, replaced(x.shape, axis, *[1] * keeps_axis))
        elif axis == 0:
            count, sizes = lengths.numel, (None, *x.shape[1:])
        else:
            raise InvalidGraphError("only the first axis can be split into a varying number of uneven pieces")
        columns = [as_value(cast(Value, lengths) if size is None else size) for size in sizes]
        columns.append(functools.reduce(operator.mul, columns, as_value(1)))
        table = stack([expand(column, (count,)) for column in columns], 1)
        return TensorList(reshape(move_axis(x, axis, 0), (x.numel,)), table, sizes)

    @property
    def length(self) -> Dim:
        return self.table.shape[0]

    def appended(self, item: Value) -> TensorList:
        if item.dtype is not self.elements.dtype:
            raise InvalidGraphError(f"it puts {item.dtype} and {self.elements.dtype} in one list")
        sizes, row = common_sizes(mark(), self.sizes, item.shape), stack([*map(as_value, (*item.shape, item.numel))], 0)
        elements = Concat(0)(self.elements, reshape(item, (item.numel,)))
        return TensorList(elements, Concat(0)(self.table, unsqueeze(row, 0)), sizes)

    def item(self, position: Value) -> Value:
        """It is an index error if there is none. A negative position counts from the end."""
        at = wrap_negative(position, self.length)
        if self.length == 0:
            return take(full((1, *(size or 1 for size in self.sizes)), 0, self.elements.dtype), 0, at * at + 1)
        if None not in self.sizes:
            return take(self.stacked(), 0, at)
        row, ends = take(self.table, 0, at), Scan("add", 0)(select(self.table, 1, len(self.sizes)))
        shape = [measure(select(row, 0, n), _USUAL_SIZE) if size is None else size for n, size in enumerate(self.sizes)]
        first = take(ends, 0, at) - product(shape)
        return reshape(take(self.elements, 0, iota(product(shape)) + first, trusted=True), shape)

    def require_alike(self, insist: Callable[[Value, str], None], spared: int | None = None) -> None:
        """Gives `insist` what must hold for the items to be stacked, or to be joined along the spared axis."""
        for axis, size in enumerate(self.sizes):
            if size is None and axis != spared:
                agree = self._over("min", axis) >= self._over("max", axis)
                insist(agree, f"tensors that differ in their size along axis {axis} cannot be joined.")

    def stacked(self) -> Value:
        """Along a new first axis."""
        shape = (self.length, *self._shape(None))
        return reshape(narrow(self.elements, 0, 0, product(shape)), shape)

    def joined(self, axis: int) -> Value:
        shape = self._shape(axis)
        if axis == 0:
            return reshape(narrow(self.elements, 0, 0, product(shape)), shape)
        if (each := self.sizes[axis]) is not None:
            items = reshape(self.elements, (self.length, *replaced(shape, axis, each)))
            return reshape(move_axis(items, 0, axis), shape)
        alike = replace(self, sizes=(*shape[:axis], None, *shape[axis + 1 :]))

        def place(number: Value, first: Value, whole: Value) -> Round:
            item = alike.item(number)
            whole = Scatter(axis)(whole, iota(item.shape[axis], axis, item.rank) + first, item)
            return Round(number + 1 < self.length, [number + 1, first + item.shape[axis], whole])

        return loop(as_value(self.length) > 0, [as_value(0), as_value(0), full(shape, 0, self.elements.dtype)], place)[
            2
        ]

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
