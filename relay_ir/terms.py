"""Terms: the value of one element, as an expression over its index.

Operators are defined by terms, the interpreter evaluates them with numpy, and schedules turn them into loops.
Besides the primitives there are:

    const(text)                       index(dim)                  nonnegative(dim)
    load(source, *index)              cast(x), bitcast(x)         checked(x, size): an error unless 0 <= x < size
    guard(condition, then, else)      reduce(combine, body, *counters)     fault(failure): an error

Unlike `where`, `guard` computes only the side that it picks, so it can protect a load.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tcc.relay_ir.dtypes import BOOL, INT64, DType, Number
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.primitives import Arithmetic, identity, result_dtype
from tcc.relay_ir.symbolic import (
    Bindings,
    Dim,
    Expr,
    Interned,
    Symbol,
    at_most,
    bounds,
    counter,
    free,
    recombine,
    subexpressions,
    substitute,
    terms,
    weight,
)


class Term(Interned, Arithmetic):
    op: str
    dtype: DType
    operands: tuple[Any, ...]
    height: int  # how deeply reductions nest inside
    digest: int

    def _setup(self, op: str, dtype: DType, *operands: Any) -> None:
        self.op, self.dtype, self.operands = op, dtype, operands
        self.free = free(*operands)
        self.height = max((child.height for child in self.children()), default=0)
        if op == "reduce":
            self.free -= set(operands[2:])
            self.height += 1
        parts = (x.digest if isinstance(x, Term | Expr) else zlib.crc32(str(x).encode()) for x in (op, *operands))
        self.digest = hash(tuple(parts))

    def _rebuild(self, bindings: Bindings, memo: dict[Any, Any]) -> Term:
        if self.op == "reduce" and not bindings.keys().isdisjoint(self.operands[2:]):
            bindings, memo = {s: dim for s, dim in bindings.items() if s not in self.operands[2:]}, {}
        return self.with_operands([substitute(operand, bindings, memo) for operand in self.operands])

    def with_operands(self, operands: Sequence[Any]) -> Term:
        if self.op == "nonnegative":
            return nonnegative(*operands)
        if self.op == "guard":
            return guard(*operands)
        if self.op == "load":
            return load(operands[0], self.dtype, *map(recombine, operands[1:]))
        if self.op in ("and", "where"):
            return Term.apply(self.op, *operands)
        return Term(self.op, self.dtype, *operands)

    def children(self) -> Iterator[Term]:
        """The terms directly inside, those within indices too."""
        for operand in self.operands:
            if isinstance(operand, Term):
                yield operand
            elif isinstance(operand, Expr):
                yield from (atom.term for atom in subexpressions(operand) if isinstance(atom, Datum))

    @classmethod
    def apply(cls, name: str, *operands: Any) -> Term:
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Term))
        args = [x if isinstance(x, Term) else scalar(x, dtype) for x in operands]
        if name == "where" and args[0].op == "const":
            return args[1] if args[0].number else args[2]
        if name == "and" and dtype is BOOL:
            for known, other in (args, args[::-1]):
                if known.op == "const":
                    return other if known.number else known
        return Term(name, result_dtype(name, [x.dtype for x in args]), *args)

    @property
    def number(self) -> Number:
        """The value of a constant."""
        return float(self.operands[0]) if self.dtype.is_float else int(self.operands[0])

    def cast(self, dtype: DType) -> Term:
        if self.op == "const":
            return scalar(self.number, dtype)
        return self if dtype is self.dtype else Term("cast", dtype, self)

    def bitcast(self, dtype: DType) -> Term:
        return self if dtype is self.dtype else Term("bitcast", dtype, self)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(str, self.operands))})"


class Datum(Expr):
    """An index that comes from data."""

    term: Term

    def _setup(self, term: Term, lo: float, hi: float) -> None:
        self.term, self.lo, self.hi = term, lo, hi
        self.free, self.digest = term.free, term.digest

    def _rebuild(self, bindings: Bindings, memo: dict[Any, Any]) -> Dim:
        return as_index(substitute(self.term, bindings, memo), self.lo, self.hi)

    def __repr__(self) -> str:
        return repr(self.term)


def as_index(term: Term, lo: float = -math.inf, hi: float = math.inf) -> Dim:
    """An integer term as an index. The caller vouches for the bounds."""
    term = term.cast(INT64)
    return int(term.number) if term.op == "const" else term.operands[0] if term.op == "index" else Datum(term, lo, hi)


def checked_index(term: Term, size: Dim) -> Dim:
    """An integer term as an index into an axis. Out of range, it reports an error and reads element 0."""
    term = term.cast(INT64)
    if term.op in ("const", "index") and at_most(0, known := as_index(term)) and at_most(known + 1, size):
        return known
    return Datum(Term("checked", INT64, term, size), 0, bounds(size)[1] - 1)


def with_checks(term: Term, index: Sequence[Dim], *beside: Term) -> Term:
    """The term, made to report the index's errors even if nothing depends on it, as along a broadcast axis."""
    checks = [i.term for i in index if isinstance(i, Datum) and i.term.op == "checked"]
    present = set(walk([term, *beside])) if checks else set()
    for check in checks:
        term = term if check in present else (check >= 0).where(term, 0)
    return term


def scalar(number: Number | Expr, dtype: DType = INT64) -> Term:
    if isinstance(number, Expr):
        return Term("index", INT64, number).cast(dtype)
    number = dtype.convert(number)
    # As text, so that -0.0 differs from 0.0 and NaN equals itself.
    return Term("const", dtype, repr(number if dtype.is_float else int(number)))


def load(source: Any, dtype: DType, *index: Dim) -> Term:
    return Term("load", dtype, source, *index)


def nonnegative(dim: Dim) -> Term:
    if at_most(0, dim) or at_most(dim, -1):
        return scalar(at_most(0, dim), BOOL)
    for factor in sorted({abs(factor) for atoms, factor in terms(dim) if atoms}, reverse=True):
        # `8 * i + lane >= 64` does not depend on the lane.
        if weight(coarser := dim // factor) < weight(dim):
            return nonnegative(coarser)
    return Term("nonnegative", BOOL, dim)


def all_of(conditions: Iterable[Term]) -> Term:
    result = scalar(True, BOOL)
    for condition in conditions:
        result &= condition
    return result


def within(index: Sequence[Dim], shape: Sequence[Dim]) -> Term:
    return all_of(nonnegative(i) & nonnegative(size - 1 - i) for i, size in zip(index, shape, strict=True))


def guard(condition: Term, then: Term, otherwise: Term) -> Term:
    if condition.op == "const":
        return then if condition.number else otherwise
    return then if then is otherwise else Term("guard", then.dtype, condition, then, otherwise)


_serial = itertools.count()


def reduce(combine: str, extents: Sequence[Dim], element: Callable[[Index], Term]) -> Term:
    """Combines `element(index)` over a box. Counters are named by height, so equal reductions are one term."""
    index = tuple(0 if extent == 1 else counter(f"_{next(_serial)}", extent) for extent in extents)
    body = element(index)
    if 0 in extents:
        return scalar(identity(combine, body.dtype), body.dtype)
    fresh = [i for i in index if isinstance(i, Symbol)]
    names = {i: counter(f"r{body.height}_{n}", i.extent) for n, i in enumerate(fresh)}
    return Term("reduce", body.dtype, combine, substitute(body, names), *names.values()) if names else body


def walk(roots: Iterable[Term], enter: Callable[[Term], bool] = lambda term: True) -> list[Term]:
    """Each distinct term once, parents first. `enter` says whether to look inside one."""
    seen: dict[Term, None] = {}
    stack = list(roots)[::-1]
    while stack:
        term = stack.pop()
        if term not in seen:
            seen[term] = None
            if enter(term):
                stack += list(term.children())[::-1]
    return list(seen)
