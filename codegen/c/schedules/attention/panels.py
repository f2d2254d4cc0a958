"""Attention for a panel of queries, over one block of keys after another.

Everything is transposed, with queries along the lanes. Keys and values are then rows of the register tile and need no
packing, the softmax needs no sums across lanes, and its result is already packed for the second product. Sums are
rescaled whenever a block raises a query's largest logit (Milakov and Gimelshein, 2018).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.attention.heads import Heads
from tcc.codegen.c.schedules.attention.hidden import visible_keys
from tcc.codegen.c.schedules.tiles import Strips, Tile, multiply, point_at_rows
from tcc.codegen.c.schedules.transposing import copy_transposed
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Write
from tcc.codegen.options import Config
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.symbolic import Dim, at_most, ceil_div, minimum
from tcc.relay_ir.terms import Term, scalar

_Matrix = Callable[[Dim, Dim], Term]


@dataclass(frozen=True)
class Panels(Config):
    tile: Tile  # whose columns are a panel of queries
    block: int  # keys
    copies: bool  # whether a block's keys and values are first copied together, in the tile's type
    skips: bool  # whether it looks for keys that the mask hides from a whole panel
    cycles: float = field(repr=False)  # of a task


def attend_in_panels(b: CpuBuilder, heads: Heads, panels: Dim, config: Panels) -> None:
    for *at, number in b.tasks([*heads.groups, panels], config.cycles, present=1):
        Panel(b, heads, config, tuple(at), number * config.tile.columns).run()


class Panel:
    """One task: the same queries of each head of a group."""

    def __init__(self, b: CpuBuilder, heads: Heads, config: Panels, at: Index, first: Dim, room: Dim = 0) -> None:
        """The scores have `room` for so many keys, if that is given."""
        self.b, self.heads, self.config, self.at, self.first = b, heads, config, at, first
        self.tile, self.width, self.is_whole = config.tile, config.tile.columns, at_most(heads.keys, config.block)
        self.count = self.width if heads.queries % self.width == 0 else minimum(self.width, heads.queries - first)
        self.queries, self.mixed = self.rows("queries", heads.depth), self.rows("mixed", heads.outputs)
        self.tops, self.totals = self.rows("tops", 1), self.rows("totals", 1)
        self.scores = b.scratch("scores", heads.dtype, (room or config.block + self.tile.rows) * self.width)
        self.fading = b.scratch("fading", heads.dtype, self.width)
        self.results = b.scratch("results", heads.dtype, heads.outputs * self.width)

    def rows(self, name: str, count: Dim) -> Callable[[Dim], Buffer]:
        """Scratch for some rows of a panel, for each member of the group."""
        b, size = self.b, count * self.width
        memory = b.scratch(name, self.heads.dtype, self.heads.group * size)
        return lambda member: b.pointer(name, memory.dtype, Address(memory, member * size), written=True)

    def run(self) -> None:
        b, heads, block = self.b, self.heads, self.config.block
        with b.loop(heads.group, "member") as member:
            self.begin(member)
        start: Dim = 0
        stop = minimum(heads.keys, self.first + self.width) if heads.op.causal else heads.keys
        if self.config.skips:
            start, stop = visible_keys(b, heads, self.at, self.first, self.count, stop)
        with b.loop(1 if self.is_whole else ceil_div(stop - start, block), "block") as number:
            first = start + number * block
            count = stop - start if self.is_whole else minimum(block, stop - first)
            keys, values = self.take_block(
                count, lambda s, d: heads.key(self.at, first + s, d), lambda s, e: heads.value(self.at, first + s, e)
            )
            with b.loop(heads.group, "member") as member:
                self.score(member, keys, count)
                self.weigh(member, first, count)
                self.mix(member, values, count)
        with b.loop(heads.group, "member") as member:
            self.finish(member)

    def begin(self, member: Dim) -> None:
        b, heads = self.b, self.heads

        def query(j: Dim, d: Dim) -> Term:
            row = self.first + j if self.count == self.width else minimum(self.first + j, heads.queries - 1)
            return heads.query(self.at, member, row, d)

        def fill(memory: Buffer, rows: Dim, number: float) -> None:
            b.sweep(rows * self.width, lambda i: Write(memory, i, scalar(number, heads.dtype)))

        self.take_queries(member, query)
        if not self.is_whole:
            fill(self.tops(member), 1, -math.inf)
            fill(self.totals(member), 1, 0)
            fill(self.mixed(member), heads.outputs, 0)

    def take_queries(self, member: Dim, query: _Matrix) -> None:
        copy_transposed(self.b, self.queries(member), self.width, self.heads.depth, query)

    def take_block(self, count: Dim, keys: _Matrix, values: _Matrix) -> tuple[_Matrix, _Matrix]:
        return self.readable(count, self.heads.depth, keys), self.readable(count, self.heads.outputs, values)

    def readable(self, count: Dim, columns: Dim, element: _Matrix) -> _Matrix:
        if not self.config.copies:
            return element
        copy = self.b.scratch("copy", self.heads.dtype, self.config.block * columns)
        with self.b.loop(count, "key") as s:
            self.b.sweep(columns, lambda i: Write(copy, s * columns + i, element(s, i)))
        return lambda s, i: copy[s * columns + i]

    def score(self, member: Dim, keys: _Matrix, count: Dim) -> None:
        """Where the number of keys varies, the last is repeated to fill its strip, so that one height serves all."""
        b, tile, depth, queries = self.b, self.tile, self.heads.depth, self.queries(member)
        filled = count if isinstance(count, int) else ceil_div(count, tile.rows) * tile.rows
        strips = Strips(filled, tile.rows, range(tile.rows, tile.rows + 1))
        with b.loop(strips.count, "strip") as strip:
            rows = point_at_rows(b, tile, strips, strip, depth, depth, lambda s, d: keys(minimum(s, count - 1), d))
            scores = Address(self.scores, strips.span(strip)[0] * self.width)
            multiply(b, tile, rows, Address(queries), 1, scores, self.width)

    def weigh(self, member: Dim, first: Dim, count: Dim) -> None:
        b, heads, scores, width = self.b, self.heads, self.scores, self.width
        tops, totals = self.tops(member), self.totals(member)
        for j in b.vectors(self.count, self.tile.lanes, whole=heads.queries % self.tile.lanes == 0):
            before = scalar(-math.inf, heads.dtype) if self.is_whole else b.let(tops[j])
            top, total = b.variable(before, j), b.variable(scalar(0, heads.dtype), j)
            with b.loop(count, "key") as s:
                logit = b.let(heads.logit(scores[s * width + j], self.at, member, self.first + j, first + s))
                b.store(scores, s * width + j, logit, all_lanes=True)
                b.assign(top, Term.apply("max", top, logit))
            shift = b.let(top)
            with b.loop(count, "key") as s:
                weight = b.let(heads.weight(scores[s * width + j], shift))
                b.store(scores, s * width + j, weight, all_lanes=True)
                b.assign(total, total + weight)
            if not self.is_whole:
                b.store(self.fading, j, fading := b.let(heads.weight(before, shift)), all_lanes=True)
                b.store(tops, j, shift, all_lanes=True)
                b.assign(total, Term.apply("fma", totals[j], fading, total))
            b.store(totals, j, total, all_lanes=True)

    def multiply_values(self, values: _Matrix, count: Dim, sums: Buffer) -> None:
        b, tile, width, strips = self.b, self.tile, self.width, Strips(self.heads.outputs, self.tile.rows)
        with b.loop(strips.count, "strip") as strip:
            rows = point_at_rows(b, tile, strips, strip, count, self.config.block, lambda e, s: values(s, e))
            multiply(b, tile, rows, Address(self.scores), 1, Address(sums, strips.span(strip)[0] * width), width)

    def mix(self, member: Dim, values: _Matrix, count: Dim) -> None:
        b, tile, width, mixed = self.b, self.tile, self.width, self.mixed(member)
        self.multiply_values(values, count, sums := mixed if self.is_whole else self.results)
        if not self.is_whole:
            for j in b.vectors(width, tile.lanes):
                fading = b.let(self.fading[j])
                with b.loop(self.heads.outputs, "e") as e:
                    b.store(mixed, e * width + j, Term.apply("fma", mixed[e * width + j], fading, sums[e * width + j]))

    def finish(self, member: Dim) -> None:
        b, heads, outputs, width = self.b, self.heads, self.heads.outputs, self.width
        mixed, totals, head = self.mixed(member), self.totals(member), heads.head(self.at, member)
        b.sweep(width, lambda j: Write(totals, j, heads.scale(totals[j])))
        copy_transposed(b, self.results, outputs, width, lambda e, j: mixed[e * width + j])
        with b.loop(self.count, "q") as j:
            scale, row = b.let(totals[j]), (*head, self.first + j)
            b.sweep(outputs, lambda e: heads.access.finish((*row, e), self.results[j * outputs + e] * scale))
