"""Views: operators that only map indices, and so cost nothing once they are fused into a reader."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tcc.relay_ir.dtypes import INT64, DType, Number
from tcc.relay_ir.graph import Node, Op, Operand, TensorType, Value, as_value, broadcast_shapes, require
from tcc.relay_ir.indexing import Index, Shape, broadcast_index, position, replaced, reshape_index, unflatten_index
from tcc.relay_ir.ops.measures import measured
from tcc.relay_ir.symbolic import Dim, Expr, product, typical
from tcc.relay_ir.terms import Term, scalar


class View(Op):
    source: Callable[[Index, Shape], Index]  # (the result's index, the operand's shape) -> the operand's index

    def element(self, index: Index, x: Operand) -> Term:
        return x[self.source(index, x.shape)]


def beneath_views(x: Value) -> Value:
    while isinstance(x.op, View):
        (x,) = x.operands
    return x


class Bijection(View):
    """A view that shows every element exactly once."""

    inverse: Callable[[Shape], Bijection]  # given the operand's shape


def moved_index(chain: Sequence[Node], index: Index) -> Index:
    """Where an element ends up after a chain of nodes that are pointwise or one-to-one views."""
    for node in chain:
        if isinstance(node.op, Bijection):
            index = node.op.inverse(node.operands[0].shape).source(index, node.types[0].shape)
    return index


@dataclass(frozen=True)
class Reshape(Bijection):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        # Symbolic sizes may agree only under the checks made at the call, such as `n % 2 == 0`.
        fits = typical(product(x.shape)) == typical(product(self.shape))
        require(fits or measured(*x.shape, *self.shape), self, x)
        return TensorType(x.dtype, self.shape)

    def source(self, index: Index, shape: Shape) -> Index:
        return reshape_index(index, self.shape, shape)

    def inverse(self, shape: Shape) -> Bijection:
        return Reshape(shape)


@dataclass(frozen=True)
class Permute(Bijection):
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.axes) == list(range(len(x.shape))), self, x)
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.axes))

    def source(self, index: Index, shape: Shape) -> Index:
        return tuple(index[self.axes.index(axis)] for axis in range(len(shape)))

    def inverse(self, shape: Shape) -> Bijection:
        return Permute(tuple(self.axes.index(axis) for axis in range(len(shape))))


@dataclass(frozen=True)
class Expand(View):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(broadcast_shapes(x.shape, self.shape) == self.shape, self, x)
        return TensorType(x.dtype, self.shape)

    def source(self, index: Index, shape: Shape) -> Index:
        return broadcast_index(index, shape)


@dataclass(frozen=True)
class Slice(View):
    axis: int
    start: Dim
    size: Dim
    step: Dim = 1

    def infer(self, x: TensorType) -> TensorType:
        ends = (typical(self.start), typical(self.start + (self.size - 1) * self.step))
        fits = typical(self.size) == 0 or 0 <= min(ends) <= max(ends) < typical(x.shape[self.axis])
        require(fits or measured(self.start, self.size, x.shape[self.axis]), self, x)
        return TensorType(x.dtype, replaced(x.shape, self.axis, self.size))

    def source(self, index: Index, shape: Shape) -> Index:
        return replaced(index, self.axis, self.start + index[self.axis] * self.step)


@dataclass(frozen=True)
class Roll(Bijection):
    axis: int
    shift: Dim

    def infer(self, x: TensorType) -> TensorType:
        return x

    def source(self, index: Index, shape: Shape) -> Index:
        return replaced(index, self.axis, (index[self.axis] - self.shift) % shape[self.axis])

    def inverse(self, shape: Shape) -> Bijection:
        return Roll(self.axis, -self.shift)


@dataclass(frozen=True)
class Windows(View):
    """Sliding windows along an axis. The position within a window becomes a new last axis."""

    axis: int
    count: Dim
    size: Dim
    step: Dim
    dilation: Dim = 1

    def infer(self, x: TensorType) -> TensorType:
        reach = (self.count - 1) * self.step + (self.size - 1) * self.dilation
        require(typical(self.count * self.size) == 0 or typical(reach) < typical(x.shape[self.axis]), self, x)
        return TensorType(x.dtype, (*replaced(x.shape, self.axis, self.count), self.size))

    def source(self, index: Index, shape: Shape) -> Index:
        return replaced(index[:-1], self.axis, index[self.axis] * self.step + index[-1] * self.dilation)


@dataclass(frozen=True)
class Strided(View):
    """Any strides over the operand's elements, taken in row-major order."""

    shape: Shape
    strides: Shape
    offset: Dim

    def infer(self, x: TensorType) -> TensorType:
        reach = self.offset + position([size - 1 for size in self.shape], self.strides)
        require(0 in self.shape or 0 <= typical(self.offset) <= typical(reach) < typical(product(x.shape)), self, x)
        return TensorType(x.dtype, self.shape)

    def source(self, index: Index, shape: Shape) -> Index:
        return unflatten_index(self.offset + position(index, self.strides), shape)


@dataclass(frozen=True)
class Iota(Op):
    size: Dim

    def infer(self) -> TensorType:
        return TensorType(INT64, (self.size,))

    def element(self, index: Index) -> Term:
        return scalar(index[0])


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


def permute(x: Value, axes: Sequence[int]) -> Value:
    return x if list(axes) == sorted(axes) else Permute(tuple(axes))(x)


def expand(x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else Expand(tuple(shape))(x)


def narrow(x: Value, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Value:
    return x if (start, size, step) == (0, x.shape[axis], 1) else Slice(axis, start, size, step)(x)


def transpose(x: Value, a: int = -2, b: int = -1) -> Value:
    axes = list(range(x.rank))
    axes[a], axes[b] = axes[b], axes[a]
    return permute(x, axes)


def move_axis(x: Value, source: int, destination: int) -> Value:
    axes = [axis for axis in range(x.rank) if axis != source]
    axes.insert(destination, source)
    return permute(x, axes)


def unsqueeze(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def select(x: Value, axis: int, index: Dim) -> Value:
    return squeeze(narrow(x, axis, index, 1), [axis])


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of the given rank."""
    return reshape(x, (x.numel, *[1] * (rank - 1 - axis)))


def iota(size: Dim, axis: int = 0, rank: int = 1) -> Value:
    return along(Iota(size)(), axis, rank)


def full(shape: Sequence[Dim], fill: Value | Number | Expr, dtype: DType) -> Value:
    return expand(as_value(fill, dtype).cast(dtype), shape)


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    return [narrow(x, axis, end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.rank) + x.shape, strict=True))
    spaced = reshape(x, [n for _, size in pairs for n in (1, size)])
    return reshape(expand(spaced, [n for pair in pairs for n in pair]), [a * b for a, b in pairs])


def leading(x: Value, shape: Shape, spared: int | None = None) -> Value:
    """The first elements of each axis but the spared one, as many as the shape has."""
    for axis in range(x.rank):
        x = x if axis == spared else narrow(x, axis, 0, shape[axis])
    return x
