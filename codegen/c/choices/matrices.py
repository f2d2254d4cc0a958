"""Choices for the matrix instructions: which products they take, and the blocking of those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcc.codegen.c.choices import CROWDING_PITCH, HABITS
from tcc.codegen.c.choices.products import register_tile, stream_choice
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.schedules.attention.panels import Panels
from tcc.codegen.c.schedules.matmul import PackedMatmul, Packing
from tcc.codegen.c.schedules.matrices.amx import SIDE
from tcc.codegen.c.schedules.matrices.attention import PanelsOnTiles
from tcc.codegen.c.schedules.matrices.matmul import MatrixBlocking, MatrixMatmul, MatrixPacking
from tcc.codegen.c.schedules.matrices.split import (
    BLOCK,
    STEP_WORDS,
    SplitBlocking,
    SplitMatmul,
    SplitPacking,
    SplitRows,
    Splitting,
)
from tcc.codegen.c.schedules.matrices.strips import LINE, MatrixTile, find_lattice
from tcc.codegen.instructions import IN_TILES, Instruction
from tcc.codegen.memory.access import Access
from tcc.codegen.options import preferring
from tcc.relay_ir.dtypes import BFLOAT16, FLOAT32, DType
from tcc.relay_ir.graph import Node, Value
from tcc.relay_ir.symbolic import Dim, at_most, ceil_div, maximum, product, typical

AnyPacking = Packing | MatrixPacking | SplitPacking

_DYNAMIC_ROWS = 96  # what is chosen for, at the least, when the number of rows is not known
_SETUP_CYCLES = 500  # to configure the tiles, and for the first sums to come out
_MOST_GROWTH, _SMALL_GROWTH_BYTES = 1 / 16, 32 << 10  # of the weights, from padding their depth to whole steps
_FUSED_COLUMNS = 128  # up to which one task takes all, so that each strip is made once
_ENOUGH_TASKS = 128  # for many threads to finish at about the same time
_TASKS_EACH = 3  # for each of many threads. With more, copying or splitting an operand again would outweigh the gain
_COPY_COLUMNS = 128  # in a block, beside whose products copying a strip is cheap
_MOST_WASTE = 1.35  # points of a lattice for each row, beyond which copying the rows costs less
_SUMS_BYTES = 16 << 10  # which stay in L1 beside a strip
_LEAST_BAND = 4  # strips, over which fetching a block again is spread
_MOST_LINES = 16  # prefetched at each step, which is about what a core can have on the way


def matrix_tile(cpu: Cpu, operands: tuple[DType, DType]) -> MatrixTile | None:
    """AMX has room for two tiles by two. Arm's takes 24 of its 32 vectors, and few columns, which come from L2."""
    unit = next((row for row in cpu.matrices.values() if row.operands == operands), None)
    if unit is None:
        return None
    return MatrixTile(unit, (16, 32), 32) if unit.layout is IN_TILES else MatrixTile(unit, (2, 6, 12), 8)


def with_matrices(cpu: Cpu, a: Value, b: Value, dot: Instruction | None, plain: Sequence[Packing]) -> list[AnyPacking]:
    """Ranks what a matrix instruction offers among the register tile's packings."""
    if not dot:
        return _with_split(cpu, a, b, plain)
    if not (tile := matrix_tile(cpu, dot.operands)):
        return [*plain]
    images, rows, depth, columns = _sizes(a, b)
    padded = _padded_rows(tile, rows) * _up(depth, tile.step) * _up(columns, tile.columns)
    cycles = _SETUP_CYCLES * tile.is_amx + images * padded / _products_a_cycle(cpu, tile.unit)
    offer = MatrixPacking(tile, columns <= _FUSED_COLUMNS and depth * columns * b.dtype.size <= _block_bytes(cpu))
    wins = cycles < images * rows * depth * columns / _products_a_cycle(cpu, dot)
    growth = (_up(depth, tile.step) - depth) * columns * b.dtype.size
    wins &= growth <= max(_SMALL_GROWTH_BYTES, _MOST_GROWTH * depth * columns * b.dtype.size)
    return [offer, *plain] if wins else [*plain, offer]


def _sizes(a: Value, b: Value) -> list[int]:
    rows = a.shape[-2] if isinstance(a.shape[-2], int) else max(typical(a.shape[-2]), _DYNAMIC_ROWS)
    return [max(1, typical(n)) for n in (product(a.shape[:-2]), rows, a.shape[-1], b.shape[-1])]


def _up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _padded_rows(tile: MatrixTile, rows: int) -> int:
    whole = (rows - 1) // tile.rows * tile.rows
    return whole + typical(tile.height(rows - whole))


def _products_a_cycle(cpu: Cpu, row: Instruction | None) -> float:
    return 2 * cpu.lanes(FLOAT32) * (cpu.rate(row) if row else 1)


def _block_bytes(cpu: Cpu) -> int:
    """L2 holds a block, the next one, and a band."""
    return cpu.l2_bytes // 4


def matrix_choices(cpu: Cpu, access: Access, op: MatrixMatmul) -> list[MatrixBlocking]:
    a, panels = access.operands()
    tile, (*batch, rows, depth), count = op.tile, a.shape, max(1, typical(panels.shape[-3]))
    lattice, pitch = find_lattice(a, tile.step), ceil_div(depth, tile.step) * tile.step
    pitch += LINE * (pitch * a.dtype.size % CROWDING_PITCH == 0) // a.dtype.size
    panel_bytes = max(1, typical(product(panels.shape[-2:]))) * panels.dtype.size
    strip_bytes, panel_cycles = panel_bytes // tile.columns * tile.rows, tile.rows * panel_bytes / panels.dtype.size
    panel_cycles /= _products_a_cycle(cpu, tile.unit)
    vectors = _by_vectors(cpu, op, depth)
    few = stream_choice(vectors, rows, panels.shape[-3], max(1, typical(depth))) if vectors else None

    def blocking(in_place: bool, per_block: int | None = None) -> MatrixBlocking:
        strips = ceil_div(lattice.points if lattice and in_place else rows, tile.rows)
        expected = max(1, typical(strips), 0 if isinstance(rows, int) else _DYNAMIC_ROWS // tile.rows)
        shared = count * expected * typical(product(batch)) // _ENOUGH_TASKS
        least = 1 if in_place and tile.is_amx else _COPY_COLUMNS // tile.columns
        wanted = max(shared, least, int(HABITS.grain / panel_cycles))
        most = per_block or max(1, min(wanted, _block_bytes(cpu) // panel_bytes))
        most = count if op.packing.fuses else -(-count // -(-count // most))
        at_once = -(-most // -(-most * tile.rows * tile.columns * 4 // _SUMS_BYTES))
        most = _up(most, at_once)
        bands = ceil_div(strips, max(_LEAST_BAND, 3 * cpu.l2_bytes // 8 // strip_bytes)) if most < count else 1
        sharing = -(-expected // max(1, typical(bands)))  # strips. One alone is best left to the CPU's prefetchers
        lines = -(-tile.step * tile.columns * panels.dtype.size // (LINE * sharing)) * (most < count and sharing > 1)
        rest = at_once, pitch, min(lines, _MOST_LINES), most * panel_cycles, _TASKS_EACH
        return MatrixBlocking(op.packing, in_place, most, maximum(1, bands), few, vectors, *rest)

    places = [False]
    if lattice:
        points, least = (_padded_rows(tile, max(1, typical(n))) for n in (lattice.points, rows))
        places = preferring(points <= _MOST_WASTE * least, (True, False))
    return preferring(blocking(places[0]), (blocking(each, n) for each in places for n in (None, 1, count)))


def _by_vectors(cpu: Cpu, op: MatrixMatmul, depth: Dim) -> PackedMatmul | None:
    """AMX's panels are also those of a register tile, unless they are padded."""
    unit = op.tile.unit
    if not op.tile.is_amx or depth % op.tile.step != 0 or op.packing.fuses:
        return None
    dot = next(row for row in cpu.dots.values() if row.operands == unit.operands)
    tile = register_tile(cpu, op.tile.columns // cpu.lanes(unit.sums), unit.sums, unit.operands[1], dot)
    return PackedMatmul(Packing(tile, 1, None), op.columns, op.interleaved, op.title)


# Attention.

_SOFTMAX_SHARE = 0.3  # of the register tile's cycles, which is about what is left


def _attention_tile(cpu: Cpu, attention: Node) -> MatrixTile | None:
    tile, (q, _, v, *_) = matrix_tile(cpu, (BFLOAT16, BFLOAT16)), attention.operands
    depth, outputs = q.shape[-1], v.shape[-1]
    fits = isinstance(depth, int) and isinstance(outputs, int) and depth * outputs > 0 and outputs % SIDE == 0
    return tile if tile and tile.is_amx and fits and attention.types[0].dtype is FLOAT32 else None


def attention_gains(cpu: Cpu, attention: Node) -> bool:
    """Whether rounding its operands to bfloats pays. It does not for a cache, which each step would round again."""
    queries, keys = (x.shape[-2] for x in attention.operands[:2])
    has_many = at_most(SIDE + 1, queries) or (queries == keys and not isinstance(queries, int))
    return has_many and _attention_tile(cpu, attention) is not None


def with_tiles(cpu: Cpu, attention: Node, plain: Panels) -> list[Panels]:
    tile = _attention_tile(cpu, attention)
    if not tile or plain.tile.vectors != 2 or any(x.dtype is not BFLOAT16 for x in attention.operands[:3]):
        return [plain]
    wide = replace(plain.tile, vectors=tile.columns // plain.tile.lanes)
    return [PanelsOnTiles(**vars(replace(plain, tile=wide, cycles=plain.cycles * _SOFTMAX_SHARE)), matrix=tile), plain]


# Float32 in three parts. Cycles are for 32 by 32 numbers of an operand, or for a product of two such squares.

_SIX_PRODUCTS_CYCLES = 520  # 24 instructions of 16 cycles, and the waits for their loads
_SPLIT_PANEL_CYCLES, _SPLIT_ROWS_CYCLES = 400, 1000  # into L1, and into L2 for all threads
_FETCH_CYCLES = 1600  # of weights from beyond L2, where a Xeon's core gets about 2.5 bytes a cycle
_WORTH_IT = 0.75  # of the register tile's cycles, since another thread of the core may have a share of AMX
_FEWEST_STRIPS, _MOST_STRIPS = 2, 8  # in a band: each panel is split once for each
_FEWEST_STEPS = 4  # over which storing and testing the sums is spread


def _with_split(cpu: Cpu, a: Value, b: Value, plain: Sequence[Packing]) -> list[AnyPacking]:
    tile, (rows, depth) = matrix_tile(cpu, (BFLOAT16, BFLOAT16)), a.shape[-2:]
    again = next((x for x in plain if x.tile.columns == BLOCK and not x.longest_sum), None)
    if not (tile and tile.is_amx and again and a.dtype is b.dtype is FLOAT32):
        return [*plain]
    if not (isinstance(depth, int) and depth % BLOCK == 0 and depth and at_most(BLOCK + 1, rows)):
        return [*plain]
    _, rows, _, columns = _sizes(a, b)
    strips, panels, band = -(-rows // BLOCK), -(-columns // BLOCK), _band(cpu, depth)
    bands = -(-strips // band)
    fetches = bands if depth * columns * FLOAT32.size > cpu.l2_bytes // 2 else 1
    cycles = panels * max(_padded_rows(tile, rows) / BLOCK * _SIX_PRODUCTS_CYCLES, fetches * _FETCH_CYCLES)
    cycles += bands * panels * _SPLIT_PANEL_CYCLES + strips * _SPLIT_ROWS_CYCLES
    wins = cycles < _WORTH_IT * rows * columns * BLOCK / _products_a_cycle(cpu, None)
    offer = SplitPacking(tile, again)
    return [offer, *plain] if wins and band >= _FEWEST_STRIPS and depth >= _FEWEST_STEPS * BLOCK else [*plain, offer]


def _band(cpu: Cpu, depth: int) -> int:
    return max(1, min(_MOST_STRIPS, 5 * cpu.l2_bytes // 8 // (depth // BLOCK * STEP_WORDS * 4)))


def splitting_choices(cpu: Cpu, access: Access, op: SplitRows) -> list[Splitting]:
    return [Splitting(_SPLIT_ROWS_CYCLES)]


def split_choices(cpu: Cpu, access: Access, op: SplitMatmul) -> list[SplitBlocking]:
    rows, depth = map(typical, access.anchor.operands[0].shape[-2:])
    steps, strips = depth // BLOCK, -(-rows // BLOCK)
    stretch = -(-steps // -(-steps // max(1, 3 * cpu.l1_bytes // 4 // (STEP_WORDS * 4))))

    def blocking(band: int) -> SplitBlocking:
        own = strips // -(-strips // band)
        lines = -(-BLOCK * BLOCK * FLOAT32.size // (LINE * own))
        cycles = steps * (own * _SIX_PRODUCTS_CYCLES + _SPLIT_PANEL_CYCLES)
        return SplitBlocking(op.packing, band, stretch, lines, cycles, _TASKS_EACH)

    return [blocking(band) for band in preferring(_band(cpu, depth), [_FEWEST_STRIPS, _MOST_STRIPS])]
