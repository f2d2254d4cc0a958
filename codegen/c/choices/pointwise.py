"""Choices for kernels that have no anchor: the order of loops, which one has lanes, and how threads share them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcc.codegen.c.builder import width_along
from tcc.codegen.c.choices import HABITS
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.narrowing import narrowed
from tcc.codegen.c.schedules.pointwise import Nest, Sharing
from tcc.codegen.c.schedules.transposing import Squares
from tcc.codegen.c.words import store_of_words
from tcc.codegen.loops.ir import Buffer
from tcc.codegen.memory.access import Access, as_stores
from tcc.relay_ir.dtypes import BOOL
from tcc.relay_ir.indexing import counters
from tcc.relay_ir.primitives import PRIMITIVES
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
from tcc.relay_ir.symbolic import (
    Dim,
    Symbol,
    ceil_div,
    counter,
    maximum,
    minimum,
    product,
    recombine,
    stride_of,
    substitute,
)
from tcc.relay_ir.terms import Term, walk

_COLUMN_VECTORS = 4  # reducing down columns, one at a time would use only a part of each cache line that it fetches
_LONG_COLUMN = 16  # in a shorter one, the rest of each line is still in cache when its turn comes
_LINE_ELEMENTS = 16  # a task takes whole cache lines, so that no two threads write to one
_STREAMED_BYTES = 8 << 20  # an operand that is too large for the caches
_LIGHT_TERMS, _LONG_RUN, _UNROLLED = 16, 1024, 4  # a long loop of few terms is unrolled, as its own steps would show
_DYNAMIC_EXTENT = 64  # at the least, since a dynamic size may turn out much larger than its example
_TRANSPOSED_BLOCKS = (64, 32, 128)  # the side of a block, whose lines stay in L1 until all of each is used
_TRANSPOSED_TERMS = 40  # at the most, since a square repeats the kernel's code for each of its rows
_SHUFFLED_PACE = 2  # up to which the builder gathers lanes from two vectors, and needs no transposing


def pointwise_choices(cpu: Cpu, access: Access) -> list[Nest | Squares]:
    index = counters("i", access.group.roots[0].shape)
    stores = narrowed(as_stores(access.writes(index)))
    loops, stores = arrange([i for i in index if isinstance(i, Symbol)], stores, by_rows_then_writes)
    loops, stores = _join_short_loop(cpu, loops, stores)
    if words := store_of_words(loops, stores):
        alias = words.operands[0], stores[0].operands[0]
        return [replace(_best_nest(cpu, loops[:-1], loops[:-1], [words]), alias=alias)]
    rows = rows_of(stores)
    squares = _squares(cpu, loops, stores) if rows is None and len(loops) > 1 else []
    best = _best_nest(cpu, loops, [loop for loop in loops if rows is None or loop in rows], stores)
    return [*squares, best, *_plainer(best)]


def _best_nest(cpu: Cpu, loops: list[Symbol], parallel: list[Symbol], stores: list[Term]) -> Nest:
    """The `parallel` loops come first. The others lie within a row, after its reductions."""
    inner, reduces = loops[len(parallel) :], bool(outer_reductions(stores))
    lane = _lane_loop(parallel, inner, stores)
    if reduces:
        parallel.sort(key=lambda loop: loop is lane)
    width = width_along(cpu, lane, stores) if lane else 1
    by_columns = (
        reduces and lane in parallel and not inner and max(map(_length, outer_reductions(stores))) > _LONG_COLUMN
    )
    abreast = _COLUMN_VECTORS if lane and by_columns and lane.extent % (_COLUMN_VECTORS * width) == 0 else 1
    is_light = not reduces and len(walk(stores)) <= _LIGHT_TERMS
    cycles = _cycles(stores, set(inner), cpu.lanes(stores[0].dtype))
    return Nest(
        width,
        abreast,
        unroll=_UNROLLED if is_light and lane and estimate(lane.extent) >= _LONG_RUN else 0,
        loops=(*parallel, *inner),
        stores=stores,
        lane=lane,
        sharing=_sharing(parallel, cycles, lane, abreast * max(width, _LINE_ELEMENTS)) if parallel else None,
        kept=_costly_row(cpu, lane, stores) if lane and inner == [lane] else None,
        streamed=frozenset() if by_columns else _streamed(stores),
    )


def _plainer(best: Nest) -> list[Nest]:
    """It with one of its refinements left out."""
    plain = {"abreast": 1, "unroll": 0, "kept": None, "streamed": frozenset[Buffer]()}
    others = [replace(best, **{name: value}) for name, value in plain.items() if getattr(best, name) != value]  # type: ignore[arg-type]
    if best.sharing and best.sharing.block != best.sharing.unit:
        others.append(replace(best, sharing=replace(best.sharing, block=best.sharing.unit)))
    return others


def _sharing(parallel: Sequence[Symbol], cycles: float, lane: Symbol | None, lane_unit: int) -> Sharing:
    """Cuts up the innermost loop that holds a task's worth of work. `cycles` is for one point of all the loops."""
    split, whole = len(parallel) - 1, cycles * estimate(product(_guess(loop.extent) for loop in parallel))
    grain = min(HABITS.grain, max(HABITS.fine_grain, whole / HABITS.enough_tasks))
    if whole < HABITS.fewest_tasks * HABITS.fine_grain:
        grain = HABITS.grain
    while split > 0 and cycles * estimate(product(_guess(loop.extent) for loop in parallel[split:])) < grain:
        split -= 1
    extent, below = parallel[split].extent, product(loop.extent for loop in parallel[split + 1 :])
    unit, points = lane_unit if parallel[split] is lane else 1, max(1, int(grain / cycles))
    block = minimum(maximum(1, points // (below * unit)), ceil_div(extent, unit)) * unit
    return Sharing(block, split, unit, cycles * min(estimate(block), estimate(extent)) * estimate(below))


def _costly_row(cpu: Cpu, loop: Symbol, stores: Sequence[Term]) -> Term | None:
    """A reduction whose costly elements are stored too, as softmax's exponentials are, and fit in a part of L2."""
    parts = set(walk(stores))
    for reduction in outer_reductions(stores):
        _, row, *over = reduction.operands
        is_costly = row.op in PRIMITIVES and PRIMITIVES[row.op].cost > PRIMITIVES["div"].cost
        fits = isinstance(loop.extent, int) and loop.extent * row.dtype.size <= cpu.l2_bytes // 4
        again = substitute(row, {over[0]: loop})
        if is_costly and fits and [x.extent for x in over] == [loop.extent] and again in parts and loop in again.free:
            return reduction
    return None


def _streamed(stores: Sequence[Term]) -> frozenset[Buffer]:
    def reach(load: Term) -> int:
        return estimate(product(x.extent for x in load.free if x.last is not None and not x.typical)) * load.dtype.size

    return frozenset(x.operands[0] for x in walk(stores) if x.op == "load" and reach(x) >= _STREAMED_BYTES)


def _squares(cpu: Cpu, loops: Sequence[Symbol], stores: Sequence[Term]) -> list[Squares]:
    """There are none unless the kernel reads along one loop and writes along another, which is the last."""
    *others, along = loops
    width, parts = width_along(cpu, along, stores), walk(stores, lambda term: term.op not in ("load", "guard"))
    reads = [x for x in parts if x.op in ("load", "guard") and x.dtype is not BOOL]
    reads = [x for x in reads if pace(main_offset([x]), along) > _SHUFFLED_PACE]
    across = next((loop for x in reads for loop in others if stride_of(main_offset([x]), loop) == 1), None)
    if across is None or len(parts) > _TRANSPOSED_TERMS or min(estimate(across.extent), estimate(along.extent)) < width:
        return []
    turned = [x for x in reads if stride_of(main_offset([x]), across) == 1]
    others.remove(across)
    return [Squares(width, block, (*others, across, along), stores, turned) for block in _TRANSPOSED_BLOCKS]


def _join_short_loop(cpu: Cpu, loops: list[Symbol], stores: list[Term]) -> tuple[list[Symbol], list[Term]]:
    """Lets a vector span several runs of an innermost loop that would not fill one, as when each element is repeated.

    The stores stay contiguous and the loads become shuffles.
    """
    if len(loops) < 2 or not isinstance(run := loops[-1].extent, int) or not run:
        return loops, stores
    *others, outer, inner = loops
    width = min(width_along(cpu, outer, stores), width_along(cpu, inner, stores))
    offsets = [store.operands[1] for store in stores]
    dense = all((stride_of(offset, outer), stride_of(offset, inner)) == (run, 1) for offset in offsets)
    loads = [x for x in walk(stores) if x.op in ("load", "index", "nonnegative", "reduce") and {outer, inner} & x.free]
    near = all(
        x.op == "load"
        and stride_of(x.operands[1], outer) in range(run + 1)
        and stride_of(x.operands[1], inner) in (0, 1)
        for x in loads
    )
    if not (run < width and width % run == 0 and dense and near):
        return loops, stores
    joined = counter(f"{inner.name}j", outer.extent * run)
    stores = substitute_all(stores, {outer: joined // run, inner: joined % run})
    return [*others, joined], [
        Term("store", x.dtype, x.operands[0], recombine(x.operands[1]), x.operands[2]) for x in stores
    ]


def _lane_loop(parallel: Sequence[Symbol], inner: Sequence[Symbol], stores: Sequence[Term]) -> Symbol | None:
    """The loop along which memory is most nearly contiguous. Reductions that have one of their own keep it."""

    def long_enough(loops: Sequence[Symbol]) -> list[Symbol]:
        return [loop for loop in loops if _guess(loop.extent) >= HABITS.shortest_vector]

    if reductions := outer_reductions(stores):
        longest = max(reductions, key=_length)
        own, (body,) = arrange(longest.operands[2:], longest.operands[1:2])
        offset = main_offset([body])
        candidates = long_enough([*own, *parallel] if any(pace(offset, loop) for loop in own) else parallel[-1:])
        best = min(candidates, key=lambda loop: pace(offset, loop) or float("inf"), default=None)
        if best in parallel:
            return best
        parallel = []
    return next(reversed(long_enough([*parallel, *inner])), None)


def _guess(extent: Dim) -> int:
    return extent if isinstance(extent, int) else max(estimate(extent), _DYNAMIC_EXTENT)


def _length(reduction: Term) -> int:
    return estimate(product(loop.extent for loop in reduction.operands[2:]))


def _cycles(roots: Sequence[Term], inner: set[Symbol], width: int) -> float:
    """A rough count, for one point of the loops outside `inner`."""
    repeats = estimate(product(loop.extent for loop in inner))
    total = 0.0
    for term in walk(roots, lambda term: term.op != "reduce"):
        if term.op == "reduce":
            cost = _cycles(term.operands[1:2], set(term.operands[2:]), width)
        else:
            cost = (PRIMITIVES[term.op].cost / 2 if term.op in PRIMITIVES else 2 * (term.op != "const")) / width
        total += cost * (repeats if not inner.isdisjoint(term.free) else 1)
    return max(total, 0.1)
