"""Brings a strip of the left operand to a matrix instruction, which takes only rows that lie evenly apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.instructions import IN_TILES, Instruction
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Write
from tcc.relay_ir.dtypes import INT32, INT64, UINT8
from tcc.relay_ir.graph import Operand
from tcc.relay_ir.indexing import Index, counters, flatten_index
from tcc.relay_ir.spaces import arrange
from tcc.relay_ir.symbolic import (
    Dim,
    Symbol,
    ceil_div,
    counter,
    indicator,
    maximum,
    minimum,
    product,
    stride_of,
    substitute,
    total,
)
from tcc.relay_ir.terms import Term, nonnegative, scalar, within

LINE = 64  # bytes, of the cache and of a row of an AMX tile
_Matrix = Callable[[Dim, Dim], Term]


@dataclass(frozen=True)
class MatrixTile:
    """The sums that stay in registers."""

    unit: Instruction
    heights: tuple[int, ...]  # rising. A strip takes the first that holds it
    columns: int

    @property
    def rows(self) -> int:
        return self.heights[-1]

    @property
    def is_amx(self) -> bool:
        return self.unit.layout is IN_TILES

    @property
    def group(self) -> int:
        """How many steps along the depth lie side by side in a panel."""
        return self.unit.group if self.is_amx else self.unit.shape[2]

    @property
    def step(self) -> int:
        """As much of a row as one load takes."""
        return self.unit.layout.lanes * self.unit.group

    def height(self, count: Dim) -> Dim:
        rises = zip(self.heights, self.heights[1:], strict=False)
        return self.heights[0] + total((high - low) * indicator(count - low - 1) for low, high in rises)

    def call(
        self, b: CpuBuilder, rows: Dim, height: Dim, function: Callable[[int], str], *arguments: Address | Dim
    ) -> None:
        """Calls the function for the height of a strip, which is one of those into which so many rows are cut."""
        needed: set[Dim] = {*self.heights}
        if isinstance(rows, int):
            needed = {self.height(min(rows, self.rows)), self.height((rows - 1) % self.rows + 1)}
        for each in (x for x in self.heights if x in needed):
            with b.when(nonnegative(0) if len(needed) == 1 else scalar(height).eq(each)):
                b.call(function(each), *arguments)

    def multiply(
        self, b: CpuBuilder, rows: Dim, height: Dim, define: _Define, ahead: Ahead | None, *arguments: Address | Dim
    ) -> None:
        """Calls the product that `define` writes for a height and a number of prefetched lines."""
        lines = ahead.lines if ahead else 0

        def function(height: int) -> str:
            name = f"{self.unit.function}_{height}x{self.columns}" + f"_prefetching_{lines}" * (lines > 0)
            return b.helper(name, lambda inner: define(inner, self, height, lines))

        self.call(b, rows, height, function, *arguments, *(ahead[:2] if ahead else ()))

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} by {self.unit.name}"


_Define = Callable[[CpuBuilder, MatrixTile, int, int], list[Buffer | Symbol]]


class Strip(NamedTuple):
    """For each tap, the address of the first row's run of `steps`. The other rows follow, `pitch` bytes apart."""

    table: Address
    taps: Dim
    steps: Dim
    pitch: Dim


class Ahead(NamedTuple):
    """Weights that a product prefetches as it goes: some lines at each step, which moves on by `pace` bytes."""

    start: Address
    pace: Dim
    lines: int


def prefetch(b: CpuBuilder, ahead: Buffer, offset: Dim, lines: Sequence[int]) -> None:
    later = b.pointer("later", UINT8, Term("address", INT64, ahead, 0) + scalar(offset)) if lines else ahead
    for line in lines:
        b.call("tcc_prefetch", Address(later, line * LINE))


@dataclass(frozen=True)
class Lattice:
    """Rows in memory that lie on evenly spaced points, as the windows of a padded image do.

    The points between the end of one line of pixels and the next are multiplied too, and their sums are dropped.
    """

    load: Term  # over the symbols below
    batch: Index
    point: Symbol
    taps: tuple[Symbol, ...]
    run: Symbol
    extents: tuple[Dim, ...]  # of the axes that the rows run over
    spacings: tuple[int, ...]  # of those axes, in points

    @property
    def points(self) -> Dim:
        last = total((n - 1) * spacing for n, spacing in zip(self.extents, self.spacings, strict=True))
        return maximum(0, last + 1)

    def row(self, point: Dim) -> tuple[Term, Dim]:
        """Whether a row lies there, and which."""
        index = []
        for spacing in self.spacings:
            index.append(point // spacing)
            point %= spacing
        return within(index[1:], self.extents[1:]), flatten_index(index, self.extents)

    def at(self, image: Index) -> Lattice:
        axes = {i: at for i, at in zip(self.batch, image, strict=True) if isinstance(i, Symbol)}
        return replace(self, load=substitute(self.load, axes))


def find_lattice(a: Operand, step: int) -> Lattice | None:
    """There is one if the operand is a plain load, of runs that are whole steps."""
    batch, row, k = counters("image", a.shape[:-2]), counter("row", a.shape[-2]), counter("k", a.shape[-1])
    (*taps, run), terms = arrange([k], [a[(*batch, row, k)]])
    (*outer, point), (load,) = arrange([row], terms)
    if load.op != "load" or run.extent % step != 0 or stride_of(offset := load.operands[1], run) != 1:
        return None
    if (pitch := stride_of(offset, point)) is None:
        return None
    spacings, span = [1], point.extent
    for axis in reversed(outer):
        stride = stride_of(offset, axis)
        if not (isinstance(stride, int) and isinstance(pitch, int) and isinstance(span, int) and pitch > 0):
            return None
        if stride % pitch or stride // pitch < span:
            return None
        spacings.insert(0, stride // pitch)
        span += (axis.extent - 1) * spacings[0]
    extents = tuple(axis.extent for axis in (*outer, point))
    return Lattice(substitute(load, dict.fromkeys(outer, 0)), batch, point, tuple(taps), run, extents, tuple(spacings))


def strip_in_place(
    b: CpuBuilder, tile: MatrixTile, lattice: Lattice, first: Dim, height: Dim, pitch: Dim
) -> tuple[Strip, Dim]:
    """Also gives its first point: a last strip moves back, so as to read nothing beyond the operand.

    If there are too few points for that, they are copied, `pitch` elements apart.
    """
    (source, offset), point, run, size = lattice.load.operands, lattice.point, lattice.run, lattice.load.dtype.size
    extents, points = [tap.extent for tap in lattice.taps], lattice.points
    table, top = b.scratch("runs", INT64, product(extents)), maximum(0, minimum(first, points - height))
    fits = 1 if indicator(points - tile.rows) == 1 else indicator(points - height)
    for tap in b.nest(extents, "tap"):
        at, number = dict(zip(lattice.taps, tap, strict=True)), flatten_index(tap, extents)
        with b.when(nonnegative(fits - 1)):
            b.store(table, number, Term("address", INT64, source, substitute(offset, at | {point: top, run: 0})))
        if fits != 1:
            copy = b.scratch("copy", source.dtype, tile.rows * pitch)
            with b.when(nonnegative(-fits)):
                b.store(table, number, Term("address", INT64, copy, number * run.extent))
                with b.loop(points, "r") as r:
                    to = Address(copy, r * pitch + number * run.extent)
                    _copy_run(b, to, run, substitute(lattice.load, at | {point: r}))
    apart = fits * (stride_of(offset, point) or 0) + (1 - fits) * pitch
    return Strip(Address(table), product(extents), run.extent // tile.step, apart * size), top


def copied_strip(b: CpuBuilder, tile: MatrixTile, count: Dim, depth: Dim, pitch: Dim, element: _Matrix) -> Strip:
    """Rows beyond `count` hold anything, which reaches only their own sums."""
    table, copy = b.scratch("runs", INT64, 1), b.scratch("copy", tile.unit.operands[0], tile.rows * pitch)
    b.store(table, 0, Term("address", INT64, copy, 0))
    copy_rows(b, tile, copy, count, depth, pitch, element)
    return Strip(Address(table), 1, ceil_div(depth, tile.step), pitch * copy.dtype.size)


def copy_rows(
    b: CpuBuilder, tile: MatrixTile, to: Buffer, count: Dim, depth: Dim, pitch: Dim, element: _Matrix
) -> None:
    """Zeros fill the last step of each."""
    with b.loop(count, "r") as r:
        if depth % tile.step != 0:
            with b.when(nonnegative(depth % tile.step - 1)):
                last = b.pointer("last", INT32, Address(to, r * pitch + depth // tile.step * tile.step), written=True)
                b.sweep(tile.unit.layout.lanes, lambda i: Write(last, i, scalar(0, INT32)))
        k = counter("k", depth)
        (*taps, run), (term,) = arrange([k], [element(r, k)])
        for tap in b.nest(extents := [tap.extent for tap in taps], "tap"):
            start = Address(to, r * pitch + flatten_index(tap, extents) * run.extent)
            _copy_run(b, start, run, substitute(term, dict(zip(taps, tap, strict=True))))


def _copy_run(b: CpuBuilder, to: Address, run: Symbol, term: Term) -> None:
    """In words where it can, since a vector has no more lanes for narrower numbers."""
    is_plain = term.op == "load" and stride_of(term.operands[1], run) == 1
    size = run.extent * term.dtype.size
    if is_plain and isinstance(size, int) and size % 4 == 0 and size > 4:
        words = b.pointer("from", INT32, Address(*substitute(term, {run: 0}).operands))
        target = b.pointer("to", INT32, to, written=True)
        b.sweep(size // 4, lambda i: Write(target, i, words[i]))
    else:
        b.sweep(run.extent, lambda i: Write(to.buffer, to.offset + i, substitute(term, {run: i})))
