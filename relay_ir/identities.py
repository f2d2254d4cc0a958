"""Brings a term to a normal form, by identities that hold for all values. Only the sign of a zero may change."""

from __future__ import annotations

import math

import numpy as np

from tcc.relay_ir.dtypes import BOOL, INT64
from tcc.relay_ir.primitives import PRIMITIVES
from tcc.relay_ir.symbolic import Dim, bounds
from tcc.relay_ir.terms import Term, nonnegative, scalar

_COMMUTATIVE = ("add", "mul", "max", "min", "and", "or", "xor", "eq", "ne")
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "mul": 1, "div": 1, "pow": 1}
_LARGEST_SMALL_FACTOR = 2**15


def simplified(term: Term, memo: dict[Term, Term] | None = None) -> Term:
    memo = {} if memo is None else memo
    if term not in memo:
        operands = [simplified(x, memo) if isinstance(x, Term) else x for x in term.operands]
        if term.op in _COMMUTATIVE:
            operands.sort(key=lambda x: (x.op == "const", x.digest))
        rebuilt = term.with_operands(operands)
        memo[term] = _folded(rebuilt) or _on_indices(rebuilt) or _reduced(rebuilt) or rebuilt
    return memo[term]


def _folded(term: Term) -> Term | None:
    if term.op == "index":
        return scalar(term.operands[0])
    if (term.op != "cast" and term.op not in PRIMITIVES) or any(x.op != "const" for x in term.operands):
        return None
    if term.op == "cast":
        (x,) = term.operands
        return x.cast(term.dtype) if term.dtype.is_float or math.isfinite(x.number) else None
    if term.op in ("div", "fmod") and not term.dtype.is_float and term.operands[1].number == 0:
        return None
    with np.errstate(all="ignore"):
        result = PRIMITIVES[term.op].function(*(np.array([x.number], x.dtype.numpy) for x in term.operands))
    return scalar(result.item(), term.dtype)


def _on_indices(term: Term) -> Term | None:
    """Sums and comparisons of indices, about which their ranges say more."""
    dims = [_dim(x) for x in term.operands]
    if len(dims) != 2 or (a := dims[0]) is None or (b := dims[1]) is None:
        return None
    match term.op:
        case "add":
            return scalar(a + b)
        case "sub":
            return scalar(a - b)
        case "mul":
            return scalar(a * b)
        case "le" | "lt":
            return nonnegative(b - a - (term.op == "lt"))
        case "eq" | "ne" if (equal := nonnegative(a - b) & nonnegative(b - a)).op == "const":
            return scalar(bool(equal.number) == (term.op == "eq"), BOOL)
    return None


def _dim(x: object) -> Dim | None:
    """Large numbers are left out, since int64 wraps where an index does not."""
    if not isinstance(x, Term) or x.dtype is not INT64 or x.op not in ("const", "index"):
        return None
    dim = int(x.number) if x.op == "const" else x.operands[0]
    return dim if all(math.isinf(end) or abs(end) <= _LARGEST_SMALL_FACTOR for end in bounds(dim)) else None


def _reduced(term: Term) -> Term | None:
    if term.op in ("where", "max", "min", "and", "or") and term.operands[-1] is term.operands[-2]:
        return term.operands[-1]
    if term.op == "add" and term.operands[0] is term.operands[1]:
        return term.operands[0] * 2
    if term.op in _NEUTRAL and term.operands[1].op == "const":
        if term.operands[1].number == _NEUTRAL[term.op]:
            return term.operands[0]
        if term.op == "or" and term.dtype is BOOL:
            return term.operands[1]
    return None
