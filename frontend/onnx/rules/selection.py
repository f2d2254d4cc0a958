"""Operators whose results have sizes that depend on data."""

from tcc.frontend.onnx.folding import conform, is_at_most
from tcc.frontend.onnx.registry import axis_of, moves, rule
from tcc.relay_ir.dtypes import BOOL, FLOAT32
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import selection as ops
from tcc.relay_ir.ops.movement import Scatter, stack, take
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.pointwise import maximum, minimum
from tcc.relay_ir.ops.views import along, full, iota, narrow, reshape, select, transpose, unsqueeze


@rule("NonZero")
def non_zero(x: Value) -> Value:
    return transpose(ops.nonzero(x))


@moves("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (along(x, 0, 1), 0) if axis is None else (x, axis_of(axis, x.rank))
    length = condition.numel if is_at_most(condition.numel, x.shape[axis]) else x.shape[axis]
    return ops.compress(narrow(x, axis, 0, length), axis, narrow(condition, 0, 0, length))


@rule("Unique")
def unique(x: Value, *, sorted: int, axis: int | None = None) -> tuple[Value, ...]:
    x, axis = (along(x, 0, 1), 0) if axis is None else (x, axis_of(axis, x.rank))
    found = ops.unique(x, axis)
    if sorted or found.firsts.numel == 0:
        return tuple(found)
    firsts, order = Sort(0).results(found.firsts)
    places = Scatter(0)(full(order.shape, 0, order.dtype), order, iota(order.numel))
    return take(x, axis, firsts, True), firsts, take(places, 0, found.inverse, True), take(found.counts, 0, order, True)


@rule("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    threshold: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int,
) -> Value:
    boxes = unsqueeze(conform(conform(boxes, 0, scores.shape[0]), 1, scores.shape[2]), 1)
    a, b, c, d = (select(boxes, 3, n) for n in range(4))
    if center_point_box:
        corners = [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    else:
        corners = [minimum(a, c), minimum(b, d), maximum(a, c), maximum(b, d)]
    eligible = as_value(True, BOOL) if least_score is None else scores > reshape(least_score, ())
    threshold = reshape(threshold or as_value(0, FLOAT32), ())
    return stack(ops.suppress(stack(corners, 3), scores, threshold, eligible, reshape(most or as_value(0), ())), 1)
