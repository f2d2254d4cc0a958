"""Choices for products in pairs: which float32 matmuls gain by them, with what tile, and in what blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from tcc.codegen.c.choices.products import band_choices
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.schedules.paired.rows import third_of
from tcc.codegen.c.schedules.paired.schedule import PairedMatmul, Pairing, Pairs, ScaleRows, Scaling
from tcc.codegen.c.schedules.tiles import Tile
from tcc.codegen.memory.access import Access
from tcc.codegen.options import preferring
from tcc.relay_ir.dtypes import FLOAT32
from tcc.relay_ir.graph import Constant, Value
from tcc.relay_ir.ops.views import beneath_views
from tcc.relay_ir.symbolic import product, typical

T = TypeVar("T")

_LEAST_ROWS = 60  # with fewer, the time goes to reading the weights
_LEAST_DEPTH = 96  # a shorter row has too few numbers to show that it has no outliers
_DEEPEST = 1024  # of a piece. Its panel and its rows then stay in L2, even where a second thread shares the core
_LONGEST_PART = 256  # pairs in a running sum, which then rounds about as the plain tile's does
_SHORTEST_SUM = 128  # a layer that asks for shorter ones has no rounding to spare
# By the CPU's registers, each tile's rows and vectors, and how much longer than the best it takes, for what it loads.
_TILES = {32: {(6, 3): 0.0, (5, 3): 0.01, (4, 4): 0.04, (7, 2): 0.06}, 16: {(4, 2): 0.06}}
_LISTED = 6  # pairings, of which the worse are never the fastest
_TASKS_EACH = 8  # on many threads

# Times, in those of a vector's multiply-add in the plain tile, as measured on Zen 5.
_PAIRED = 0.8  # a step in pairs, with the best tile
_FINISHING = 24  # a vector of sums, for each part
_SCALING, _PASSING_ON, _JUDGING = 10, 22, 150  # a vector of a row, the same through memory, and a row
_ADDING = 16  # a vector of a piece's sums
_WORTH_IT = 0.94  # the gain shrinks when another thread shares the core, and the costs do not


def with_pairs(cpu: Cpu, a: Value, b: Value, longest_sum: int | None, plain: Sequence[T]) -> list[Pairing | T]:
    is_weight = isinstance(source := beneath_views(b).op, Constant) and source.contents.size == b.numel
    if not (cpu.has_adders and is_weight and a.dtype is b.dtype is FLOAT32 and product(b.shape[:-2]) == 1):
        return [*plain]
    rows, (depth, columns), lanes = typical(product(a.shape[:-1])), map(typical, b.shape[-2:]), cpu.lanes(FLOAT32)
    if rows < _LEAST_ROWS or depth < _LEAST_DEPTH or not columns or (longest_sum or _SHORTEST_SUM) < _SHORTEST_SUM:
        return [*plain]
    fewest = -(-depth // _DEEPEST)
    pieces = next((n for n in range(fewest, 2 * fewest) if depth % n == 0), 1)
    third = typical(third_of(depth // pieces, lanes))
    parts = -(-third // (longest_sum // 2 if longest_sum else _LONGEST_PART))

    def time(pairing: Pairing) -> float:
        """Over that of the plain tile."""
        tile, steps = pairing.tile, depth // pieces
        panels, filled = -(-columns // tile.columns), -(-rows // tile.rows) * tile.rows / rows
        product = (
            steps - 3 * third * (1 - _PAIRED - _TILES[cpu.registers][tile.rows, tile.vectors]) + parts * _FINISHING
        )
        scalings = 1 if pairing.scales_first else -(-panels // pairing.per_block)
        scaling = steps / lanes * (_SCALING + _PASSING_ON * pairing.scales_first) + _JUDGING
        row = panels * tile.vectors * (product + _ADDING * (pieces > 1)) + scalings * scaling
        return row * filled / (steps * -(-columns // lanes))

    pairings = [
        Pairing(tile, pieces, per_block, -(-third // (2 * parts)) * 2, scales_first)
        for tile in (Tile(*size, lanes, FLOAT32, FLOAT32) for size in _TILES[cpu.registers])
        for per_block in _panels_per_block(cpu, tile, depth // pieces, columns)
        for scales_first in (True, False)
    ]
    gaining = sorted((each for each in pairings if time(each) < 1), key=time)
    first = int(bool(gaining) and time(gaining[0]) < _WORTH_IT)
    return [*gaining[:first], plain[0], *gaining[first:_LISTED], *plain[1:]]


def _panels_per_block(cpu: Cpu, tile: Tile, depth: int, columns: int) -> list[int]:
    """A block fits in L2 beside the next one, and its sums fit in L1."""
    panels, column_bytes = -(-columns // tile.columns), tile.columns * FLOAT32.size
    most = max(1, min(cpu.l2_bytes // 3 // (depth * column_bytes), cpu.l1_bytes // 4 // (tile.rows * column_bytes)))
    best = -(-panels // -(-panels // most))
    return preferring(best, [-(-best // 2)])


def pair_choices(cpu: Cpu, access: Access, op: PairedMatmul) -> list[Pairs]:
    tile, per_block, depth = op.pairing.tile, op.pairing.per_block, typical(access.anchor.operands[1].shape[2])
    has_blocks = op.columns > per_block * tile.columns or op.pairing.pieces > 1
    cycles = per_block * depth * tile.rows * tile.vectors * _PAIRED / 2
    bands = band_choices(cpu, tile, op.rows, depth, op.columns) if has_blocks else [1]
    return [Pairs(op.pairing, count, _TASKS_EACH, cycles) for count in bands]


def scaling_choices(cpu: Cpu, access: Access, op: ScaleRows) -> list[Scaling]:
    """Threads divide the work as those of the product will."""
    pieces, rows, depth = map(typical, access.anchor.operands[0].shape)
    by_rows = pieces == 1 or band_choices(cpu, op.tile, rows, depth, pieces * depth)[0] != 1
    cycles = op.tile.rows * (depth / op.tile.lanes * (_SCALING + _PASSING_ON) + _JUDGING) / 2
    return [Scaling(each, cycles) for each in preferring(by_rows, [not by_rows] * (pieces > 1))]
