"""The inner loops on Intel's AMX. Four tiles hold the sums of 32 rows by 32 columns, and two hold each operand."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.matrices.strips import LINE, Ahead, MatrixTile, Strip, prefetch
from tcc.codegen.instructions import Instruction
from tcc.codegen.loops.ir import Address, Buffer
from tcc.relay_ir.dtypes import INT64, UINT8
from tcc.relay_ir.symbolic import Dim, Symbol

SIDE = 16  # the rows of a tile, and the words in each
_LEFT, _RIGHT = 4, 6  # the first tile of each operand


@contextmanager
def holding_tiles(b: CpuBuilder) -> Iterator[None]:
    b.call("TCC_TAKE_TILES")
    yield
    b.call("TCC_LEAVE_TILES")


def zero_sums(b: CpuBuilder, height: int) -> None:
    for tile in range(height // SIDE * 2):
        b.call("tcc_tile_zero", tile)


def move_sums(b: CpuBuilder, instruction: str, height: int, sums: Address, pitch: Dim) -> None:
    """Loads or stores them, in rows that are `pitch` sums apart."""
    for tile in range(height // SIDE * 2):
        corner = Address(sums.buffer, sums.offset + (tile // 2 * pitch + tile % 2) * SIDE)
        b.call(instruction, tile, corner, pitch * sums.buffer.dtype.size)


def add_step(
    b: CpuBuilder,
    unit: Instruction,
    height: int,
    left: Address | None,
    pitch: Dim,
    right: Address | None,
    loads: tuple[str, str] = ("tcc_tile_load", "tcc_tile_stream"),
) -> None:
    """Adds the products of one step. An operand that is None is the one that its tiles still hold.

    Tiles are not renamed, so a load waits for the products that read its tile. Each therefore comes as late as it can.
    """
    for column in range(2):
        if right:
            half = Address(right.buffer, right.offset + column * LINE // right.buffer.dtype.size)
            b.call(loads[1], _RIGHT + column, half, 2 * LINE)
        for row in range(height // SIDE):
            if left and not column:
                rows = Address(left.buffer, left.offset + row * SIDE * pitch)
                b.call(loads[0], _LEFT + row, rows, pitch * left.buffer.dtype.size)
            b.call(f"tcc_{unit.function}", 2 * row + column, _LEFT + row, _RIGHT + column)


def multiply_on_tiles(
    b: CpuBuilder,
    tile: MatrixTile,
    rows: Dim,
    height: Dim,
    strip: Strip,
    panels: Address,
    count: Dim,
    out: Address,
    out_stride: Dim,
    ahead: Ahead | None = None,
) -> None:
    """Multiplies a strip, of an operand with so many rows, by `count` panels."""
    tile.multiply(b, rows, height, _define, ahead, *strip, panels, count, out, out_stride)


def _define(b: CpuBuilder, tile: MatrixTile, height: int, lines: int) -> list[Buffer | Symbol]:
    table, out = Buffer("runs", INT64, False), Buffer("out", tile.unit.sums, True)
    panels, ahead = (Buffer(name, tile.unit.operands[1], False) for name in ("panels", "ahead"))
    taps, steps, pitch, count, out_stride, pace = (
        Symbol(x, 0, None, 0) for x in ["taps", "steps", "pitch", "count", "out_stride", "pace"]
    )
    with b.loop(count, "panel") as panel:
        zero_sums(b, height)
        with b.loop(taps, "tap") as tap:
            run = b.pointer("run", UINT8, table[tap])
            with b.loop(steps, "k") as k:
                done = (panel * taps + tap) * steps + k
                right = Address(panels, done * tile.step * tile.columns)
                add_step(b, tile.unit, height, Address(run, k * LINE), pitch, right)
                prefetch(b, ahead, done * pace, range(lines))
        move_sums(b, "tcc_tile_store", height, Address(out, panel * tile.columns), out_stride)
    parameters: list[Buffer | Symbol] = [table, taps, steps, pitch, panels, count, out, out_stride]
    return [*parameters, ahead, pace] if lines else parameters
