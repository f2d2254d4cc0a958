"""Attention over bfloats, by an instruction that sums two products in each lane. The softmax is that of `Panel`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.attention.heads import Heads
from tcc.codegen.c.schedules.attention.panels import Panel, Panels
from tcc.codegen.c.schedules.tiles import Rows, Strips, multiply
from tcc.codegen.c.schedules.transposing import copy_transposed
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Write
from tcc.relay_ir.dtypes import BFLOAT16, FLOAT32, INT64, UINT16, UINT32
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.symbolic import Dim, ceil_div
from tcc.relay_ir.terms import Term, nonnegative, scalar

_Matrix = Callable[[Dim, Dim], Term]


@dataclass(frozen=True)
class PanelsOfPairs(Panels):
    """Its tile has a dot, and a key's length is even."""


def attend_in_pairs(b: CpuBuilder, heads: Heads, panels: Dim, config: PanelsOfPairs) -> None:
    for *at, number in b.tasks([*heads.groups, panels], config.cycles, present=1):
        _PanelOfPairs(b, heads, config, tuple(at), number * config.tile.columns).run()


class _PanelOfPairs(Panel):
    """Keys are read where they lie. Queries are paired along their depth, and values and weights along the keys."""

    def __init__(self, b: CpuBuilder, heads: Heads, config: PanelsOfPairs, at: Index, first: Dim) -> None:
        super().__init__(b, heads, config, at, first)
        size = heads.depth * self.width
        queries = b.scratch("queries", BFLOAT16, heads.group * size)
        self.queries = lambda member: b.pointer("queries", BFLOAT16, Address(queries, member * size), written=True)
        self.values = b.scratch("values", UINT32, ceil_div(config.block, 2) * heads.outputs)

    def take_queries(self, member: Dim, query: _Matrix) -> None:
        b, depth = self.b, self.heads.depth
        copy = b.scratch("copy", BFLOAT16, self.width * depth)
        with b.loop(self.width, "q") as j:
            b.sweep(depth, lambda d: Write(copy, j * depth + d, unwidened(query(j, d))))
        words, pairs = (b.pointer("pairs", UINT32, Address(x), written=True) for x in (copy, self.queries(member)))
        copy_transposed(b, pairs, self.width, depth // 2, lambda j, i: words[j * (depth // 2) + i])

    def take_block(self, count: Dim, keys: _Matrix, values: _Matrix) -> tuple[_Matrix, _Matrix]:
        b, outputs, whole = self.b, self.heads.outputs, count // 2

        def bits(s: Dim, e: Dim) -> Term:
            return unwidened(values(s, e)).bitcast(UINT16).cast(UINT32)

        with b.loop(whole, "pair") as i:
            b.sweep(outputs, lambda e: Write(self.values, i * outputs + e, bits(2 * i, e) | bits(2 * i + 1, e) << 16))
        with b.when(nonnegative(count % 2 - 1)):
            b.sweep(outputs, lambda e: Write(self.values, whole * outputs + e, bits(count - 1, e)))
        return lambda s, d: unwidened(keys(s, d)), values

    def multiply_values(self, values: _Matrix, count: Dim, sums: Buffer) -> None:
        b, tile, width, outputs, scores = self.b, self.tile, self.width, self.heads.outputs, self.scores
        steps, strips = ceil_div(count, 2), Strips(outputs, tile.rows)
        weights = b.scratch("weights", BFLOAT16, (self.config.block + 1) * width)
        words, table = b.pointer("pairs", UINT32, Address(weights), written=True), b.scratch("rows", INT64, tile.rows)
        with b.when(nonnegative(count % 2 - 1)):
            b.sweep(width, lambda j: Write(scores, count * width + j, scalar(0, FLOAT32)))
        with b.loop(steps, "pair") as i:
            b.sweep(width, lambda j: Write(words, i * width + j, paired_weights(scores, 2 * i * width + j, width)))
        with b.loop(strips.count, "strip") as strip:
            top, height = strips.span(strip)
            with b.loop(height, "r") as r:
                b.store(table, r, Term("address", INT64, self.values, top + r))
            rows = Rows(Address(table), height, strips.heights, 1, 2 * steps, outputs)
            multiply(b, tile, rows, Address(weights), 1, Address(sums, top * width), width)


def paired_weights(scores: Buffer, at: Dim, pitch: Dim) -> Term:
    """Those of two keys, as bfloats in one word. Rounding may lose a NaN, but the total still has it."""
    even, odd = (scores[n].bitcast(UINT32) + 0x8000 for n in (at, at + pitch))
    return even >> 16 | odd & 0xFFFF0000


def unwidened(x: Term) -> Term:
    return x.operands[0] if x.op == "cast" else x.cast(BFLOAT16)
