"""Finds the keys at either end that a mask hides from a whole panel of queries, as causal masks and windows do.

Leaving them out changes no result. A key is hidden only if its bias lies so far below each query's largest that no
tame score can make up for it. If a number is not tame, as a NaN is, all keys are read, and it spreads as it would.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.attention.heads import Heads
from tcc.relay_ir.dtypes import INT32
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.symbolic import Dim, counter, maximum
from tcc.relay_ir.terms import Term, as_index, nonnegative, reduce, scalar

_GAP = 2.0**110  # more than the rounding of the lowest float32, which many masks are made of
_TAME = 2.0**100  # a sum of the squares of queries and keys bounds each of their products


def visible_keys(b: CpuBuilder, heads: Heads, at: Index, first: Dim, count: Dim, keys: Dim) -> tuple[Dim, Dim]:
    """The start and the stop of those that must be read."""
    zero = scalar(0, heads.dtype)

    def bias(member: Dim, query: Dim, key: Dim) -> Term:
        return heads.logit(zero, at, member, first + query, key)

    start, stop = b.variable(scalar(0)), b.variable(scalar(keys))
    with b.when(nonnegative(keys - 1) & nonnegative(int(INT32.highest) - keys)):
        has_hidden_corner = (bias(0, 0, keys - 1) <= -_GAP) | (bias(0, count - 1, 0) <= -_GAP)
        with b.when(has_hidden_corner):
            low, high = _ends(b, heads, bias, count, keys)
            energy = _energy(b, heads, at, first, count, low, high, keys)
            with b.when(energy * max(1, abs(heads.op.scale)) < _TAME):
                b.assign(start, scalar(low))
                b.assign(stop, scalar(high))
    return as_index(b.let(start), 0), as_index(b.let(stop), 0)


def _ends(b: CpuBuilder, heads: Heads, bias: Callable[[Dim, Dim, Dim], Term], count: Dim, keys: Dim) -> tuple[Dim, Dim]:
    probe = counter("member", heads.group)
    low, high = b.variable(scalar(keys, INT32)), b.variable(scalar(0, INT32))
    with b.loop(heads.group if probe in bias(probe, 0, 0).free else 1, "member") as member:
        for j in b.vectors(count, b.width(heads.dtype)):
            lane = b.lane_of(j)
            assert lane
            top = b.let(Term.apply("min", reduce("max", [keys], lambda s: bias(member, j, *s)), 0))
            limit = b.let(nonnegative(b.lanes[lane].in_use - 1 - lane).where(top - _GAP, math.inf))
            least, most = b.variable(low, j), b.variable(high, j)
            with b.loop(keys, "key") as s:
                is_hidden, here = bias(member, j, s) <= limit, scalar(s, INT32)
                b.assign(least, Term.apply("min", least, is_hidden.where(INT32.highest, here)))
                b.assign(most, is_hidden.where(most, Term.apply("max", most, here + 1)))
            b.assign(low, b.across_lanes("min", least, lane))
            b.assign(high, b.across_lanes("max", most, lane))
    start = as_index(b.let(low), 0)
    return start, maximum(start, as_index(b.let(high), 0))


def _energy(b: CpuBuilder, heads: Heads, at: Index, first: Dim, count: Dim, low: Dim, high: Dim, keys: Dim) -> Term:
    """The sum of the squares of the queries, and of the keys and values that would be left out."""

    def squares(length: Dim, element: Callable[[Dim], Term]) -> Term:
        return reduce("add", [length], lambda i: element(*i) * element(*i))

    energy = b.variable(scalar(0, heads.dtype))
    for member, j in b.nest([heads.group, count]):
        b.assign(energy, energy + squares(heads.depth, lambda d: heads.query(at, member, first + j, d)))
    with b.loop(2, "side") as side, b.loop(low + side * (keys - low), "key", side * high) as s:
        key = squares(heads.depth, lambda d: heads.key(at, s, d))
        b.assign(energy, energy + (key + squares(heads.outputs, lambda e: heads.value(at, s, e))))
    return energy
