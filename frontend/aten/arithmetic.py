"""Pointwise arithmetic, comparisons, logic and casts."""

import math
import operator
from collections.abc import Callable
from typing import Any

from tcc.frontend.aten.table import Refusal, aten, compared, kept, widened
from tcc.relay_ir.dtypes import BOOL, INT32, INT64, UINT8, Number
from tcc.relay_ir.graph import Bitcast, TensorType, Value, as_value
from tcc.relay_ir.ops import pointwise as ops
from tcc.relay_ir.ops.pointwise import scaled
from tcc.relay_ir.ops.views import expand, full

for _name in (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "erf", "erfc", "lgamma", "atan2", "hypot", "fmod"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "neg"),
):
    aten(_name)(ops.primitive(_name))

aten("maximum", "max.other", "clamp_min")(ops.maximum)
aten("minimum", "min.other", "clamp_max")(ops.minimum)
aten("clamp")(ops.clamp)
aten("sign", "sgn")(ops.sign)
aten("rsqrt")(ops.rsqrt)
aten("remainder")(ops.remainder)
aten("floor_divide")(ops.floor_divide)
aten("bitwise_and")(lambda a, b: a & b)
aten("bitwise_or")(lambda a, b: a | b)
aten("bitwise_xor")(lambda a, b: a ^ b)
aten("bitwise_not")(lambda x: ~x)
aten("reciprocal")(lambda x: 1 / x)
aten("exp2")(lambda x: ops.power(as_value(2, x.dtype), x))
aten("floor")(lambda x: ops.floor(x) if x.dtype.is_float else x)
aten("ceil")(lambda x: ops.ceil(x) if x.dtype.is_float else x)
aten("trunc")(lambda x: ops.trunc(x) if x.dtype.is_float else x)
aten("frac")(lambda x: x - ops.trunc(x))
aten("abs")(lambda x: ops.absolute(x) if x.dtype.is_signed else x)

kept("logical_not")(lambda x: ~x.cast(BOOL))
kept("logical_and")(lambda a, b: a.cast(BOOL) & b.cast(BOOL))
kept("logical_or")(lambda a, b: a.cast(BOOL) | b.cast(BOOL))
kept("logical_xor")(lambda a, b: a.cast(BOOL) ^ b.cast(BOOL))
kept("clone", "_to_copy", "lift_fresh_copy")(lambda x: x)
widened("isnan")(ops.is_nan)
compared("eq")(lambda a, b: a.eq(b))
compared("ne")(lambda a, b: a.ne(b))


def _ordering(relation: Callable[[Any, Any], Any]) -> Callable[[Value, Value], Value]:
    return lambda a, b: relation(a.cast(UINT8), b.cast(UINT8)) if a.dtype is BOOL else relation(a, b)


for _name in ("lt", "le", "gt", "ge"):
    compared(_name)(_ordering(getattr(operator, _name)))


@aten("mul")
def mul(a: Value, b: Value | Number) -> Value:
    return a & b if a.dtype is BOOL else a * b


@aten("add")
def add(a: Value, b: Value, alpha: Number = 1) -> Value:
    return a | scaled(b, alpha) if a.dtype is BOOL else a + scaled(b, alpha)


@aten("sub")
def sub(a: Value, b: Value, alpha: Number = 1) -> Value:
    return a - scaled(b, alpha)


@aten("rsub")
def rsub(a: Value, b: Value, alpha: Number = 1) -> Value:
    return b - scaled(a, alpha)


@aten("div")
def div(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return ops.floor_divide(a, b)
    return ops.trunc(a / b) if rounding_mode == "trunc" and a.dtype.is_float else a / b


@aten("pow")
def power(x: Value, exponent: Value | Number) -> Value:
    if x.dtype is BOOL:
        return x | ~as_value(exponent, BOOL)
    return ops.power(x, exponent)


@aten("round")
def round_(x: Value, decimals: int = 0) -> Value:
    if not x.dtype.is_float:
        return x
    scale = 10.0 ** abs(decimals)
    return ops.rint(x) if not decimals else ops.rint(x * scale) / scale if decimals > 0 else ops.rint(x / scale) * scale


@aten("bitwise_left_shift", "__lshift__")
def left_shift(x: Value, count: Value) -> Value:
    bits = 8 * x.dtype.size
    return ((count < 0) | (count >= bits)).where(0, x << (count & (bits - 1)))


@aten("bitwise_right_shift", "__rshift__")
def right_shift(x: Value, count: Value) -> Value:
    bits = 8 * x.dtype.size
    emptied = x >> (bits - 1) if x.dtype.is_signed else 0
    return ((count < 0) | (count >= bits)).where(emptied, x >> (count & (bits - 1)))


@widened("isinf")
def is_inf(x: Value) -> Value:
    return ops.absolute(x).eq(math.inf) if x.dtype.is_float else full(x.shape, False, BOOL)


@widened("signbit")
def sign_bit(x: Value) -> Value:
    if x.dtype.is_float:
        return Bitcast(INT32 if x.dtype.size == 4 else INT64)(x) < 0
    return x < 0 if x.dtype.is_signed else full(x.shape, False, BOOL)


@aten("copysign")
def copy_sign(a: Value, b: Value) -> Value:
    return sign_bit(b).where(-ops.absolute(a), ops.absolute(a))


@aten("fmax")
def fmax(a: Value, b: Value) -> Value:
    return ops.is_nan(a).where(b, ops.is_nan(b).where(a, ops.maximum(a, b)))


@aten("fmin")
def fmin(a: Value, b: Value) -> Value:
    return ops.is_nan(a).where(b, ops.is_nan(b).where(a, ops.minimum(a, b)))


@kept("nextafter")
def next_after(a: Value, b: Value, *, out: TensorType) -> Value:
    if out.dtype.is_half:
        raise Refusal(str(out.dtype))
    return Value.apply("nextafter", a.cast(out.dtype), b.cast(out.dtype))


@aten("lerp")
def lerp(a: Value, b: Value, weight: Value | Number) -> Value:
    weight = as_value(weight, a.dtype)
    return (ops.absolute(weight) < 0.5).where(a + weight * (b - a), b - (b - a) * (1 - weight))


@aten("addcmul")
def addcmul(x: Value, a: Value, b: Value, value: Number = 1) -> Value:
    return x + scaled(a, value) * b


@aten("addcdiv")
def addcdiv(x: Value, a: Value, b: Value, value: Number = 1) -> Value:
    return x + scaled(a, value) / b


@kept("where.self")
def where(condition: Value, a: Value, b: Value, *, out: TensorType) -> Value:
    return condition.cast(BOOL).where(*(as_value(x, out.dtype).cast(out.dtype) for x in (a, b)))


@kept("masked_fill")
def masked_fill(x: Value, mask: Value, fill: Value | Number) -> Value:
    return mask.where(as_value(fill, x.dtype).cast(x.dtype), x)


@kept("copy")
def copy(x: Value, source: Value, non_blocking: bool = False) -> Value:
    return expand(as_value(source, x.dtype), x.shape)
