"""Reading images at coordinates that tensors give: `grid_sample`, its backward pass, and `roi_align`."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.indexing import dense_strides
from tcc.relay_ir.ops.linear import matmul
from tcc.relay_ir.ops.measures import measure
from tcc.relay_ir.ops.movement import Copy, Gather, Scatter, stack, take
from tcc.relay_ir.ops.pointwise import absolute, ceil, clamp, floor, fmod, maximum, primitive, rint
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import expand, full, iota, reshape, select, squeeze, transpose, unsqueeze
from tcc.relay_ir.symbolic import Dim, product

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


class Taps(NamedTuple):
    at: Value
    inside: Value
    weight: Value
    slope: Value
    """The weight's derivative by the grid's coordinate."""


def _folded(at: Value, size: Dim, padding: int, corners: bool) -> tuple[Value, Value]:
    """The coordinate brought inside the image as the padding says, and its derivative."""
    slope = as_value(1, at.dtype)
    if padding == REFLECTION:
        start, span = (0.0, size - 1) if corners else (-0.5, size)
        distance = absolute(at - start)
        back = fmod(floor(distance / span), 2).ne(0)
        slope = back.ne(at < start).where(-1, slope)
        at = as_value(span).eq(0).where(0, back.where(span - fmod(distance, span), fmod(distance, span)) + start)
    if padding != ZEROS:
        at, slope = (at > 0).where(clamp(at, None, size - 1), 0), ((at > 0) & (at < size - 1)).where(slope, 0)
    return at, slope


def _taps(coordinate: Value, axis: int, size: Dim, mode: int, padding: int, corners: bool) -> Taps:
    """The pixels that each coordinate reads along one axis of the image. They lie along `axis` of the result."""
    scale = as_value(size - 1 if corners else size, coordinate.dtype) / 2
    at = (coordinate + 1) * scale if corners else (coordinate + 1) * scale - 0.5
    number = iota({NEAREST: 1, LINEAR: 2, CUBIC: 4}[mode], axis, at.rank).cast(at.dtype)
    if mode == CUBIC:
        d, near = absolute(at - floor(at) + (1 - number)), number.eq(1) | number.eq(2)
        pixel = _folded(floor(at) + (number - 1), size, padding, corners)[0]
        weight = near.where((1.25 * d - 2.25) * d * d + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3)
        slope = near.where((3.75 * d - 4.5) * d, (7.5 - 2.25 * d) * d - 6) * (number < 2).where(scale, -scale)
    else:
        at, slope = _folded(at, size, padding, corners)
        pixel = floor(at) + number if mode == LINEAR else rint(at)
        weight = number.eq(0).where(pixel + 1 - at, at - floor(at)) if mode == LINEAR else number + 1
        slope = slope * scale * (2 * number - 1) if mode == LINEAR else number
    inside = (pixel >= 0) & (pixel <= size - 1)
    return Taps(inside.where(pixel, 0).cast(INT64), inside, weight, slope)


class _Reads:
    """The pixels that each point reads, in tables of [N, 1, pixels, points] that all channels share."""

    def __init__(self, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> None:
        sizes, count = x.shape[2:], x.rank - 2
        points = reshape(grid, (grid.shape[0], *[1] * count, product(grid.shape[1:-1]), count))
        self.taps = [
            _taps(select(points, count + 2, count - 1 - n), 1 + n, size, mode, padding, corners)
            for n, size in enumerate(sizes)
        ]
        at = reduce(operator.add, (each.at * step for each, step in zip(self.taps, dense_strides(sizes), strict=True)))
        self._shape = at.shape
        marked = self._table(reduce(operator.and_, (each.inside for each in self.taps)).where(at, -1))
        self.inside, self.at = marked >= 0, maximum(marked, 0)
        planes = reshape(x, (*x.shape[:2], product(sizes), 1))
        self.pixels = self.inside.where(Gather((2,), True)(planes, self.at), 0)

    def weights(self, derivative: int | None = None) -> Value:
        factors = (each.slope if n == derivative else each.weight for n, each in enumerate(self.taps))
        return self._table(reduce(operator.mul, factors))

    def _table(self, x: Value) -> Value:
        images, *taps, points = self._shape
        return reshape(Copy(tuple(range(len(self._shape))))(expand(x, self._shape)), (images, 1, product(taps), points))


def grid_sample(x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    reads = _Reads(x, grid, mode, padding, corners)
    return reshape(fold("add", reads.pixels * reads.weights(), [2]), (*x.shape[:2], *grid.shape[1:-1]))


def grid_sample_backward(
    gradient: Value, x: Value, grid: Value, mode: int, padding: int, corners: bool, wanted: Sequence[bool]
) -> tuple[Value, Value]:
    reads = _Reads(x, grid, mode, padding, corners)
    images, channels, taps, points = reads.pixels.shape
    gradient = reshape(gradient, (images, channels, 1, points))
    shares = reshape(reads.inside.where(gradient * reads.weights(), 0), (images, channels, taps * points))
    zeros = full((images, channels, product(x.shape[2:])), 0, x.dtype)
    by_image = Scatter(2, "add")(zeros, reshape(reads.at, (images, 1, taps * points)), shares)
    pull = fold("add", reads.pixels * gradient, [1])
    by_grid = stack([fold("add", pull * reads.weights(axis), [2]) for axis in reversed(range(x.rank - 2))], 4)
    return reshape(by_image, x.shape), reshape(by_grid, grid.shape)


def _bins(
    start: Value, end: Value, size: Dim, count: Dim, ratio: int, aligned: bool, repeats: bool
) -> tuple[Value, Value, Value]:
    """One axis's samples as [boxes, bins, samples]: each one's coordinate, whether it counts, and their number.

    With `repeats`, a bin that has fewer samples than the fullest takes its last one again, which no maximum notices.
    """
    width = (end - start if aligned else maximum(end - start, 1)) / count
    samples = as_value(ratio, width.dtype) if ratio > 0 else ceil(width)
    edge, gap = start + iota(count, 0, 2).cast(width.dtype) * width, width / samples
    # An adaptive grid's samples are over half a pixel apart, so only so many lie on the image.
    first = 0 if ratio > 0 else maximum(floor((-1 - edge) / gap) - 1, 0)
    most: Dim = ratio if ratio > 0 else 2 * size + 6
    if repeats and ratio <= 0:
        most = measure(clamp(reshape(fold("max", (samples > 1).where(samples, 1), range(3)), ()), 1, most), 2)
    number = iota(most).cast(width.dtype) + first
    number = clamp(number, 0, maximum(samples - 1, 0)) if repeats else number
    at = edge + (number + 0.5) * width / samples
    used = (number < samples) & (at >= -1) & (at <= size)
    return used.where(clamp(at, 0, size - 1), 0), used, samples


def roi_align(
    x: Value, boxes: Value, scale: float, height: Dim, width: Dim, ratio: int, aligned: bool, combine: str = "add"
) -> Value:
    """A box is its image, left, top, right and bottom. "max" takes the largest weighted pixel."""
    image, *corners = (reshape(select(boxes, 1, n), (boxes.shape[0], 1, 1)) for n in range(5))
    left, top, right, bottom = (corner * scale - 0.5 * aligned for corner in corners)
    image = reshape(image.cast(INT64), boxes.shape[:1])
    rows, row_used, down = _bins(top, bottom, x.shape[2], height, ratio, aligned, combine == "max")
    columns, column_used, across = _bins(left, right, x.shape[3], width, ratio, aligned, combine == "max")
    count = maximum(down * across, 1)
    if ratio <= 0 and combine == "add":
        by_row, by_column = _shares(rows, row_used, x.shape[2]), _shares(columns, column_used, x.shape[3])
        return matmul(matmul(by_row, take(x, 0, image)), transpose(by_column)) / unsqueeze(count, 3)

    def sides(at: Value, used: Value, shape: Sequence[Dim], size: Dim) -> list[tuple[Value, Value]]:
        at, used = reshape(at, shape), reshape(used, shape)
        pixels = [(floor(at), 1 - (at - floor(at))), (clamp(floor(at) + 1, None, size - 1), at - floor(at))]
        return [(pixel.cast(INT64), used.where(weight, 0)) for pixel, weight in pixels]

    source, image = reshape(x, (*x.shape, 1, 1)), reshape(image, (image.numel, 1, 1, 1, 1, 1))
    total = reduce(
        primitive(combine),
        (
            Gather((0, 2, 3))(source, image, row, column) * (row_weight * column_weight)
            for row, row_weight in sides(rows, row_used, (boxes.shape[0], 1, height, 1, rows.shape[2], 1), x.shape[2])
            for column, column_weight in sides(
                columns, column_used, (boxes.shape[0], 1, 1, width, 1, columns.shape[2]), x.shape[3]
            )
        ),
    )
    return fold(combine, total, [4, 5]) / (count if combine == "add" else 1)


def _shares(at: Value, used: Value, size: Dim) -> Value:
    """How much of each pixel each bin takes, as [boxes, 1, bins, pixels]."""
    nearness = maximum(1 - absolute(unsqueeze(at, 3) - iota(size).cast(at.dtype)), 0)
    return unsqueeze(squeeze(fold("add", unsqueeze(used, 3).where(nearness, 0), [2]), [2]), 1)
