"""Tiles of an operand in shared memory, and how a block fills them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tcc.codegen.cuda.builder import CudaBuilder
from tcc.codegen.cuda.printer import WORD_BYTES
from tcc.codegen.loops.ir import Address, Buffer
from tcc.relay_ir.dtypes import DType
from tcc.relay_ir.spaces import pace
from tcc.relay_ir.symbolic import Dim, Symbol, counter, free, stride_of, substitute
from tcc.relay_ir.terms import Term, guard, nonnegative, scalar, walk

_SHORTEST_COPY = 4  # bytes


@dataclass(frozen=True)
class Tile:
    """`rows` by `depth`, where the depth is the axis that a product sums over."""

    buffer: Buffer
    rows: int
    depth: int
    transposed: bool = False  # whether the rows are neighbours in memory
    start: Dim = 0

    @property
    def size(self) -> int:
        return tile_size(self.buffer.dtype, self.rows, self.depth, self.transposed)

    def offset(self, row: Dim, k: Dim) -> Dim:
        line, place, lines = (k, row, self.depth) if self.transposed else (row, k, self.rows)
        return self.start + line * (self.size // lines) + place

    def stage(self, number: Dim) -> Tile:
        return replace(self, start=number * self.size)


def tile_size(dtype: DType, rows: int, depth: int, transposed: bool = False) -> int:
    """Each line is padded by a word, so that the same place in eight lines falls in different banks."""
    lines, length = (depth, rows) if transposed else (rows, depth)
    return lines * (length + WORD_BYTES // dtype.size)


def largest_tile_bytes(dtype: DType, rows: int, depth: int) -> int:
    return max(tile_size(dtype, rows, depth, transposed) for transposed in (False, True)) * dtype.size


class Matrix:
    """An operand as rows by depth. A plain load, with or without zeros around it, is copied asynchronously."""

    def __init__(self, dtype: DType, rows: Dim, depth: Dim, read: Callable[[Dim, Dim], Term]) -> None:
        self.dtype, self.rows, self.depth = dtype, rows, depth
        self._row, self._k = counter("matrix_row", rows), counter("matrix_k", depth)
        self._term = read(self._row, self._k).cast(dtype)
        offset = next((term.operands[-1] for term in walk([self._term]) if term.op == "load"), 0)
        self.transposed = pace(offset, self._row) == 1 and pace(offset, self._k) != 1 and rows != 1
        self.transposed &= dtype.size > 1  # ldmatrix cannot transpose bytes

    def tile(self, b: CudaBuilder, prefix: str, rows: int, depth: int, stages: int = 1) -> Tile:
        buffer = b.shared(prefix, self.dtype, stages * tile_size(self.dtype, rows, depth, self.transposed))
        return Tile(buffer, rows, depth, self.transposed)

    def fill(self, b: CudaBuilder, tile: Tile, first_row: Dim, first_k: Dim) -> None:
        """What lies beyond the matrix becomes zero. The caller commits the copies, awaits them, and adds a barrier."""
        width, copy = self._widest_copy()
        lines, length = (tile.depth, tile.rows // width) if self.transposed else (tile.rows, tile.depth // width)
        for point in b.share(lines * length, b.block_team):
            row, k = point // length, point % length * width
            row, k = (k, row) if self.transposed else (row, k)
            at = {self._row: first_row + row, self._k: first_k + k}
            inside = _inside(at[self._row], self.rows, tile.rows) & _inside(at[self._k], self.depth, tile.depth)
            if copy is None:
                b.store(tile.buffer, tile.offset(row, k), guard(inside, substitute(self._term, at), self._zero))
                continue
            at[self._along] //= width
            words = {self._words(width) if symbol is self._along else symbol: dim for symbol, dim in at.items()}
            present, load = (substitute(part, words) for part in copy)
            buffer, offset = load.operands
            to = Address(tile.buffer, tile.offset(row, k))
            b.call(f"tcc_copy<{width}>", to, Address(buffer), offset, inside & present)

    @property
    def _along(self) -> Symbol:
        return self._row if self.transposed else self._k

    @property
    def _zero(self) -> Term:
        return scalar(0, self.dtype)

    def _words(self, width: int) -> Symbol:
        return counter("matrix_word", self._along.extent // width)

    def _widest_copy(self) -> tuple[int, tuple[Term, Term] | None]:
        """How many elements one copy can take, and over `_words`, whether they are present and a load of the first."""
        width = WORD_BYTES // self.dtype.size
        while width * self.dtype.size >= _SHORTEST_COPY:
            lane = counter("matrix_lane", width)
            term = substitute(self._term, {self._along: self._words(width) * width + (lane if width > 1 else 0)})
            is_padded = term.op == "guard" and term.operands[2] is self._zero
            present, load = term.operands[:2] if is_padded else (nonnegative(0), term)
            # These are computed even where nothing is present, so they must not read memory themselves.
            is_plain = load.op == "load" and all(x is load or x.op != "load" for x in walk([present, load]))
            if is_plain and self._along.extent % width == 0 and lane not in free(present):
                first = substitute(load, {lane: 0})
                if width == 1 or (stride_of(load.operands[1], lane) == 1 and first.operands[1] % width == 0):
                    return width, (present, first)
            width //= 2
        return 1, None


def _inside(index: Dim, extent: Dim, tile: int) -> Term:
    return nonnegative(0 if extent % tile == 0 and extent != 0 else extent - 1 - index)
