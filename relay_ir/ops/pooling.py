"""Pooling over the last axes, as a reduction of sliding windows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tcc.relay_ir.dtypes import Number
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.ops.movement import Scatter, pad, take
from tcc.relay_ir.ops.pointwise import maximum, minimum
from tcc.relay_ir.ops.reductions import extreme, fold
from tcc.relay_ir.ops.views import Windows, along, full, iota, move_axis, reshape, squeeze
from tcc.relay_ir.symbolic import Dim, ceil_div, product
from tcc.relay_ir.symbolic import maximum as larger


@dataclass(frozen=True)
class Window:
    """How a pool slides along one axis."""

    count: Dim
    size: Dim
    stride: Dim
    before: Dim = 0
    after: Dim = 0
    dilation: int = 1

    @property
    def reach(self) -> Dim:
        """From the start of the first window to the end of the last."""
        return (self.count - 1) * self.stride + (self.size - 1) * self.dilation + 1


def sliding(x: Value, windows: Sequence[Window], fill: Number) -> Value:
    """[..., *counts, *sizes], with `fill` wherever a window leaves the input."""
    first = x.rank - len(windows)
    padding = [(w.before, larger(w.reach - w.before - n, 0)) for w, n in zip(windows, x.shape[first:], strict=True)]
    x = pad(x, padding, fill)
    for axis, w in enumerate(windows, first):
        x = Windows(axis, w.count, w.size, w.stride, w.dilation)(x)
    return x


def pool(combine: str, x: Value, windows: Sequence[Window], fill: Number) -> Value:
    inner = range(x.rank, x.rank + len(windows))
    return squeeze(fold(combine, sliding(x, windows, fill), inner), inner)


def max_pool(x: Value, windows: Sequence[Window]) -> tuple[Value, Value]:
    """The maxima, and their row-major positions within the pooled axes."""
    return _maxima(x, len(windows), lambda each, fill: sliding(each, windows, fill))


def _maxima(x: Value, axes: int, windows_of: Callable[[Value, Number], Value]) -> tuple[Value, Value]:
    size, inner = x.shape[x.rank - axes :], range(x.rank, x.rank + axes)
    positions = windows_of(reshape(iota(product(size)), size), as_value(0).dtype.highest)
    best, where = extreme("max", windows_of(x, x.dtype.lowest), inner, positions)
    return squeeze(best, inner), squeeze(where, inner)


def average_pool(x: Value, windows: Sequence[Window], count_padding: bool, divisor: int | None = None) -> Value:
    return pool("add", x, windows, 0) / average_divisors(x, windows, count_padding, divisor).cast(x.dtype)


def average_divisors(x: Value, windows: Sequence[Window], count_padding: bool, divisor: int | None) -> Value:
    """The divisor may count the padding, but never what a last window hangs out beyond it."""
    counts = as_value(divisor or 1)
    for axis, w in enumerate(windows if divisor is None else (), x.rank - len(windows)):
        low, high = (-w.before, x.shape[axis] + w.after) if count_padding else (0, x.shape[axis])
        start = iota(w.count, axis, x.rank) * w.stride - w.before
        first = (maximum(low - start, 0) + (w.dilation - 1)) / w.dilation
        counts = counts * (minimum((high - start + (w.dilation - 1)) / w.dilation, w.size) - first)
    return counts


def uneven_parts(length: Dim, parts: Dim) -> tuple[Value, Value, Value]:
    """A row for each part of an axis: its start, its end, and enough positions from its start to cover any part."""
    part = iota(parts, 0, 2)
    start, end = part * length / parts, ((part + 1) * length + (parts - 1)) / parts
    return start, end, start + iota(ceil_div(length, parts) + 1)


def adaptive_windows(x: Value, size: Shape, fill: Number) -> tuple[Value, Value]:
    """Like `sliding`, for windows that divide the last axes into `size` parts; and how many elements each has."""
    rank, counts = x.rank, as_value(1)
    for axis, parts in enumerate(size, rank - len(size)):
        length = x.shape[axis]
        if length % parts == 0:
            x, counts = Windows(axis, parts, length // parts, length // parts)(x), counts * (length // parts)
            continue
        start, end, at = uneven_parts(length, parts)
        x = take(x, axis, minimum(at, length - 1), trusted=True)
        inside = reshape(at < end, (*at.shape, *[1] * (x.rank - axis - 2)))
        x, counts = move_axis(inside.where(x, fill), axis + 1, x.rank - 1), counts * along(end - start, axis, rank)
    return x, counts


def adaptive_average_pool(x: Value, size: Shape) -> Value:
    windows, counts = adaptive_windows(x, size, 0)
    inner = range(x.rank, windows.rank)
    return squeeze(fold("add", windows, inner), inner) / counts.cast(x.dtype)


def adaptive_max_pool(x: Value, size: Shape) -> tuple[Value, Value]:
    return _maxima(x, len(size), lambda each, fill: adaptive_windows(each, size, fill)[0])


def unpool(axes: int, x: Value, positions: Value, shape: Shape, combine: str | None = None) -> Value:
    """Zeros of this shape, with each element at its row-major position in the last axes, as `max_pool` gives them."""
    x, positions = (reshape(each, (*each.shape[:-axes], product(each.shape[-axes:]))) for each in (x, positions))
    zeros = full((*x.shape[:-1], product(shape[-axes:])), 0, x.dtype)
    return reshape(Scatter(x.rank - 1, combine)(zeros, positions, x), shape)
