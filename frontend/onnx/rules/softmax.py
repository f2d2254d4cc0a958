"""Softmax and its relatives."""

from collections.abc import Callable, Sequence

from tcc.frontend.onnx.registry import axis_of, computes
from tcc.frontend.onnx.rules.shapes import flatten
from tcc.relay_ir.dtypes import FLOAT16
from tcc.relay_ir.graph import Cast, Value
from tcc.relay_ir.ops import reductions as ops
from tcc.relay_ir.ops.pointwise import exp, log, log1p
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import iota, reshape
from tcc.relay_ir.symbolic import at_most

_LARGEST_FLOAT16 = 65504


def _hardmax(x: Value, axis: int) -> Value:
    return ops.extreme("max", x, [axis])[1].eq(iota(x.shape[axis], axis, x.rank)).cast(x.dtype)


def _over_rows(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def apply(x: Value, *, axis: int, opset: int) -> Value:
        axis = axis_of(axis, x.rank)
        if opset >= 13 or axis == x.rank - 1:
            return function(x, axis)
        return reshape(function(flatten(x, axis=axis), 1), x.shape)

    return apply


def _softmax(x: Value, axis: int) -> Value:
    if x.dtype is not FLOAT16 or not at_most(x.shape[axis], _LARGEST_FLOAT16):
        return ops.softmax(x.widened(), axis)

    def rounded(y: Value) -> Value:  # after each step, as in the function by which ONNX defines it
        return y.cast(FLOAT16).widened()

    weights = rounded(exp(rounded(x.widened() - fold("max", x.widened(), [axis]))))
    return weights / rounded(fold("add", weights, [axis]))


def _log_of_total(weights: Value, exponents: Value, axes: Sequence[int]) -> Value:
    """The log of a sum of exponentials, of which the largest is 1. Terms too small to change the sum still count."""
    is_top = exponents.eq(0)
    return log1p(fold("add", is_top.where(0, weights), axes) + (fold("add", is_top.cast(weights.dtype), axes) - 1))


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = x - fold("max", x, [axis])
    return shifted - _log_of_total(exp(shifted), shifted, [axis])


def _made_by(x: Value, name: str) -> Value | None:
    """The result of that operator from which `x` differs only by rounding, if there is one."""
    while isinstance(x.op, Cast) and x.operands[0].dtype.is_float:
        x = x.operands[0]
    return x if x.op.name == name else None


@computes("Log")
def logarithm(x: Value) -> Value:
    """ONNX asks as much accuracy of a log-softmax that is spelled out as of the operator."""
    total = _made_by(x, "reduce")
    weights = total and _made_by(total.operands[0], "exp")
    shifted = weights and _made_by(weights.operands[0], "sub")
    top = shifted and _made_by(shifted.operands[1], "reduce")
    if total and weights and shifted and top and isinstance(total.op, ops.Reduce):
        is_shifted_by_max = top.op == ops.Reduce("max", total.op.axes) and _origin(top) == _origin(shifted)
        if total.op.combine == "add" and is_shifted_by_max:
            return _log_of_total(weights, shifted, total.op.axes).cast(x.dtype)
    return log(x)


def _origin(x: Value) -> Value:
    """The first operand, before it was widened."""
    first = x.operands[0]
    return first.operands[0] if isinstance(first.op, Cast) and first.operands[0].dtype.is_half else first


computes("Softmax", widen=False)(_over_rows(_softmax))
computes("LogSoftmax")(_over_rows(_log_softmax))
computes("Hardmax")(_over_rows(_hardmax))
