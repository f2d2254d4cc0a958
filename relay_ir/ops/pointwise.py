"""Composite pointwise functions. Operands share one dtype, which is not a 16-bit float."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tcc.relay_ir.dtypes import BOOL, Number
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops.views import full


def primitive(name: str) -> Callable[..., Value]:
    return lambda *operands: Value.apply(name, *operands)


exp, expm1, log, log1p = primitive("exp"), primitive("expm1"), primitive("log"), primitive("log1p")
sqrt, tanh, erf, absolute = primitive("sqrt"), primitive("tanh"), primitive("erf"), primitive("abs")
floor, ceil, trunc, rint = primitive("floor"), primitive("ceil"), primitive("trunc"), primitive("rint")
maximum, minimum, fmod = primitive("max"), primitive("min"), primitive("fmod")


def is_nan(x: Value) -> Value:
    return x.ne(x) if x.dtype.is_float else full(x.shape, False, BOOL)


def clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def sign(x: Value) -> Value:
    return x if x.dtype is BOOL else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def remainder(a: Value, b: Value) -> Value:
    """Takes the sign of the divisor."""
    rest = fmod(a, b)
    return (rest.ne(0) & (rest < 0).ne(b < 0)).where(rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    borrow = (rest.ne(0) & (rest < 0).ne(b < 0)).cast(a.dtype)
    if a.dtype.is_integer:
        return a / b - borrow
    # Python's algorithm: `floor(a / b)` is wrong where the quotient rounds up to a whole number.
    quotient = (a - rest) / b - borrow
    whole = floor(quotient)
    whole = (quotient - whole > 0.5).where(whole + 1, whole)
    return b.eq(0).where(a / b, quotient.eq(0).where(a / b * 0, whole))


def power(x: Value, exponent: Value | Number) -> Value:
    if isinstance(exponent, Value):
        return Value.apply("pow", x, exponent) if x.dtype.is_float else _integer_power(x, exponent)
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent > 0 else rsqrt(x)
    if exponent in (-1, -2) and x.dtype.is_float:
        return 1 / power(x, -exponent)
    if exponent in (0, 1, 2, 3) or (x.dtype.is_integer and exponent > 0):
        if exponent < 2:
            return x if exponent else full(x.shape, 1, x.dtype)
        half = power(x, int(exponent) // 2)
        return half * half * x if exponent % 2 else half * half
    return power(x, as_value(exponent, x.dtype))


def _integer_power(x: Value, exponent: Value) -> Value:
    result, square = as_value(1, x.dtype), x
    for bit in range(8 * exponent.dtype.size - exponent.dtype.is_signed):
        result, square = ((exponent >> bit) & 1).ne(0).where(result * square, result), square * square
    return ((exponent < 0) & absolute(x).ne(1)).where(0, result)


def relu(x: Value) -> Value:
    return maximum(x, 0)


def leaky_relu(x: Value, slope: Value | Number = 0.01) -> Value:
    return (x > 0).where(x, x * slope)


def elu(x: Value, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Value:
    return (x > 0).where(x * scale, expm1(x * input_scale) * (alpha * scale))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


def softplus(x: Value, beta: Number = 1, threshold: Number = 20) -> Value:
    return (x * beta > threshold).where(x, log1p(exp(x * beta)) / beta)


def hardsigmoid(x: Value) -> Value:
    return clamp(x + 3, 0, 6) / 6


def hardswish(x: Value) -> Value:
    return x * clamp(x + 3, 0, 6) * (1 / 6)


def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


def mish(x: Value) -> Value:
    return x * tanh(log1p(exp(x)))


def scaled(x: Value, factor: Value | Number) -> Value:
    return x if factor == 1 else x & factor if x.dtype is BOOL else x * factor


def in_logic(combine: str, x: Value) -> str:
    """The primitive that combines elements of `x`: on bools, `add` is or and `mul` is and."""
    return {"add": "max", "mul": "min"}.get(combine, combine) if x.dtype is BOOL else combine
