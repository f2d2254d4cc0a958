"""Reductions and scans. Reduced axes stay with size 1 here; the result's type says whether they are dropped."""

import math
from collections.abc import Sequence
from functools import partial

from tcc.frontend.assumptions import assume_nonempty
from tcc.frontend.aten.indexing import at_least_1d
from tcc.frontend.aten.table import aten, axes_of, axis_of, kept, widened
from tcc.relay_ir.dtypes import BOOL, Number
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import reductions as ops
from tcc.relay_ir.ops.pointwise import absolute, in_logic, is_nan, power, sqrt
from tcc.relay_ir.ops.views import expand

Dims = int | Sequence[int] | None


@aten("sum")
def total(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ops.fold(in_logic("add", x), x, axes_of(x, dims))


@aten("nansum")
def nansum(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return total(is_nan(x).where(0, x), dims)


@aten("prod")
def prod(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ops.fold(in_logic("mul", x), x, axes_of(x, dims))


@aten("mean")
def mean(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ops.mean(x, axes_of(x, dims))


def _nonempty_axes(x: Value, dims: Dims) -> list[int]:
    """Those of a reduction that has no identity, and so needs an element."""
    axes = axes_of(x, dims)
    assume_nonempty(x.shape[axis] for axis in axes)
    return axes


def extreme(combine: str, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ops.fold(combine, x, _nonempty_axes(x, dims))


def extreme_with_index(combine: str, x: Value, dims: Dims = None, keepdim: bool = False) -> tuple[Value, Value]:
    best, where = ops.extreme(combine, x, _nonempty_axes(x, dims))
    return best, expand(where, best.shape)


def index_of_extreme(combine: str, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return extreme_with_index(combine, x, dims)[1]


def truth(combine: str, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ops.fold(combine, x.cast(BOOL), [] if dims == [] else axes_of(x, dims))


for _combine, _truth in (("max", "any"), ("min", "all")):
    aten(f"a{_combine}", f"{_combine}.default")(partial(extreme, _combine))
    aten(f"{_combine}.dim")(partial(extreme_with_index, _combine))
    widened(f"arg{_combine}")(partial(index_of_extreme, _combine))
    kept(_truth, f"_is_{_truth}_true")(partial(truth, _combine))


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
    return ops.log_sum_exp(x, axes_of(x, dims))


@aten("linalg_vector_norm")
def vector_norm(x: Value, order: Number = 2, dims: Dims = None, keepdim: bool = False) -> Value:
    if order == 0:
        return total(x.ne(0).cast(x.dtype), dims)
    if math.isinf(order):
        return extreme("max" if order > 0 else "min", absolute(x), dims)
    if order < 0:
        _nonempty_axes(x, dims)
    return power(total(power(x if order == 2 else absolute(x), order), dims), 1 / order)


@aten("cumsum")
def cumsum(x: Value, dim: int) -> Value:
    return ops.Scan(in_logic("add", x), axis_of(x, dim))(at_least_1d(x))


@aten("cumprod")
def cumprod(x: Value, dim: int) -> Value:
    return ops.Scan(in_logic("mul", x), axis_of(x, dim))(at_least_1d(x))
