"""The schedule of every kernel that has no anchor: pointwise maps, reductions and row kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.loops.ir import Address, Buffer, Point
from tcc.codegen.memory.access import Write
from tcc.codegen.options import Config
from tcc.relay_ir.spaces import substitute_all
from tcc.relay_ir.symbolic import Dim, Symbol, ceil_div, minimum, substitute
from tcc.relay_ir.terms import Term

_Place = dict[Symbol, Dim]  # the loops that are open


@dataclass(frozen=True)
class Sharing(Config):
    """A task is one step of each loop before the `split`, and a block of that loop."""

    block: Dim
    split: int = field(repr=False)
    unit: int = field(repr=False)  # which the block is a multiple of
    cycles: float = field(repr=False)


@dataclass(frozen=True)
class Nest(Config):
    lanes: int
    abreast: int  # vectors that each step takes
    unroll: int  # of the loop that has lanes
    sharing: Sharing | None
    loops: Sequence[Symbol] = field(repr=False)  # from the outermost in
    stores: Sequence[Term] = field(repr=False)
    lane: Symbol | None = field(repr=False)  # the loop that has lanes
    kept: Term | None = field(repr=False)  # a reduction along that loop, whose elements are computed only once
    streamed: frozenset[Buffer] = field(repr=False)  # operands that are prefetched
    alias: tuple[Buffer, Buffer] | None = field(default=None, repr=False)  # what is stored to, and the result's buffer


class _Span(NamedTuple):
    """The part of a loop that a task runs."""

    loop: Symbol
    start: Dim
    extent: Dim


def schedule_nest(b: CpuBuilder, nest: Nest) -> None:
    b.streamed = nest.streamed
    if nest.alias:
        b.emit(Point(nest.alias[0], Address(nest.alias[1])))
    for at, spans in _tasks(b, nest):
        _open_loops(b, nest, spans, at, nest.stores)


def _tasks(b: CpuBuilder, nest: Nest) -> Iterator[tuple[_Place, list[_Span]]]:
    """Yields inside the task loop: where the task is in the outer loops, and what it runs of the others."""
    spans = [_Span(loop, 0, loop.extent) for loop in nest.loops]
    if not nest.sharing:
        yield {}, spans
        return
    block, split = nest.sharing.block, nest.sharing.split
    outer, (loop, _, length) = nest.loops[:split], spans[split]
    for *at, part in b.tasks([*(x.extent for x in outer), ceil_div(length, block)], nest.sharing.cycles):
        extent = block if length % block == 0 else minimum(block, length - part * block)
        yield dict(zip(outer, at, strict=True)), [_Span(loop, part * block, extent), *spans[split + 1 :]]


def _open_loops(b: CpuBuilder, nest: Nest, spans: Sequence[_Span], at: _Place, stores: Sequence[Term]) -> None:
    if not spans:
        _store(b, nest, at, stores)
        return
    span = spans[0]
    if span.loop is nest.lane and nest.kept is not None:
        stores = _keep_row(b, nest.kept, span.loop, at, stores)
    for step in _steps(b, nest, span):
        _open_loops(b, nest, spans[1:], at | {span.loop: span.start + step}, stores)


def _steps(b: CpuBuilder, nest: Nest, span: _Span) -> Iterator[Dim]:
    """Yields inside the loop, and if it has lanes, again for its tail."""
    unroll = span.extent if isinstance(span.extent, int) and span.extent < b.habits.shortest_vector else 0
    if span.loop is not nest.lane:
        yield from b.vectors(span.extent, 1, unroll=unroll)
    elif nest.abreast == 1:
        yield from b.vectors(span.extent, nest.lanes, span.loop.extent % nest.lanes == 0, nest.unroll or unroll)
    else:
        step = nest.abreast * nest.lanes
        with b.loop(span.extent // step, "j") as j, b.lane(nest.lanes, nest.lanes) as lane:
            yield j * step + lane


def _store(b: CpuBuilder, nest: Nest, at: _Place, stores: Sequence[Term]) -> None:
    """The vectors abreast are announced together, so that their reductions share a loop."""
    places = [at | {nest.lane: at[nest.lane] + n * nest.lanes} if nest.lane else at for n in range(nest.abreast)]
    placed = [store for place in places for store in substitute_all(stores, place)]
    b.expect(placed)
    for store in placed:
        b.store(*store.operands)


def _keep_row(b: CpuBuilder, reduction: Term, loop: Symbol, at: _Place, stores: Sequence[Term]) -> list[Term]:
    """Computes a reduction's elements into scratch, and makes both it and the stores read them from there."""
    combine, body, over = reduction.operands
    element = substitute(body, {over: loop})
    memory = b.scratch("row", body.dtype, loop.extent)
    b.sweep(loop.extent, lambda i: Write(memory, i, substitute(element, at | {loop: i})))
    kept = b.pointer("kept", body.dtype, Address(memory))  # never written through, so what reads it can be hoisted
    total = Term("reduce", body.dtype, combine, kept[over], over)

    @cache
    def rebuilt(term: Term) -> Term:
        if term is reduction or term is element:
            return kept[loop] if term is element else total
        return Term(term.op, term.dtype, *(rebuilt(x) if isinstance(x, Term) else x for x in term.operands))

    return [rebuilt(store) for store in stores]
