"""Matrices of 4-bit weights in groups along the depth. A weight is `(code - zero) * scale`, by its group's *grid*.

Every target reads one layout, in panels of 16 columns, so nothing is packed twice and a lookup shares a matmul's copy:

    codes  int32 [..., panels, depth / 8, 16]     byte j of a word has depth j in its low half, and 4 + j in its high
    grids        [..., panels, groups, fields, 16]

A grid of floats is a scale and a zero, or a scale alone with a zero of 8. A grid of uint16 has both in one field. All
16 bits are the scale, as an unsigned float with 4 bits of exponent, and the lowest 7 are also the zero, in eighths.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tcc.relay_ir.dtypes import FLOAT32, INT32, UINT16
from tcc.relay_ir.graph import Constant, Op, Operand, TensorType, Value, broadcast_shapes, require
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.ops.movement import pad
from tcc.relay_ir.ops.views import reshape
from tcc.relay_ir.symbolic import Dim, product, typical
from tcc.relay_ir.terms import Term, checked_index, reduce, scalar

PANEL, WORD = 16, 8  # columns, and codes
LARGEST_CODE = 15
LEAST_SCALE, SCALE_SHIFT, ZERO_MASK, ZERO_STEPS = 2.0**-15, 11, 127, 8  # of a grid of uint16
LEAST_SCALE_BITS = int(np.float32(LEAST_SCALE).view(np.int32))


def scale_and_zero(fields: Sequence[Term]) -> tuple[Term, Term]:
    if fields[0].dtype is UINT16:
        word = fields[0].cast(INT32)
        scale = ((word << SCALE_SHIFT) | LEAST_SCALE_BITS).bitcast(FLOAT32)
        return scale, (word & ZERO_MASK).cast(FLOAT32) * (1 / ZERO_STEPS)
    return fields[0].cast(FLOAT32), fields[1].cast(FLOAT32) if len(fields) > 1 else scalar(8, FLOAT32)


def code_of(word: Term, step: Dim) -> Term:
    """One of a word's eight."""
    return (word >> scalar(step % 4 * 8 + step // 4 * 4, INT32)) & LARGEST_CODE


def grid_of(grids: Operand, batch: Sequence[Dim], group: Dim, column: Dim) -> tuple[Term, Term]:
    fields = range(typical(grids.shape[-2]))
    return scale_and_zero([grids.broadcast((*batch, column // PANEL, group, n, column % PANEL)) for n in fields])


@dataclass(frozen=True)
class GroupedMatmul(Anchor):
    """Float32 [..., M, K] times codes and grids, whose leading axes broadcast.

    With `rounds`, a target may first round each group of the left operand, or each part of one, to 8 bits.
    """

    group: int
    columns: int
    rounds: bool

    @property
    def name(self) -> str:
        return "matmul_int4"

    def infer(self, x: TensorType, codes: TensorType, grids: TensorType) -> TensorType:
        fits = x.dtype is FLOAT32 and x.shape[-1] == codes.shape[-2] * WORD == grids.shape[-3] * self.group
        require(fits and broadcast_shapes(x.shape[:-2], codes.shape[:-3]) == x.shape[:-2], self, x, codes, grids)
        return TensorType(FLOAT32, (*x.shape[:-1], self.columns))

    def products(self, x: TensorType, codes: TensorType, grids: TensorType) -> Dim:
        return product(x.shape[:-1]) * codes.shape[-2] * WORD * self.columns

    def element(self, index: Index, x: Operand, codes: Operand, grids: Operand) -> Term:
        *batch, m, n = index

        def word_sum(at: Index) -> Term:
            (scale, zero), word = grid_of(grids, batch, at[0] // (self.group // WORD), n), at[0]
            bits = codes.broadcast((*batch, n // PANEL, word, n % PANEL))
            steps = (x[(*batch, m, word * WORD + k)] * (code_of(bits, k).cast(FLOAT32) - zero) for k in range(WORD))
            return functools.reduce(operator.add, steps) * scale

        return reduce("add", codes.shape[-2:-1], word_sum)


@dataclass(frozen=True)
class GroupedLookup(Op):
    """The columns that [M, 1] indices name, as float32 rows [M, depth]."""

    group: int
    columns: int
    depth: int

    @property
    def name(self) -> str:
        return "lookup_int4"

    def infer(self, indices: TensorType, codes: TensorType, grids: TensorType) -> TensorType:
        require(indices.dtype.is_integer and indices.shape[1:] == (1,) and len(codes.shape) == 3, self, indices, codes)
        return TensorType(FLOAT32, (indices.shape[0], self.depth))

    def element(self, index: Index, indices: Operand, codes: Operand, grids: Operand) -> Term:
        n, k = checked_index(indices[index[0], 0], self.columns), index[1]
        scale, zero = grid_of(grids, (), k // self.group, n)
        return (code_of(codes[n // PANEL, k // WORD, n % PANEL], k % WORD).cast(FLOAT32) - zero) * scale


class Grouped(NamedTuple):
    """A matrix of [..., depth, columns]. Its last group and its last panel may be partly unused."""

    codes: Value
    grids: Value
    group: int
    depth: int
    columns: int

    @staticmethod
    def of(codes: np.ndarray, grids: np.ndarray, group: int, depth: int, columns: int) -> Grouped:
        """With a stated order, an array is stored even if all its elements are the same."""
        stored = [Constant(x, tuple(range(x.ndim)))() for x in (codes, grids)]
        return Grouped(stored[0], stored[1], group, depth, columns)

    @staticmethod
    def pack(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, group: int) -> Grouped:
        """From uint8 codes [..., columns, depth] of 0 to 15, and float scales and zeros [..., columns, groups].

        `group` is 16 or a multiple of 32.
        """
        *_, columns, depth = codes.shape
        words = _in_panels(in_words(_padded(codes, -1, group)), 1)
        is_centred = zeros is None or (zeros == 8).all()
        fields = np.stack([scales] if zeros is None or is_centred else [scales, zeros.astype(scales.dtype)], -1)
        return Grouped.of(words, _in_panels(fields, 2), group, depth, columns)

    def multiply(self, x: Value, rounds: bool) -> Value:
        """`x @ self` in float32. A plain matrix takes an `x` of any rank."""
        rows = reshape(x, (product(x.shape[:-1]), self.depth)) if self.codes.rank == 3 else x
        rows = pad(rows.widened(), [(0, -self.depth % self.group)])
        y = GroupedMatmul(self.group, self.columns, rounds)(rows, self.codes, self.grids)
        return reshape(y, (*x.shape[:-1], self.columns))

    def look_up(self, indices: Value) -> Value:
        """The columns that [M, 1] indices name, as float32 rows."""
        return GroupedLookup(self.group, self.columns, self.depth)(indices, self.codes, self.grids)


def in_words(codes: np.ndarray) -> np.ndarray:
    """From uint8 [..., depth]."""
    quads = np.ascontiguousarray(codes).view(np.int32)
    return quads[..., ::2] | quads[..., 1::2] << 4


def _in_panels(array: np.ndarray, trailing: int) -> np.ndarray:
    """[..., columns, *rest] as [..., panels, *rest, 16], where `rest` has so many axes."""
    axis = array.ndim - 1 - trailing
    array = _padded(array, axis, PANEL)
    array = array.reshape(*array.shape[:axis], array.shape[axis] // PANEL, PANEL, *array.shape[axis + 1 :])
    return np.ascontiguousarray(np.moveaxis(array, axis + 1, -1))


def _padded(array: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    extra = -array.shape[axis] % multiple
    return np.pad(array, [(0, extra * (n == axis % array.ndim)) for n in range(array.ndim)]) if extra else array
