"""The transposes of sliding windows and of resampling, for backward passes.

They gather wherever the sizes allow, so that each element of the result has one writer and one order of summation.
"""

from __future__ import annotations

import numpy as np

from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Graph, Value, constant
from tcc.relay_ir.indexing import replaced
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.ops.measures import symbols_of
from tcc.relay_ir.ops.movement import Gather, Scatter, pad_axis, take
from tcc.relay_ir.ops.pointwise import clamp
from tcc.relay_ir.ops.pooling import Window
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import along, expand, full, iota, move_axis, reshape, select, squeeze, unsqueeze
from tcc.relay_ir.symbolic import Dim, ceil_div

_MOST_UNROLLED = 4


def overlap_add(x: Value, axis: int, window: Window, length: Dim) -> Value:
    """Sums windows into an axis of this length. They are counted along `axis`, and each lies along the last axis."""
    x = move_axis(x, x.rank - 1, axis + 1)
    step, reach = window.stride, (window.size - 1) * window.dilation + 1
    layers = ceil_div(reach, step)  # the most windows that cover one element
    if 0 in (window.count, window.size):
        return full(replaced(x.shape[: axis + 1] + x.shape[axis + 2 :], axis, length), 0, x.dtype)
    if window.dilation == 1 and isinstance(layers, int) and layers <= _MOST_UNROLLED:
        x = reshape(pad_axis(x, axis + 1, 0, layers * step - reach), replaced(x.shape, axis + 1, layers, step))
        parts = [pad_axis(select(x, axis + 1, n), axis, n, layers - 1 - n) for n in range(layers)]
        covered = (window.count + layers - 1) * step
        total = reshape(sum(parts[1:], parts[0]), (*x.shape[:axis], covered, *x.shape[axis + 3 :]))
        return pad_axis(total, axis, -window.before, length + window.before - covered)
    at = iota(length, axis, x.rank) + window.before
    which = at / step - iota(layers, axis + 1, x.rank)
    offset = at - which * step
    place = offset / window.dilation
    hit = (which >= 0) & (which < window.count) & (offset < reach) & offset.eq(place * window.dilation)
    indices = (clamp(which, 0, window.count - 1), clamp(place, 0, window.size - 1))
    picked = Gather((axis, axis + 1), True)(x, *(reshape(i, (1,) * axis + i.shape) for i in indices))
    return squeeze(fold("add", hit.where(picked, 0), [axis + 1]), [axis + 1])


def weighted_sum(x: Value, axis: int, positions: Value, weights: Value, used: Value | None = None) -> Value:
    """Replaces an axis by sums of its elements. The other operands are [sums, terms], the positions within range."""

    def term(positions: Value, weights: Value, used: Value | None) -> Value:
        trailing = (1,) * (x.rank - 1 - axis)
        product = take(x, axis, positions, trusted=True) * reshape(weights, weights.shape + trailing)
        # A weight of zero would not hide a NaN.
        return product if used is None else reshape(used, used.shape + trailing).where(product, 0)

    count = positions.shape[1]
    if isinstance(count, int) and 0 < count <= _MOST_UNROLLED:
        parts = [
            term(select(positions, 1, n), select(weights, 1, n), used and select(used, 1, n)) for n in range(count)
        ]
        return sum(parts[1:], parts[0])
    return squeeze(fold("add", term(positions, weights, used), [axis + 1]), [axis + 1])


def spread(gradient: Value, axis: int, positions: Value, weights: Value, length: Dim) -> Value:
    """The transpose of `weighted_sum` over an axis of this length. The tables must not depend on data."""
    weights = expand(weights, positions.shape)
    tables = Graph((), (positions.cast(INT64), weights))
    if any(map(symbols_of, tables.nodes)) or not isinstance(length, int):
        terms = unsqueeze(gradient, axis + 1) * reshape(weights, weights.shape + (1,) * (gradient.rank - 1 - axis))
        zeros = full(replaced(gradient.shape, axis, length), 0, gradient.dtype)
        updates = reshape(terms, replaced(gradient.shape, axis, positions.numel))
        return Scatter(axis, "add")(zeros, along(positions.cast(INT64), axis, gradient.rank), updates)
    targets, factors = interpret(tables, [])
    sources = np.broadcast_to(np.arange(len(targets))[:, None], targets.shape)[factors != 0]
    pairs, merged = np.unique(np.stack([targets[factors != 0], sources]), axis=1, return_inverse=True)
    rows, counts = pairs[0], np.bincount(pairs[0], minlength=length)
    columns = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    shape = (length, counts.max(initial=0))
    at, scale, used = np.zeros(shape, np.int64), np.zeros(shape, factors.dtype), np.zeros(shape, bool)
    at[rows, columns], used[rows, columns] = pairs[1], True
    scale[rows, columns] = np.bincount(merged.ravel(), factors[factors != 0])
    return weighted_sum(gradient, axis, constant(at), constant(scale), None if used.all() else constant(used))
