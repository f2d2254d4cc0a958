"""Scan, scatter, sort and shuffle: each walks one axis in order, while threads and lanes share the other axes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.loops.ir import Address
from tcc.codegen.memory.access import Access, Write
from tcc.codegen.options import Config
from tcc.relay_ir.dtypes import BOOL, FLOAT64, INT64, UINT64, DType
from tcc.relay_ir.graph import Op, TensorType
from tcc.relay_ir.indexing import Index, Shape, replaced
from tcc.relay_ir.ops.movement import Scatter
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.reductions import Scan
from tcc.relay_ir.primitives import identity
from tcc.relay_ir.symbolic import Dim, ceil_div, minimum, typical
from tcc.relay_ir.terms import Term, as_index, scalar


@dataclass(frozen=True)
class Lines(Config):
    abreast: int  # lines that one task takes along the axis together
    across: int | None = field(repr=False)  # the axis along which those lie side by side
    cycles: float = field(repr=False)  # of a task


@dataclass(frozen=True)
class Top(Sort):
    """The first `count` results of a sort."""

    count: Dim = 1

    def infer(self, x: TensorType) -> list[TensorType]:
        return [TensorType(dtype, replaced(shape, self.axis, self.count)) for dtype, shape in super().infer(x)]

    def evaluate(self, x: np.ndarray) -> list[np.ndarray]:
        return [each.take(range(typical(self.count)), self.axis) for each in super().evaluate(x)]


@dataclass(frozen=True)
class Shuffle(Op):
    """A uniform permutation from a vector of random bits, by Fisher and Yates: on a CPU, far quicker than a sort."""

    def infer(self, bits: TensorType) -> TensorType:
        return TensorType(INT64, bits.shape)


def schedule_shuffle(b: CpuBuilder, access: Access, op: Shuffle, config: Lines) -> None:
    (bits,), (root,) = access.operands(), access.group.roots
    (length,), drawn = bits.shape, b.scratch("drawn", UINT64, bits.shape[0])
    b.sweep(length, lambda i: Write(drawn, i, bits[(i,)]))
    with b.loop(length) as i:
        other = as_index(b.let(Term("remainder", UINT64, drawn[i], scalar(i + 1, UINT64))), 0)
        buffer, offset, step = access.write(root, (other,), scalar(i))
        b.store(*access.write(root, (i,), buffer[offset]))
        b.store(buffer, offset, step)


def schedule_scan(b: CpuBuilder, access: Access, op: Scan, config: Lines) -> None:
    (x,), (root,) = access.operands(), access.group.roots
    dtype = FLOAT64 if x.dtype.is_float else x.dtype  # as PyTorch's running sums are
    start = scalar(identity(op.combine, dtype), dtype)
    across = config.across
    totals = None if across is None else b.scratch("totals", dtype, config.abreast)
    for at, count in _lines(b, x.shape, op.axis, config):
        if across is None or totals is None:
            total = b.variable(start)
            with b.loop(x.shape[op.axis]) as i:
                b.assign(total, Term.apply(op.combine, total, x[replaced(at, op.axis, i)].cast(dtype)))
                b.store(*access.write(root, replaced(at, op.axis, i), total.cast(x.dtype)))
            continue
        for j in b.vectors(count, b.width(INT64)):
            b.store(totals, j, start)
        with b.loop(x.shape[op.axis]) as i:
            for j in b.vectors(count, b.width(INT64)):
                here = replaced(replaced(at, op.axis, i), across, at[across] + j)
                total = b.let(Term.apply(op.combine, totals[j], x[here].cast(dtype)))
                b.store(totals, j, total)
                b.store(*access.write(root, here, total.cast(x.dtype)))


def schedule_scatter(b: CpuBuilder, access: Access, op: Scatter, config: Lines) -> None:
    """The base is already in the result's memory."""
    updates = access.anchor.operands[2]

    def write(index: Index) -> Write:
        return access.scattered(op.axis, index)[1].combined(op.combine)

    across = config.across
    for at, count in _lines(b, updates.shape, op.axis, config):
        with b.loop(updates.shape[op.axis]) as i:
            here = replaced(at, op.axis, i)
            if across is None:
                b.store(*write(here))
            else:
                b.sweep(count, lambda j: write(replaced(here, across, at[across] + j)))


def schedule_sort(b: CpuBuilder, access: Access, op: Sort, config: Lines) -> None:
    (x,), (values, positions) = access.operands(), access.group.roots
    length = x.shape[op.axis]
    keys, entries = b.scratch("keys", UINT64, length), b.scratch("entries", UINT64, 4 * length)
    for at, _ in _lines(b, x.shape, op.axis, config):
        for i in b.vectors(length, b.width(UINT64)):
            b.store(keys, i, _sort_key(x[replaced(at, op.axis, i)], op.descending))
        b.call("tcc_sort", Address(entries), Address(keys), length, values.shape[op.axis])
        with b.loop(values.shape[op.axis]) as i:
            source = b.let(entries[2 * i + 1].cast(INT64))
            b.store(*access.write(values, replaced(at, op.axis, i), x[replaced(at, op.axis, as_index(source, 0))]))
            b.store(*access.write(positions, replaced(at, op.axis, i), source))


def _sort_key(x: Term, descending: bool) -> Term:
    """An unsigned integer in the same order. Both zeros get one key, and every NaN the largest."""
    unsigned = DType(f"uint{8 * x.dtype.size}")
    sign = 1 << 8 * x.dtype.size - 1
    if x.dtype.is_float:
        bits = (x + 0).bitcast(unsigned)
        key = x.eq(x).where((x < 0).where(~bits, bits | sign), unsigned.highest)
    else:
        key = x.cast(unsigned) ^ (sign if x.dtype is not BOOL and x.dtype.is_signed else 0)
    return (~key if descending else key).cast(UINT64)


def _lines(b: CpuBuilder, shape: Shape, along: int, config: Lines) -> Iterator[tuple[Index, Dim]]:
    """Yields inside the task loop: where a line starts, and how many lines beside it go with it."""
    space, across = replaced(shape, along, 1), config.across
    if across is None:
        yield from ((at, 1) for at in b.tasks(space, config.cycles))
        return
    for at in b.tasks(replaced(space, across, ceil_div(shape[across], config.abreast)), config.cycles):
        first = at[across] * config.abreast
        yield replaced(at, across, first), minimum(config.abreast, shape[across] - first)
