"""Reductions, running totals and the choice of the largest elements."""

from collections.abc import Callable, Sequence

from tcc.frontend.assumptions import is_at_most, needing
from tcc.frontend.onnx import integers
from tcc.frontend.onnx.folding import dims, number, numbers
from tcc.frontend.onnx.registry import axis_of, computes
from tcc.frontend.onnx.rules.shapes import Ints
from tcc.relay_ir.dtypes import FLOAT64, INT64, UINT64
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import reductions as ops
from tcc.relay_ir.ops.movement import pad_axis
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.pointwise import absolute, ceil, clamp, exp, log, rint, sqrt
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import flip, narrow, squeeze
from tcc.relay_ir.primitives import identity
from tcc.relay_ir.symbolic import maximum

Reduction = Callable[[Value, Sequence[int]], Value]
_ROOTS_WITHIN_ONE = 2**48


def _real(x: Value) -> Value:
    return x if x.dtype.is_float else x.cast(FLOAT64)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    if x.dtype.is_float:
        return ops.mean(x, axes)
    count = as_value(maximum(ops.count(x, axes), 1))
    return integers.quotient(lambda part: fold("add", part, axes), count, x, towards_zero=True)


def _l2(x: Value, axes: Sequence[int]) -> Value:
    root = sqrt(fold("add", _real(x) * _real(x), axes))
    if x.dtype.is_float:
        return root
    # The root of a square may fall just short. The squares wrap, but their difference from a near one does not.
    nearest, wide = rint(root).cast(UINT64), absolute(integers.widest(x)).cast(UINT64)
    excess = (fold("add", wide * wide, axes) - nearest * nearest).cast(INT64)
    return clamp(nearest - ((excess < 0) & (root < _ROOTS_WITHIN_ONE)).cast(UINT64), fold("max", wide, axes))


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    if not x.dtype.is_integer:
        return ops.log_sum_exp(x, axes)
    top = fold("max", x, axes)
    below = (top.cast(UINT64) - x.cast(UINT64)).cast(FLOAT64)
    more = log(clamp(fold("add", exp(-below), axes), 1))
    return top + (top + more.cast(x.dtype) < 0).where(ceil(more), more).cast(x.dtype)


def _reducer(reduction: Reduction) -> Callable[..., Value]:
    def apply(x: Value, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Value:
        chosen = [] if axes is None or (isinstance(axes, Value) and axes.numel == 0) else numbers(axes)
        chosen = sorted({axis_of(axis, x.rank) for axis in chosen} or range(0 if noop_with_empty_axes else x.rank))
        result = reduction(x, chosen).cast(x.dtype)
        return result if keepdims else squeeze(result, chosen)

    return apply


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": lambda x, axes: fold("add", x, axes),
    "Prod": lambda x, axes: fold("mul", x, axes),
    "Max": lambda x, axes: fold("max", x, axes),
    "Min": lambda x, axes: fold("min", x, axes),
    "Mean": _mean,
    "L1": lambda x, axes: fold("add", absolute(x), axes),
    "L2": _l2,
    "SumSquare": lambda x, axes: fold("add", x * x, axes),
    "LogSum": lambda x, axes: log(fold("add", _real(x), axes)),
    "LogSumExp": _log_sum_exp,
}
for _name, _reduction in _REDUCTIONS.items():
    computes(f"Reduce{_name}")(_reducer(_reduction))


def _arg_extreme(combine: str) -> Callable[..., Value]:
    def apply(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
        if not is_at_most(1, x.shape[axis := axis_of(axis, x.rank)]):
            raise ValueError("the axis is empty")
        _, at = ops.extreme(combine, flip(x, axis) if select_last_index else x, [axis])
        at = -at + (x.shape[axis] - 1) if select_last_index else at
        return at if keepdims else squeeze(at, [axis])

    return apply


computes("ArgMax")(_arg_extreme("max"))
computes("ArgMin")(_arg_extreme("min"))


def _running(combine: str) -> Callable[..., Value]:
    def apply(x: Value, axis: Value, *, reverse: int, exclusive: int) -> Value:
        along = axis_of(number(axis), x.rank)
        x = flip(x, along) if reverse else x
        if exclusive:
            x = pad_axis(x, along, 1, -1, identity(combine, x.dtype))
        totals = ops.Scan(combine, along)(x)
        return flip(totals, along) if reverse else totals

    return apply


computes("CumSum")(_running("add"))
computes("CumProd")(_running("mul"))


@computes("TopK")
def top_k(x: Value, k: Value | int, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Value, ...]:
    axis, (count,) = axis_of(axis, x.rank), dims(k) if isinstance(k, Value) else [k]
    with needing():
        if not (is_at_most(0, count) and is_at_most(count, x.shape[axis])):
            raise ValueError(f"it cannot take {count} elements")
    return tuple(narrow(part, axis, 0, count) for part in Sort(axis, bool(largest)).results(x))
