"""Scan, scatter and sort: the operators whose result depends on the order along an axis."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tcc.codegen.cuda.builder import CudaBuilder
from tcc.codegen.loops.ir import Address
from tcc.codegen.memory.access import Access
from tcc.codegen.options import Config
from tcc.relay_ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from tcc.relay_ir.graph import TensorType
from tcc.relay_ir.indexing import flatten_index, replaced, unflatten_index
from tcc.relay_ir.ops.movement import Scatter
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.reductions import Scan
from tcc.relay_ir.primitives import identity
from tcc.relay_ir.symbolic import Dim, bounds, ceil_div, product
from tcc.relay_ir.terms import Term, as_index, guard, nonnegative, scalar

ATOMIC = {"add": (FLOAT32, FLOAT64, INT32, INT64), "max": (INT64,), "min": (INT64,)}


@dataclass(frozen=True)
class Lines(Config):
    threads: int
    in_order: bool  # whether one thread walks each line, where otherwise many share it


def schedule_scan(b: CudaBuilder, access: Access, op: Scan, config: Lines) -> None:
    """A long line is a block's work: it scans one stretch at a time, by doubling, and carries the total on."""
    (x,), (root,) = access.operands(), access.group.roots
    dtype = FLOAT64 if x.dtype.is_float else x.dtype  # as PyTorch's running sums are on a CPU
    start, length, lines = scalar(identity(op.combine, dtype), dtype), x.shape[op.axis], replaced(x.shape, op.axis, 1)
    total = b.variable(start)
    if config.in_order:
        for line in b.share(product(lines), b.whole_grid(product(lines), config.threads)):
            with b.loop(length) as i:
                at = replaced(unflatten_index(line, lines), op.axis, i)
                b.assign(total, Term.apply(op.combine, total, x[at].cast(dtype)))
                b.store(*access.write(root, at, total.cast(x.dtype)))
        return
    first = b.grid(lines, config.threads)
    partials = b.shared("partials", dtype, b.threads)
    with b.loop(ceil_div(length, b.threads), "stretch") as stretch:
        at = replaced(first, op.axis, stretch * b.threads + b.thread)
        own = b.let(guard(nonnegative(length - 1 - at[op.axis]), x[at].cast(dtype), start))
        for distance in (1 << n for n in range(b.threads.bit_length() - 1)):
            b.store(partials, b.thread, own)
            b.barrier()
            earlier = Term.apply(op.combine, partials[b.thread - distance], own)
            own = b.let(guard(nonnegative(b.thread - distance), earlier, own))
            b.barrier()
        own = b.let(Term.apply(op.combine, total, own))
        b.store(partials, b.thread, own)
        with b.below(at[op.axis], length):
            b.store(*access.write(root, at, own.cast(x.dtype)))
        b.barrier()
        b.assign(total, partials[b.threads - 1])
        b.barrier()


@dataclass(frozen=True)
class LastWriteScatter(Scatter):
    """A fourth operand says which update is the last for each target, so that all can be written at once."""

    @property
    def name(self) -> str:
        return "scatter"

    def infer(self, base: TensorType, *others: TensorType) -> TensorType:
        return base


def schedule_scatter(b: CudaBuilder, access: Access, op: Scatter, config: Lines) -> None:
    """The base is already in the result's memory."""
    _, _, updates, *last = access.operands()
    space = replaced(updates.shape, op.axis, 1) if config.in_order else updates.shape
    for point in b.share(product(space), b.whole_grid(product(space), config.threads)):
        index = unflatten_index(point, space)
        target, write = access.scattered(op.axis, index)
        if last:
            with b.when(last[0][target].eq(scalar(index[op.axis]))):
                b.store(*write)
        elif not config.in_order:
            b.call(f"tcc_atomic_{op.combine}", Address(write.buffer, write.offset), write.term)
        else:
            with b.loop(updates.shape[op.axis]) as i:
                b.store(*access.scattered(op.axis, replaced(index, op.axis, i))[1].combined(op.combine))


@dataclass(frozen=True)
class MergeSort(Sort):
    """Two more results are its working memory: two copies each of the values and their positions."""

    @property
    def name(self) -> str:
        return "sort"

    def infer(self, x: TensorType) -> list[TensorType]:
        results = super().infer(x)
        return [*results, *(TensorType(result.dtype, (2 * product(x.shape),)) for result in results)]


def schedule_sort(b: CudaBuilder, access: Access, op: MergeSort, config: Lines) -> None:
    """A block sorts a line. To merge two runs, each element finds its place in the other by bisection."""
    (x,), (*results, spare_keys, spare_positions) = access.operands(), access.group.roots
    keys, positions = access.buffers[spare_keys], access.buffers[spare_positions]
    length, lines = x.shape[op.axis], replaced(x.shape, op.axis, 1)
    first = b.grid(lines, config.threads)
    longest = min(bounds(length)[1], 1 << 40)

    def slot(side: Dim, i: Dim | Term) -> Dim:
        place = as_index(b.let(i), 0, longest) if isinstance(i, Term) else i
        return (2 * flatten_index(first, lines) + side) * length + place

    for i in b.share(length, b.block_team):
        b.store(keys, slot(0, i), x[replaced(first, op.axis, i)])
        b.store(positions, slot(0, i), scalar(i))
    side = b.variable(scalar(0), prefix="side")
    with b.loop(math.ceil(math.log2(max(longest, 2))), "level") as level:
        run = scalar(1) << scalar(level)
        with b.when(run < scalar(length)):
            b.barrier()
            for i in b.share(length, b.block_team):
                own, start = b.let(keys[slot(level % 2, i)]), scalar(i) & -run
                begin = Term.apply("min", start ^ run, scalar(length))
                low, high = b.variable(begin), b.variable(Term.apply("min", begin + run, scalar(length)))
                with b.loop(level + 1, "probe"), b.when(low < high):
                    middle = b.let((low + high) >> 1)
                    other = b.let(keys[slot(level % 2, middle)])
                    # Among equals, those of the earlier run stay first.
                    passes = (begin < start).where(~_precedes(op, own, other), _precedes(op, other, own))
                    b.assign(low, passes.where(middle + 1, low))
                    b.assign(high, passes.where(high, middle))
                to = slot(1 - level % 2, (scalar(i) & ~run) + (low - begin))
                b.store(keys, to, own)
                b.store(positions, to, positions[slot(level % 2, i)])
            b.assign(side, 1 - side)
    b.barrier()
    done = as_index(b.let(side), 0, 1)
    for i in b.share(length, b.block_team):
        for result, buffer in zip(results, (keys, positions), strict=True):
            b.store(*access.write(result, replaced(first, op.axis, i), buffer[slot(done, i)]))


def _precedes(op: Sort, a: Term, b: Term) -> Term:
    """NaN is the largest value."""
    a, b = (b, a) if op.descending else (a, b)
    if a.dtype is BOOL:
        return ~a & b
    return (a < b) | (a.eq(a) & b.ne(b)) if a.dtype.is_float else a < b
