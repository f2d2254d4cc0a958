"""Reductions and scans. Reduced axes stay with size 1 here; the result's type says whether they are dropped."""

import math
from collections.abc import Sequence
from functools import partial

from tcc.frontend.aten.assumptions import is_at_least
from tcc.frontend.aten.indexing import at_least_1d, checked
from tcc.frontend.aten.table import aten, axes_of, axis_of, kept, widened
from tcc.relay_ir.dtypes import BOOL, Number
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import reductions as ops
from tcc.relay_ir.ops.measures import measured
from tcc.relay_ir.ops.pointwise import absolute, exp, is_nan, log, power, sqrt
from tcc.relay_ir.ops.views import expand

Dims = int | Sequence[int] | None


def _arithmetic(combine: str, x: Value) -> str:
    return {"add": "max", "mul": "min"}[combine] if x.dtype is BOOL else combine


@aten("sum")
def total(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ops.fold(_arithmetic("add", x), x, axes_of(x, dims))


@aten("nansum")
def nansum(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return total(is_nan(x).where(0, x), dims)


@aten("prod")
def prod(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ops.fold(_arithmetic("mul", x), x, axes_of(x, dims))


@aten("mean")
def mean(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ops.mean(x, axes_of(x, dims))


def _of_some(result: Value, x: Value, dims: Dims) -> Value:
    """The result of a reduction that has no identity, and so needs an element.

    A size that depends on data is checked where the result is computed, so that a branch can guard against none.
    """
    for size in (x.shape[axis] for axis in axes_of(x, dims)):
        if measured(size):
            result = checked(result, as_value(size) > 0)
        else:
            is_at_least(size, 1)
    return result


def extreme(combine: str, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _of_some(ops.fold(combine, x, axes_of(x, dims)), x, dims)


def extreme_with_index(combine: str, x: Value, dims: Dims = None, keepdim: bool = False) -> tuple[Value, Value]:
    best, where = ops.extreme(combine, x, axes_of(x, dims))
    return _of_some(best, x, dims), _of_some(expand(where, best.shape), x, dims)


def index_of_extreme(combine: str, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return extreme_with_index(combine, x, dims)[1]


def truth(combine: str, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ops.fold(combine, x.cast(BOOL), [] if dims == [] else axes_of(x, dims))


for _combine, _truth in (("max", "any"), ("min", "all")):
    aten(f"a{_combine}", f"{_combine}.default")(partial(extreme, _combine))
    aten(f"{_combine}.dim")(partial(extreme_with_index, _combine))
    widened(f"arg{_combine}")(partial(index_of_extreme, _combine))
    kept(_truth)(partial(truth, _combine))


@aten("var_mean.correction")
def var_mean(x: Value, dims: Dims = None, correction: Number | None = None, keepdim: bool = False) -> tuple[Value, ...]:
    return ops.var_mean(x, axes_of(x, dims), 1 if correction is None else correction)


@aten("std_mean.correction")
def std_mean(x: Value, dims: Dims = None, correction: Number | None = None, keepdim: bool = False) -> tuple[Value, ...]:
    variance, centre = var_mean(x, dims, correction)
    return sqrt(variance), centre


aten("var.correction")(lambda *args, **options: var_mean(*args, **options)[0])
aten("std.correction")(lambda *args, **options: std_mean(*args, **options)[0])


@aten("logsumexp")
def logsumexp(x: Value, dims: Dims, keepdim: bool = False) -> Value:
    top = ops.fold("max", x, axes_of(x, dims))
    top = absolute(top).eq(math.inf).where(0, top)
    return log(total(exp(x - top), dims)) + top


@aten("linalg_vector_norm")
def vector_norm(x: Value, order: Number = 2, dims: Dims = None, keepdim: bool = False) -> Value:
    if order == 0:
        return total(x.ne(0).cast(x.dtype), dims)
    if math.isinf(order):
        return extreme("max" if order > 0 else "min", absolute(x), dims)
    norm = power(total(power(x if order == 2 else absolute(x), order), dims), 1 / order)
    return norm if order > 0 else _of_some(norm, x, dims)


@aten("cumsum")
def cumsum(x: Value, dim: int) -> Value:
    return ops.Scan(_arithmetic("add", x), axis_of(x, dim))(at_least_1d(x))


@aten("cumprod")
def cumprod(x: Value, dim: int) -> Value:
    return ops.Scan(_arithmetic("mul", x), axis_of(x, dim))(at_least_1d(x))
