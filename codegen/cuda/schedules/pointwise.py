"""The schedule of whatever a term describes: a thread for each point, or a team of threads for each row."""

from __future__ import annotations

from collections.abc import Sequence

from tcc.codegen.cuda.builder import CudaBuilder, Team, width_for
from tcc.codegen.cuda.machine import PROCESSORS, WARP
from tcc.codegen.memory.access import Access, as_stores
from tcc.relay_ir.indexing import counters, unflatten_index
from tcc.relay_ir.spaces import (
    arrange,
    by_rows_then_writes,
    estimate,
    main_offset,
    outer_reductions,
    pace,
    rows_of,
    substitute_all,
)
from tcc.relay_ir.symbolic import Dim, Symbol, ceil_div, maximum, minimum, product
from tcc.relay_ir.terms import Term, walk

_THREADS, _LARGEST_TEAM = 128, 512
_ENOUGH_THREADS = PROCESSORS * 512
_SHORT = 16  # a reduction of up to this many elements is one thread's work
_SHORT_COLUMN = 64
_POINTS_EACH = 4  # that a member should have, at the least
_LEAST_DYNAMIC_EXTENT = 128  # a dynamic size may turn out much larger than its example


def schedule_pointwise(b: CudaBuilder, access: Access) -> None:
    """An anchor that has no better schedule comes here too, by its definition."""
    if access.group.anchor:
        index = counters("i", access.anchor.types[0].shape)
        writes = [access.finish(index, access.anchor.op.element(index, *access.operands()))]
    else:
        index = counters("i", access.group.roots[0].shape)
        writes = access.writes(index)
    space, stores = [i for i in index if isinstance(i, Symbol)], as_stores(writes)
    if _length(stores) <= _SHORT or not _by_rows(b, space, stores):
        by_points(b, space, stores)


def by_points(b: CudaBuilder, space: Sequence[Symbol], stores: Sequence[Term]) -> None:
    loops, stores = arrange(space, stores, lambda split: lambda loop: (-pace(split[0].operands[1], loop),))
    width = width_for(loops, stores[0].operands[1], stores)
    *outer, length = [loop.extent for loop in loops] or [1]
    for at in b.spread(loops, width, whole_grid(b, product(outer) * maximum(length // width, length % width))):
        _store(b, substitute_all(stores, at))


def whole_grid(b: CudaBuilder, points: Dim) -> Team:
    """Launches a thread for each of so many points."""
    threads = min(points, _THREADS) if isinstance(points, int) and points > 0 else _THREADS
    (block,) = b.grid([ceil_div(points, threads)], threads)
    return Team(block * threads + b.thread, None)


def _store(b: CudaBuilder, stores: Sequence[Term]) -> None:
    """All values come first, since a result may lie over an operand."""
    values = [b.let(store.operands[2]) for store in stores]
    for store, value in zip(stores, values, strict=True):
        b.store(store.operands[0], store.operands[1], value)


def _by_rows(b: CudaBuilder, space: Sequence[Symbol], stores: Sequence[Term]) -> bool:
    """Gives each row a team, unless a thread for each point does as well."""

    loops, stores = arrange(space, stores, by_rows_then_writes)
    rows = [loop for loop in loops if loop in (rows_of(stores) or ())]
    inner, length = loops[len(rows) :], _length(stores)
    if not length:
        return False
    if across := _contiguous_row(rows, stores):
        if length <= _SHORT_COLUMN and not inner:
            return False
        rows.sort(key=lambda loop: loop is across)
    extents = [loop.extent for loop in rows]
    count, work = product(extents), max(length, _guess(inner))
    size = 1
    while 2 * size * _POINTS_EACH <= work and size < (WARP if across else _LARGEST_TEAM):
        if size >= (1 if across else WARP) and size * estimate(count) >= _ENOUGH_THREADS:
            break
        size *= 2
    # Down columns, neighbouring threads belong to different teams, so that they read neighbouring elements.
    teams = max(_THREADS // size, WARP // 2 if across else 1)
    while isinstance(count, int) and teams >= 2 * count and teams * size > WARP and teams > 1:
        teams //= 2
    (block,) = b.grid([ceil_div(count, teams)], teams * size)
    team = Team(b.thread // teams, size, teams) if across else Team(b.thread % size, size)
    row = block * teams + (b.thread % teams if across else b.thread // size)

    # Teams beyond the last row repeat it, because shuffles and barriers need every thread.
    is_whole = count % teams == 0
    at = unflatten_index(row if is_whole else minimum(row, count - 1), extents)
    stores = substitute_all(stores, dict(zip(rows, at, strict=True)))
    reductions = [term for term in walk(stores, lambda term: term.op != "guard") if term.op == "reduce"]
    varying = {*inner, *(loop for term in reductions for loop in term.operands[2:])}
    for term in sorted(reductions, key=lambda term: term.height):
        if varying.isdisjoint(term.free):
            b.remember(term, b.reduce(term, team))
    with b.below(0, 1) if is_whole else b.below(row, count):
        for point in b.spread(inner, width_for(inner, stores[0].operands[1], stores), team):
            _store(b, substitute_all(stores, point))
    return True


def _contiguous_row(rows: Sequence[Symbol], stores: Sequence[Term]) -> Symbol | None:
    """The loop over rows along which the longest reduction's operand lies in memory, if it is none of its own."""
    longest = max(outer_reductions(stores), key=lambda term: _guess(term.operands[2:]))
    own, bodies = arrange(longest.operands[2:], longest.operands[1:2])
    offset = main_offset(bodies)
    candidates = [*own, *(loop for loop in rows if _guess([loop]) > 1)]
    best = min(candidates, key=lambda loop: pace(offset, loop) or float("inf"))
    return best if best in rows else None


def _guess(loops: Sequence[Symbol]) -> int:
    points = product(loop.extent for loop in loops)
    return points if isinstance(points, int) else max(estimate(points), _LEAST_DYNAMIC_EXTENT)


def _length(stores: Sequence[Term]) -> int:
    return max((_guess(term.operands[2:]) for term in outer_reductions(stores)), default=0)
