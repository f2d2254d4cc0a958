"""Matmul and convolution of bytes or bfloats on a matrix instruction. A task is a strip times a block of panels."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.matmul import PackedMatmul, in_streams, pack
from tcc.codegen.c.schedules.matrices.amx import holding_tiles, multiply_on_tiles
from tcc.codegen.c.schedules.matrices.pairs import multiply_pairs, pair_rows
from tcc.codegen.c.schedules.matrices.strips import Ahead, MatrixTile, copied_strip, find_lattice, strip_in_place
from tcc.codegen.c.schedules.streams import Streams
from tcc.codegen.loops.ir import Address
from tcc.codegen.memory.access import Access
from tcc.codegen.options import Config
from tcc.relay_ir.graph import Operand, TensorType, Value
from tcc.relay_ir.indexing import Index, broadcast_index
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.ops.movement import pad
from tcc.relay_ir.symbolic import Dim, ceil_div, indicator, minimum, product
from tcc.relay_ir.terms import Term, nonnegative, reduce


@dataclass(frozen=True)
class MatrixPacking(Config):
    """What shapes the graph, and so is settled first."""

    tile: MatrixTile
    fuses: bool  # whether the left operand is computed as its strips are copied

    def panels(self, b: Value) -> Value:
        return pack(pad(b, [(0, -b.shape[-2] % self.tile.step), (0, 0)]), self.tile.columns, self.tile.group)


@dataclass(frozen=True)
class MatrixMatmul(Anchor):
    """As `PackedMatmul`, but zeros make the panels' depth a whole number of steps."""

    packing: MatrixPacking
    columns: Dim
    interleaved: bool
    title: str

    @property
    def tile(self) -> MatrixTile:
        return self.packing.tile

    @property
    def name(self) -> str:
        return self.title

    def infer(self, a: TensorType, panels: TensorType) -> TensorType:
        return TensorType(self.tile.unit.sums, (*a.shape[:-1], self.columns))

    def element(self, index: Index, a: Operand, panels: Operand) -> Term:
        (*batch, m, n), width, group, dtype = index, self.tile.columns, self.tile.group, self.tile.unit.sums

        def step(k: Index) -> Term:
            weight = panels.broadcast((*batch, n // width, k[0] // group, n % width * group + k[0] % group))
            return a[(*batch, m, *k)].cast(dtype) * weight.cast(dtype)

        return reduce("add", a.shape[-1:], step)

    def products(self, a: TensorType, panels: TensorType) -> Dim:
        return product(a.shape) * self.columns

    def fuses_operand(self, number: int) -> bool:
        return number == 0 and self.packing.fuses

    def order(self, rank: int) -> tuple[int, ...]:
        return (1, 0, 2) if self.interleaved else tuple(range(rank))


@dataclass(frozen=True)
class MatrixBlocking(Config):
    packing: MatrixPacking
    in_place: bool  # whether the strips are read where they lie, or else copied
    per_block: int  # panels, which stay in L2 while the strips of a band pass over them
    bands: Dim
    few: Streams | None  # what takes its place if the rows turn out few
    by_vectors: PackedMatmul | None = field(repr=False)  # the same product, as `few` sees it
    at_once: int = field(repr=False)  # panels, whose sums stay in L1 until the epilogue takes them
    pitch: Dim = field(repr=False)  # of the rows of a copy
    lines: int = field(repr=False)  # of the next block, prefetched at each step
    cycles: float = field(repr=False)  # of a task
    each: int = field(repr=False)  # tasks for each of many threads, as far as smaller blocks give them


def schedule_matrices(b: CpuBuilder, access: Access, op: MatrixMatmul, config: MatrixBlocking) -> None:
    is_few = indicator(config.few.up_to - access.anchor.operands[0].shape[-2]) if config.few else 0
    if config.few and config.by_vectors and is_few != 0:
        in_streams(b, access, config.by_vectors, config.few, is_few)
    if is_few != 1:
        with b.when(nonnegative(-is_few)), holding_tiles(b) if op.tile.is_amx else nullcontext():
            _in_blocks(b, access, op, config, None if is_few == 0 else 1 - is_few)


def _in_blocks(b: CpuBuilder, access: Access, op: MatrixMatmul, config: MatrixBlocking, present: Dim | None) -> None:
    a, panels = access.operands()
    tile, (*batch, rows, depth), panel_count = op.tile, a.shape, panels.shape[-3]
    if lattice := find_lattice(a, tile.step) if config.in_place else None:
        rows = lattice.points
    strips, width, size = ceil_div(rows, tile.rows), config.at_once * tile.columns, product(panels.shape[-2:])
    tiles = product(batch) * strips * panel_count
    per_block = b.portion(config.per_block, tiles, config.cycles / config.per_block, config.each)
    blocks, band = ceil_div(panel_count, per_block), ceil_div(strips, config.bands)
    pace = ceil_div(tile.step * tile.columns * panels.dtype.size, band)
    sums = b.scratch("sums", tile.unit.sums, tile.rows * width)
    multiply = multiply_on_tiles if tile.is_amx else multiply_pairs

    def run_epilogue(image: Index, first: Dim, count: Dim, top: Dim, left: Dim, breadth: Dim) -> None:
        length = breadth if op.columns % tile.columns == 0 else minimum(breadth, op.columns - left)
        divisor = math.gcd(tile.columns, op.columns) if isinstance(op.columns, int) else 1
        with b.loop(count, "r") as r:
            is_row, row = lattice.row(first + r) if lattice else (nonnegative(0), first + r)
            start = (first - top + r) * width
            with b.when(is_row):
                b.sweep(length, lambda n: access.finish((*image, row, left + n), sums[start + n]), divisor)

    for *image, which, block, turn in b.tasks([*batch, config.bands, blocks, band], config.cycles, present):
        first = (which * band + turn) * tile.rows
        with b.when(nonnegative(rows - 1 - first)):
            count = tile.rows if rows % tile.rows == 0 else minimum(tile.rows, rows - first)
            height, top = tile.height(count), first
            if lattice:
                strip, top = strip_in_place(b, tile, lattice.at(tuple(image)), first, height, config.pitch)
            else:
                strip = copied_strip(b, tile, count, depth, config.pitch, lambda r, k: a[(*image, first + r, k)])
            if not tile.is_amx:
                strip = pair_rows(b, tile, rows, height, strip)
            own = minimum(per_block, panel_count - block * per_block)
            with b.loop(ceil_div(own, config.at_once), "part") as part:
                done = part * config.at_once
                panel = block * per_block + done
                start = Address(*panels[broadcast_index((*image, panel, 0, 0), panels.shape)].operands)
                # Each strip of the band fetches its share of the next block.
                later = start.offset + (per_block - done) * size + (turn * per_block + done) * (size // band)
                ahead = Ahead(Address(start.buffer, later), pace, config.lines) if config.lines else None
                some = 1 if config.at_once == 1 else minimum(config.at_once, own - done)
                multiply(b, tile, rows, height, strip, start, some, Address(sums), width, ahead)
                run_epilogue(tuple(image), first, count, top, panel * tile.columns, some * tile.columns)
