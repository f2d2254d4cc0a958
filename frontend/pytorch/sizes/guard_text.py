"""Evaluates the text of an exported program's guards. It may come from any file, so it is never run as Python."""

import ast
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch

from tcc.relay_ir.errors import TccError

_MOST_BITS = 1024
_LARGEST_DENOMINATOR = 10_000
_INTEGERS = (int, torch.SymInt)
_NUMBERS = (*_INTEGERS, float, torch.SymFloat, torch.SymBool)
_QUERIES = ("size", "stride")
_CONSTANTS = {"inf": math.inf, "math.inf": math.inf, "math.nan": math.nan}


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int) and exponent * (base.bit_length() if isinstance(base, int) else 64) > _MOST_BITS:
        raise OverflowError
    return base**exponent


def _folding(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda first, *rest: pick(first, _folding(pick)(*rest)) if rest else first


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc", "isnan", "log2", "sqrt")},
    **{f"math.{name}": getattr(math, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"math.{name}": getattr(math, name) for name in ("asin", "acos", "atan")},
    **dict.fromkeys(("max", "torch.sym_max"), _folding(torch.sym_max)),
    **dict.fromkeys(("min", "torch.sym_min"), _folding(torch.sym_min)),
    "abs": abs,
    "round": lambda x, digits=None: round(x) if digits is None else round(torch.sym_float(x), digits),
    "torch.sym_float": torch.sym_float,
    "torch._sym_sqrt": torch.sym_sqrt,
    "cast_symbool_to_symint_guardless": lambda flag: int(bool(flag)),
}


def evaluate(text: str, find: Callable[[str], Any]) -> Any:
    """Arithmetic on sizes. `find` gives what a name or a path such as `L['x'][0]` stands for, or else None."""
    try:
        return _Evaluator(find).number(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, LookupError, OverflowError, RecursionError, MemoryError):
        raise TccError(
            f"the exported program has a guard that is not arithmetic on its inputs' sizes: {text[:200]!r}.\n"
            "Export the model again with fixed sizes, or compile the model itself."
        ) from None


class _Evaluator:
    def __init__(self, find: Callable[[str], Any]) -> None:
        self._find = find

    def number(self, node: ast.expr) -> Any:
        value = self._value(node)
        if not isinstance(value, _NUMBERS):
            raise TypeError
        return value

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](self.number(operand))
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](self.number(left), self.number(right))
            case ast.BoolOp(op, parts):
                return (all if isinstance(op, ast.And) else any)(map(self.number, parts))
            case ast.IfExp(test, then, otherwise):
                return self.number(then if self.number(test) else otherwise)
            case ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](*self._comparable(left, right))
            case ast.Subscript(ast.Call(ast.Attribute(owner, name), [], []), ast.Constant(int(axis))) if (
                name in _QUERIES
            ):
                return getattr(self._tensor(owner), name)()[axis]
            case ast.Call(ast.Attribute(owner, "storage_offset"), [], []):
                return self._tensor(owner).storage_offset()
            case ast.Call(function, arguments, []):
                return _FUNCTIONS[ast.unparse(function)](*map(self.number, arguments))
        path = ast.unparse(node)
        return _CONSTANTS[path] if path in _CONSTANTS else self._find(path)

    def _tensor(self, node: ast.expr) -> torch.Tensor:
        if not isinstance(found := self._find(ast.unparse(node)), torch.Tensor):
            raise TypeError
        return found

    def _comparable(self, left: ast.expr, right: ast.expr) -> tuple[Any, Any]:
        """`a / b < 3.3` is `10 * a < 33 * b`, which a call can check. No ratio of sizes lies within rounding of 3.3."""
        match left, right:
            case ast.BinOp(top, ast.Div(), bottom), ast.Constant(float(bound)):
                a, b, ratio = self.number(top), self.number(bottom), Fraction(repr(bound))
                is_exact = isinstance(a, _INTEGERS) and isinstance(b, _INTEGERS)
                if is_exact and ratio.denominator <= _LARGEST_DENOMINATOR and b > 0:
                    return a * ratio.denominator, b * ratio.numerator
        return self.number(left), self.number(right)
