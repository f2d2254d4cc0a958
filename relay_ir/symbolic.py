"""Integer expressions, for both dimensions and indices: polynomials over symbols, floor division, min and max.

Expressions are canonical and interned, so `==` says that two are provably equal. Each carries its range, which
is what lets `(64 * i + j) // 64` become `i`. Divisors are always positive.
"""

from __future__ import annotations

import functools
import math
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeAlias, TypeVar, Union, cast

Dim: TypeAlias = Union[int, "Expr"]
Monomial: TypeAlias = tuple["Expr", ...]
Bindings: TypeAlias = Mapping["Symbol", Dim]
Self = TypeVar("Self", bound="Interned")
Function = TypeVar("Function", bound=Callable[..., Any])

_memos: list[Any] = []


def memoised(function: Function) -> Function:
    """For a pure function of interned trees. The layers of a model ask the same questions over and over."""
    _memos.append(memo := functools.lru_cache(maxsize=1 << 14, typed=True)(function))
    return cast(Function, memo)


def clear_memos() -> None:
    """A size that depends on data holds on to its graph, and so to a model's weights."""
    for memo in _memos:
        memo.cache_clear()


class Interned:
    """An immutable tree, of which equal ones are the same object."""

    _table: ClassVar[weakref.WeakValueDictionary[Any, Any]] = weakref.WeakValueDictionary()
    args: tuple[Any, ...]
    free: frozenset[Symbol]

    def __new__(cls: type[Self], *args: Any) -> Self:
        key = (cls, args)
        self = cls._table.get(key)
        if self is None:
            self = object.__new__(cls)
            self.args = args
            self._setup(*args)
            self = cls._table.setdefault(key, self)
        return self

    def _setup(self, *args: Any) -> None:
        raise NotImplementedError

    def _rebuild(self, bindings: Bindings, memo: dict[Any, Any]) -> Any:
        raise NotImplementedError


def substitute(tree: Any, bindings: Bindings, memo: dict[Any, Any] | None = None) -> Any:
    """Replaces symbols in an expression or a term, and simplifies what results."""
    if not isinstance(tree, Interned) or tree.free.isdisjoint(bindings):
        return tree
    memo = {} if memo is None else memo
    if tree not in memo:
        memo[tree] = tree._rebuild(bindings, memo)
    return memo[tree]


def free(*trees: Any) -> frozenset[Symbol]:
    return frozenset().union(*(tree.free for tree in trees if isinstance(tree, Interned)))


class Expr(Interned):
    lo: float
    hi: float
    digest: int  # orders terms the same way in every process, so that generated source is reproducible
    weight: int = 1  # the size of the tree

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr) and hasattr(other, "apply"):
            return NotImplemented  # a tensor or a term, which takes a size as a number
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr) and hasattr(other, "apply"):
            return NotImplemented
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)[0]

    def __mod__(self, other: Dim) -> Dim:
        return _divide(self, other)[1]

    def __rmod__(self, other: Dim) -> Dim:
        return _divide(other, self)[1]


class Symbol(Expr):
    """A named integer between two bounds. `typical` guides choices that affect only speed."""

    name: str
    last: Dim | None
    typical: int

    def _setup(self, name: str, lo: float, last: Dim | None, typical: int) -> None:
        self.name, self.lo, self.last, self.typical = name, lo, last, typical
        self.hi = math.inf if last is None else bounds(last)[1]
        self.free = frozenset([self]) | free(last)
        self.digest = zlib.crc32(name.encode())

    def _rebuild(self, bindings: Bindings, memo: dict[Any, Any]) -> Dim:
        if self in bindings:
            return bindings[self]
        return Symbol(self.name, self.lo, substitute(self.last, bindings, memo), self.typical)

    @property
    def extent(self) -> Dim:
        assert self.last is not None
        return self.last + 1

    def __repr__(self) -> str:
        return self.name


def counter(name: str, extent: Dim) -> Symbol:
    """A symbol that runs over `range(extent)`."""
    return Symbol(name, 0, extent - 1, 0)


class Sum(Expr):
    def _setup(self, *parts: tuple[Monomial, int]) -> None:
        self.lo = self.hi = 0
        for monomial, factor in parts:
            lo: float = factor
            hi: float = factor
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in (lo, hi) for b in (atom.lo, atom.hi)]
                lo, hi = min(corners), max(corners)
            self.lo, self.hi = self.lo + lo, self.hi + hi
        atoms = [atom for monomial, _ in parts for atom in monomial]
        self.free = free(*atoms)
        self.weight = sum(atom.weight for atom in atoms)
        self.digest = hash(tuple((*map(digest, monomial), factor) for monomial, factor in parts))

    def _rebuild(self, bindings: Bindings, memo: dict[Any, Any]) -> Dim:
        return total(product(substitute(a, bindings, memo) for a in atoms) * factor for atoms, factor in self.args)

    def __repr__(self) -> str:
        parts = ["*".join([str(n)] * (n != 1 or not atoms) + [repr(a) for a in atoms]) for atoms, n in self.args]
        return " + ".join(parts).replace("+ -", "- ")


class Binary(Expr):
    """`//`, `%`, `min` or `max` that could not be simplified."""

    op: str
    a: Dim
    b: Dim

    def _setup(self, op: str, a: Dim, b: Dim) -> None:
        self.op, self.a, self.b = op, a, b
        (alo, ahi), (blo, bhi) = bounds(a), bounds(b)
        if op == "//":
            blo = max(blo, 1)
            self.lo = min(_floor(alo, blo), _floor(alo, bhi))
            self.hi = max(_floor(ahi, blo), _floor(ahi, bhi))
        elif op == "%":
            self.lo, self.hi = 0, min(bhi - 1, ahi) if alo >= 0 else bhi - 1
        else:
            pick = min if op == "min" else max
            self.lo, self.hi = pick(alo, blo), pick(ahi, bhi)
        self.free = free(a, b)
        self.weight = 1 + weight(a) + weight(b)
        self.digest = hash((zlib.crc32(op.encode()), digest(a), digest(b)))

    def _rebuild(self, bindings: Bindings, memo: dict[Any, Any]) -> Dim:
        a, b = substitute(self.a, bindings, memo), substitute(self.b, bindings, memo)
        if self.op in ("min", "max"):
            return minimum(a, b) if self.op == "min" else maximum(a, b)
        return _divide(a, b)[self.op == "%"]

    def __repr__(self) -> str:
        a, b = (f"({x})" if isinstance(x, Sum) else str(x) for x in (self.a, self.b))
        return f"{self.op}({self.a}, {self.b})" if self.op in ("min", "max") else f"({a} {self.op} {b})"


def bounds(dim: Dim) -> tuple[float, float]:
    return (dim, dim) if isinstance(dim, int) else (dim.lo, dim.hi)


def digest(dim: Dim) -> int:
    return dim if isinstance(dim, int) else dim.digest


def weight(dim: Dim) -> int:
    return 0 if isinstance(dim, int) else dim.weight


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    """The polynomial as (atoms, factor) pairs; the constant has no atoms."""
    if isinstance(dim, Expr):
        return dim.args if isinstance(dim, Sum) else (((dim,), 1),)
    return (((), dim),) if dim else ()


def subexpressions(dim: Dim) -> Iterator[Expr]:
    """Every atom of the expression, at any depth."""
    for monomial, _ in terms(dim):
        for atom in monomial:
            yield atom
            if isinstance(atom, Binary):
                yield from subexpressions(atom.a)
                yield from subexpressions(atom.b)


def total(dims: Iterable[Dim]) -> Dim:
    parts: dict[Monomial, int] = {}
    for dim in dims:
        for monomial, factor in terms(dim):
            parts[monomial] = parts.get(monomial, 0) + factor
    return _polynomial(parts)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = dim if result == 1 else result * dim
    return result


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


@memoised
def typical(dim: Dim) -> int:
    """The value at the example's sizes."""
    return dim if isinstance(dim, int) else substitute(dim, {symbol: symbol.typical for symbol in dim.free})


@memoised
def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` can be proved. False means only that it cannot."""
    excess = a - b
    for _ in range(4):
        if bounds(excess)[1] <= 0:
            return True
        relaxed = total(_relax(monomial, factor) for monomial, factor in terms(excess))
        if relaxed == excess:
            break
        excess = relaxed
    return False


def _relax(monomial: Monomial, factor: int) -> Dim:
    """An upper bound of one term, in which counters give way to their extents and sizes stay."""
    if any(atom.lo < 0 for atom in monomial):
        return product(monomial) * factor
    ends: list[Dim] = []
    for atom in monomial:
        if isinstance(atom, Symbol) and atom.last is not None and not atom.typical:
            ends.append(atom.last if factor > 0 else int(atom.lo))
        elif isinstance(atom, Binary) and atom.op == "%":
            ends.append(atom.b - 1 if factor > 0 else 0)
        else:
            ends.append(atom)
    return product(ends) * factor


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else Binary("min", *sorted((a, b), key=digest))


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else Binary("max", *sorted((a, b), key=digest))


def indicator(dim: Dim) -> Dim:
    """1 where `dim` is at least 0, and else 0."""
    return maximum(0, minimum(1, dim + 1))


def slack(dim: Dim, relation: str) -> Dim:
    """A size that is at least 0 exactly where `dim` is zero ("=="), not zero ("!=") or at least zero (">=")."""
    return dim if relation == ">=" else minimum(dim, -dim) if relation == "==" else maximum(dim, -dim) - 1


def holds(dim: Dim, relation: str, sizes: Mapping[Symbol, int]) -> bool:
    """Whether `dim` has that relation to zero. Sizes that are not given are the example's."""
    return typical(slack(typical(substitute(dim, sizes)), relation)) >= 0


@memoised
def stride_of(dim: Dim, symbol: Symbol) -> Dim | None:
    """How much the expression grows with each step of the symbol, or None if that is not uniform."""
    steps: dict[Monomial, int] = {}
    for monomial, factor in terms(dim):
        moving = [atom for atom in monomial if symbol in atom.free]
        if moving:
            if moving != [symbol]:
                return None
            steps[tuple(atom for atom in monomial if atom is not symbol)] = factor
    return _polynomial(steps)


@memoised
def recombine(dim: Dim) -> Dim:
    """Rejoins `n * (x // n) + x % n`, which is what a reshape leaves in the address of a dense tensor."""
    changed = isinstance(dim, Sum)
    while changed:
        changed = False
        for monomial, factor in terms(dim):
            for atom in monomial:
                if not changed and isinstance(atom, Binary) and atom.op == "%":
                    rest = product(other for other in monomial if other is not atom) * factor
                    joined = dim + rest * (atom.a - atom.b * (atom.a // atom.b) - atom)
                    if weight(joined) < weight(dim) and monomial.count(atom) == 1:
                        dim, changed = joined, True
    return dim


@memoised
def _add(a: Dim, b: Dim) -> Dim:
    return total((a, b))


@memoised
def _multiply(first: Dim, second: Dim) -> Dim:
    parts: dict[Monomial, int] = {}
    for left, a in terms(first):
        for right, b in terms(second):
            monomial = tuple(sorted(left + right, key=digest)) if left and right else left or right
            parts[monomial] = parts.get(monomial, 0) + a * b
    return _polynomial(parts)


def _floor(a: float, b: float) -> float:
    return a if math.isinf(a) else (0 if a >= 0 else -1) if math.isinf(b) else a // b


def _polynomial(parts: Mapping[Monomial, int]) -> Dim:
    kept = [(monomial, factor) for monomial, factor in parts.items() if factor]
    if len(kept) > 1:
        kept.sort(key=lambda part: (not part[0], -len(part[0]), -abs(part[1]), *map(digest, part[0])))
    elif not kept:
        return 0
    elif not kept[0][0]:
        return kept[0][1]
    elif kept[0][1] == 1 and len(kept[0][0]) == 1:
        return kept[0][0][0]
    return Sum(*kept)


def _take_multiples(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """(q, r) with `a == q * b + r`, where q has the terms that `b` plainly divides."""
    (lead, scale), *tail = terms(b)
    quotient: dict[Monomial, int] = {}
    present = dict(terms(a))
    for monomial, factor in present.items():
        rest = list(monomial)
        if all(monomial.count(atom) >= lead.count(atom) for atom in lead):
            for atom in lead:
                rest.remove(atom)
            whole = all(tuple(sorted((*rest, *atoms), key=digest)) in present for atoms, _ in tail)
            if (factor % scale == 0 and whole) or (not monomial and not tail):
                quotient[tuple(rest)] = factor // scale
    q = _polynomial(quotient)
    return q, a - q * b


@memoised
def _divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`divmod`, simplified as far as the ranges allow."""
    if b == 0:  # only in the index of an empty tensor, which is never read
        return 0, 0
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    if bounds(a)[0] >= 0 and at_most(a + 1, b):
        return 0, a
    q, r = _take_multiples(a, b)
    lo, hi = bounds(r)
    if lo >= 0 and at_most(r + 1, b):
        return q, r
    if isinstance(b, int) and math.isfinite(hi - lo) and lo // b == hi // b:
        return q + int(lo // b), r - int(lo // b) * b
    for common in _common_factors(r, b):
        high, low = _take_multiples(r, common)
        if bounds(low)[0] >= 0 and at_most(low + 1, common):
            high_q, high_r = _divide(high, _take_multiples(b, common)[0])
            return q + high_q, high_r * common + low
    if isinstance(r, Binary) and r.op == "%":
        ratio, rest = _take_multiples(r.b, b)
        if rest == 0:
            return q + r.a // b % ratio, r.a % b
    offset = dict(terms(r)).get((), 0)
    if isinstance(inner := r - offset, Binary) and inner.op == "//":
        return q + (inner.a + inner.b * offset) // (inner.b * b), Binary("%", r, b)
    return q + Binary("//", r, b), Binary("%", r, b)


def _common_factors(a: Dim, b: Dim) -> list[Dim]:
    """Proper divisors of a one-term `b` that also divide some term of `a`, the largest first."""
    if len(terms(b)) != 1:
        return []
    ((atoms, scale),) = terms(b)
    found = {
        product(atom for atom in dict.fromkeys(atoms) if atom in monomial) * math.gcd(scale, factor): None
        for monomial, factor in terms(a)
        if monomial
    }
    return sorted((common for common in found if common not in (1, b)), key=typical, reverse=True)
