"""Operators that read a shape, or lay the same elements out in another."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from tcc.frontend.assumptions import is_at_most, needing
from tcc.frontend.onnx.elements import Tensor, stored
from tcc.frontend.onnx.folding import (
    as_size,
    as_sizes,
    assume_equal,
    broadcastable,
    conform,
    dims,
    from_dims,
    integers,
    numbers,
)
from tcc.frontend.onnx.registry import axes_of, axis_of, moves, one_of, rule
from tcc.relay_ir.graph import Value, as_value, broadcast_shapes
from tcc.relay_ir.ops import movement, views
from tcc.relay_ir.ops.measures import measured
from tcc.relay_ir.ops.pointwise import absolute, clamp, remainder
from tcc.relay_ir.symbolic import Dim, ceil_div, maximum, minimum, product, total, typical, weight

Ints = Value | Sequence[int]
# Exporters write "to the end" as a huge number. That no dynamic size reaches it is checked, if one could.
_ENDLESS, _UNREACHABLE = 2**31 - 1, 2**48


def sizes_of(shape: Ints) -> list[Dim]:
    sizes = dims(shape)
    with needing():
        if not all(is_at_most(0, size) for size in sizes):
            raise ValueError(f"{sizes} has a negative size")
    return sizes


@rule("Identity")
def identity(x: Any) -> Any:
    return x


@rule("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Value:
    sizes = stored(x).shape[start:end]
    return from_dims(sizes, (len(sizes),))


@rule("Size")
def size_of(x: Tensor) -> Value:
    return from_dims([stored(x).numel], ())


@moves("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    given = integers(shape)
    for axis, size in enumerate(given):
        if isinstance(size, Value):
            given[axis] = size if allowzero or axis >= x.rank else size.eq(0).where(as_value(x.shape[axis]), size)
        elif size != -1 and x.shape[axis : axis + 1] != (size,) and not is_at_most(0 if allowzero else 1, size):
            assume_equal(size, 0)
            given[axis] = x.shape[axis]
    if -1 not in given and any(isinstance(size, Value) for size in given):
        rest = as_value(x.numel) / clamp(absolute(functools.reduce(operator.mul, map(as_value, given))), 1, None)
        given = [size.eq(-1).where(rest, size) if isinstance(size, Value) else size for size in given]
    sizes = as_sizes(given)
    if -1 in sizes:
        if sizes.count(-1) > 1 or 0 in sizes:
            raise ValueError(f"the shape {sizes} is ambiguous")
        with needing():
            is_at_most(1, product(size for size in sizes if measured(size) and size not in x.shape))
        sizes[sizes.index(-1)] = _cancel(x.shape, [size for size in sizes if size != -1])
    assume_equal(x.numel, product(sizes))
    return views.reshape(x, sizes)


def _cancel(shape: Sequence[Dim], divisors: Sequence[Dim]) -> Dim:
    """The quotient of two products. Equal factors go first, since dividing polynomials may not find them."""
    above, below = list(shape), []
    for size in divisors:
        above.remove(size) if size in above else below.append(size)
    return product(above) // product(below)


@moves("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return views.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@moves("Squeeze")
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    if axes is None:
        return views.squeeze(x, [a for a, size in enumerate(x.shape) if is_at_most(size, 1) and is_at_most(1, size)])
    chosen = axes_of(numbers(axes), x.rank)
    for axis in chosen:
        x = conform(x, axis, 1)
    return views.squeeze(x, chosen)


@moves("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    added, sizes = numbers(axes), iter(x.shape)
    added = axes_of(added, rank := x.rank + len(added))
    return views.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@moves("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    if perm is not None and len(perm) != x.rank:
        raise ValueError(f"{perm} does not list every axis")
    return views.permute(x, range(x.rank)[::-1] if perm is None else axes_of(perm, x.rank))


@moves("Expand")
def expand(x: Value, shape: Value) -> Value:
    x, target = broadcastable(x, views.expand(as_value(0), sizes_of(shape)))
    return views.expand(x, broadcast_shapes(x.shape, target.shape))


@moves("Tile")
def tile(x: Value, repeats: Value) -> Value:
    if len(counts := sizes_of(repeats)) != x.rank:
        raise ValueError("it needs one count for each axis")
    return views.tile(x, counts)


@moves("Concat")
def concat(*parts: Value, axis: int) -> Value:
    axis = axis_of(axis, parts[0].rank)
    joined = [part for part in parts if part.shape[axis] != 0] or [parts[0]]
    for other in set(range(parts[0].rank)) - {axis}:
        size = min((part.shape[other] for part in joined), key=lambda size: (bool(measured(size)), weight(size)))
        joined = [conform(part, other, size) for part in joined]
    return movement.concat(joined, axis)


def pieces(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    assume_equal(total(sizes), x.shape[axis])
    return views.split(x, axis, sizes)


@moves("Split")
def split(
    x: Value, split: Ints | None = None, *, axis: int, outputs: list[bool], num_outputs: int | None = None
) -> tuple[Value, ...]:
    axis, count = axis_of(axis, x.rank), num_outputs or len(outputs)
    each = ceil_div(x.shape[axis], count)
    even = [each] * (count - 1) + [x.shape[axis] - each * (count - 1)]
    return tuple(pieces(x, axis, sizes_of(even if split is None else split)))  # type: ignore[arg-type]


def _position(at: Dim | Value, size: Dim, low: int, high: Dim, usual: int) -> Dim:
    """One end of a slice, counted from the start of the axis and held between `low` and `high`."""
    if isinstance(at, Value):
        return as_size(clamp(movement.wrap_negative(at, size), low, high) + 2, usual + 2) - 2
    if measured(at, size) and not isinstance(at, int):
        return minimum(maximum(at + size * minimum(maximum(-at, 0), 1), low), high)
    if isinstance(at, int) and not isinstance(size, int):
        if abs(at) >= _UNREACHABLE or (abs(at) >= _ENDLESS and is_at_most(size, abs(at) - 1)):
            return high if at > 0 else low
        return minimum(at, high) if at >= 0 else maximum(at + size, low)
    at = at if is_at_most(0, at) else at + size
    return (at if is_at_most(at, high) else high) if is_at_most(low, at) else minimum(low, high)


@moves("Slice")
def slice_(x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    firsts = integers(starts)
    chosen = axes_of(range(len(firsts)) if axes is None else numbers(axes), x.rank)
    strides = [1] * len(firsts) if steps is None else numbers(steps)
    for axis, start, end, step in zip(chosen, firsts, integers(ends), strides, strict=True):
        size = x.shape[axis]
        if step > 0:
            start, end = _position(start, size, 0, size, 0), _position(end, size, 0, size, typical(size))
        else:
            start, end = _position(start, size, 0, size - 1, typical(size) - 1), _position(end, size, -1, size - 1, 0)
        span = end - start if step > 0 else start - end
        if abs(step) >= _UNREACHABLE:  # it takes one element at most, and rounding up by it would overflow
            span, step = minimum(span, 1), 1
        count = maximum(ceil_div(span, abs(step)), 0)
        x = views.narrow(x, axis, start if count != 0 else 0, count, step if count not in (0, 1) else 1)
    return x


def _reflected(at: Value, size: Dim) -> Value:
    return absolute(remainder(at + (size - 1), as_value(maximum(2 * (size - 1), 1))) - (size - 1))


_BORDERS = {
    "edge": lambda at, size: clamp(at, 0, size - 1),
    "wrap": lambda at, size: remainder(at, as_value(size)),
    "reflect": _reflected,
}


def _signed(x: Dim | Value) -> Dim:
    return as_size(clamp(x, 0, None) + 2, 3) - as_size(clamp(-x, 0, None) + 2, 2) if isinstance(x, Value) else x


@moves("Pad")
def pad(x: Value, pads: Ints, value: Value | float | None = None, axes: Value | None = None, *, mode: str) -> Value:
    amounts = [*map(_signed, integers(pads))]
    chosen = list(range(x.rank)) if axes is None else axes_of(numbers(axes), x.rank)
    padding = dict(zip(chosen, zip(amounts[: len(chosen)], amounts[len(chosen) :], strict=True), strict=True))
    sizes_of([x.shape[axis] + sum(ends) for axis, ends in padding.items()])  # type: ignore[misc]
    if mode == "constant":
        fill = (views.reshape(value, ()) if value.numel != 0 else 0) if isinstance(value, Value) else value or 0
        return movement.pad(x, [padding.get(axis, (0, 0)) for axis in range(x.rank)], fill)
    x = movement.pad(x, [(minimum(a, 0), minimum(b, 0)) for a, b in (padding.get(n, (0, 0)) for n in range(x.rank))])
    for axis, ends in padding.items():
        before, after = (maximum(amount, 0) for amount in ends)
        if (before, after) != (0, 0):
            at = one_of(mode, _BORDERS)(views.iota(x.shape[axis] + before + after) - before, x.shape[axis])
            x = movement.take(x, axis, at, trusted=is_at_most(1, x.shape[axis]))
    return x


@moves("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, depth, height, width), side = x.shape, blocksize
    channels = depth // (side * side)
    inner, order = one_of(
        mode, {"DCR": ((side, side, channels), (0, 3, 4, 1, 5, 2)), "CRD": ((channels, side, side), (0, 1, 4, 2, 5, 3))}
    )
    blocks = views.reshape(conform(x, 1, channels * side * side), (batch, *inner, height, width))
    return views.reshape(views.permute(blocks, order), (batch, channels, height * side, width * side))


@moves("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, rows, columns = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    x = conform(conform(x, 2, rows * blocksize), 3, columns * blocksize)
    blocks = views.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    order = one_of(mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    return views.reshape(views.permute(blocks, order), (batch, channels * blocksize**2, rows, columns))
