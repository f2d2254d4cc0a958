"""Attention, for one panel of queries at a time.

Everything is transposed, with queries along the lanes. Keys and values are then rows of the register tile and are
read where they lie, the softmax needs no sums across lanes, and its result is already packed for the second product.
A panel that would be mostly empty, as in decoding, is done a query at a time, with lanes along the depth.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder, narrow_exp
from tcc.codegen.c.schedules.tiles import Strips, Tile, multiply, point_at_rows
from tcc.codegen.c.schedules.transposing import copy_transposed
from tcc.codegen.loops.ir import Address
from tcc.codegen.memory.access import Access, Write
from tcc.codegen.options import Config
from tcc.relay_ir.ops.linear import Attention, wide
from tcc.relay_ir.symbolic import Dim, ceil_div, minimum
from tcc.relay_ir.terms import Term, nonnegative, reduce, scalar


@dataclass(frozen=True)
class Queries(Config):
    tile: Tile  # whose columns are a panel of queries
    singly_up_to: int  # the most queries of a panel that go one at a time
    cycles: float = field(repr=False)  # of a task


def schedule_attention(b: CpuBuilder, access: Access, op: Attention, config: Queries) -> None:
    q, k, v, *bias = access.operands()
    dtype, (*batch, queries, outputs) = access.anchor.types[0]
    all_keys, depth = k.shape[-2:]
    tile, width = config.tile, config.tile.columns
    panel, scores = b.scratch("queries", dtype, depth * width), b.scratch("scores", dtype, all_keys * width)
    mixed, scales = b.scratch("mixed", dtype, outputs * width), b.scratch("scales", dtype, width)

    def one_query(head: list[Dim], query: Dim, keys: Dim) -> None:
        b.sweep(depth, lambda d: Write(panel, d, wide(q[(*head, query, d)])))
        with b.loop(keys, "key") as s:
            dot = reduce("add", [depth], lambda d: panel[d[0]] * wide(k.broadcast((*head, s, *d))))
            b.store(scores, s, op.logit(dot, (*head, query, s), *bias))
        shift = b.let(reduce("max", [keys], lambda s: scores[s[0]]))
        b.sweep(keys, lambda s: Write(scores, s, op.unless_void(shift, narrow_exp(scores[s] - shift))))
        total = b.let(reduce("add", [keys], lambda s: scores[s[0]]))
        b.sweep(outputs, lambda e: Write(mixed, e, scalar(0, dtype)))
        with b.loop(keys, "key") as s:
            weight = b.let(scores[s])
            b.sweep(
                outputs,
                lambda e: Write(mixed, e, Term.apply("fma", weight, wide(v.broadcast((*head, s, e))), mixed[e])),
            )
        b.sweep(outputs, lambda e: access.finish((*head, query, e), mixed[e] * total.eq(0).where(0, 1 / total)))

    def whole_panel(head: list[Dim], first: Dim, count: Dim, keys: Dim) -> None:
        def query(j: Dim, d: Dim) -> Term:
            return wide(q[(*head, first + j if count == width else minimum(first + j, queries - 1), d)])

        copy_transposed(b, panel, width, depth, query)

        strips = Strips(keys, tile.rows)
        with b.loop(strips.count, "strip") as strip:
            rows = point_at_rows(b, tile, strips, strip, depth, depth, lambda s, d: k.broadcast((*head, s, d)))
            multiply(b, tile, rows, Address(panel), 1, Address(scores, strips.span(strip)[0] * width), width)

        for j in b.vectors(count, tile.lanes, whole=queries % tile.lanes == 0):
            top, total = b.variable(scalar(-math.inf, dtype), j), b.variable(scalar(0, dtype), j)
            with b.loop(keys, "key") as s:
                logit = b.let(op.logit(scores[s * width + j], (*head, first + j, s), *bias))
                b.store(scores, s * width + j, logit, all_lanes=True)
                b.assign(top, Term.apply("max", top, logit))
            shift = b.let(top)
            with b.loop(keys, "key") as s:
                weight = b.let(op.unless_void(shift, narrow_exp(scores[s * width + j] - shift)))
                b.store(scores, s * width + j, weight, all_lanes=True)
                b.assign(total, total + weight)
            b.store(scales, j, total.eq(0).where(0, 1 / total))

        strips = Strips(outputs, tile.rows)
        with b.loop(strips.count, "strip") as strip:
            rows = point_at_rows(b, tile, strips, strip, keys, all_keys, lambda e, s: v.broadcast((*head, s, e)))
            multiply(b, tile, rows, Address(scores), 1, Address(mixed, strips.span(strip)[0] * width), width)

        results = b.scratch("results", dtype, width * outputs)
        copy_transposed(b, results, outputs, width, lambda e, j: mixed[e * width + j])
        with b.loop(count, "q") as j:
            scale = b.let(scales[j])
            b.sweep(outputs, lambda e: access.finish((*head, first + j, e), results[j * outputs + e] * scale))

    for *head, part in b.tasks([*batch, ceil_div(queries, width)], config.cycles):
        first = part * width
        count = width if queries % width == 0 else minimum(width, queries - first)
        keys = minimum(all_keys, first + width) if op.causal else all_keys
        may_be_few = not isinstance(queries, int) or 0 < queries % width <= config.singly_up_to
        is_few = nonnegative(config.singly_up_to - count if may_be_few else -1)
        with b.when(is_few), b.loop(count, "q") as j:
            one_query(head, first + j, keys)
        with b.when(~is_few):
            whole_panel(head, first, count, keys)
