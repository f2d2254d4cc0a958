"""Finds the patches that the transforms would get wrong, by their energy: the weighted sum of their squares.

The transforms turn an infinity into NaN, and can overflow where the result does not. Either shows as an energy that is
not finite. They also leave in each output a rounding error in proportion to the whole patch, even where that lies
outside its window or under a weight of zero. So no part of a window may be much fainter than the patch.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.loops.ir import Address, Buffer
from tcc.relay_ir.dtypes import BOOL, FLOAT32, INT32
from tcc.relay_ir.graph import Constant, Operand, Value, constant
from tcc.relay_ir.symbolic import Dim, Symbol, substitute
from tcc.relay_ir.terms import Term, nonnegative, scalar

LARGEST_WEIGHT = 1e10
"""With this, inputs whose squares are finite cannot overflow in the transforms or the sums."""

_MOST_CONTRAST = 128  # of a patch's energy to a quadrant's, which is 4 or 9 in an even patch
LEAST_GAIN = 1e-20

# The rows, or columns, whose energies are summed. The first half of the outputs all see the first band, and the
# others the second. So each window holds a whole quadrant, where two such bands cross.
_BANDS = {2: [(0, 1), (2, 3)], 4: [(1, 2), (3, 4), (0, 5)]}


def channel_gains(w: Value) -> Value:
    """What each input channel's squares count for, so that a large channel with small weights hides no outlier."""
    assert isinstance(w.op, Constant)
    squares = np.einsum("ocij,ocij->oc", w.op.array, w.op.array, dtype=np.float64)
    shares = squares / np.maximum(squares.sum(1, keepdims=True), np.finfo(np.float64).tiny)
    return constant(np.maximum(shares.mean(0), LEAST_GAIN).astype(np.float32))


class Energies:
    """Those of one patch at a time: for each column and band of rows, a vector whose lanes are yet to be summed."""

    def __init__(self, b: CpuBuilder, size: int, lanes: int, gains: Operand) -> None:
        self.b, self.size, self.lanes, self.gains, self.bands = b, size, lanes, gains, _BANDS[size]
        self.buffer = b.scratch("energies", FLOAT32, (size + 2) * len(self.bands) * lanes)

    @contextmanager
    def of_column(self, column: Dim) -> Iterator[Callable[[Sequence[Term], Dim], None]]:
        """Gives a function to call with the column's pixels at each vector of channels."""
        b = self.b
        with b.lane(self.lanes, self.lanes) as own:
            totals = [b.variable(scalar(0, FLOAT32), own, "energy") for _ in self.bands]

            def measure(pixels: Sequence[Term], channel: Dim) -> None:
                lane = b.lane_of(channel)
                assert lane
                for (first, *others), total in zip(self.bands, totals, strict=True):
                    squares, total = pixels[first] * pixels[first], substitute(total, {own: lane})
                    for row in others:
                        squares = Term.apply("fma", pixels[row], pixels[row], squares)
                    energy = Term.apply("fma", squares, self.gains[(channel,)], total)
                    if (count := b.lanes[lane].in_use) != self.lanes:
                        energy = Term("nonnegative", BOOL, count - 1 - lane).where(energy, total)
                    b.assign(total, energy)

            yield measure
            for band, total in enumerate(totals):
                b.store(self.buffer, (column * len(totals) + band) * self.lanes + own, total)

    def judge(self, rows: Dim, columns: Dim, verdict: Address) -> None:
        """Stores whether the patch is suspect. The image ends `rows` and `columns` from its first output."""
        name = self.b.helper(f"judge_{self.size}x{self.size}", lambda b: _judge(b, self.size, self.lanes))
        self.b.call(name, Address(self.buffer), rows, columns, verdict)


def _judge(b: CpuBuilder, size: int, lanes: int) -> list[Buffer | Symbol]:
    energies, verdict, bands = Buffer("energies", FLOAT32, False), Buffer("verdict", INT32, True), _BANDS[size]
    rows, columns = Symbol("rows", 1, None, 0), Symbol("columns", 1, None, 0)
    with b.lane(lanes, lanes) as lane:
        blocks = {
            (i, j): functools.reduce(operator.add, (energies[(n * len(bands) + i) * lanes + lane] for n in bands[j]))
            for i, j in itertools.product(range(len(bands)), repeat=2)
        }
        whole = b.across_lanes("add", b.let(functools.reduce(operator.add, blocks.values())), lane)
        is_sound = whole < math.inf
        for i, j in itertools.product(range(2), repeat=2):
            is_used = nonnegative(rows - 1 - i * size // 2) & nonnegative(columns - 1 - j * size // 2)
            is_sound &= ~is_used | (whole <= b.across_lanes("add", b.let(blocks[i, j]), lane) * _MOST_CONTRAST)
        b.store(verdict, 0, (~is_sound).cast(INT32))
    return [energies, rows, columns, verdict]
