"""Makes mutation functional. Each storage is a cell that holds its current value, and a tensor is a view of a cell.

Reading a tensor replays its chain of views on the cell's value; writing runs the chain backwards.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from tcc.frontend.assumptions import fixed
from tcc.frontend.aten.table import Refusal
from tcc.frontend.pytorch.tensors import pair_layout
from tcc.relay_ir.graph import Bitcast, Input, Op, Value, placeholder
from tcc.relay_ir.indexing import Shape, dense_strides, order_of, position
from tcc.relay_ir.ops.bits import Reinterpret
from tcc.relay_ir.ops.movement import Scatter, put, take, update_slice, wrap_negative
from tcc.relay_ir.ops.views import Bijection, Slice, Strided, iota, permute, reshape, squeeze
from tcc.relay_ir.symbolic import Dim, typical

_STALE = "what a write may have changed"


@dataclass(eq=False)
class Cell:
    """A storage, seen as the tensor that it was made for."""

    value: Value
    strides: Any
    """That tensor's strides and offset, as torch gives them."""
    offset: Any
    rivals: "set[Cell]" = field(default_factory=set)
    """The cells that are this same storage if a branch or a loop goes one way, and not if it goes another."""


@dataclass(frozen=True)
class Picked(Op):
    """A step in a chain of views that narrows an axis to one element, at a position that comes from data."""

    axis: int
    at: Value
    extent: Dim
    pitch: Any
    """The bytes between neighbours along the axis, as torch gives them."""

    def __call__(self, *operands: Value) -> Value:
        (x,) = operands
        return take(x, self.axis, reshape(self.at, (1,)))


@dataclass(frozen=True, eq=False)
class Views:
    """A chain of views. It shares its beginning with the chains before it, which would else take quadratic memory."""

    last: tuple[Op, ...] = ()
    before: "Views | None" = None

    def then(self, *ops: Op) -> "Views":
        return Views(ops, self) if ops else self

    def __bool__(self) -> bool:
        return bool(self.last)

    def __iter__(self) -> Iterator[Op]:
        links = [self]
        while before := links[-1].before:
            links.append(before)
        return (op for link in reversed(links) for op in link.last)


@dataclass(eq=False)
class Handle:
    """What a traced tensor stands for."""

    tensor: torch.Tensor
    cell: Cell
    views: Views
    value: Value
    seen: Value
    """The cell's value of which `value` is the view."""

    def read(self) -> Value:
        if self.seen is not self.cell.value:
            self.seen = self.value = self.cell.value
            for op in self.views:
                self.value = op(self.value)
        return self.value

    def write(self, value: Value) -> None:
        self.cell.value = _written(self.cell.value, tuple(self.views), value)
        for rival in self.cell.rivals:
            rival.value = stale(rival.value)
        if not self.views:
            self.seen = self.value = value

    @property
    def is_window(self) -> bool:
        """Whether the tensor's dtype, strides and offset say which elements of the cell it shows."""
        return not any(isinstance(op, Picked | Bitcast | Reinterpret) for op in self.views)

    def picked(self, tensor: torch.Tensor, axis: int, at: Value) -> "Handle":
        x = self.read()
        extent, pitch = x.shape[axis], self.tensor.stride(axis) * x.dtype.size
        step = Picked(axis, wrap_negative(at, extent), extent, pitch)
        handle = Handle(tensor, self.cell, self.views.then(step), step(x), self.cell.value)
        return handle.viewed(tensor, squeeze(handle.value, [axis]))

    def viewed(self, tensor: torch.Tensor, value: Value) -> "Handle":
        """The handle of a tensor whose value is a chain of views of this one's."""
        return Handle(tensor, self.cell, self.views.then(*_chain(self.read(), value)), value, self.cell.value)


def make_rivals(new: Cell, old: Cell) -> None:
    for rival in (old, *old.rivals):
        new.rivals.add(rival)
        rival.rivals.add(new)


def stale(like: Value) -> Value:
    """What a cell holds once a rival has been written to. A graph that reads it is refused."""
    return placeholder(_STALE, like.dtype, like.shape)


def is_stale(value: Value) -> bool:
    return isinstance(value.op, Input) and value.op.label is _STALE


def whole(tensor: torch.Tensor, value: Value) -> Handle:
    """The handle of a tensor with a new storage."""
    return Handle(tensor, Cell(value, *pair_layout(tensor)[1:]), Views(), value, value)


def _chain(start: Value, end: Value) -> tuple[Op, ...]:
    ops: list[Op] = []
    while end != start:
        ops.append(end.op)
        (end,) = end.operands
    return tuple(ops[::-1])


def _written(base: Value, views: tuple[Op, ...], value: Value) -> Value:
    if views and value.numel == 0:
        return base
    bases = [base]
    for number, op in enumerate(views):
        is_slice = isinstance(op, Slice) and isinstance(op.step, int)
        if not (is_slice or isinstance(op, Bijection | Bitcast | Reinterpret | Picked)):
            value = _put_through(bases[-1], views[number:], value)
            break
        bases.append(op(bases[-1]))
    for op, base in reversed(list(zip(views, bases[:-1], strict=False))):
        if isinstance(op, Bijection):
            value = op.inverse(base.shape)(value)
        elif isinstance(op, Bitcast | Reinterpret):
            value = type(op)(base.dtype)(value)
        elif isinstance(op, Picked):
            value = Scatter(op.axis)(base, op.at, value)
        elif isinstance(op, Slice):
            value = update_slice(base, value, op.axis, op.start, cast(int, op.step))
    return value


def _put_through(base: Value, views: tuple[Op, ...], value: Value) -> Value:
    """The first view may show an element twice, so only the elements that the whole chain reaches can be written."""
    if any(isinstance(op, Reinterpret) for op in views):
        raise Refusal("a write through overlapping windows and a dtype of another size")
    positions = reshape(iota(base.numel), base.shape)
    for op in views:
        positions = positions if isinstance(op, Bitcast) else op(positions)
    return put(base, positions, value if value.dtype is base.dtype else Bitcast(base.dtype)(value))


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements fill a range of memory, each once."""
    expected = dense_strides(shape, order_of(strides))
    axes = zip(shape, strides, expected, strict=True)
    return 0 in shape or all(size == 1 or typical(stride) == typical(wanted) for size, stride, wanted in axes)


def window(base: Value, base_strides: Shape, shape: Shape, strides: Shape, offset: Dim) -> Value:
    """What `as_strided` shows of a storage that holds `base`. The offset counts from the first element of `base`."""
    if 0 in shape:
        return Strided(shape, strides, 0)(base)
    if is_dense(base.shape, base_strides):
        base = permute(base, order_of(base_strides))
    else:
        offset, *steps = _without_gaps(base.shape, base_strides, shape, strides, offset)
        strides = tuple(steps)
    last = offset + position([size - 1 for size in shape], strides)
    if typical(offset) < 0 or typical(last) >= base.typical_numel:
        raise Refusal("a window onto memory outside the tensor")
    return Strided(shape, strides, offset)(base)


def _without_gaps(base_shape: Shape, base_strides: Shape, shape: Shape, strides: Shape, offset: Dim) -> list[Dim]:
    """The window's offset and strides over the base's elements in row-major order."""

    def index(distance: Dim) -> list[int]:
        steps, rest = [0] * len(base_shape), fixed(distance)
        for axis in order_of(base_strides):
            if base_strides[axis] != 0 and base_shape[axis] != 1:
                steps[axis], rest = divmod(rest, fixed(base_strides[axis]))
        if rest:
            raise Refusal("a window onto memory outside the tensor")
        return steps

    start, steps = index(offset), [index(0 if size == 1 else step) for size, step in zip(shape, strides, strict=True)]
    for axis, extent in enumerate(base_shape):
        reach = start[axis] + sum((fixed(size) - 1) * step[axis] for size, step in zip(shape, steps, strict=True))
        if start[axis] < 0 or reach >= fixed(extent):
            raise Refusal("a window onto memory outside the tensor")
    return [position(each, dense_strides(base_shape)) for each in (start, *steps)]
