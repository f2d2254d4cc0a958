"""Operators whose results have sizes that depend on data: masks, distinct values and non-maximum suppression."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tcc.relay_ir.dtypes import BOOL, INT64
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.indexing import Shape, dense_strides, replaced
from tcc.relay_ir.ops.measures import measure
from tcc.relay_ir.ops.movement import Gather, Scatter, stack, take
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.pointwise import fmod, maximum, minimum
from tcc.relay_ir.ops.reductions import Scan, fold
from tcc.relay_ir.ops.regions import Round, at_step, loop, scan
from tcc.relay_ir.ops.views import along, expand, full, iota, move_axis, narrow, reshape, select
from tcc.relay_ir.symbolic import Dim, product

# Large enough that a model's fixed positions, such as [:100], lie inside it when the type rules check them.
_LEAST_TYPICAL = 256


def flat_nonzero(mask: Value) -> Value:
    """The row-major positions at which the mask holds."""
    if mask.numel == 0:
        return full((0,), 0, INT64)
    mask = along(mask, 0, 1)
    ones = mask.cast(INT64)
    count = measure(reshape(fold("add", ones, [0]), ()), max(mask.typical_numel // 2, _LEAST_TYPICAL))
    # The positions that are not wanted all go to one spare slot.
    slots = mask.where(Scan("add", 0)(ones) - 1, count)
    return narrow(Scatter(0)(full((count + 1,), 0, INT64), slots, iota(mask.numel)), 0, 0, count)


def coordinates(mask: Value) -> list[Value]:
    """For each axis, the indices of the elements at which the mask holds."""
    return unravel(flat_nonzero(mask), mask.shape)


def unravel(flat: Value, shape: Shape) -> list[Value]:
    return [fmod(flat / stride, size) for size, stride in zip(shape, dense_strides(shape), strict=True)]


def nonzero(x: Value) -> Value:
    """[count, rank]: the index of each element that is not zero."""
    mask = x.widened().ne(0)
    return stack(coordinates(mask), 1) if x.rank else full((flat_nonzero(mask).numel, 0), 0, INT64)


def compress(x: Value, axis: int, mask: Value) -> Value:
    """The slices at which the mask holds. Its axes stand for as many of the tensor's, and are replaced by one."""
    end = axis + mask.rank
    x = reshape(x, (*x.shape[:axis], product(x.shape[axis:end]), *x.shape[end:]))
    return take(x, axis, flat_nonzero(mask), trusted=True)


class Distinct(NamedTuple):
    values: Value
    firsts: Value  # where each first occurs
    inverse: Value  # for each slice of the operand, its place among the values
    counts: Value


def unique(x: Value, axis: int, consecutive: bool = False) -> Distinct:
    """The distinct slices along an axis, in rising order; or, if `consecutive`, one of each run of equal slices."""
    length = x.shape[axis]
    if length == 0:
        return Distinct(x, *[full((0,), 0, INT64)] * 3)
    rows = reshape(move_axis(x.widened(), axis, 0), (length, product(replaced(x.shape, axis))))
    order = iota(length) if consecutive else _lexical_order(rows)
    rows = take(rows, 0, order, trusted=True)
    previous = take(rows, 0, maximum(iota(length) - 1, 0), trusted=True)
    is_new = along(fold("max", rows.ne(previous), [1]), 0, 1) | iota(length).eq(0)
    starts = flat_nonzero(is_new)
    firsts = take(order, 0, starts, trusted=True)
    ranks = Scan("add", 0)(is_new.cast(INT64)) - 1
    inverse = Scatter(0)(full((length,), 0, INT64), order, ranks)
    following = iota(starts.numel) + 1
    ends = take(starts, 0, minimum(following, starts.numel - 1), trusted=True)
    counts = (following < starts.numel).where(ends, length) - starts
    return Distinct(take(x, axis, firsts, trusted=True), firsts, inverse, counts)


def _lexical_order(rows: Value) -> Value:
    """Stable sorts by each column, from the last to the first."""
    if rows.shape[1] == 1:
        return Sort(0).results(along(rows, 0, 1))[1]

    def by_column(column: Value, order: Value) -> tuple[list[Value], list[Value]]:
        keys = take(at_step(rows, 1, column), 0, order, trusted=True)
        return [take(order, 0, Sort(0).results(keys)[1], trusted=True)], []

    return scan(rows.shape[1], [iota(rows.shape[0])], by_column, reverse=True)[0][0]


def suppress(boxes: Value, scores: Value, threshold: Value, eligible: Value, most: Value | Dim) -> list[Value]:
    """Greedy non-maximum suppression, on its own for each row of `scores` [..., N], of `boxes` [..., N, 4].

    A box is its low corner, then its high one. It is dropped if its intersection over union with a better box that
    was kept exceeds the threshold. Gives the indices in `scores` of those kept: by row, and the best first in each.
    """
    last, count = scores.rank - 1, scores.shape[-1]
    if scores.numel == 0:
        return [full((0,), 0, INT64)] * scores.rank
    order = Sort(last, descending=True).results(scores)[1]
    edges = [Gather((last,), True)(select(boxes, last + 1, n), order) for n in range(4)]
    places = iota(count, last, scores.rank)

    def goes_on(done: Value, alive: Value) -> Value:
        return reshape(fold("max", alive, range(alive.rank)), ()) & (done < most)

    def keep_best(done: Value, alive: Value, kept: Value) -> Round:
        best = fold("min", alive.where(places, count), [last])
        at = minimum(best, count - 1)
        overlap = _overlap(edges, [Gather((last,), True)(edge, at) for edge in edges]).cast(threshold.dtype)
        alive = alive & (places > best) & ~(overlap > threshold)
        kept = Scatter(last)(kept, done, (best < count).where(Gather((last,), True)(order, at), -1))
        return Round(goes_on(done + 1, alive), [done + 1, alive, kept])

    alive = Gather((last,), True)(expand(eligible.cast(BOOL), scores.shape), order)
    start = [as_value(0), alive, full(scores.shape, -1, INT64)]
    kept = loop(goes_on(*start[:2]), start, keep_best)[2]
    indices = coordinates(kept >= 0)
    columns = [along(index, 0, kept.rank) for index in indices]
    return [*indices[:-1], along(Gather(tuple(range(kept.rank)), True)(kept, *columns), 0, 1)]


def _overlap(a: Sequence[Value], b: Sequence[Value]) -> Value:
    width, height = (maximum(minimum(a[n + 2], b[n + 2]) - maximum(a[n], b[n]), 0) for n in range(2))
    area_a, area_b = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    shared = width * height
    return shared / (area_b + area_a - shared)
