"""Computes in int32 the int64 terms that provably fit. Positions are int64, and would halve the lanes of a kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache

from tcc.relay_ir.dtypes import BOOL, INT32, INT64
from tcc.relay_ir.symbolic import bounds
from tcc.relay_ir.terms import Term, scalar

_ENDS: dict[str, Callable[[float, float], float]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max,
}  # fmt: skip
_COMPARISONS = ("lt", "le", "eq", "ne")

Small = tuple[Term, float, float]  # the int32 term, and its least and greatest value


def narrowed(roots: Sequence[Term]) -> list[Term]:
    @cache
    def rebuilt(term: Term) -> Term:
        if term.op == "const":
            return term
        if found := small(term):
            return found[0].cast(INT64)
        if term.op == "cast" and (found := small(term.operands[0])):
            return found[0].cast(term.dtype)
        if term.op in _COMPARISONS and (a := small(term.operands[0])) and (b := small(term.operands[1])):
            return Term.apply(term.op, a[0], b[0])
        return Term(term.op, term.dtype, *(rebuilt(x) if isinstance(x, Term) else x for x in term.operands))

    @cache
    def small(term: Term) -> Small | None:
        found = ranged(term) if term.dtype is INT64 else None
        return found if found and INT32.lowest <= found[1] and found[2] <= INT32.highest else None

    def ranged(term: Term) -> Small | None:
        op, operands = term.op, term.operands
        if op == "const":
            return scalar(term.number, INT32), term.number, term.number
        if op == "index":
            return Term(op, INT32, *operands), *bounds(operands[0])
        if op == "cast" and ((source := operands[0].dtype) is BOOL or source.is_integer):
            return rebuilt(operands[0]).cast(INT32), source.lowest, source.highest
        if op == "reduce" and operands[0] in ("min", "max") and (body := small(operands[1])):
            is_empty = any(bounds(loop.extent)[0] < 1 for loop in operands[2:])
            return None if is_empty else (Term(op, INT32, operands[0], body[0], *operands[2:]), *body[1:])
        if op not in (*_ENDS, "where", "guard") or not ((a := small(operands[-2])) and (b := small(operands[-1]))):
            return None
        if op in _ENDS:
            ends = [_ENDS[op](x, y) for x in a[1:] for y in b[1:]]
            return Term(op, INT32, a[0], b[0]), min(ends), max(ends)
        return Term(op, INT32, rebuilt(operands[0]), a[0], b[0]), min(a[1], b[1]), max(a[2], b[2])

    return [rebuilt(root) for root in roots]
