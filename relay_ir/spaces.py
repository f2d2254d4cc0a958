"""Reshapes a space of loop counters to suit the indices that are computed from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from tcc.relay_ir.symbolic import (
    Binary,
    Dim,
    Expr,
    Symbol,
    counter,
    free,
    stride_of,
    subexpressions,
    substitute,
    terms,
    typical,
)
from tcc.relay_ir.terms import Term, walk

Changes = dict[Symbol, Dim]
Key = Callable[[Symbol], tuple[float, ...]]  # sorts loops from the outermost inwards


def is_affine(dim: Dim) -> bool:
    """Whether every counter in it has a uniform stride."""
    return all(stride_of(dim, symbol) is not None for symbol in free(dim) if not symbol.typical)


def indices_in(roots: Iterable[Term]) -> list[Expr]:
    """Every index that the terms compute, and the extents of their reductions."""
    found = [x for term in walk(roots) for x in term.operands if isinstance(x, Expr)]
    return list(dict.fromkeys(found))


def aligning_splits(loops: Sequence[Symbol], dims: Iterable[Dim]) -> tuple[list[Symbol], Changes]:
    """Splits loops where an index divides their counter, so that it no longer has to."""
    loops, dims, changes = list(loops), list(dims), Changes()
    while found := next(filter(None, (_split_for(atom, loops) for dim in dims for atom in subexpressions(dim))), None):
        loop, size = found
        outer, inner = counter(f"{loop.name}a", loop.extent // size), counter(f"{loop.name}b", size)
        step = {loop: outer * size + inner}
        loops[loops.index(loop) : loops.index(loop) + 1] = outer, inner
        dims = [substitute(dim, step) for dim in dims]
        changes = {old: substitute(new, step) for old, new in changes.items()} | step
    return loops, changes


def _split_for(atom: Expr, loops: Sequence[Symbol]) -> tuple[Symbol, Dim] | None:
    if isinstance(atom, Binary) and atom.op in ("//", "%") and not dict(terms(atom.a)).get(()):
        for loop in loops:
            stride = stride_of(atom.a, loop)
            if stride and typical(stride) > 0 and atom.b % stride == 0:
                size = atom.b // stride
                sizes_only = all(symbol.typical for symbol in free(size))
                if sizes_only and size not in (1, loop.extent) and loop.extent % size == 0:
                    return loop, size
    return None


def pace(dim: Dim, loop: Symbol) -> float:
    """Roughly how far an offset moves with each step of a loop."""
    stride = stride_of(dim, loop)
    if stride is not None:
        return abs(_at(stride, {}))
    last = max(1, min(_at(loop.extent, {}) - 1, 4))
    return abs(_at(dim, {loop: last}) - _at(dim, {})) / last


def _at(dim: Dim, counters: dict[Symbol, int]) -> int:
    """The value at the example's sizes, where other counters and all data are zero."""
    if isinstance(dim, Symbol):
        return counters.get(dim, dim.typical)
    if isinstance(dim, Binary):
        a, b = _at(dim.a, counters), _at(dim.b, counters)
        return {"//": a // max(b, 1), "%": a % max(b, 1), "min": min(a, b), "max": max(a, b)}[dim.op]
    result = 0
    for atoms, factor in terms(dim):
        for atom in atoms:
            factor *= (
                _at(atom, counters) if isinstance(atom, Symbol | Binary) else int(not atom.free.isdisjoint(counters))
            )
        result += factor
    return result


def estimate(dim: Dim) -> int:
    """The typical value of an extent, which may depend on the counters of outer loops."""
    return _at(dim, {})


def arrange(
    loops: Sequence[Symbol],
    roots: Sequence[Term],
    rank: Callable[[Sequence[Term]], Key] | None = None,
) -> tuple[list[Symbol], list[Term]]:
    """The loops split, sorted and merged for the terms, and the terms over those new loops.

    `rank` gives the sorting key for the split terms. Without it, the points are visited in the same order as before.
    """
    loops, changes = aligning_splits(loops, indices_in(roots))
    roots = substitute_all(roots, changes)
    if rank:
        loops.sort(key=rank(roots))
    dims = indices_in(roots)
    merged: list[Symbol] = []
    changes = {}
    for inner in loops:
        if merged and _are_contiguous(outer := merged[-1], inner, dims):
            merged[-1] = counter(f"{inner.name}m", outer.extent * inner.extent)
            step: Changes = {outer: 0, inner: merged[-1]}
            dims = [dim for dim in (substitute(dim, step) for dim in dims) if isinstance(dim, Expr)]
            changes = {old: substitute(new, step) for old, new in changes.items()} | step
        else:
            merged.append(inner)
    return merged, substitute_all(roots, changes)


def by_reads(bodies: Sequence[Term]) -> Key:
    """For `arrange`: the order of the largest operand in memory."""
    offset = main_offset(bodies)
    return lambda loop: (-pace(offset, loop),)


def by_rows_then_writes(stores: Sequence[Term]) -> Key:
    """For `arrange`: the loops that the reductions depend on, then the order of the first result in memory."""
    rows = rows_of(stores) or frozenset()
    return lambda loop: (loop not in rows, -pace(stores[0].operands[1], loop))


def _are_contiguous(outer: Symbol, inner: Symbol, dims: Sequence[Expr]) -> bool:
    for dim in dims:
        far, near = stride_of(dim, outer), stride_of(dim, inner)
        if far is None or near is None or far != near * inner.extent:
            return False
    return True


def substitute_all(roots: Sequence[Term], changes: Changes) -> list[Term]:
    memo: dict[Term, Term] = {}
    return [substitute(root, changes, memo) for root in roots]


def outer_reductions(roots: Iterable[Term]) -> list[Term]:
    """Those that are inside no other, and under no guard."""
    return [term for term in walk(roots, lambda term: term.op not in ("reduce", "guard")) if term.op == "reduce"]


def rows_of(roots: Iterable[Term]) -> frozenset[Symbol] | None:
    """The symbols that every outer reduction depends on, if there are any reductions. Their loops go outermost."""
    reductions = outer_reductions(roots)
    return frozenset.intersection(*(term.free for term in reductions)) if reductions else None


def main_offset(roots: Iterable[Term]) -> Dim:
    """The offset of the load that ranges over the most memory."""

    def reach(offset: Dim) -> int:
        return math.prod(estimate(x.extent) for x in free(offset) if x.last is not None and not x.typical)

    return max((term.operands[-1] for term in walk(roots) if term.op == "load"), key=reach, default=0)
