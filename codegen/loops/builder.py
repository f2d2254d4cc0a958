"""Builds loop IR. A schedule opens loops and stores terms; the builder turns each term into statements.

Each term is computed once, in the outermost scope that defines all its symbols, but never outside a condition.
A term that depends on a lane is a vector. A target subclasses the builder to say how it reduces.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tcc.codegen.loops.ir import (
    VOLATILE,
    Address,
    Apply,
    Assign,
    Atom,
    Buffer,
    Call,
    For,
    If,
    Let,
    Literal,
    Point,
    Register,
    Statement,
    Store,
)
from tcc.relay_ir.dtypes import INT64, DType
from tcc.relay_ir.errors import DIVISION_FAULT, INDEX_FAULT
from tcc.relay_ir.symbolic import (
    Binary,
    Dim,
    Expr,
    Symbol,
    bounds,
    counter,
    free,
    product,
    stride_of,
    substitute,
    terms,
    total,
)
from tcc.relay_ir.terms import Datum, Term, all_of, guard, nonnegative, scalar
from tcc.relay_ir.threefry import threefry


class Lanes(NamedTuple):
    width: int
    in_use: Dim  # fewer than the width only in a loop's tail


@dataclass
class _Scope:
    symbols: set[Symbol] = field(default_factory=set)
    conditional: bool = False
    statements: list[Statement] = field(default_factory=list)
    known: dict[Any, Any] = field(default_factory=dict)


class Builder:
    def __init__(self) -> None:
        self._scopes = [_Scope()]
        self._fleeting: dict[Any, Any] = {}  # volatile terms, until the next statement that might change them
        self._registers: dict[Symbol, Register] = {}
        self._numbers = itertools.count()
        self.lanes: dict[Symbol, Lanes] = {}

    @property
    def body(self) -> list[Statement]:
        return self._scopes[0].statements

    # What a target supplies.

    def reduce(self, term: Term) -> Term:
        """Emits the loops of a reduction, and gives a term for its result."""
        raise NotImplementedError

    def expand(self, term: Term) -> Term:
        """The term in operations that the target has."""
        return term

    def vectorises(self, term: Term) -> bool:
        return True

    def index_dtype(self, atom: Expr) -> DType:
        """The type of the register that holds a part of an index."""
        return INT64

    # Statements.

    def emit(self, statement: Statement) -> None:
        self._scopes[-1].statements.append(statement)
        if not isinstance(statement, Let | Point):
            self._fleeting.clear()

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    @contextmanager
    def scope(self, *symbols: Symbol, conditional: bool = False) -> Iterator[list[Statement]]:
        self._fleeting.clear()
        self._scopes.append(_Scope(set(symbols), conditional))
        yield self._scopes[-1].statements
        self._scopes.pop()
        self._fleeting.clear()

    @contextmanager
    def outermost(self) -> Iterator[None]:
        """Statements made inside go before all the loops that are open."""
        scopes, self._scopes, self._fleeting = self._scopes, self._scopes[:1], {}
        yield
        self._scopes, self._fleeting = scopes, {}

    @contextmanager
    def loop(self, stop: Dim, prefix: str = "i", start: Dim = 0, step: Dim = 1, unroll: int = 0) -> Iterator[Dim]:
        if stop - start == 1:
            yield start
            return
        symbol = Symbol(self.name(prefix), bounds(start)[0], stop - 1, 0)
        limits = self.index(start), self.index(stop), self.index(step)
        with self.scope(symbol) as body:
            yield symbol
        self.emit(For(symbol, limits[0], limits[1], body, limits[2], unroll))

    def nest(self, extents: Sequence[Dim], prefix: str = "i") -> Iterator[tuple[Dim, ...]]:
        """Yields once, inside a loop for each extent."""
        if not extents:
            yield ()
            return
        with self.loop(extents[0], prefix) as i:
            for rest in self.nest(extents[1:], prefix):
                yield i, *rest

    def vectors(self, extent: Dim, width: int, whole: bool = False, unroll: int = 0) -> Iterator[Dim]:
        """Yields a position that depends on a lane: inside a loop over whole vectors, and again for the tail.

        `whole` vouches that there is no tail.
        """
        if width == 1:
            with self.loop(extent, unroll=unroll) as i:
                yield i
            return
        if extent // width != 0:
            with self.loop(extent // width, "j", unroll=unroll) as j, self.lane(width, width) as lane:
                yield j * width + lane
        if not whole and extent % width != 0:
            with self.when(nonnegative(extent % width - 1)), self.lane(width, extent % width) as lane:
                yield extent // width * width + lane

    @contextmanager
    def lane(self, width: int, count: Dim) -> Iterator[Symbol]:
        symbol = counter(self.name("lane"), count if isinstance(count, int) else width)
        self.lanes[symbol] = Lanes(width, count)
        with self.scope(symbol) as body:
            yield symbol
        self._scopes[-1].statements += body

    @contextmanager
    def when(self, condition: Term) -> Iterator[None]:
        if condition.op == "const" and condition.number:
            yield
            return
        holds = self.value(condition)
        with self.scope(conditional=True) as body:
            yield
        if condition.op != "const":
            self.emit(If(holds, body, []))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when` whose condition is not a constant."""
        branch = self._scopes[-1].statements[-1]
        assert isinstance(branch, If)
        with self.scope(conditional=True) as body:
            yield
        branch.otherwise.extend(body)

    def let(self, term: Term) -> Term:
        """The term's present value, which later statements do not change."""
        atom = self.value(term)
        if isinstance(atom, Literal):
            return term
        if term.op == "variable" and VOLATILE in term.free:
            atom = self._let(term.dtype, atom.lanes, atom)
        return self._variable(atom, self.lane_of(term))

    def variable(self, first: Term, lane: Dim | None = None, prefix: str = "acc") -> Term:
        """A register that can be assigned to. It is a vector if `lane` depends on a lane."""
        symbol = self.lane_of(lane)
        width = self.lanes[symbol].width if symbol else 1
        register = Register(self.name(prefix), first.dtype, width)
        self.emit(Let(register, self.value(first, width), mutable=True))
        return self._variable(register, symbol, VOLATILE)

    def assign(self, variable: Term, term: Term) -> None:
        register = self._registers[variable.operands[0]]
        self.emit(Assign(register, self.value(term, register.lanes)))

    def pointer(self, prefix: str, dtype: DType, to: Address | Term, written: bool = False) -> Buffer:
        buffer = Buffer(self.name(prefix), dtype, written)
        self.emit(Point(buffer, self.value(to) if isinstance(to, Term) else self.address(to)))
        self._scopes[-1].symbols.add(buffer.symbol)
        return buffer

    def store(self, buffer: Buffer, offset: Dim, term: Term, all_lanes: bool = False) -> None:
        """With `all_lanes`, a tail may store its idle lanes too, which is quicker where the buffer has room."""
        lane = self.lane_of(offset)
        if lane is None:
            self.emit(Store(self.address(Address(buffer, offset)), self.value(term)))
        elif stride_of(offset, lane) == 1:
            width, count = self.lanes[lane]
            first, atom = self.address(Address(buffer, substitute(offset, {lane: 0}))), self.value(term, width)
            self.emit(Store(first, atom, None if count == width or all_lanes else self.index(count)))
        else:
            term = self.let(term)
            with self._each_lane(lane) as one:
                self.store(buffer, substitute(offset, one), substitute(term, one))

    def call(self, name: str, *args: Term | Address | Dim) -> None:
        def lowered(arg: Term | Address | Dim) -> Atom | Address | Dim:
            if isinstance(arg, Term):
                return self.value(arg)
            return self.address(arg) if isinstance(arg, Address) else self.index(arg)

        self.emit(Call(name, tuple(map(lowered, args))))

    # Terms.

    def lane_of(self, tree: Any) -> Symbol | None:
        return next((symbol for symbol in free(tree) if symbol in self.lanes), None)

    def value(self, term: Term, width: int = 1) -> Atom:
        """An atom for the term. A scalar is spread over `width` lanes."""
        if term.op == "const":
            return Literal(term.number, term.dtype, width)
        if width > 1 and self.lane_of(term) is None:
            return self._once(
                (term, width), term.free, lambda: self._let(term.dtype, width, Apply("splat", (self.value(term),)))
            )
        return self._once(term, term.free, lambda: self._compute(term))

    def index(self, dim: Dim) -> Dim:
        """The same integer as a polynomial of symbols, with its divisions and data held in registers."""
        if isinstance(dim, int) or all(isinstance(atom, Symbol) for atoms, _ in terms(dim) for atom in atoms):
            return dim
        return total(product(map(self._index_atom, atoms)) * factor for atoms, factor in terms(dim))

    def address(self, address: Address) -> Address:
        return Address(address.buffer, self.index(address.offset))

    def remember(self, term: Term, result: Term) -> None:
        """Records the result of a term that was computed along with another."""
        atom = self.value(result)
        (self._fleeting if VOLATILE in term.free else self._scopes[-1].known)[term] = atom

    def is_known(self, term: Term) -> bool:
        return any(term in scope.known for scope in self._scopes)

    def _once(self, key: Any, symbols: frozenset[Symbol], compute: Any) -> Any:
        if VOLATILE in symbols:
            if key not in self._fleeting:
                result = compute()
                self._fleeting[key] = result
            return self._fleeting[key]
        scopes = self._scopes
        for scope in reversed(scopes):
            if key in scope.known:
                return scope.known[key]
        depth = len(scopes)
        while depth > 1 and not scopes[depth - 1].conditional and symbols.isdisjoint(scopes[depth - 1].symbols):
            depth -= 1
        self._scopes, fleeting, self._fleeting = scopes[:depth], self._fleeting, {}
        result = scopes[depth - 1].known[key] = compute()
        self._scopes, self._fleeting = scopes, fleeting
        return result

    def _index_atom(self, atom: Expr) -> Dim:
        def compute() -> Dim:
            if isinstance(atom, Datum):
                value: Atom | Apply = self.value(atom.term)
            else:
                assert isinstance(atom, Binary)
                value = Apply("index", (Binary(atom.op, self.index(atom.a), self.index(atom.b)),))
            name = self._let(self.index_dtype(atom), 1, value, "n").name
            return Symbol(name, atom.lo, int(atom.hi) if math.isfinite(atom.hi) else None, 0)

        return atom if isinstance(atom, Symbol) else self._once(atom, atom.free, compute)

    def _let(self, dtype: DType, width: int, value: Atom | Apply, prefix: str = "v") -> Register:
        register = Register(self.name(prefix), dtype, width)
        self.emit(Let(register, value))
        return register

    def _variable(self, register: Register, lane: Symbol | None, *marks: Symbol) -> Term:
        symbol = Symbol(register.name, 0, None, 0)
        self._registers[symbol] = register
        self._scopes[-1].symbols.add(symbol)
        return Term("variable", register.dtype, symbol, lane or 0, *marks)

    def _compute(self, term: Term) -> Atom:
        lane = self.lane_of(term)
        width = self.lanes[lane].width if lane else 1
        op, operands = term.op, term.operands
        if op == "variable":
            register = self._registers[operands[0]]
            if register.lanes == width:
                return register
            return self._let(term.dtype, 1, Apply("extract", (register, self.index(operands[1]))))
        if op == "reduce":
            return self.value(self.reduce(term), width)
        if op.startswith("threefry"):
            for word in operands:  # first, so that the rounds of chained draws do not deepen the recursion
                self.value(word)
            return self.value(threefry(*operands)[int(op[-1])], width)
        if op == "guard":
            return self._guard(term, lane)
        if op == "by_lane":
            return self._by_lane(operands[0], lane) if lane else self.value(operands[0])
        if op in ("load", "index", "nonnegative", "address"):
            return self._indexed(term, lane)
        if lane and (_may_fail(term) or not self.vectorises(term)):
            return self._by_lane(
                Term(op, term.dtype, *(self.let(x) if isinstance(x, Term) else x for x in operands)), lane
            )
        if (expanded := self.expand(_made_safe(term))) is not term:
            return self.value(expanded, width)
        args = [self.value(x, width) if isinstance(x, Term) else x for x in operands]
        return self._let(term.dtype, width, Apply(op, tuple(args)))

    def _indexed(self, term: Term, lane: Symbol | None) -> Atom:
        *buffer, dim = term.operands
        first = (
            self.index(substitute(dim, {lane: 0} if lane else {}))
            if not lane or stride_of(dim, lane) is not None
            else None
        )
        where = Address(buffer[0], first) if buffer and first is not None else first
        if lane is None:
            return self._let(term.dtype, 1, Apply(term.op, (where,)))
        stride, (width, count) = stride_of(dim, lane), self.lanes[lane]
        if stride is None:
            return self._by_lane(term, lane)
        if term.op == "load" and stride == 1:
            value = Apply("load", (where,)) if count == width else Apply("load_some", (where, self.index(count)))
        elif term.op == "load" and count == width:
            value = Apply("load_strided", (where, self.index(stride)))
        elif term.op == "index" or (term.op == "nonnegative" and bounds(stride * stride)[1] < 1 << 40):
            value = Apply("ramp" if term.op == "index" else "ramp_nonnegative", (where, self.index(stride)))
        else:
            return self._by_lane(term, lane)
        return self._let(term.dtype, width, value)

    def _guard(self, term: Term, lane: Symbol | None) -> Atom:
        condition, then, otherwise = term.operands
        if lane and lane in condition.free:
            # Most vectors lie wholly on one side of an edge.
            edges = _conjuncts(condition)
            if all(lane not in x.free or (x.op == "nonnegative" and stride_of(x.operands[0], lane)) for x in edges):
                ends = [[substitute(x, {lane: end}) for end in (0, self.lanes[lane].in_use - 1)] for x in edges]
                inside, touches = all_of(a & b for a, b in ends), all_of(a | b for a, b in ends)
                mixed = Term("by_lane", term.dtype, term)
                return self.value(guard(inside, then, guard(touches, mixed, otherwise)), self.lanes[lane].width)
            return self._by_lane(term, lane)
        result = self.variable(otherwise if otherwise.op == "const" else scalar(0, term.dtype), lane, "v")
        with self.when(condition):
            self.assign(result, then)
        if otherwise.op != "const":
            with self.otherwise():
                self.assign(result, otherwise)
        return self._registers[result.operands[0]]

    def _by_lane(self, term: Term, lane: Symbol) -> Atom:
        register = self._registers[self.variable(scalar(0, term.dtype), lane, "v").operands[0]]
        with self._each_lane(lane, unrolled=term.op == "load") as one:
            self.emit(Assign(register, self.value(substitute(term, one)), one[lane]))
        return register

    @contextmanager
    def _each_lane(self, lane: Symbol, unrolled: bool = True) -> Iterator[dict[Symbol, Dim]]:
        width, count = self.lanes[lane]
        with self.loop(count, "l", unroll=width if unrolled and isinstance(count, int) else 0) as one:
            yield {lane: one}


def _conjuncts(condition: Term) -> list[Term]:
    return [part for x in condition.operands for part in _conjuncts(x)] if condition.op == "and" else [condition]


def _may_fail(term: Term) -> bool:
    divides = term.op in ("div", "fmod") and term.dtype.is_integer
    return term.op == "checked" or (divides and not (term.operands[1].op == "const" and term.operands[1].number > 0))


def _made_safe(term: Term) -> Term:
    """Spells out the checks that keep an index in range and a division from trapping."""
    if term.op == "checked":
        index, size = term.operands
        return guard((index >= 0) & (index < scalar(size)), index, Term("fault", INT64, INDEX_FAULT))
    if term.op not in ("div", "fmod") or not term.dtype.is_integer:
        return term
    a, b = term.operands
    result = Term("quotient" if term.op == "div" else "remainder", term.dtype, a, b)
    if not _may_fail(term):
        return result
    if term.dtype.is_signed:  # the lowest integer over -1 overflows
        result = guard(b.eq(-1), -a if term.op == "div" else scalar(0, term.dtype), result)
    return guard(b.ne(0), result, Term("fault", term.dtype, DIVISION_FAULT))
