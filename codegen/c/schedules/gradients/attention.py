"""Attention's backward pass. A panel of keys lies along the lanes, and meets one block of queries after another.

The weights are computed again, and never leave the cache. A task has the whole sums for its keys and values, but only
its own part of those for the queries.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.tiles import Rows, Strips, Tile, multiply, point_at_rows
from tcc.codegen.c.schedules.transposing import copy_transposed
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Access, Write
from tcc.codegen.options import Config
from tcc.relay_ir.graph import Operand, TensorType
from tcc.relay_ir.indexing import Index, replaced
from tcc.relay_ir.ops.attention_gradients import AttentionGradient
from tcc.relay_ir.ops.linear import Anchor, Attention
from tcc.relay_ir.symbolic import Dim, ceil_div, minimum
from tcc.relay_ir.terms import Term, scalar


@dataclass(frozen=True)
class KeyPanels(Config):
    tile: Tile  # whose columns are a panel of keys
    block: int  # queries, a multiple of the tile's rows
    parts: int  # among which a head's panels are dealt
    cycles: float = field(repr=False)


@dataclass(frozen=True)
class AttentionParts(Anchor):
    """The gradients of the keys and the values, and then each part of that of the queries."""

    whole: AttentionGradient
    config: KeyPanels

    @property
    def name(self) -> str:
        return self.whole.name

    def infer(self, q: TensorType, k: TensorType, *rest: TensorType) -> TensorType:
        return TensorType(q.dtype, replaced(q.shape, 2, 2 * k.shape[2] + self.config.parts * q.shape[2]))

    def products(self, *types: TensorType) -> Dim:
        return self.whole.products(*types)

    def order(self, rank: int) -> tuple[int, ...]:
        return self.whole.attention.order(rank)


def schedule_attention_gradient(b: CpuBuilder, access: Access, op: AttentionParts, config: KeyPanels) -> None:
    for *head, part in b.tasks([*access.anchor.types[0].shape[:2], config.parts], config.cycles):
        _Task(b, access, op.whole.attention, config, tuple(head)).run(part)


class _Task:
    def __init__(self, b: CpuBuilder, access: Access, op: Attention, config: KeyPanels, head: Index) -> None:
        self.b, self.access, self.op, self.config, self.head = b, access, op, config, head
        self.q, self.k, self.v, self.gradient, self.log_total, self.agreement, *self.biases = access.operands()
        self.tile, self.width, (self.queries, self.depth) = config.tile, config.tile.columns, self.q.shape[2:]
        self.keys, self.pitch = self.k.shape[2], ceil_div(self.depth, self.width) * self.width

        def scratch(count: Dim, *names: str) -> list[Buffer]:
            return [b.scratch(name, self.tile.dtype, count) for name in names]

        self.turned = scratch(self.depth * self.width, "keys", "values")  # [depth, key]
        self.sums = scratch(self.depth * self.width, "by_key", "by_value")  # likewise
        self.block = scratch(config.block * self.pitch, "queries", "gradients")  # [query, depth]
        self.scores = scratch(config.block * self.width, "by_logit", "weights")  # [query, key]
        (self.packed,) = scratch(self.width * self.pitch, "packed")  # the keys, as panels along the depth
        (self.by_query,) = scratch(self.queries * self.pitch, "by_query")
        (self.strip,) = scratch(self.tile.rows * self.pitch, "strip")

    def run(self, part: Dim) -> None:
        """The panels are dealt in turn, since under a causal mask the first have the most work."""
        b, width, block, parts = self.b, self.width, self.config.block, self.config.parts
        self.clear(self.by_query, self.queries * self.pitch)
        with b.loop(ceil_div(ceil_div(self.keys, width) - part, parts), "panel") as turn:
            first = (turn * parts + part) * width
            count = width if self.keys % width == 0 else minimum(width, self.keys - first)
            self.take_keys(first, count)
            skipped = minimum(first, self.queries) if self.op.causal else 0
            with b.loop(ceil_div(self.queries - skipped, block), "block") as number:
                top = skipped + number * block
                height = block if (self.queries - skipped) % block == 0 else minimum(block, self.queries - top)
                self.score(top, height)
                self.weigh(top, height, first, count)
                self.add_for_keys(height)
                self.add_for_queries(top, height, count)
            for sums, turned, start in zip(self.sums, self.turned, (first, self.keys + first), strict=True):
                copy_transposed(b, turned, self.depth, width, lambda d, j: sums[d * width + j])
                self.finish(start, count, turned, self.depth)
        self.finish(2 * self.keys + part * self.queries, self.queries, self.by_query, self.pitch)

    def take_keys(self, first: Dim, count: Dim) -> None:
        """The last is repeated to fill the panel."""
        b, width = self.b, self.width

        def read(x: Operand, j: Dim, d: Dim) -> Term:
            return x[(*self.head, first + (j if count == width else minimum(j, count - 1)), d)]

        for x, turned, sums in zip((self.k, self.v), self.turned, self.sums, strict=True):
            copy_transposed(b, turned, width, self.depth, lambda j, d: read(x, j, d))
            self.clear(sums, self.depth * width)
        if self.pitch != self.depth:
            self.clear(self.packed, width * self.pitch)
        with b.loop(self.pitch // width, "panel") as n, b.loop(count, "key") as j:
            b.sweep(
                width if self.pitch == self.depth else minimum(width, self.depth - n * width),
                lambda d: Write(self.packed, (n * count + j) * width + d, read(self.k, j, n * width + d)),
            )

    def score(self, top: Dim, height: Dim) -> None:
        """The queries times the keys, and the result's gradient times the values."""
        b, pitch = self.b, self.pitch
        for x, block, turned, out in zip((self.q, self.gradient), self.block, self.turned, self.scores, strict=True):
            with b.loop(height, "query") as i:
                b.sweep(self.depth, lambda d: Write(block, i * pitch + d, x[(*self.head, top + i, d)]))
            for first, _, rows in self.strips(height, self.depth, lambda i, d: block[i * pitch + d]):
                multiply(b, self.tile, rows, Address(turned), 1, Address(out, first * self.width), self.width)

    def weigh(self, top: Dim, height: Dim, first: Dim, count: Dim) -> None:
        """Each product gives way to what the other's block is to be multiplied by."""
        b, (dots, by_weight) = self.b, self.scores
        with b.loop(height, "query") as i:
            for j in b.vectors(count, self.tile.lanes, whole=self.keys % self.tile.lanes == 0):
                query, at = (*self.head, top + i), i * self.width + j
                logit = self.op.logit(dots[at], (*query, first + j), *self.biases)
                weight = b.let(Term.apply("exp", logit - self.log_total[(*query, 0)]))
                by_logit = weight * (by_weight[at] - self.agreement[(*query, 0)]) * self.op.scale
                b.store(dots, at, by_logit, all_lanes=True)
                b.store(by_weight, at, weight, all_lanes=True)

    def add_for_keys(self, height: Dim) -> None:
        b, width = self.b, self.width
        for block, scores, sums in zip(self.block, self.scores, self.sums, strict=True):
            for first, count, rows in self.strips(self.depth, height, lambda d, i: block[i * self.pitch + d]):
                multiply(b, self.tile, rows, Address(scores), 1, Address(self.strip), width)
                self.add(sums, first * width, count * width)

    def add_for_queries(self, top: Dim, height: Dim, keys: Dim) -> None:
        panels, pitch = self.pitch // self.width, self.pitch
        for first, count, rows in self.strips(height, keys, lambda i, j: self.scores[0][i * self.width + j]):
            multiply(self.b, self.tile, rows, Address(self.packed), panels, Address(self.strip), pitch)
            self.add(self.by_query, (top + first) * pitch, count * pitch)

    def strips(self, height: Dim, depth: Dim, element: Callable[[Dim, Dim], Term]) -> Iterator[tuple[Dim, Dim, Rows]]:
        """Yields once, in a loop: a strip's first row, their number, and the rows. The last is repeated to fill it."""
        b, most = self.b, self.tile.rows
        strips, is_even = Strips(ceil_div(height, most) * most, most, [most]), height % most == 0
        with b.loop(ceil_div(height, most), "strip") as strip:
            rows = point_at_rows(
                b, self.tile, strips, strip, depth, depth, lambda i, k: element(minimum(i, height - 1), k)
            )
            yield strip * most, most if is_even else minimum(most, height - strip * most), rows

    def add(self, sums: Buffer, start: Dim, count: Dim) -> None:
        self.b.sweep(count, lambda i: Write(sums, start + i, sums[start + i] + self.strip[i]), self.tile.lanes)

    def clear(self, memory: Buffer, count: Dim) -> None:
        self.b.sweep(count, lambda i: Write(memory, i, scalar(0, self.tile.dtype)), self.tile.lanes)

    def finish(self, first: Dim, count: Dim, sums: Buffer, pitch: Dim) -> None:
        with self.b.loop(count, "row") as i:
            self.b.sweep(self.depth, lambda d: self.access.finish((*self.head, first + i, d), sums[i * pitch + d]))
