"""Operators whose results have sizes that depend on data."""

from tcc.frontend.assumptions import is_at_most
from tcc.frontend.onnx.folding import conform
from tcc.frontend.onnx.registry import axis_of, computes, moves
from tcc.relay_ir.dtypes import BOOL, FLOAT32, INT64
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import selection as ops
from tcc.relay_ir.ops.movement import Scatter, stack, take
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.pointwise import maximum, minimum
from tcc.relay_ir.ops.views import along, full, iota, narrow, reshape, select, transpose, unsqueeze


@computes("NonZero")
def nonzero(x: Value) -> Value:
    return transpose(ops.nonzero(x))


@moves("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (along(x, 0, 1), 0) if axis is None else (x, axis_of(axis, x.rank))
    (length,) = condition.shape
    if is_at_most(length, x.shape[axis]):
        return ops.compress(narrow(x, axis, 0, length), axis, condition)
    return take(x, axis, ops.flat_nonzero(condition))


@moves("Unique")
def unique(x: Value, *, sorted: int, axis: int | None = None) -> tuple[Value, ...]:
    x, axis = (along(x, 0, 1), 0) if axis is None else (x, axis_of(axis, x.rank))
    found = ops.unique(x, axis)
    if sorted:
        return tuple(found)
    firsts, order = Sort(0).results(found.firsts)
    places = Scatter(0)(full(order.shape, 0, INT64), order, iota(order.numel))
    inverse, counts = take(places, 0, found.inverse, trusted=True), take(found.counts, 0, order, trusted=True)
    return take(x, axis, firsts, trusted=True), firsts, inverse, counts


@computes("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int,
) -> Value:
    boxes = unsqueeze(conform(conform(boxes, 0, scores.shape[0]), 1, scores.shape[2]), 1)
    first, second = narrow(boxes, 3, 0, 2), narrow(boxes, 3, 2, 2)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = stack([select(end(first, second), 3, n) for end in (minimum, maximum) for n in range(2)], 3)
    threshold = reshape(overlap, ()) if overlap else as_value(0, FLOAT32)
    eligible = scores > reshape(least_score, ()) if least_score else as_value(True, BOOL)
    return stack(ops.suppress(corners, scores, threshold, eligible, reshape(most, ()) if most else 0), 1)
