"""The operators and their schedules. As in `matmul.py`, a task is one strip of rows times one block of panels."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.paired.rows import scale_strip, strip_floats
from tcc.codegen.c.schedules.paired.tile import multiply_pairs
from tcc.codegen.c.schedules.paired.weights import PairedWeights
from tcc.codegen.c.schedules.tiles import Strips, Tile, point_at_rows
from tcc.codegen.loops.ir import Address
from tcc.codegen.memory.access import Access
from tcc.codegen.options import Config
from tcc.relay_ir.dtypes import FLOAT32
from tcc.relay_ir.graph import Operand, TensorType, Value
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.ops.views import narrow, reshape, transpose
from tcc.relay_ir.symbolic import Dim, ceil_div, minimum, product, typical
from tcc.relay_ir.terms import nonnegative, scalar


@dataclass(frozen=True)
class Pairing(Config):
    """What shapes the graph, and so is settled first."""

    tile: Tile
    pieces: int  # that the depth is cut into, whose products a later kernel adds
    per_block: int  # panels
    part: int  # pairs in one running sum
    scales_first: bool  # whether a kernel of its own scales the rows. If not, they are scaled again for each block


@dataclass(frozen=True)
class Pairs(Config):
    pairing: Pairing
    bands: Dim  # of strips, each of which meets every block before the next band begins
    tasks_each: int = field(repr=False)  # that many threads should get
    cycles: float = field(repr=False)  # of a task


@dataclass(frozen=True)
class Scaling(Config):
    by_rows: bool  # whether threads divide the rows, and not the pieces
    cycles: float = field(repr=False)  # for a strip


@dataclass(frozen=True)
class ScaleRows(Anchor):
    """[pieces, M, K] as strips, for weights whose size is 2 to the `exponent`."""

    tile: Tile
    exponent: int

    def infer(self, a: TensorType) -> TensorType:
        pieces, rows, depth = a.shape
        return TensorType(FLOAT32, (pieces, ceil_div(rows, self.tile.rows), strip_floats(self.tile, typical(depth))))

    def products(self, a: TensorType) -> Dim:
        return product(a.shape)

    def fuses_operand(self, number: int) -> bool:
        return True


@dataclass(frozen=True)
class PairedMatmul(Anchor):
    """[pieces, M, K], or its strips, times panels [pieces, P, K, tile.columns] with their terms [pieces, P, 2, ...]."""

    pairing: Pairing
    exponent: int
    rows: Dim
    columns: int
    title: str

    @property
    def name(self) -> str:
        return self.title

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(FLOAT32, (self.pairing.pieces, self.rows, self.columns))

    def products(self, a: TensorType, panels: TensorType, terms: TensorType) -> Dim:
        return product(self.infer().shape) * panels.shape[2]

    def fuses_operand(self, number: int) -> bool:
        is_one_block = self.columns <= self.pairing.per_block * self.pairing.tile.columns
        return number == 0 and is_one_block and not self.pairing.scales_first


def paired_matmul(pairing: Pairing, a: Value, weights: PairedWeights, title: str) -> Value:
    leading, pieces, columns = a.shape[:-1], pairing.pieces, weights.columns
    a = transpose(reshape(a, (product(leading), pieces, a.shape[-1] // pieces)), 0, 1)
    op = PairedMatmul(pairing, weights.exponent, a.shape[1], columns, title)
    sums = op(ScaleRows(pairing.tile, op.exponent)(a) if pairing.scales_first else a, weights.panels, weights.terms)
    parts = (reshape(narrow(sums, 0, n, 1), (*leading, columns)) for n in range(pieces))
    return functools.reduce(operator.add, parts)


def schedule_scaling(b: CpuBuilder, access: Access, op: ScaleRows, config: Scaling) -> None:
    (a,), (pieces, strips, _) = access.operands(), access.anchor.types[0].shape
    for at in b.tasks([strips, pieces] if config.by_rows else [pieces, strips], config.cycles):
        piece, strip = at[::-1] if config.by_rows else at
        out, start, _ = access.finish((piece, strip, 0), scalar(0, FLOAT32))
        _scale(b, op.tile, op.exponent, a, piece, strip, Address(out, start))


def _scale(b: CpuBuilder, tile: Tile, exponent: int, a: Operand, piece: Dim, strip: Dim, out: Address) -> None:
    strips, depth = _FullStrips(a.shape[1], tile.rows), typical(a.shape[2])
    rows = point_at_rows(b, tile, strips, strip, depth, depth, lambda m, k: a[piece, m, k], in_one_run=True)
    scale_strip(b, tile, rows.table, rows.count, depth, exponent, out)


class _FullStrips(Strips):
    """All but the last are as high as the tile."""

    def span(self, strip: Dim) -> tuple[Dim, Dim]:
        top = strip * self.most
        return top, self.most if self.rows % self.most == 0 else minimum(self.most, self.rows - top)


def schedule_paired(b: CpuBuilder, access: Access, op: PairedMatmul, config: Pairs) -> None:
    a, panels, terms = access.operands()
    tile, most, (pieces, panel_count, depth, _) = op.pairing.tile, op.pairing.per_block, map(typical, panels.shape)
    strips, sums = _FullStrips(op.rows, tile.rows), b.scratch("sums", FLOAT32, tile.rows * most * tile.columns)
    tiles = pieces * panel_count * strips.count
    per_block = b.portion(most, tiles, config.cycles / most, config.tasks_each) if op.pairing.scales_first else most
    blocks, band, width = (
        ceil_div(panel_count, per_block),
        ceil_div(strips.count, config.bands),
        per_block * tile.columns,
    )

    def scaled(piece: Dim, strip: Dim) -> Address:
        if op.pairing.scales_first:
            return Address(*a[piece, strip, 0].operands)
        out = Address(b.scratch("strip", FLOAT32, strip_floats(tile, depth)))
        _scale(b, tile, op.exponent, a, piece, strip, out)
        return out

    def multiply_block(strip: Address, piece: Dim, block: Dim, turn: Dim) -> None:
        """Each strip fetches its share of the next block."""
        start, own = (Address(*x[piece, block * per_block, 0, 0].operands) for x in (panels, terms))
        count = minimum(per_block, panel_count - block * per_block)
        ahead = Address(start.buffer, start.offset + count * tile.columns * depth + turn * (width * depth // band))
        pace = ceil_div(tile.columns * FLOAT32.size, band) if pieces > 1 or panel_count > most else 0
        multiply_pairs(b, tile, strip, start, own, count, depth, op.pairing.part, Address(sums), width, ahead, pace)

    def run_epilogue(piece: Dim, top: Dim, height: Dim, left: Dim) -> None:
        with b.loop(height, "r") as r:
            b.sweep(
                width if op.columns % width == 0 else minimum(width, op.columns - left),
                lambda n: access.finish((piece, top + r, left + n), sums[r * width + n]),
                multiple_of=math.gcd(op.columns, tile.lanes),
            )

    for which, piece, block, turn in b.tasks([config.bands, pieces, blocks, band], config.cycles):
        strip = which * band + turn
        with b.when(nonnegative(strips.count - 1 - strip)):
            multiply_block(scaled(piece, strip), piece, block, turn)
            run_epilogue(piece, *strips.span(strip), block * width)
