"""Operators that rearrange elements in ways that a view cannot: padding, joining, gathering and scattering."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tcc.relay_ir.dtypes import Number
from tcc.relay_ir.errors import IndexOutOfRangeError
from tcc.relay_ir.graph import Op, Operand, Pointwise, TensorType, Value, as_value, broadcast_shapes, require
from tcc.relay_ir.indexing import Index, Shape, dense_strides, replaced
from tcc.relay_ir.ops.pointwise import in_logic
from tcc.relay_ir.ops.views import along, expand, iota, narrow, reshape, unsqueeze
from tcc.relay_ir.primitives import PRIMITIVES
from tcc.relay_ir.symbolic import Dim, at_most, total
from tcc.relay_ir.terms import Term, all_of, as_index, checked_index, guard, nonnegative, with_checks, within


@dataclass(frozen=True)
class Copy(Pointwise):
    """The same tensor, in memory of its own. `order` fixes the layout: the axes from the outermost inwards."""

    order: tuple[int, ...] | None = None

    def infer(self, x: TensorType) -> TensorType:
        return x

    def element(self, index: Index, x: Operand) -> Term:
        return x[index]


@dataclass(frozen=True)
class Overlay(Op):
    """The first operand with the second written over it, from `starts` and at `steps`. What overhangs is cut."""

    starts: Shape
    steps: tuple[int, ...]

    def infer(self, base: TensorType, patch: TensorType) -> TensorType:
        require(
            base.dtype is patch.dtype and len(base.shape) == len(patch.shape) == len(self.starts), self, base, patch
        )
        return base

    def element(self, index: Index, base: Operand, patch: Operand) -> Term:
        offsets = [(i - start, step) for i, start, step in zip(index, self.starts, self.steps, strict=True)]
        inner = [offset // step for offset, step in offsets]
        aligned = all_of(nonnegative(-(offset % step)) for offset, step in offsets)
        return guard(within(inner, patch.shape) & aligned, patch[inner], base[index])


class Patch(Overlay):
    """An overlay that cuts nothing off and has no kernel: its operands are made in its memory, one over the other."""


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        require(len({(part.dtype, replaced(part.shape, self.axis)) for part in parts}) == 1, self, *parts)
        size = total(part.shape[self.axis] for part in parts)
        return TensorType(parts[0].dtype, replaced(parts[0].shape, self.axis, size))

    def element(self, index: Index, first: Operand, *rest: Operand) -> Term:
        if not rest:
            return first[index]
        beyond = index[self.axis] - first.shape[self.axis]
        return guard(nonnegative(beyond), self.element(replaced(index, self.axis, beyond), *rest), first[index])

    def evaluate(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Gather(Op):
    """Reads `axes` at the positions that the index tensors give. All operands have one rank; other axes broadcast.

    `trusted` skips the range check, for indices that the compiler made itself.
    """

    axes: tuple[int, ...]
    trusted: bool = False

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        valid = all(i.dtype.is_integer and len(i.shape) == len(x.shape) for i in indices)
        require(valid and len(indices) == len(self.axes), self, x, *indices)
        rest = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        shape = broadcast_shapes(rest, *(i.shape for i in indices))
        if 0 in x.shape and 0 not in shape:
            raise IndexOutOfRangeError
        return TensorType(x.dtype, shape)

    def element(self, index: Index, x: Operand, *indices: Operand) -> Term:
        source = list(index)
        for axis, positions in zip(self.axes, indices, strict=True):
            at = positions[index]
            source[axis] = as_index(at, 0) if self.trusted else checked_index(at, x.shape[axis])
        return with_checks(x[source], [source[axis] for axis in self.axes])


@dataclass(frozen=True)
class Lookup(Op):
    """The columns of a matrix that [M, 1] indices name, as M rows. A target reads them where its matmul does."""

    def infer(self, matrix: TensorType, indices: TensorType) -> TensorType:
        require(
            len(matrix.shape) == 2 and indices.dtype.is_integer and indices.shape[1:] == (1,), self, matrix, indices
        )
        return TensorType(matrix.dtype, (indices.shape[0], matrix.shape[0]))

    def element(self, index: Index, matrix: Operand, indices: Operand) -> Term:
        column = checked_index(indices[index[0], 0], matrix.shape[1])
        return with_checks(matrix[index[1], column], [column])


@dataclass(frozen=True)
class Scatter(Op):
    """The first operand, with updates written along an axis at the given positions, in row-major order.

    The indices broadcast to the updates, which may be smaller than the base on the other axes.
    `combine` is the primitive that merges an update with what is there; None replaces it.
    """

    axis: int
    combine: str | None = None

    def infer(self, base: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        fits = len(base.shape) == len(updates.shape) and broadcast_shapes(indices.shape, updates.shape) == updates.shape
        require(fits and indices.dtype.is_integer and base.dtype is updates.dtype, self, base, indices, updates)
        return base

    def evaluate(self, base: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        where: list[np.ndarray] = list(np.indices(updates.shape, sparse=True))
        where[self.axis] = np.broadcast_to(indices, updates.shape)
        if ((where[self.axis] < 0) | (where[self.axis] >= base.shape[self.axis])).any():
            raise IndexOutOfRangeError
        result = base.copy()
        if self.combine is None:
            result[tuple(where)] = updates
        else:
            PRIMITIVES[self.combine].function.at(result, tuple(where), updates)  # type: ignore[attr-defined]
        return result


def pad(x: Value, padding: Sequence[tuple[Dim, Dim]], fill: Value | Number = 0) -> Value:
    """Pads the last axes by (before, after) each. Negative amounts cut."""
    padding = [(0, 0)] * (x.rank - len(padding)) + list(padding)
    shape = [size + before + after for size, (before, after) in zip(x.shape, padding, strict=True)]
    if all(at_most(amount, 0) for pair in padding for amount in pair):
        for axis, (before, _) in enumerate(padding):
            x = narrow(x, axis, -before, shape[axis])
        return x
    return Overlay(tuple(before for before, _ in padding), (1,) * x.rank)(expand(as_value(fill, x.dtype), shape), x)


def pad_axis(x: Value, axis: int, before: Dim, after: Dim, fill: Number = 0) -> Value:
    return pad(x, [(before, after), *[(0, 0)] * (x.rank - 1 - axis)], fill)


def update_slice(base: Value, patch: Value, axis: int, start: Dim, step: int = 1) -> Value:
    starts, steps = [0 if n != axis else start for n in range(base.rank)], [1] * base.rank
    steps[axis] = step
    return Overlay(tuple(starts), tuple(steps))(base, patch)


def dilate(x: Value, axis: int, step: int) -> Value:
    """Puts `step - 1` zeros between neighbours."""
    zeros = expand(as_value(0, x.dtype), replaced(x.shape, axis, (x.shape[axis] - 1) * step + 1))
    return x if step == 1 else update_slice(zeros, x, axis, 0, step)


def triangle(upper: bool, x: Value, diagonal: Value | Dim = 0) -> Value:
    """With zeros on the other side of a diagonal of the last two axes."""
    offset = iota(x.shape[-1]) - iota(x.shape[-2], 0, 2)
    return (offset >= diagonal if upper else offset <= diagonal).where(x, 0)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return parts[0] if len(parts) == 1 else Concat(axis)(*parts)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def wrap_negative(indices: Value, size: Dim) -> Value:
    indices = indices.cast(as_value(0).dtype)
    return (indices < 0).where(indices + size, indices)


def take(x: Value, axis: int, indices: Value, trusted: bool = False) -> Value:
    """Replaces an axis by the axes of `indices`, as `numpy.take` does."""
    flat = reshape(indices, replaced([1] * x.rank, axis, indices.numel))
    return reshape(Gather((axis,), trusted)(x, flat), replaced(x.shape, axis, *indices.shape))


def flat_positions(indices: Sequence[Value], sizes: Sequence[Dim]) -> Value:
    """Row-major positions in a box, and -1 wherever any of the indices is outside it."""
    flat, inside = as_value(0), as_value(0).eq(0)
    for index, size, stride in zip(indices, sizes, dense_strides(sizes), strict=True):
        flat, inside = flat + index * stride, inside & (index >= 0) & (index < size)
    return inside.where(flat, -1)


def merge(base: Value, axis: int, indices: Value, updates: Value, combine: str | None) -> Value:
    """A scatter in any dtype: 16-bit floats accumulate in float32, which the result then has."""
    if combine is None:
        return Scatter(axis)(base, indices, updates)
    return Scatter(axis, in_logic(combine, base))(base.widened(), indices, updates.widened())


def put(base: Value, positions: Value, updates: Value, combine: str | None = None) -> Value:
    """Writes the updates at row-major positions of the base."""
    positions, updates = along(positions, 0, 1), along(expand(updates, positions.shape), 0, 1)
    return reshape(Scatter(0, combine)(along(base, 0, 1), positions, updates), base.shape)
