"""A block's product of two tiles, summed in registers: with fused multiply-adds, or on tensor cores.

Either way a thread holds a grid of the sums, and the threads that share its rows are neighbours in one warp.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tcc.codegen.cuda.builder import CudaBuilder, Team
from tcc.codegen.cuda.machine import WARP
from tcc.codegen.cuda.printer import WORD_BYTES
from tcc.codegen.cuda.schedules.tiles import Tile
from tcc.codegen.instructions import MMAS, Instruction
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Write, as_stores
from tcc.relay_ir.dtypes import UINT32, DType
from tcc.relay_ir.symbolic import Dim, counter
from tcc.relay_ir.terms import Term, nonnegative

_SUMS_PADDING = 8  # so that the rows which a warp stores together fall in different banks


class Product:
    own_rows: int
    own_columns: int
    team: Team
    """The threads of this warp that hold the same rows."""

    def __init__(self, b: CudaBuilder, dtype: DType, rows: int, columns: int) -> None:
        self.b, self.dtype, self.rows, self.columns = b, dtype, rows, columns
        self.sums = b.array("sums", dtype, rows * columns // b.threads, first=0)

    def row(self, i: Dim) -> Dim:
        raise NotImplementedError

    def column(self, j: Dim) -> Dim:
        raise NotImplementedError

    def slot(self, i: Dim, j: Dim) -> Dim:
        """Where in `sums` this thread has its ith row and jth column."""
        raise NotImplementedError

    def add(self, left: Tile, right: Tile) -> None:
        """The rows of `right` are the product's columns."""
        raise NotImplementedError

    def own(self) -> Iterator[tuple[Dim, Dim]]:
        with self.b.unrolled(self.own_rows) as i, self.b.unrolled(self.own_columns, "j") as j:
            yield i, j

    def write_out(self, at: tuple[Dim, Dim], shape: tuple[Dim, Dim], finish: Callable[[Dim, Dim, Term], Write]) -> None:
        """Runs the epilogue for the tile at a place in a matrix of tiles. The sums pass through shared memory, so
        that the epilogue is emitted once and moves whole words."""
        b, pitch = self.b, self.columns + _SUMS_PADDING
        b.release_shared()
        staged = b.shared("staged", self.dtype, self.rows * pitch)
        for i, j in self.own():
            b.store(staged, self.row(i) * pitch + self.column(j), self.sums[self.slot(i, j)])
        b.barrier()
        loops = [counter("out_row", shape[0]), counter("out_column", shape[1])]
        (probe,) = as_stores([finish(loops[0], loops[1], Term("sum", self.dtype))])
        width = b.width_for(loops, probe.operands[1], [probe])
        length = self.columns // width
        for point in b.share(self.rows * length, b.block_team):
            row, column = point // length, point % length * width
            m, n = at[0] * self.rows + row, at[1] * self.columns + column
            edges = zip((m, n), shape, (self.rows, self.columns), strict=True)
            first, second = (nonnegative(0 if size % tile == 0 else size - 1 - i) for i, size, tile in edges)
            with b.when(first & second), b.lane(width, width) as lane:
                step = lane if width > 1 else 0
                b.store(*finish(m, n + step, staged[row * pitch + column + step]))


def staged_bytes(dtype: DType, rows: int, columns: int) -> int:
    return rows * (columns + _SUMS_PADDING) * dtype.size


class PlainProduct(Product):
    """A thread's rows and columns are interleaved with the others', so that a warp's reads fall in different banks."""

    ABREAST = 8

    def __init__(self, b: CudaBuilder, dtype: DType, rows: int, columns: int) -> None:
        super().__init__(b, dtype, rows, columns)
        self.team = Team(b.thread % self.ABREAST, self.ABREAST)
        self.own_rows, self.own_columns = rows * self.ABREAST // b.threads, columns // self.ABREAST

    def row(self, i: Dim) -> Dim:
        return i * (self.b.threads // self.ABREAST) + self.b.thread // self.ABREAST

    def column(self, j: Dim) -> Dim:
        return j * self.ABREAST + self.team.member

    def slot(self, i: Dim, j: Dim) -> Dim:
        return i * self.own_columns + j

    def add(self, left: Tile, right: Tile) -> None:
        b, width = self.b, WORD_BYTES // self.dtype.size
        with b.loop(left.depth // width, "k", unroll=b.unrolling.depth) as k:
            x = self._fetch(left, self.own_rows, self.row, k * width, width)
            y = self._fetch(right, self.own_columns, self.column, k * width, width)
            with b.unrolled(width, "d") as d:
                for i, j in self.own():
                    total = Term.apply(
                        "fma", x[d * self.own_rows + i], y[d * self.own_columns + j], self.sums[self.slot(i, j)]
                    )
                    b.store(self.sums, self.slot(i, j), total)

    def _fetch(self, tile: Tile, count: int, row: Callable[[Dim], Dim], k: Dim, width: int) -> Buffer:
        b = self.b
        values = b.array("values", self.dtype, count * width)
        with b.unrolled(count) as i, b.lane(width, width) as lane:
            b.store(values, lane * count + i, tile.buffer[tile.offset(row(i), k + lane)])
        return values


class TensorProduct(Product):
    """Each warp has a part of the tile, in the 16 × 8 fragments of an `mma`."""

    def __init__(self, b: CudaBuilder, mma: Instruction, rows: int, columns: int, warps_abreast: int) -> None:
        super().__init__(b, mma.sums, rows, columns)
        warp, self._lane = b.thread // WARP, b.thread % WARP
        self._mma, self._first = mma, mma.layout.sums(self._lane, 0)
        height, width = rows * WARP * warps_abreast // b.threads, columns // warps_abreast
        self._top, self._left = warp // warps_abreast * height, warp % warps_abreast * width
        self.team = Team(self._lane % 4, 4)
        self.own_rows, self.own_columns = height // 8, width // 4

    def row(self, i: Dim) -> Dim:
        return self._top + 8 * i + self._first[0]

    def column(self, j: Dim) -> Dim:
        return self._left + j // 2 * 8 + self._first[1] + j % 2

    def slot(self, i: Dim, j: Dim) -> Dim:
        return (i // 2 * (self.own_columns // 2) + j // 2) * 4 + i % 2 * 2 + j % 2

    def add(self, left: Tile, right: Tile) -> None:
        b, down, across = self.b, self.own_rows // 2, self.own_columns // 2
        # Which half of the rows and of the depth each of an ldmatrix's four matrices covers follows mma's registers.
        low, high = self._lane // 8 % 2 * 8, self._lane // 16 * 8
        packed = self._mma.group // 2  # elements in each of ldmatrix's 16 bits
        with b.unrolled(left.depth // self._mma.shape[2], "k") as k:
            x = self._fetch(left, down, self._top + low, (k * 16 + high) * packed)
            y = self._fetch(right, across // 2, self._left + high, (k * 16 + low) * packed)
            with b.unrolled(down) as i, b.unrolled(across, "j") as j:
                sums = Address(self.sums, (i * across + j) * 4)
                b.call(f"tcc_{self._mma.function}", sums, Address(x, i * 4), Address(y, j * 2))

    def _fetch(self, tile: Tile, count: int, row: Dim, k: Dim) -> Buffer:
        """The fragments of `count` squares of 16 × 16, one below the other."""
        b, line = self.b, self._lane % 8
        fragments = b.array("fragments", UINT32, 4 * count)
        with b.unrolled(count) as i:
            at = (row + 16 * i, k + line) if tile.transposed else (row + 16 * i + line, k)
            name = f"tcc_load_matrices<{str(tile.transposed).lower()}>"
            b.call(name, Address(fragments, 4 * i), Address(tile.buffer, tile.offset(*at)))
        return fragments


def start_product(b: CudaBuilder, operands: DType, rows: int, columns: int, warps_abreast: int = 1) -> Product:
    """`operands` is the type of the tiles."""
    if operands in MMAS:
        return TensorProduct(b, MMAS[operands], rows, columns, warps_abreast)
    return PlainProduct(b, operands, rows, columns)
