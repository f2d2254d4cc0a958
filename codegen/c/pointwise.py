"""The schedule of every kernel that has no anchor: pointwise maps, reductions and row kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from tcc.codegen.c.builder import GRAIN, SHORTEST_VECTOR, CpuBuilder
from tcc.codegen.c.narrowing import narrowed
from tcc.codegen.c.transposing import schedule_transposing
from tcc.codegen.loops.ir import Address
from tcc.codegen.memory.access import Access, Write, as_stores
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

_COLUMN_VECTORS = 4
_STREAMED_BYTES = 8 << 20
_LIGHT_TERMS = 16  # a loop with no more is unrolled, if it has a long run
_LONG_RUN = 1024
_LEAST_DYNAMIC_EXTENT = 64  # a dynamic size may turn out much larger than its example


def schedule_pointwise(b: CpuBuilder, access: Access) -> None:
    index = counters("i", access.group.roots[0].shape)
    loop_over(b, [i for i in index if isinstance(i, Symbol)], access.writes(index))


def loop_over(b: CpuBuilder, space: Sequence[Symbol], writes: Sequence[Write]) -> None:
    loops, stores = arrange(space, narrowed(as_stores(writes)), by_rows_then_writes)
    loops, stores = _join_short_loop(b, loops, stores)
    rows = rows_of(stores)
    if rows is None and len(loops) > 1 and schedule_transposing(b, loops, stores):
        return
    parallel = [loop for loop in loops if rows is None or loop in rows]
    inner = loops[len(parallel) :]
    lane = _lane_loop(parallel, inner, stores)
    if rows is not None and lane in parallel:
        parallel.sort(key=lambda loop: loop is lane)
    width = b.width_along(lane, stores) if lane else 1
    # Reducing down columns, one vector at a time would use only a part of each cache line that it fetches.
    by_columns = rows is not None and lane in parallel and not inner and _length(stores) > 4 * _COLUMN_VECTORS
    abreast = _COLUMN_VECTORS if lane and by_columns and lane.extent % (_COLUMN_VECTORS * width) == 0 else 1

    if not by_columns:
        b.streamed = {x.operands[0] for x in walk(stores) if x.op == "load" and _bytes_reached(x) >= _STREAMED_BYTES}
    is_light = rows is None and len(walk(stores)) <= _LIGHT_TERMS

    cycles = _cycles(stores, set(inner), b.width(stores[0].dtype))
    split = len(parallel) - 1
    while split > 0 and cycles * product(_guess(loop.extent) for loop in parallel[split:]) < GRAIN:  # type: ignore[operator]
        split -= 1
    shared, serial = parallel[: split + 1], [*parallel[split + 1 :], *inner]

    def body(loops: Sequence[tuple[Symbol, Dim, Dim]], at: dict[Symbol, Dim], stores: Sequence[Term]) -> None:
        if not loops:
            shifts = [at | {lane: at[lane] + n * width} if lane else at for n in range(abreast)]
            placed = [store for shift in shifts for store in substitute_all(stores, shift)]
            b.expect(placed)
            for store in placed:
                b.store(*store.operands)
            return
        (loop, start, extent), *rest = loops
        if loop is lane and abreast > 1:
            with b.loop(extent // (abreast * width), "j") as j, b.lane(width, width) as each:
                body(rest, at | {loop: start + j * abreast * width + each}, stores)
            return
        if loop is lane and inner == [loop]:
            stores = _keep_row(b, loop, at, stores)
        unroll = extent if isinstance(extent, int) and extent < SHORTEST_VECTOR else 0
        if is_light and loop is lane and estimate(loop.extent) >= _LONG_RUN:
            unroll = 4
        for i in b.vectors(extent, width if loop is lane else 1, loop.extent % width == 0, unroll):
            body(rest, at | {loop: start + i}, stores)

    rest = [(loop, 0, loop.extent) for loop in serial]
    if not shared:
        body(rest, {}, stores)
        return
    *outer, blocked = shared
    below = product(loop.extent for loop in parallel[split + 1 :])
    unit = abreast * max(width, 16) if blocked is lane else 1
    block = minimum(maximum(1, max(1, int(GRAIN / cycles)) // (below * unit)), ceil_div(blocked.extent, unit)) * unit
    work = cycles * min(estimate(block), estimate(blocked.extent)) * estimate(below)
    for *at, part in b.tasks([*(loop.extent for loop in outer), ceil_div(blocked.extent, block)], work):
        extent = block if blocked.extent % block == 0 else minimum(block, blocked.extent - part * block)
        body([(blocked, part * block, extent), *rest], dict(zip(outer, at, strict=True)), stores)


def _keep_row(b: CpuBuilder, loop: Symbol, at: dict[Symbol, Dim], stores: Sequence[Term]) -> Sequence[Term]:
    """Computes once, into scratch, a costly row that is both reduced and stored, as softmax's exponentials are."""
    parts = set(walk(stores))
    for reduction in outer_reductions(stores):
        _, row, *over = reduction.operands
        is_costly = row.op in PRIMITIVES and PRIMITIVES[row.op].cost > PRIMITIVES["div"].cost
        fits = isinstance(loop.extent, int) and loop.extent * row.dtype.size <= b.cpu.l2_bytes // 4
        again = substitute(row, {over[0]: loop})
        if is_costly and fits and [x.extent for x in over] == [loop.extent] and again in parts and loop in again.free:
            break
    else:
        return stores
    memory = b.scratch("row", row.dtype, loop.extent)
    b.sweep(loop.extent, lambda i: Write(memory, i, substitute(again, at | {loop: i})))
    kept = b.pointer("kept", row.dtype, Address(memory))  # never written through, so what reads it can be hoisted

    @cache
    def rebuilt(term: Term) -> Term:
        if term is reduction or term is again:
            return kept[loop] if term is again else total
        return Term(term.op, term.dtype, *(rebuilt(x) if isinstance(x, Term) else x for x in term.operands))

    total = Term("reduce", row.dtype, reduction.operands[0], kept[over[0]], *over)
    return [rebuilt(store) for store in stores]


def _bytes_reached(load: Term) -> int:
    return estimate(product(x.extent for x in load.free if x.last is not None and not x.typical)) * load.dtype.size


def _join_short_loop(b: CpuBuilder, loops: list[Symbol], stores: list[Term]) -> tuple[list[Symbol], list[Term]]:
    """Lets a vector span several runs of an innermost loop that would not fill one, as when each element is repeated.

    The stores stay contiguous and the loads become shuffles.
    """
    if len(loops) < 2 or not isinstance(run := loops[-1].extent, int) or not run:
        return loops, stores
    *others, outer, inner = loops
    width = min(b.width_along(outer, stores), b.width_along(inner, stores))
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
        return [loop for loop in loops if _guess(loop.extent) >= SHORTEST_VECTOR]

    if reductions := outer_reductions(stores):
        longest = max(reductions, key=lambda term: estimate(product(loop.extent for loop in term.operands[2:])))
        own, (body,) = arrange(longest.operands[2:], longest.operands[1:2])
        offset = main_offset([body])
        candidates = long_enough([*own, *parallel] if any(pace(offset, loop) for loop in own) else parallel[-1:])
        best = min(candidates, key=lambda loop: pace(offset, loop) or float("inf"), default=None)
        if best in parallel:
            return best
        parallel = []
    return next(reversed(long_enough([*parallel, *inner])), None)


def _guess(extent: Dim) -> int:
    return extent if isinstance(extent, int) else max(estimate(extent), _LEAST_DYNAMIC_EXTENT)


def _length(stores: Sequence[Term]) -> int:
    return max(estimate(product(loop.extent for loop in term.operands[2:])) for term in outer_reductions(stores))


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
