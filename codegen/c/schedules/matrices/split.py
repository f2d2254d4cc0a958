"""Float32 products on AMX. Each number is the exact sum of three bfloats, and the six largest products of two such sums
leave out less than float32 would round away (Henry, Tang and Heinecke, 2019).

The left operand is split by a kernel of its own. The weights stay as they are, and are split as a task meets them.

AMX takes subnormal numbers as zero, so a number so tiny that this could show gets a part that is NaN, as an infinity
does by itself. Sums that are then not finite are made again by the register tile.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.matmul import PackedMatmul, Packing
from tcc.codegen.c.schedules.matrices.amx import SIDE, add_step, holding_tiles, move_sums, zero_sums
from tcc.codegen.c.schedules.matrices.strips import LINE, MatrixTile, prefetch
from tcc.codegen.c.schedules.tiles import Strips, multiply, point_at_rows
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Access
from tcc.codegen.options import Config
from tcc.relay_ir.dtypes import FLOAT32, INT32, UINT32
from tcc.relay_ir.graph import Operand, TensorType
from tcc.relay_ir.indexing import Index, broadcast_index, unflatten_index
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.symbolic import Dim, Symbol, ceil_div, minimum, product
from tcc.relay_ir.terms import Term, nonnegative, reduce, scalar

BLOCK = 2 * SIDE  # the rows of a strip, the columns of a panel, and the depth of a step
_PART = BLOCK * SIDE  # words
STEP_WORDS = 3 * _PART  # of either operand
_TINY = 127 - 50  # the exponent of 2**-50. What AMX flushes is below the last place of a product of two such numbers
# Parts of the left and of the right, the largest product last. Each shares an operand with the one before.
_PRODUCTS = ((2, 0), (1, 0), (1, 1), (0, 1), (0, 2), (0, 0))


def _parts(x: Term) -> list[Term]:
    """As the bits of float32s whose lower halves are zero. The first is rounded, so the others have either sign."""
    bits = x.bitcast(UINT32)
    high = (bits + 0x8000) & 0xFFFF0000
    rest = x - high.bitcast(FLOAT32)
    middle = rest.bitcast(UINT32) & 0xFFFF0000
    low = rest - middle.bitcast(FLOAT32)
    is_tiny = (bits << 1) - 1 < (_TINY << 24) - 1
    return [high, middle, low.bitcast(UINT32) | is_tiny.where(scalar(0xFFFFFFFF, UINT32), 0)]


def _words(first: Term, second: Term) -> list[Term]:
    """Both operands pair each of a step's first 16 numbers with the one 16 later, which takes no shuffles."""
    return [((x >> 16) | y).bitcast(INT32) for x, y in zip(_parts(first), _parts(second), strict=True)]


@dataclass(frozen=True)
class SplitRows(Anchor):
    """[..., M, K] as words of bfloats, [..., strips, steps × 3 parts × 32 rows × 16]. The last row fills its strip."""

    def infer(self, a: TensorType) -> TensorType:
        return TensorType(INT32, (*a.shape[:-2], ceil_div(a.shape[-2], BLOCK), a.shape[-1] // BLOCK * STEP_WORDS))

    def products(self, a: TensorType) -> Dim:
        return product(a.shape)

    def element(self, index: Index, a: Operand) -> Term:
        *batch, strip, at = index
        step, part, r, j = unflatten_index(at, (a.shape[-1] // BLOCK, 3, BLOCK, SIDE))
        high, middle, low = self.words(a, tuple(batch), strip * BLOCK + r, step * BLOCK + j)
        return nonnegative(-part).where(high, nonnegative(1 - part).where(middle, low))

    def words(self, a: Operand, batch: Index, row: Dim, k: Dim) -> list[Term]:
        return _words(*(a[(*batch, minimum(row, a.shape[-2] - 1), k + half)] for half in (0, SIDE)))


@dataclass(frozen=True)
class Splitting(Config):
    cycles: float  # of one step of a strip


def schedule_splitting(b: CpuBuilder, access: Access, op: SplitRows, config: Splitting) -> None:
    (a,), (root,) = access.operands(), access.group.roots
    for *image, strip, step in b.tasks([*root.shape[:-1], a.shape[-1] // BLOCK], config.cycles):
        with b.loop(BLOCK, "r") as r:
            for j in b.vectors(SIDE, b.width(FLOAT32)):
                for part, word in enumerate(op.words(a, tuple(image), strip * BLOCK + r, step * BLOCK + j)):
                    b.store(*access.write(root, (*image, strip, step * STEP_WORDS + part * _PART + r * SIDE + j), word))


@dataclass(frozen=True)
class SplitPacking(Config):
    tile: MatrixTile
    again: Packing = field(repr=False)  # of the register tile, which has the same panels


@dataclass(frozen=True)
class SplitMatmul(Anchor):
    """A `PackedMatmul` that also takes the `SplitRows` of its left operand."""

    packing: SplitPacking
    plain: PackedMatmul

    @property
    def name(self) -> str:
        return self.plain.name

    def infer(self, a: TensorType, panels: TensorType, parts: TensorType) -> TensorType:
        return self.plain.infer(a, panels)

    def element(self, index: Index, a: Operand, panels: Operand, parts: Operand) -> Term:
        return self.plain.element(index, a, panels)

    def products(self, a: TensorType, panels: TensorType, parts: TensorType) -> Dim:
        return self.plain.products(a, panels)

    def order(self, rank: int) -> tuple[int, ...]:
        return self.plain.order(rank)


@dataclass(frozen=True)
class SplitBlocking(Config):
    packing: SplitPacking
    band: int  # the most strips in one, whose parts stay in L2 while the panels pass
    stretch: int  # steps of a panel, whose parts stay in L1 while the strips pass
    lines: int = field(repr=False)  # of the next stretch, prefetched at each step
    cycles: float = field(repr=False)  # of a task
    each: int = field(repr=False)  # tasks for each of many threads, as far as thinner bands give them


def schedule_split(b: CpuBuilder, access: Access, op: SplitMatmul, config: SplitBlocking) -> None:
    """A task is a band of strips times one panel."""
    a, panels, parts = access.operands()
    (*batch, rows, depth), tile, stretch = a.shape, op.packing.tile, config.stretch
    strips, steps, columns = parts.shape[-2], depth // BLOCK, op.plain.columns
    most = b.portion(config.band, product(batch) * strips * panels.shape[-3], config.cycles / config.band, config.each)
    bands, pace = ceil_div(strips, most), config.lines * LINE
    right = b.scratch("parts", INT32, stretch * STEP_WORDS)
    sums = b.scratch("sums", FLOAT32, config.band * BLOCK * BLOCK)

    def function(height: int) -> str:
        name = f"six_products_{height}x{BLOCK}_prefetching_{config.lines}"
        return b.helper(name, lambda inner: _define_products(inner, tile, height, config.lines))

    def count(strip: Dim) -> Dim:
        return BLOCK if rows % BLOCK == 0 else minimum(BLOCK, rows - strip * BLOCK)

    def multiply_again(image: Index, top: Dim, weights: Address, start: Dim) -> None:
        again, pieces = op.plain.tile, Strips(BLOCK, op.plain.tile.rows)
        with b.loop(pieces.count, "piece") as piece:
            some = point_at_rows(
                b, again, pieces, piece, depth, depth, lambda m, k: a[(*image, minimum(top + m, rows - 1), k)]
            )
            multiply(b, again, some, weights, 1, Address(sums, start + pieces.span(piece)[0] * BLOCK), BLOCK)

    def finish(image: Index, strip: Dim, panel: Dim, weights: Address, start: Dim) -> None:
        zero = reduce("add", [count(strip) * BLOCK], lambda i: sums[start + i[0]] * 0)
        with b.when(zero.ne(0)):
            multiply_again(image, strip * BLOCK, weights, start)
        with b.loop(count(strip), "r") as r:
            b.sweep(
                BLOCK if columns % BLOCK == 0 else minimum(BLOCK, columns - panel * BLOCK),
                lambda n: access.finish((*image, strip * BLOCK + r, panel * BLOCK + n), sums[start + r * BLOCK + n]),
                math.gcd(BLOCK, columns) if isinstance(columns, int) else 1,
            )

    with holding_tiles(b):
        for *image, band, panel in b.tasks([*batch, bands, panels.shape[-3]], config.cycles):
            first = band * strips // bands
            own = (band + 1) * strips // bands - first
            weights = Address(*panels[broadcast_index((*image, panel, 0, 0), panels.shape)].operands)
            with b.loop(ceil_div(steps, stretch), "stretch") as number:
                done = number * stretch
                length, at = minimum(stretch, steps - done), weights.offset + done * BLOCK * BLOCK
                b.call(b.helper("split_panel", _define_splitting), Address(weights.buffer, at), length, Address(right))
                with b.loop(own, "strip") as s:
                    left = Address(*parts[(*image, first + s, done * STEP_WORDS)].operands)
                    ahead = Address(weights.buffer, at + length * (BLOCK * BLOCK + s * (pace // FLOAT32.size)))
                    arguments = left, Address(right), length, done, Address(sums, s * BLOCK * BLOCK), ahead
                    tile.call(b, rows, tile.height(count(first + s)), function, *arguments)
            with b.loop(own, "strip") as s:
                finish(tuple(image), first + s, panel, weights, s * BLOCK * BLOCK)


def _define_splitting(b: CpuBuilder) -> list[Buffer | Symbol]:
    panel, parts, steps = Buffer("panel", FLOAT32, False), Buffer("parts", INT32, True), Symbol("steps", 0, None, 0)
    with b.loop(steps, "k") as step:
        for i in b.vectors(_PART, b.width(FLOAT32)):
            for part, word in enumerate(_words(*(panel[(2 * step + half) * _PART + i] for half in range(2)))):
                b.store(parts, step * STEP_WORDS + part * _PART + i, word)
    return [panel, steps, parts]


def _define_products(b: CpuBuilder, tile: MatrixTile, height: int, lines: int) -> list[Buffer | Symbol]:
    """Adds to the sums, unless no steps are `done`."""
    left, right = Buffer("left", INT32, False), Buffer("right", INT32, False)
    sums, ahead = Buffer("sums", FLOAT32, True), Buffer("ahead", FLOAT32, False)
    steps, done = Symbol("steps", 0, None, 0), Symbol("done", 0, None, 0)
    with b.when(nonnegative(-done)):
        zero_sums(b, height)
    with b.otherwise():
        move_sums(b, "tcc_tile_load", height, Address(sums), BLOCK)
    with b.loop(steps, "k") as k:
        held = -1, -1
        for number, pair in enumerate(_PRODUCTS):
            x, y = (
                None if part == before else Address(operand, k * STEP_WORDS + part * _PART)
                for operand, part, before in zip((left, right), pair, held, strict=True)
            )
            add_step(b, tile.unit, height, x, SIDE, y, loads=("tcc_tile_stream", "tcc_tile_load"))
            prefetch(b, ahead, k * lines * LINE, range(number * lines // 6, (number + 1) * lines // 6))
            held = pair
    move_sums(b, "tcc_tile_store", height, Address(sums), BLOCK)
    return [left, right, steps, done, sums, ahead]
