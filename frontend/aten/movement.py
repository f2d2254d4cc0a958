"""Operators that copy elements to places known at compile time: joining, padding, flipping and repeating."""

from collections.abc import Iterator, Sequence
from functools import partial

from tcc.frontend.assumptions import assume_equal, fixed, is_at_least
from tcc.frontend.aten.table import axis_of, kept
from tcc.frontend.aten.views import from_start, select, slice_, slice_start
from tcc.relay_ir.dtypes import Number
from tcc.relay_ir.graph import TensorType, Value
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.ops import movement as ops
from tcc.relay_ir.ops import views
from tcc.relay_ir.ops.pointwise import absolute, clamp
from tcc.relay_ir.symbolic import Dim, maximum


@kept("cat")
def cat(parts: Sequence[Value], dim: int = 0, *, out: TensorType) -> Value:
    # An empty vector may be joined to anything.
    parts = [part.cast(out.dtype) for part in parts if part.shape != (0,)]
    return ops.concat(parts, dim % len(out.shape)) if parts else views.full(out.shape, 0, out.dtype)


@kept("stack")
def stack(parts: Sequence[Value], dim: int = 0, *, out: TensorType) -> Value:
    return ops.stack([part.cast(out.dtype) for part in parts], dim % len(out.shape))


def _pairs(padding: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    return list(zip(padding[::2], padding[1::2], strict=True))[::-1]


@kept("constant_pad_nd")
def constant_pad(x: Value, padding: Sequence[Dim], fill: Number = 0) -> Value:
    return ops.pad(x, _pairs(padding), fill)


def border_positions(reflect: bool, shape: Shape, padding: Sequence[Dim]) -> Iterator[tuple[int, Value]]:
    """For each padded axis, the element that each one of the result repeats."""
    for axis, (before, after) in enumerate(_pairs(padding), len(shape) - len(padding) // 2):
        last, at = shape[axis] - 1, views.iota(shape[axis] + before + after) - before
        is_at_least(last, maximum(before, after) if reflect else 0)
        yield axis, last - absolute(absolute(at) - last) if reflect else clamp(at, 0, last)


def border_pad(reflect: bool, x: Value, padding: Sequence[Dim]) -> Value:
    for axis, positions in border_positions(reflect, x.shape, padding):
        x = ops.take(x, axis, positions, trusted=True)
    return x


@kept("reflection_pad1d")
def reflection_pad(x: Value, padding: Sequence[Dim]) -> Value:
    """A signal is far longer than its margins, and is copied in vectors."""
    (before, after), last = padding, x.rank - 1
    if not (isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0):
        return border_pad(True, x, padding)
    is_at_least(x.shape[-1] - 1, max(before, after))
    left, right = views.narrow(x, last, before, before, -1), views.narrow(x, last, x.shape[-1] - 2, after, -1)
    return ops.concat([left, x, right], last)


kept("reflection_pad2d", "reflection_pad3d")(partial(border_pad, True))
kept("replication_pad1d", "replication_pad2d", "replication_pad3d")(partial(border_pad, False))


@kept("flip")
def flip(x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = views.flip(x, axis_of(x, dim))
    return x


@kept("roll")
def roll(x: Value, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return views.reshape(roll(views.along(x, 0, 1), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = views.Roll(axis_of(x, dim), shift)(x)
    return x


kept("repeat")(views.tile)
kept("tril")(partial(ops.triangle, False))
kept("triu")(partial(ops.triangle, True))


@kept("slice_scatter")
def slice_scatter(
    x: Value, patch: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: Dim = 1
) -> Value:
    assume_equal(slice_(x, dim, start, end, step).shape, patch.shape)
    return ops.update_slice(x, patch.cast(x.dtype), axis_of(x, dim), slice_start(start, x.shape[dim]), fixed(step))


@kept("select_scatter")
def select_scatter(x: Value, patch: Value, dim: int, index: Dim) -> Value:
    axis = axis_of(x, dim)
    assume_equal(select(x, dim, index).shape, patch.shape)
    return ops.update_slice(x, views.unsqueeze(patch.cast(x.dtype), axis), axis, from_start(index, x.shape[dim]))
