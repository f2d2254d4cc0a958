"""The loop IR: functions of statements over named scalars, vectors and buffers. Integers of control are `Dim`s."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from tcc.relay_ir.dtypes import DType, Number
from tcc.relay_ir.symbolic import Dim, Interned, Symbol
from tcc.relay_ir.terms import Term, load

VOLATILE = Symbol("volatile", 0, None, 0)
"""Free in any term whose value a statement can change, so that it is neither moved nor reused."""


class Buffer(Interned):
    """A pointer. What is loaded through one that the function never writes to may be hoisted and shared."""

    name: str
    dtype: DType
    written: bool

    def _setup(self, name: str, dtype: DType, written: bool) -> None:
        self.name, self.dtype, self.written = name, dtype, written
        self.symbol = Symbol(name, 0, None, 0)
        self.free = frozenset([self.symbol, VOLATILE] if written else [self.symbol])
        self.digest = zlib.crc32(name.encode())

    def __getitem__(self, offset: Dim) -> Term:
        return load(self, self.dtype, offset)

    def __repr__(self) -> str:
        return self.name


class Address(NamedTuple):
    buffer: Buffer
    offset: Dim = 0


@dataclass(frozen=True)
class Register:
    """A named scalar or vector. A vector of bools is a mask: 32-bit lanes, all ones or all zeros."""

    name: str
    dtype: DType
    lanes: int = 1


@dataclass(frozen=True)
class Literal:
    number: Number
    dtype: DType
    lanes: int = 1


Atom = Register | Literal


@dataclass(frozen=True)
class Apply:
    """A primitive, `where`, `cast` or `bitcast` of atoms, or one of:

    index(dim)                       nonnegative(dim)                     splat(scalar)
    ramp(dim, stride)                ramp_nonnegative(dim, stride)        extract(vector, lane)
    load(address)                    load_some(address, count)            load_strided(address, stride)
    address(address)                 fault(code)                          quotient(a, b), remainder(a, b)

    The last two are C's operators, for a divisor known to be safe. A target may add its own.
    """

    op: str
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Let:
    target: Register
    value: Atom | Apply
    mutable: bool = False


@dataclass(frozen=True)
class Assign:
    target: Register
    value: Atom
    lane: Dim | None = None


@dataclass(frozen=True)
class Point:
    """Declares a pointer, from an address or from an integer that `address` gave."""

    buffer: Buffer
    to: Address | Atom


@dataclass(frozen=True)
class Declare:
    """Declares a local array. It stays in registers if every index into it is a constant once loops are unrolled."""

    buffer: Buffer
    count: int


@dataclass(frozen=True)
class Store:
    address: Address
    value: Atom
    count: Dim | None = None  # of the leading lanes, if not all


@dataclass(frozen=True)
class For:
    counter: Symbol
    start: Dim
    stop: Dim
    body: list[Statement]
    step: Dim = 1
    unroll: int = 0


@dataclass(frozen=True)
class If:
    condition: Atom
    then: list[Statement]
    otherwise: list[Statement]


@dataclass(frozen=True)
class Call:
    """Of a generated function, or of one in the target's header: a barrier, a prefetch, a sort."""

    name: str
    args: tuple[Atom | Address | Dim, ...]


Statement = Let | Assign | Point | Declare | Store | For | If | Call


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[Buffer | Symbol, ...]
    body: list[Statement]
