"""Sorting, order statistics, running extremes and searches."""

import math
from functools import partial
from typing import Any

from tcc.frontend.assumptions import is_at_least
from tcc.frontend.aten.checks import check
from tcc.frontend.aten.indexing import at_least_1d
from tcc.frontend.aten.table import aten, axis_of, compared, kept, widened
from tcc.relay_ir import symbolic
from tcc.relay_ir.dtypes import BOOL, INT64, UINT8, Number
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.indexing import replaced
from tcc.relay_ir.ops.measures import measure
from tcc.relay_ir.ops.movement import Copy, Gather, Scatter, pad, pad_axis, stack, take
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.pointwise import absolute, clamp, exp, is_nan, log1p, maximum, minimum
from tcc.relay_ir.ops.reductions import Scan, extreme, fold
from tcc.relay_ir.ops.selection import unravel
from tcc.relay_ir.ops.views import along, expand, full, iota, narrow, reshape, unsqueeze
from tcc.relay_ir.symbolic import Dim, at_most, bounds

_MOST_COMPARED = 32
_LONGEST_AXIS = 2**32


def _ordered(x: Value) -> Value:
    return x.cast(UINT8) if x.dtype is BOOL else x


def _halvings(size: Dim) -> int:
    """How often the largest that this size can be is halved before nothing is left."""
    return int(min(bounds(size)[1], _LONGEST_AXIS)).bit_length()


@widened("sort")
def sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Value]:
    return Sort(axis_of(x, dim), descending).results(_ordered(at_least_1d(x)))


@widened("topk")
def topk(x: Value, k: Dim, dim: int = -1, largest: bool = True, in_order: bool = True) -> list[Value]:
    return [narrow(each, axis_of(x, dim), 0, k) for each in sort(x, dim, largest)]


@widened("kthvalue")
def kthvalue(x: Value, k: Dim, dim: int = -1, keepdim: bool = False) -> list[Value]:
    return [narrow(each, axis_of(x, dim), k - 1, 1) for each in sort(x, dim)]


def median(skip_nan: bool, x: Value, dim: int | None = None, keepdim: bool = False) -> Value | list[Value]:
    """The lower of two middle values."""
    if dim is None:
        nothing = math.nan if x.dtype.is_float else x.dtype.lowest if x.dtype.size >= 4 else 0
        # Where there may be no elements, one is added that is the answer just then.
        x = pad(along(x, 0, 1), [(0, 0 if at_most(1, x.numel) else 1 - symbolic.minimum(x.numel, 1))], nothing)
        return median(skip_nan, x, 0)[0]  # type: ignore[index]
    x, axis = at_least_1d(x), axis_of(x, dim)
    is_at_least(x.shape[axis], 1)
    numbers = fold("add", (~is_nan(x)).cast(INT64), [axis])
    middle = maximum(numbers - 1, 0) / 2
    at = middle if skip_nan else (numbers < x.shape[axis]).where(numbers, middle)
    return [Gather((axis,), True)(each, at) for each in sort(x, axis)]


widened("median")(partial(median, False))
widened("nanmedian")(partial(median, True))


@widened("mode")
def mode(x: Value, dim: int = -1, keepdim: bool = False) -> list[Value]:
    """The least of the commonest values, at its last position."""
    axis, (values, positions) = axis_of(x, dim), sort(x, dim)
    is_at_least(values.shape[axis], 1)
    at = iota(values.shape[axis], axis, values.rank)
    run_start = Scan("max", axis)(values.ne(pad_axis(values, axis, 1, -1)).where(at, 0))
    _, end = extreme("max", at - run_start, [axis])
    return [Gather((axis,), True)(each, expand(end, replaced(values.shape, axis, 1))) for each in (values, positions)]


def running_extreme(combine: str, x: Value, dim: int) -> tuple[Value, Value]:
    """The position is the last of equals."""
    x, axis = _ordered(at_least_1d(x)), axis_of(x, dim)
    best = Scan(combine, axis)(x)
    return best, Scan("max", axis)((x.eq(best) | is_nan(x)).where(iota(x.shape[axis], axis, x.rank), 0))


aten("cummax")(partial(running_extreme, "max"))
aten("cummin")(partial(running_extreme, "min"))


@aten("logaddexp")
def log_add_exp(a: Value, b: Value) -> Value:
    return (a.eq(b) & absolute(a).eq(math.inf)).where(a, maximum(a, b) + log1p(exp(-absolute(a - b))))


@aten("logcumsumexp", "_logcumsumexp")
def log_cumsum_exp(x: Value, dim: int) -> Value:
    """By doubling, in n log n: no one shift keeps every prefix of a plain running sum in range."""
    x, axis = at_least_1d(x), axis_of(x, dim)
    for level in range(_halvings(x.shape[axis] - 1) if x.numel != 0 else 0):
        x = Copy(tuple(range(x.rank)))(log_add_exp(x, pad_axis(x, axis, 1 << level, -1 << level, -math.inf)))
    return x


def search(edges: Value, x: Value, right: bool) -> Value:
    """Binary search along the last axis, which is all that differs between the operands' shapes."""
    size = edges.shape[-1]
    low, high = full(x.shape, 0, INT64), full(x.shape, size, INT64)
    for _ in range(_halvings(size)):
        middle = (low + high) >> 1
        edge = Gather((edges.rank - 1,), True)(edges, minimum(middle, size - 1))
        beyond = ~(edge > x if right else edge >= x) & (low < high)
        low, high = beyond.where(middle + 1, low), beyond.where(high, middle)
    return low


@compared("searchsorted")
def searchsorted(
    edges: Value, x: Value, out_int32: bool = False, right: bool = False, side: str | None = None, sorter: Any = None
) -> Value:
    if sorter is not None:
        edges = Gather((edges.rank - 1,))(edges, sorter)
    flat = along(x, 0, 1) if edges.rank == 1 else x
    return reshape(search(_ordered(edges), _ordered(flat), right or side == "right"), x.shape)


@compared("bucketize")
def bucketize(x: Value, edges: Value, out_int32: bool = False, right: bool = False) -> Value:
    return searchsorted(edges, x, right=right)


@compared("isin")
def isin(x: Value | Number, tests: Value | Number, assume_unique: bool = False, invert: bool = False) -> Value:
    dtype = next(each.dtype for each in (x, tests) if isinstance(each, Value))
    x, tests = as_value(x, dtype), along(as_value(tests, dtype), 0, 1)
    if isinstance(tests.numel, int) and tests.numel > _MOST_COMPARED:
        tests = sort(tests)[0]
        # NaNs sort last, but would send a search the wrong way.
        at = searchsorted(is_nan(tests).where(tests.dtype.highest, tests), x)
        found = take(tests, 0, minimum(at, tests.numel - 1), trusted=True).eq(x)
    else:
        found = fold("max", unsqueeze(x, x.rank).eq(tests), [x.rank])
    return ~found if invert else found


@aten("histc")
def histc(x: Value, bins: int = 100, low: Any = 0, high: Any = 0) -> Value:
    x = along(x, 0, 1)
    if low == high and x.numel != 0:
        low, high = fold("min", x, [0]), fold("max", x, [0])
        if x.dtype.is_float:
            check((low > -math.inf) & (high < math.inf) | (as_value(x.numel) < 1), "histc: the range is not finite")
    low, high = as_value(low, x.dtype), as_value(high, x.dtype)
    low, high = low.eq(high).where(low - 1, low), low.eq(high).where(high + 1, high)
    inside = (x >= low) & (x <= high)
    at = clamp(inside.where((x - low) * bins / (high - low), 0).cast(INT64), 0, bins - 1)
    return Scatter(0, "add")(full((bins,), 0, INT64), at, inside.cast(INT64))


@kept("repeat_interleave.Tensor")
def repeat_interleave(repeats: Value, output_size: Dim | None = None) -> Value:
    check(repeats >= 0, "repeats can not be negative", RuntimeError, IndexError)
    total = reshape(fold("add", repeats.cast(INT64), [0]), ())
    if output_size is None:
        output_size = measure(total, 2 * repeats.typical_numel + 2)
    else:
        check(total.eq(output_size), "output_size is not the sum of the repeats", RuntimeError, IndexError)
    return search(Scan("add", 0)(repeats.cast(INT64)), iota(output_size), right=True)


@widened("nonzero_static")
def nonzero_static(x: Value, size: Dim, fill_value: int = -1) -> Value:
    flat = search(Scan("add", 0)(along(x, 0, 1).cast(BOOL).cast(INT64)), iota(size), right=True)
    if not x.rank or x.numel == 0:
        return full((size, x.rank), fill_value, INT64)
    return unsqueeze(flat < x.numel, 1).where(stack(unravel(flat, x.shape), 1), fill_value)
