"""Attention over bfloats on AMX. The softmax is that of `Panel`, and its weights are rounded to bfloats."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.attention.heads import Heads
from tcc.codegen.c.schedules.attention.pairs import paired_weights, unwidened
from tcc.codegen.c.schedules.attention.panels import Panel, Panels
from tcc.codegen.c.schedules.matrices.amx import SIDE, holding_tiles, multiply_on_tiles
from tcc.codegen.c.schedules.matrices.strips import LINE, MatrixTile, Strip, copy_rows
from tcc.codegen.c.schedules.transposing import transposed
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Write
from tcc.relay_ir.dtypes import BFLOAT16, FLOAT32, INT32, INT64, UINT16, UINT32
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.symbolic import Dim, Symbol, ceil_div, minimum
from tcc.relay_ir.terms import Term, nonnegative, scalar

_Matrix = Callable[[Dim, Dim], Term]


@dataclass(frozen=True)
class PanelsOnTiles(Panels):
    matrix: MatrixTile


def attend_on_tiles(b: CpuBuilder, heads: Heads, panels: Dim, config: PanelsOnTiles) -> None:
    with b.when(nonnegative(panels - 1)), holding_tiles(b):
        for *at, number in b.tasks([*heads.groups, panels], config.cycles, present=1):
            _PanelOnTiles(b, heads, config, tuple(at), number * config.tile.columns).run()


class _PanelOnTiles(Panel):
    """Queries and weights are panels of pairs. Keys are copied as they are, and values are transposed."""

    def __init__(self, b: CpuBuilder, heads: Heads, config: PanelsOnTiles, at: Index, first: Dim) -> None:
        self.matrix, step = config.matrix, config.matrix.step
        self.depth, self.most = ceil_div(heads.depth, step) * step, ceil_div(config.block, step) * step
        super().__init__(b, heads, config, at, first, room=self.most)
        self.paired = b.scratch("queries", BFLOAT16, heads.group * self.depth * self.width)
        self.keys = b.scratch("keys", BFLOAT16, self.most * self.depth)
        self.values = b.scratch("values", INT32, self.most * heads.outputs // 2)
        self.table = b.scratch("runs", INT64, self.most // step)

    def take_queries(self, member: Dim, query: _Matrix) -> None:
        b, pitch = self.b, self.depth // 2
        copy_rows(
            b, self.matrix, self.keys, self.width, self.heads.depth, self.depth, lambda j, d: unwidened(query(j, d))
        )
        rows = b.pointer("rows", INT32, Address(self.keys))
        pairs = b.pointer("pairs", INT32, Address(self.paired, member * self.depth * self.width), written=True)
        for i, j in b.nest([self.width // SIDE, pitch // SIDE]):
            source, target = Address(rows, (i * pitch + j) * SIDE), Address(pairs, (j * self.width + i) * SIDE)
            _transpose(b, source, pitch, target, self.width)

    def take_block(self, count: Dim, keys: _Matrix, values: _Matrix) -> tuple[_Matrix, _Matrix]:
        """The values become [steps, outputs, 16 pairs of keys], with zeros beyond the last key."""
        b, outputs, step = self.b, self.heads.outputs, self.matrix.step
        copy_rows(b, self.matrix, self.keys, count, self.heads.depth, self.depth, lambda s, d: unwidened(keys(s, d)))
        pairs = b.scratch("pairs", INT32, SIDE * outputs)

        def bits(s: Dim, e: Dim) -> Term:
            word = unwidened(values(minimum(s, count - 1), e)).bitcast(UINT16).cast(INT32)
            return word if count % step == 0 else word & -nonnegative(count - 1 - s).cast(INT32)

        with b.loop(ceil_div(count, step), "step") as k:
            with b.loop(SIDE, "pair") as i:
                s = k * step + 2 * i
                b.sweep(outputs, lambda e: Write(pairs, i * outputs + e, bits(s, e) | bits(s + 1, e) << 16))
            with b.loop(outputs // SIDE, "square") as j:
                target = Address(self.values, (k * outputs + j * SIDE) * SIDE)
                _transpose(b, Address(pairs, j * SIDE), outputs, target, SIDE)
        return keys, values

    def score(self, member: Dim, keys: _Matrix, count: Dim) -> None:
        b, tile, queries = self.b, self.matrix, Address(self.paired, member * self.depth * self.width)
        with b.loop(ceil_div(count, tile.rows), "strip") as number:
            top = number * tile.rows
            b.store(self.table, 0, Term("address", INT64, self.keys, top * self.depth))
            strip = Strip(Address(self.table), 1, self.depth // tile.step, self.depth * BFLOAT16.size)
            scores = Address(self.scores, top * self.width)
            multiply_on_tiles(b, tile, count, tile.height(count - top), strip, queries, 1, scores, self.width)

    def multiply_values(self, values: _Matrix, count: Dim, sums: Buffer) -> None:
        b, tile, width, outputs, scores = self.b, self.matrix, self.width, self.heads.outputs, self.scores
        steps, weights = ceil_div(count, tile.step), b.scratch("weights", BFLOAT16, self.most * width)
        words = b.pointer("pairs", UINT32, Address(weights), written=True)

        if count % tile.step != 0:
            with b.loop(steps * tile.step, "key", count) as s:
                b.sweep(width, lambda j: Write(scores, s * width + j, scalar(0, FLOAT32)))
        with b.loop(steps * SIDE, "pair") as i:
            b.sweep(width, lambda j: Write(words, i * width + j, paired_weights(scores, 2 * i * width + j, width)))
        with b.loop(ceil_div(outputs, tile.rows), "strip") as number:
            top = number * tile.rows
            with b.loop(steps, "step") as k:
                b.store(self.table, k, Term("address", INT64, self.values, (k * outputs + top) * SIDE))
            strip, out = Strip(Address(self.table), steps, 1, LINE), Address(sums, top * width)
            multiply_on_tiles(b, tile, outputs, tile.height(outputs - top), strip, Address(weights), 1, out, width)


def _transpose(b: CpuBuilder, source: Address, source_pitch: Dim, target: Address, target_pitch: Dim) -> None:
    """One square of words, the size of a tile."""
    b.call(b.helper("transpose_words", _define_transposing), source, source_pitch, target, target_pitch)


def _define_transposing(b: CpuBuilder) -> list[Buffer | Symbol]:
    source, target = Buffer("source", INT32, False), Buffer("target", INT32, True)
    source_pitch, target_pitch = Symbol("source_pitch", 0, None, 0), Symbol("target_pitch", 0, None, 0)
    width = b.width(INT32)
    for i, j in b.nest([SIDE // width] * 2):
        with b.lane(width, width) as lane:
            square = [b.let(source[(i * width + n) * source_pitch + j * width + lane]) for n in range(width)]
            for n, vector in enumerate(transposed(b, lane, square)):
                b.store(target, (j * width + n) * target_pitch + i * width + lane, vector)
    return [source, source_pitch, target, target_pitch]
