"""Arithmetic, comparisons and logic."""

import functools
import math
from collections.abc import Callable

from tcc.frontend.onnx.elements import Tensor, decode
from tcc.frontend.onnx.folding import broadcastable, number_if_known
from tcc.frontend.onnx.registry import computes, moves, one_of, rule
from tcc.relay_ir.dtypes import BOOL, FLOAT64, INT8
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import pointwise as ops
from tcc.relay_ir.ops.views import full, reshape

_WHOLE_IN_FLOAT32 = 2**24


def _fold(primitive: str) -> Callable[..., Value]:
    return lambda *operands: functools.reduce(ops.primitive(primitive), broadcastable(*operands))


def _compare(primitive: str, swap: bool = False) -> Callable[..., Value]:
    return lambda a, b: _fold(primitive)(b, a) if swap else _fold(primitive)(a, b)


_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log1p Neg Not Sin Sinh Sqrt Tan Tanh"
for _name in _SAME_NAME.split():
    computes(_name)(ops.primitive(_name.lower()))
for _name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "And", "Or", "Xor"):
    computes(_name)(_fold(_name.lower()))
for _name in ("And", "Or", "Xor"):
    computes(f"Bitwise{_name}")(_fold(_name.lower()))
computes("BitwiseNot")(ops.primitive("not"))
computes("Round")(ops.rint)
computes("Sum")(_fold("add"))
computes("Equal")(_compare("eq"))
computes("Less")(_compare("lt"))
computes("LessOrEqual")(_compare("le"))
computes("Greater")(_compare("lt", swap=True))
computes("GreaterOrEqual")(_compare("le", swap=True))


@computes("Erf")
def erf(x: Value) -> Value:
    return ops.erf(x if x.dtype.is_float else x.cast(FLOAT64)).cast(x.dtype)


@computes("Sign")
def sign(x: Value) -> Value:
    return ops.is_nan(x).where(x, ops.sign(x))


@computes("Mean")
def mean(*operands: Value) -> Value:
    return _fold("add")(*operands) / len(operands)


@computes("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@computes("Pow")
def power(x: Value, exponent: Value) -> Value:
    fixed = number_if_known(exponent) if exponent.rank <= x.rank else None
    if fixed is not None and abs(fixed) <= _WHOLE_IN_FLOAT32:
        if x.dtype.is_integer and fixed == int(fixed):
            return ops.power(x, int(fixed))
        return ops.power(x if x.dtype.is_float else x.cast(FLOAT64), fixed).cast(x.dtype)
    x, exponent = broadcastable(x, exponent)
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return ops.power(x, exponent)
    if x.dtype.is_integer:
        # A whole exponent of 64 or more leaves only 0 and ±1 in range, which floats get right.
        whole = ops.clamp(exponent, 0, 63).cast(INT8)
        real = ops.power(x.cast(FLOAT64), exponent.cast(FLOAT64)).cast(x.dtype)
        return whole.cast(exponent.dtype).eq(exponent).where(ops.power(x, whole), real)
    if exponent.dtype is x.dtype:
        return ops.power(x, exponent)
    # In the base's type, a large odd exponent would round to an even one.
    y = ops.power(x.cast(FLOAT64), exponent.cast(FLOAT64)).cast(x.dtype)
    return y if exponent.dtype.is_float else ((exponent & 1).ne(0) & (x < 0)).where(-ops.absolute(y), y)


@computes("Mod")
def mod(a: Value, b: Value, *, fmod: int) -> Value:
    a, b = broadcastable(a, b)
    if fmod:
        return ops.fmod(a, b)
    rest = ops.remainder(a, b)
    return rest.eq(0).where(ops.sign(b) * 0, rest) if a.dtype.is_float else rest


@computes("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    x, count = broadcastable(x, count)
    last = 8 * x.dtype.size - 1
    shifted = Value.apply(one_of(direction, {"LEFT": "shl", "RIGHT": "shr"}), x, count & last)
    return (count & last).eq(count).where(shifted, x >> last if direction == "RIGHT" and x.dtype.is_signed else 0)


@computes("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    return ops.clamp(x, *(reshape(end, ()) if isinstance(end, Value) else end for end in (min, max)))


@moves("Where")
def where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return Value.where(*broadcastable(condition, chosen, otherwise))


@rule("IsNaN")
def is_nan(x: Tensor) -> Value:
    return ops.is_nan(decode(x))


@rule("IsInf")
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Value:
    x = decode(x)
    if detect_negative and detect_positive:
        return ops.absolute(x).eq(math.inf)
    if detect_negative or detect_positive:
        return x.eq(math.inf if detect_positive else -math.inf)
    return full(x.shape, False, BOOL)
