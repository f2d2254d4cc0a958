"""The inner loops on Arm's smmla and bfmmla, whose vectors each hold eight bytes of two rows, or of two columns."""

from __future__ import annotations

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.matrices.strips import Ahead, MatrixTile, Strip, prefetch
from tcc.codegen.loops.ir import Address, Buffer
from tcc.relay_ir.dtypes import INT32, INT64
from tcc.relay_ir.symbolic import Dim, Symbol
from tcc.relay_ir.terms import Term, scalar

_LANES = 4
_HALVES = ((0, 1, 4, 5), (2, 3, 6, 7))  # the first halves of two vectors, and their second halves


def pair_rows(b: CpuBuilder, tile: MatrixTile, rows: Dim, height: Dim, strip: Strip) -> Strip:
    """Interleaves a strip once, so that its products need only loads. The result has no table, but the words."""
    words = b.scratch("pairs", INT32, strip.taps * strip.steps * tile.rows * _LANES)

    def function(height: int) -> str:
        return b.helper(f"pair_{height}_rows", lambda inner: _define_pairing(inner, height))

    tile.call(b, rows, height, function, *strip, Address(words))
    return Strip(Address(words), 1, strip.taps * strip.steps, 0)


def _define_pairing(b: CpuBuilder, height: int) -> list[Buffer | Symbol]:
    table, words = Buffer("runs", INT64, False), Buffer("pairs", INT32, True)
    taps, steps, pitch = (Symbol(x, 0, None, 0) for x in ["taps", "steps", "pitch"])
    for tap, pair in b.nest([taps, height // 2]):
        upper, lower = (b.pointer("row", INT32, table[tap] + scalar((2 * pair + r) * pitch)) for r in range(2))
        with b.loop(steps, "k") as k, b.lane(_LANES, _LANES) as lane:
            for half, picks in enumerate(_HALVES):
                vector = ((tap * steps + k) * 2 + half) * (height // 2) + pair
                both = b.shuffle(lane, upper[k * _LANES + lane], lower[k * _LANES + lane], picks)
                b.store(words, vector * _LANES + lane, both)
    return [table, taps, steps, pitch, words]


def multiply_pairs(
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
    """Multiplies what `pair_rows` gave by `count` panels."""
    tile.multiply(b, rows, height, _define, ahead, strip.table, strip.steps, panels, count, out, out_stride)


def _define(b: CpuBuilder, tile: MatrixTile, height: int, lines: int) -> list[Buffer | Symbol]:
    unit, down, across = tile.unit, height // 2, tile.columns // 2
    words, out = Buffer("pairs", INT32, False), Buffer("out", unit.sums, True)
    panels, ahead = (Buffer(name, unit.operands[1], False) for name in ("panels", "ahead"))
    steps, count, out_stride, pace = (Symbol(x, 0, None, 0) for x in ["steps", "count", "out_stride", "pace"])
    with b.loop(count, "panel") as panel, b.lane(_LANES, _LANES) as lane:
        sums = [[b.variable(scalar(0, unit.sums), lane) for _ in range(across)] for _ in range(down)]
        columns = b.pointer("columns", INT32, Address(panels, panel * steps * tile.step * tile.columns))
        with b.loop(steps, "k") as k:
            prefetch(b, ahead, (panel * steps + k) * pace, range(lines))
            for half in (2 * k, 2 * k + 1):
                for r, row_sums in enumerate(sums):
                    for n, total in enumerate(row_sums):
                        left = words[(half * down + r) * _LANES + lane]
                        right = columns[(half * across + n) * _LANES + lane]
                        b.assign(total, Term(unit.function, unit.sums, total, left, right))
        for r, row_sums in enumerate(sums):
            for n in range(0, across, 2):
                for lower, picks in enumerate(_HALVES):
                    at = (2 * r + lower) * out_stride + panel * tile.columns + 2 * n + lane
                    b.store(out, at, b.shuffle(lane, row_sums[n], row_sums[n + 1], picks))
    parameters: list[Buffer | Symbol] = [words, steps, panels, count, out, out_stride]
    return [*parameters, ahead, pace] if lines else parameters
