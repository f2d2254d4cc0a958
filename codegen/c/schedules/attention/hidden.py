"""Finds the keys at either end that a mask hides from a whole panel of queries, as causal masks and windows do.

Leaving them out changes no result. A key is hidden only if its bias lies so far below another of each query's that no
tame score can make up for it. If a number is not tame, as a NaN is, all keys are read, and it spreads as it would.
"""

from __future__ import annotations

from collections.abc import Callable

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.attention.heads import Heads
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.symbolic import Dim, counter, maximum, minimum
from tcc.relay_ir.terms import Term, as_index, nonnegative, reduce, scalar

_GAP = 2.0**110  # more than the rounding of the lowest float32, which many masks are made of
_TAME = 2.0**100  # a sum of the squares of queries and keys bounds each of their products


def visible_keys(b: CpuBuilder, heads: Heads, at: Index, first: Dim, count: Dim, keys: Dim) -> tuple[Dim, Dim]:
    """The start and the stop of those that must be read."""
    start, stop = b.variable(scalar(0)), b.variable(scalar(keys))
    with b.when(nonnegative(keys - 1)):
        low, high = _ends(b, heads, at, first, count, keys)
        with b.when(nonnegative(keys - (high - low) - count)):  # or else checking the queries costs more than it saves
            energy = _energy(b, heads, at, first, count, low, high, keys)
            with b.when(energy * max(1, abs(heads.op.scale)) < _TAME):
                b.assign(start, scalar(low))
                b.assign(stop, scalar(high))
    return as_index(b.let(start), 0), as_index(b.let(stop), 0)


def _ends(b: CpuBuilder, heads: Heads, at: Index, first: Dim, count: Dim, keys: Dim) -> tuple[Dim, Dim]:
    """Any key will do to compare the others with. Most masks show a query the first one, or its own."""

    def bias(member: Dim, query: Dim, key: Dim) -> Term:
        return heads.logit(scalar(0, heads.dtype), at, member, first + query, key)

    probe = counter("member", heads.group)
    runs = [b.variable(scalar(keys)) for _ in range(2)]  # of hidden keys, at the start and at the end
    with b.loop(heads.group if probe in bias(probe, 0, 0).free else 1, "member") as member:
        for j in b.vectors(count, b.width(heads.dtype)):
            own = minimum(keys - 1, maximum(0, heads.keys - heads.queries + first + j))
            limit = b.let(Term.apply("min", Term.apply("max", bias(member, j, 0), bias(member, j, own)), 0) - _GAP)
            for is_end, run in enumerate(runs):
                longest = as_index(b.let(run), 0)
                b.assign(run, scalar(0))
                with b.loop(longest, "key") as s:
                    is_hidden = bias(member, j, keys - 1 - s if is_end else s) <= limit
                    b.call("TCC_BREAK_IF_ANY", b.variable(b.in_use(j) & ~is_hidden, j, "visible"))
                    b.assign(run, scalar(s + 1))
    start, end = (as_index(b.let(run), 0) for run in runs)
    return start, maximum(start, keys - end)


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
