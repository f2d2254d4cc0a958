"""Prints loop IR as source. What C and CUDA share is here; each dialect adds its own types and operations."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tcc.codegen.loops.ir import (
    Address,
    Apply,
    Assign,
    Buffer,
    Call,
    Declare,
    For,
    If,
    Let,
    Literal,
    Point,
    Register,
    Statement,
    Store,
)
from tcc.relay_ir.dtypes import BOOL, FLOAT32, DType
from tcc.relay_ir.errors import Failure
from tcc.relay_ir.symbolic import Binary, Dim, Monomial, Sum, Symbol, bounds, terms

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "quotient": "/",
    "remainder": "%",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
}


def as_comment(text: str) -> str:
    """A user's text, made harmless inside `/* */`: no comment marks, line breaks, trigraphs or escapes."""
    return re.sub(r"[^\w .,:;()\[\]<>=+'#@/-]", "_", text, flags=re.ASCII)


def as_string(text: str) -> str:
    """A user's text as a literal of UTF-8, in which nothing has a meaning to the compiler."""
    data = text.replace("\0", " ").encode(errors="backslashreplace")
    return '"' + re.sub(rb"[^\w .,:;()<>=+'!-]", lambda found: b"\\%03o" % found[0][0], data).decode() + '"'


class Printer:
    def __init__(self, sizes: Sequence[Symbol] = ()) -> None:
        self.name_sizes(sizes)
        self.failures: dict[Failure, int] = {}  # the status of each

    def name_sizes(self, sizes: Sequence[Symbol]) -> None:
        """Their own names are the user's, so they never reach the source."""
        self.sizes = {symbol: f"size{number}" for number, symbol in enumerate(sizes)}

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if dtype.is_float:
            return "uint16_t" if dtype.is_half else "float" if dtype is FLOAT32 else "double"
        return "uint8_t" if dtype is BOOL else f"{dtype}_t"

    def parameter(self, parameter: Buffer | Symbol) -> str:
        if isinstance(parameter, Symbol):
            return f"int64_t {self.dim(parameter)}"
        return f"{self.pointer_type(parameter)}{parameter.name}"

    def pointer_type(self, buffer: Buffer) -> str:
        return f"{'' if buffer.written else 'const '}{self.type(buffer.dtype)} *"

    def block(self, statements: Sequence[Statement], indent: str = "    ") -> Iterator[str]:
        for statement in statements:
            if isinstance(statement, For):
                name = statement.counter.name
                step = f"{name}++" if statement.step == 1 else f"{name} += {self.dim(statement.step)}"
                if statement.unroll:
                    yield indent + self.unroll(statement.unroll)
                start, stop = self.dim(statement.start), self.dim(statement.stop)
                yield f"{indent}for ({self.counter_type(statement)} {name} = {start}; {name} < {stop}; {step}) {{"
                yield from self.block(statement.body, indent + "    ")
                yield indent + "}"
            elif isinstance(statement, If):
                yield f"{indent}if ({self.text(statement.condition)}) {{"
                yield from self.block(statement.then, indent + "    ")
                if statement.otherwise:
                    yield indent + "} else {"
                    yield from self.block(statement.otherwise, indent + "    ")
                yield indent + "}"
            else:
                yield f"{indent}{self.statement(statement)};"

    def counter_type(self, loop: For) -> str:
        return "int64_t"

    def unroll(self, count: int) -> str:
        raise NotImplementedError

    def statement(self, statement: Statement) -> str:
        match statement:
            case Let(target, value, mutable):
                text = self.apply(value, target) if isinstance(value, Apply) else self.text(value)
                return f"{'' if mutable else 'const '}{self.type(target.dtype, target.lanes)} {target.name} = {text}"
            case Assign(target, value, _):
                return f"{target.name} = {self.text(value)}"
            case Point(buffer, to):
                source = f"({self.text(to)})" if isinstance(to, Address) else f"(intptr_t){self.text(to)}"
                return f"{self.parameter(buffer)} = ({self.pointer_type(buffer)}){source}"
            case Declare(buffer, count):
                return f"{self.type(buffer.dtype)} {buffer.name}[{count}]"
            case Store(address, value, _):
                return f"{self.element(address)} = {self.text(value)}"
            case Call(name, args):
                return f"{name}({', '.join(map(self.text, args))})"
        raise AssertionError(statement)

    def apply(self, value: Apply, result: Register) -> str:
        """A scalar operation. Assigning it to its register is what wraps a narrow integer."""
        op, dtype = value.op, result.dtype
        args = [self.text(arg) for arg in value.args]
        if op in INFIX:
            return f" {INFIX[op]} ".join(args)
        match op, args:
            case "index", [dim]:
                return dim
            case "nonnegative", [dim]:
                return f"{dim} >= 0"
            case "load", _:
                # Any byte but 0 is true: PIL, for one, writes 255.
                return self.element(value.args[0]) + " != 0" * (dtype is BOOL)
            case "address", [address]:
                return f"(intptr_t)({address})"
            case "fault", [code]:
                return f"TCC_FAULT({code})"
            case "where", [condition, a, b]:
                return f"{condition} ? {a} : {b}"
            case "cast", [x]:
                return f"{x} != 0" if dtype is BOOL else f"({self.type(dtype)}){x}"
            case "bitcast", [x]:
                return f"TCC_BITS({self.type(dtype)}, {self.type(value.args[0].dtype)}, {x})"
            case "neg", [x]:
                return f"-{x}"
            case "not", [x]:
                return f"!{x}" if dtype is BOOL else f"~{x}"
            case (("max" | "min"), [a, b]):
                nan = f" || {a} != {a}" if dtype.is_float else ""
                return f"{a} {'>' if op == 'max' else '<'}= {b}{nan} ? {a} : {b}"
            case "abs", [x] if not dtype.is_float:
                return f"{x} < 0 ? -{x} : {x}" if dtype.is_signed else x
            case "fma", [a, b, c] if not dtype.is_float:
                return f"{a} * {b} + {c}"
        return f"{self.function(op, dtype)}({', '.join(args)})"

    def function(self, op: str, dtype: DType) -> str:
        return ("fabs" if op == "abs" else op) + ("f" if dtype is FLOAT32 else "")

    def text(self, item: Any) -> str:
        if isinstance(item, Register):
            return item.name
        if isinstance(item, Failure):
            return str(self.failures.setdefault(item, -1 - len(self.failures)))
        if isinstance(item, Literal):
            return self.literal(item)
        if isinstance(item, Address):
            return item.buffer.name + (f" + {self.dim(item.offset)}" if item.offset != 0 else "").replace("+ -", "- ")
        return self.dim(item)

    def element(self, address: Address) -> str:
        return f"{address.buffer.name}[{self.dim(address.offset)}]"

    def literal(self, literal: Literal) -> str:
        number, dtype = literal.number, literal.dtype
        if dtype.is_half:
            return hex(int(dtype.numpy.type(number).view("uint16")))
        if dtype.is_float and not math.isfinite(number):
            text = f"({self.type(dtype)}){'NAN' if math.isnan(number) else '-INFINITY' if number < 0 else 'INFINITY'}"
        elif dtype.is_float:
            text = f"{dtype.numpy.type(number)!s}f" if dtype is FLOAT32 else repr(number)
        elif dtype.size == 8:
            text = "INT64_MIN" if number == -(1 << 63) else f"{number}{'ll' if dtype.is_signed else 'ull'}"
        else:
            text = "INT32_MIN" if number == -(1 << 31) else f"{int(number)}{'u' if dtype is DType.UINT32 else ''}"
        return f"({text})" if text.startswith("-") else text

    def dim(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return "INT64_MIN" if dim == -(1 << 63) else str(dim)
        if isinstance(dim, Symbol):
            return self.sizes.get(dim, dim.name)
        if isinstance(dim, Binary):
            a, b = self.dim(dim.a), self.dim(dim.b)
            if dim.op in ("min", "max"):
                return f"tcc_{dim.op}({a}, {b})"
            plain = bounds(dim.a)[0] >= 0 and bounds(dim.b)[0] > 0
            return f"tcc_{'' if plain else 'floor_'}{'div' if dim.op == '//' else 'mod'}({a}, {b})"
        assert isinstance(dim, Sum)
        parts = [
            " * ".join([*self.factors(atoms, dim), *[str(abs(factor))] * (abs(factor) != 1 or not atoms)])
            for atoms, factor in terms(dim)
        ]
        signed = "".join(
            f" {'-' if factor < 0 else '+'} {part}" for part, (_, factor) in zip(parts, terms(dim), strict=True)
        )
        return signed[3:] if signed[1] == "+" else f"-{signed[3:]}"

    def factors(self, atoms: Monomial, whole: Sum) -> list[str]:
        """Those of one product in a sum."""
        return [self.dim(atom) for atom in atoms]
