"""Reading images at coordinates that tensors give: `grid_sample`, its backward pass, and `roi_align`."""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product as combinations
from typing import NamedTuple

from tcc.frontend.aten.table import aten
from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.indexing import dense_strides
from tcc.relay_ir.ops.linear import matmul
from tcc.relay_ir.ops.movement import Gather, Scatter, stack, take
from tcc.relay_ir.ops.pointwise import absolute, ceil, clamp, floor, fmod, maximum, rint
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.resampling import cubic_taps
from tcc.relay_ir.ops.views import full, iota, reshape, select, squeeze, transpose, unsqueeze
from tcc.relay_ir.symbolic import Dim, product

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class Tap(NamedTuple):
    """One of the pixels that a coordinate reads along an axis."""

    at: Value
    inside: Value
    weight: Value
    slope: Value
    """The weight's derivative by the grid's coordinate."""


def _folded(at: Value, size: Dim, padding: int, corners: bool) -> tuple[Value, Value]:
    """The coordinate brought inside the image as the padding says, and its derivative."""
    slope = as_value(1, at.dtype)
    if padding == _REFLECTION:
        start, span = (0.0, size - 1) if corners else (-0.5, size)
        distance = absolute(at - start)
        back = fmod(floor(distance / span), 2).ne(0)
        slope = back.ne(at < start).where(-1, slope)
        at = as_value(span).eq(0).where(0, back.where(span - fmod(distance, span), fmod(distance, span)) + start)
    if padding != _ZEROS:
        at, slope = (at > 0).where(clamp(at, None, size - 1), 0), ((at > 0) & (at < size - 1)).where(slope, 0)
    return at, slope


def _taps(coordinate: Value, size: Dim, mode: int, padding: int, corners: bool) -> list[Tap]:
    scale = as_value(size - 1 if corners else size, coordinate.dtype) / 2
    at = (coordinate + 1) * scale if corners else (coordinate + 1) * scale - 0.5
    if mode == _CUBIC:
        t = at - floor(at)
        near = [(3.75 * d - 4.5) * d for d in (t, 1 - t)]
        far = [(-2.25 * d + 7.5) * d - 6 for d in (t + 1, 2 - t)]
        pixels = zip(cubic_taps(at), (far[0], near[0], -near[1], -far[1]), strict=True)
        found = [(_folded(p, size, padding, corners)[0], weight, slope * scale) for (p, weight), slope in pixels]
    else:
        at, slope = _folded(at, size, padding, corners)
        left = floor(at)
        found = [(left, left + 1 - at, -slope * scale), (left + 1, at - left, slope * scale)]
        found = found if mode == _LINEAR else [(rint(at), as_value(1, at.dtype), as_value(0, at.dtype))]
    inside = [(p >= 0) & (p <= size - 1) for p, _, _ in found]
    return [Tap(ok.where(p, 0).cast(INT64), ok, *rest) for ok, (p, *rest) in zip(inside, found, strict=True)]


def _corners(x: Value, grid: Value, *options: int) -> Iterator[tuple[Value, Value, Sequence[Tap]]]:
    """For each pixel that a point reads: its flat position as [N, 1, points], whether it exists, and its taps."""
    sizes = x.shape[2:]
    points = reshape(grid, (grid.shape[0], 1, product(grid.shape[1:-1]), len(sizes)))
    axes = [_taps(select(points, 3, len(sizes) - 1 - n), size, *options) for n, size in enumerate(sizes)]  # type: ignore[arg-type]
    for taps in combinations(*axes):
        at = reduce(operator.add, (tap.at * stride for tap, stride in zip(taps, dense_strides(sizes), strict=True)))
        yield at, reduce(operator.and_, (tap.inside for tap in taps)), taps


def _weight(taps: Sequence[Tap], derivative: int | None = None) -> Value:
    return reduce(operator.mul, (tap.slope if n == derivative else tap.weight for n, tap in enumerate(taps)))


def _planes(x: Value) -> Value:
    return reshape(x, (*x.shape[:2], product(x.shape[2:])))


@aten("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    parts = (
        inside.where(Gather((2,), True)(_planes(x), at), 0) * _weight(taps)
        for at, inside, taps in _corners(x, grid, mode, padding, corners)
    )
    return reshape(reduce(operator.add, parts), (*x.shape[:2], *grid.shape[1:-1]))


@aten("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    gradient: Value, x: Value, grid: Value, mode: int, padding: int, corners: bool, wanted: Sequence[bool]
) -> tuple[Value | None, Value]:
    gradient, by_image = _planes(gradient), full(_planes(x).shape, 0, x.dtype)
    by_axis = [as_value(0, x.dtype)] * (x.rank - 2)
    for at, inside, taps in _corners(x, grid, mode, padding, corners):
        by_image = Scatter(2, "add")(by_image, at, inside.where(gradient * _weight(taps), 0))
        pull = inside.where(Gather((2,), True)(_planes(x), at), 0) * gradient
        by_axis = [total + pull * _weight(taps, axis) for axis, total in enumerate(by_axis)]
    by_grid = stack([fold("add", total, [1]) for total in by_axis[::-1]], 3)
    return reshape(by_image, x.shape) if wanted[0] else None, reshape(by_grid, grid.shape)


def _bins(start: Value, end: Value, size: Dim, count: Dim, ratio: int, aligned: bool) -> tuple[Value, Value, Value]:
    """One axis's samples as [boxes, bins, samples]: each one's coordinate, whether it counts, and their number."""
    width = (end - start if aligned else maximum(end - start, 1)) / count
    samples = as_value(ratio, width.dtype) if ratio > 0 else ceil(width)
    edge, gap = start + iota(count, 0, 2).cast(width.dtype) * width, width / samples
    # An adaptive grid's samples are over half a pixel apart, so only so many lie on the image.
    first = 0 if ratio > 0 else maximum(floor((-1 - edge) / gap) - 1, 0)
    number = iota(ratio if ratio > 0 else 2 * size + 6).cast(width.dtype) + first
    at = edge + (number + 0.5) * width / samples
    used = (number < samples) & (at >= -1) & (at <= size)
    return used.where(clamp(at, 0, size - 1), 0), used, samples


@aten("torchvision::roi_align")
def roi_align(x: Value, boxes: Value, scale: float, height: Dim, width: Dim, ratio: int, aligned: bool) -> Value:
    image, *corners = (reshape(select(boxes, 1, n), (boxes.shape[0], 1, 1)) for n in range(5))
    left, top, right, bottom = (corner * scale - 0.5 * aligned for corner in corners)
    image = reshape(image.cast(INT64), boxes.shape[:1])
    rows, row_used, down = _bins(top, bottom, x.shape[2], height, ratio, aligned)
    columns, column_used, across = _bins(left, right, x.shape[3], width, ratio, aligned)
    count = maximum(down * across, 1)
    if ratio <= 0:
        by_row, by_column = _shares(rows, row_used, x.shape[2]), _shares(columns, column_used, x.shape[3])
        return matmul(matmul(by_row, take(x, 0, image)), transpose(by_column)) / unsqueeze(count, 3)

    def sides(at: Value, used: Value, shape: Sequence[Dim], size: Dim) -> list[tuple[Value, Value]]:
        at, used = reshape(at, shape), reshape(used, shape)
        pixels = [(floor(at), 1 - (at - floor(at))), (clamp(floor(at) + 1, None, size - 1), at - floor(at))]
        return [(pixel.cast(INT64), used.where(weight, 0)) for pixel, weight in pixels]

    source, image = reshape(x, (*x.shape, 1, 1)), reshape(image, (image.numel, 1, 1, 1, 1, 1))
    total = reduce(
        operator.add,
        (
            Gather((0, 2, 3))(source, image, row, column) * (row_weight * column_weight)
            for row, row_weight in sides(rows, row_used, (boxes.shape[0], 1, height, 1, ratio, 1), x.shape[2])
            for column, column_weight in sides(
                columns, column_used, (boxes.shape[0], 1, 1, width, 1, ratio), x.shape[3]
            )
        ),
    )
    return fold("add", total, [4, 5]) / count


def _shares(at: Value, used: Value, size: Dim) -> Value:
    """How much of each pixel each bin takes, as [boxes, 1, bins, pixels]."""
    nearness = maximum(1 - absolute(unsqueeze(at, 3) - iota(size).cast(at.dtype)), 0)
    return unsqueeze(squeeze(fold("add", unsqueeze(used, 3).where(nearness, 0), [2]), [2]), 1)
