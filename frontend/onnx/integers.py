"""Averages and weighted sums of integers. No sum may wrap on the way, and no float holds all of their 64 bits."""

from collections.abc import Callable

from tcc.relay_ir.dtypes import FLOAT64, INT64, UINT64, DType
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.pointwise import clamp, floor, floor_divide, fmod, remainder, rint, trunc

_HALF = 2**32


def widest(x: Value) -> Value:
    return x.cast(INT64 if x.dtype.is_signed else UINT64)


def _halves(operands: tuple[Value, ...]) -> tuple[list[Value], list[Value]]:
    """As int64s. Both have the number's sign, so a small number has no upper half."""
    wide = list(map(widest, operands))
    return [(x / _HALF).cast(INT64) for x in wide], [fmod(x, _HALF).cast(INT64) for x in wide]


def quotient(total: Callable[..., Value], count: Value, *operands: Value, towards_zero: bool) -> Value:
    """`total(*operands) / count`, rounded down or towards zero. `total` adds up `count` elements."""
    dtype = operands[0].dtype
    if dtype.size < 8:
        whole = total(*(x.cast(INT64) for x in operands))
        return (whole / count if towards_zero else floor_divide(whole, count)).cast(dtype)
    upper, lower = (total(*half) for half in _halves(operands))
    rest = remainder(upper, count) * _HALF + lower
    result = floor_divide(upper, count) * _HALF + floor_divide(rest, count)
    if towards_zero and dtype.is_signed:
        result += ((result < 0) & fmod(rest, count).ne(0)).cast(INT64)
    return result.cast(dtype)


def weighted(linear: Callable[..., Value], dtype: DType, *operands: Value, towards_zero: bool) -> Value:
    """A linear function of float64s, for integers: rounded to nearest or towards zero, and held to the type's range."""
    if all(x.dtype.size < 8 for x in operands):
        real = linear(*(x.cast(FLOAT64) for x in operands))
        return clamp(trunc(real) if towards_zero else rint(real), dtype.lowest, dtype.highest).cast(dtype)
    upper, lower = (linear(*(x.cast(FLOAT64) for x in half)) for half in _halves(operands))
    lower += (upper - trunc(upper)) * _HALF
    steps = floor(lower) if towards_zero else rint(lower)
    # With the lower half in [0, 2^32), the upper one alone says whether the result is in range.
    upper = trunc(upper) + floor(steps / _HALF)
    result = upper.cast(INT64) * _HALF + (steps - floor(steps / _HALF) * _HALF).cast(INT64)
    if towards_zero:
        result += ((upper < 0) & steps.ne(lower)).cast(INT64)
    if dtype.size < 8:
        result = clamp(result, dtype.lowest, dtype.highest)
    low, high = dtype.lowest // _HALF, dtype.highest // _HALF
    return (upper < low).where(dtype.lowest, (upper > high).where(dtype.highest, result.cast(dtype)))
