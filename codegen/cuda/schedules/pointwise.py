"""The schedules of whatever a term describes: a thread for each point, or a team of threads for each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tcc.codegen.cuda.builder import CudaBuilder, Team
from tcc.codegen.memory.access import Access, as_stores
from tcc.codegen.options import Config
from tcc.relay_ir.indexing import counters, unflatten_index
from tcc.relay_ir.spaces import arrange, pace, substitute_all
from tcc.relay_ir.symbolic import Symbol, ceil_div, maximum, minimum, product
from tcc.relay_ir.terms import Term, walk


@dataclass(frozen=True)
class Points(Config):
    threads: int
    space: Sequence[Symbol] = field(repr=False)
    stores: Sequence[Term] = field(repr=False)


@dataclass(frozen=True)
class Teams(Config):
    size: int
    per_block: int
    interleaved: bool  # whether neighbouring threads belong to different teams, as suits reducing down columns
    rows: Sequence[Symbol] = field(repr=False)
    inner: Sequence[Symbol] = field(repr=False)
    stores: Sequence[Term] = field(repr=False)


def stores_of(access: Access) -> tuple[list[Symbol], list[Term]]:
    """The loops and what they store. An anchor that has no better schedule comes here too, by its definition."""
    if access.group.anchor:
        index = counters("i", access.anchor.types[0].shape)
        writes = [access.finish(index, access.anchor.op.element(index, *access.operands()))]
    else:
        index = counters("i", access.group.roots[0].shape)
        writes = access.writes(index)
    return [i for i in index if isinstance(i, Symbol)], as_stores(writes)


def schedule_points(b: CudaBuilder, config: Points) -> None:
    loops, stores = arrange(config.space, config.stores, lambda by: lambda loop: (-pace(by[0].operands[1], loop),))
    width = b.width_for(loops, stores[0].operands[1], stores)
    *outer, length = [loop.extent for loop in loops] or [1]
    grid = b.whole_grid(product(outer) * maximum(length // width, length % width), config.threads)
    for at in b.spread(loops, width, grid):
        _store(b, substitute_all(stores, at))


def schedule_teams(b: CudaBuilder, config: Teams) -> None:
    size, teams, inner = config.size, config.per_block, config.inner
    extents = [loop.extent for loop in config.rows]
    count = product(extents)
    (block,) = b.grid([ceil_div(count, teams)], teams * size)
    team = Team(b.thread // teams, size, teams) if config.interleaved else Team(b.thread % size, size)
    row = block * teams + (b.thread % teams if config.interleaved else b.thread // size)

    # Teams beyond the last row repeat it, because shuffles and barriers need every thread.
    is_whole = count % teams == 0
    at = unflatten_index(row if is_whole else minimum(row, count - 1), extents)
    stores = substitute_all(config.stores, dict(zip(config.rows, at, strict=True)))
    reductions = [term for term in walk(stores, lambda term: term.op != "guard") if term.op == "reduce"]
    varying = {*inner, *(loop for term in reductions for loop in term.operands[2:])}
    for term in sorted(reductions, key=lambda term: term.height):
        if varying.isdisjoint(term.free):
            b.remember(term, b.reduce(term, team))
    with b.below(0, 1) if is_whole else b.below(row, count):
        for point in b.spread(inner, b.width_for(inner, stores[0].operands[1], stores), team):
            _store(b, substitute_all(stores, point))


def _store(b: CudaBuilder, stores: Sequence[Term]) -> None:
    """All values come first, since a result may lie over an operand."""
    values = [b.let(store.operands[2]) for store in stores]
    for store, value in zip(stores, values, strict=True):
        b.store(store.operands[0], store.operands[1], value)
