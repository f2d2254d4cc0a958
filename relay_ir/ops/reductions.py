"""Reductions, scans and the statistics built on them. Reduced axes stay, with size 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcc.relay_ir.dtypes import BOOL, DType, Number
from tcc.relay_ir.graph import Op, Operand, TensorType, Value, as_value, require
from tcc.relay_ir.indexing import Index, dense_strides, replaced
from tcc.relay_ir.ops.pointwise import absolute, exp, is_nan, log, maximum
from tcc.relay_ir.ops.views import iota
from tcc.relay_ir.primitives import PRIMITIVES, identity, result_dtype
from tcc.relay_ir.symbolic import Dim, ceil_div, minimum, product
from tcc.relay_ir.terms import Term, reduce


@dataclass(frozen=True)
class Reduce(Op):
    combine: str  # add, mul, max or min
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(all(0 <= axis < len(x.shape) for axis in self.axes), self, x)
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorType(result_dtype(self.combine, [x.dtype]), shape)

    def element(self, index: Index, x: Operand) -> Term:
        def one(inner: Index) -> Term:
            return x[[inner[self.axes.index(axis)] if axis in self.axes else i for axis, i in enumerate(index)]]

        return reduce(self.combine, [x.shape[axis] for axis in self.axes], one)


@dataclass(frozen=True)
class PartialReduce(Op):
    """The first stage of a long reduction: like `Reduce`, but the first of the axes is reduced in pieces."""

    combine: str
    axes: tuple[int, ...]
    piece: int

    def infer(self, x: TensorType) -> TensorType:
        dtype, shape = Reduce(self.combine, self.axes).infer(x)
        return TensorType(dtype, replaced(shape, self.axes[0], ceil_div(x.shape[self.axes[0]], self.piece)))

    def element(self, index: Index, x: Operand) -> Term:
        axis = self.axes[0]
        start = index[axis] * self.piece
        shape = replaced(x.shape, axis, minimum(self.piece, x.shape[axis] - start))
        piece = Operand(x.dtype, shape, lambda inner: x[replaced(inner, axis, start + inner[axis])])
        return Reduce(self.combine, self.axes).element(index, piece)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        function: Any = PRIMITIVES[self.combine].function
        rest = function.reduce(
            x, self.axes[1:], x.dtype, keepdims=True, initial=identity(self.combine, DType(x.dtype.name))
        )
        return function.reduceat(rest, range(0, x.shape[self.axes[0]], self.piece), self.axes[0], x.dtype)


@dataclass(frozen=True)
class Scan(Op):
    """An inclusive running reduction along one axis."""

    combine: str
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(result_dtype(self.combine, [x.dtype]), x.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        return PRIMITIVES[self.combine].function.accumulate(x, self.axis, wide).astype(x.dtype)  # type: ignore[attr-defined]


def fold(combine: str, x: Value, axes: Sequence[int]) -> Value:
    axes = sorted(axis for axis in axes if x.shape[axis] != 1)
    return Reduce(combine, tuple(axes))(x) if axes else x


def count(x: Value, axes: Sequence[int]) -> Dim:
    return product(x.shape[axis] for axis in axes)


def mean(x: Value, axes: Sequence[int]) -> Value:
    return fold("add", x, axes) / count(x, axes)


def var_mean(x: Value, axes: Sequence[int], correction: Number = 0) -> tuple[Value, Value]:
    """In two passes, which stays accurate when the mean dwarfs the spread."""
    centre = mean(x, axes)
    deviation = x - centre
    degrees = maximum(as_value(count(x, axes), x.dtype) - correction, 0)
    return fold("add", deviation * deviation, axes) / degrees, centre


def extreme(combine: str, x: Value, axes: Sequence[int], positions: Value | None = None) -> tuple[Value, Value]:
    """The max or min and its first position, row-major over `axes` unless given. NaN wins."""
    best = fold(combine, x, axes)
    # A bound that fits in 32 bits lets a target search with twice the lanes.
    beyond = count(x, axes) if positions is None else positions.dtype.highest
    if positions is None:
        positions = as_value(0)
        for axis, stride in zip(axes, dense_strides([x.shape[axis] for axis in axes]), strict=True):
            positions = positions + iota(x.shape[axis], axis, x.rank) * stride
    hit = x.eq(best) | is_nan(x) if x.dtype is not BOOL else x.eq(best)
    return best, fold("min", hit.where(positions, beyond), axes)


def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    top = fold("max", x, axes)
    top = absolute(top).eq(math.inf).where(0, top)
    return log(fold("add", exp(x - top), axes)) + top


def softmax(x: Value, axis: int) -> Value:
    weights = exp(x - fold("max", x, [axis]))
    return weights * (1 / fold("add", weights, [axis]))


def log_softmax(x: Value, axis: int) -> Value:
    shifted = x - fold("max", x, [axis])
    return shifted - log(fold("add", exp(shifted), [axis]))
