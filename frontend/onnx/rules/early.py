"""Operators of early opsets that later ones dropped or reshaped, and that models of their time still hold."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tcc.frontend.onnx.folding import conform
from tcc.frontend.onnx.registry import UNOFFICIAL, computes, moves
from tcc.frontend.onnx.rules import activations, normalization, shapes
from tcc.frontend.onnx.rules.indexing import reverse_sequence
from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import pointwise as ops
from tcc.relay_ir.ops import regions
from tcc.relay_ir.ops.movement import pad, stack, take
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import along, full, iota, leading, reshape, select, squeeze, unsqueeze
from tcc.relay_ir.symbolic import Dim

moves(f"{UNOFFICIAL}.DynamicSlice")(shapes.slice_)


@computes(f"{UNOFFICIAL}.Affine")
def affine(x: Value, *, alpha: float = 1, beta: float = 0) -> Value:
    return x * alpha + beta


@computes(f"{UNOFFICIAL}.Scale")
def scaled(x: Value, *, scale: float = 1) -> Value:
    return x * scale


@computes(f"{UNOFFICIAL}.ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.tanh(x * beta) * alpha


@computes(f"{UNOFFICIAL}.ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.softplus(x * beta) * alpha


@computes(f"{UNOFFICIAL}.ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1) -> Value:
    return activations.thresholded_relu(x, alpha=alpha)


@computes(f"{UNOFFICIAL}.ImageScaler")
def image_scaler(x: Value, *, bias: Sequence[float], scale: float = 1) -> Value:
    return x * scale + along(conform(stack([as_value(each, x.dtype) for each in bias], 0), 0, x.shape[1]), 1, x.rank)


@moves(f"{UNOFFICIAL}.Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] | None = None) -> Value:
    left, top, right, bottom = shapes.sizes_of(border)
    if scale is None:
        return pad(x, [(-top, -bottom), (-left, -right)])
    return leading(pad(x, [(-top, 0), (-left, 0)]), (*x.shape[:2], *scale))


@computes(f"{UNOFFICIAL}.MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, across_channels: int = 0, normalize_variance: int = 1) -> Value:
    axes = [axis for axis in range(x.rank) if across_channels or axis != 1]
    if normalize_variance:
        return normalization.mean_variance_norm(x, axes=axes)
    return x - fold("add", x, axes) / math.prod(x.shape[axis] for axis in axes)


@computes("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float) -> Value:
    """The columns of each bin are reduced first, and then its rows. An empty bin gives zero."""

    def covered(field: int, bins: int, size: Dim) -> Value:
        """Which pixels each bin holds, as [boxes, 1, bins, pixels]."""
        ends = (along(select(rois, 1, n), 0, 4) * spatial_scale for n in (field, field + 2))
        first, last = (ops.sign(at) * ops.floor(ops.absolute(at) + 0.5) for at in ends)
        width = ops.maximum(last - first + 1, 1) / bins
        number, at = iota(bins, 0, 2).cast(x.dtype), iota(size).cast(x.dtype) - first
        return (at >= ops.floor(number * width)) & (at < ops.ceil((number + 1) * width))

    (height, width), images = pooled_shape, take(x, 0, select(rois, 1, 0).cast(INT64))
    rows, columns = unsqueeze(covered(2, height, x.shape[2]), 4), unsqueeze(covered(1, width, x.shape[3]), 2)
    strips = squeeze(fold("max", columns.where(unsqueeze(images, 3), -math.inf), [4]), [4])
    best = squeeze(fold("max", rows.where(unsqueeze(strips, 2), -math.inf), [3]), [3])
    return best.eq(-math.inf).where(0, best)


def batched_scan(
    lengths: Any, inputs: Sequence[Value], body: Callable[..., list[Any]], count: int, directions: Sequence[int]
) -> tuple[Value, ...]:
    """The Scan of opset 8, whose tensors all have a batch first. Rows beyond a length are zeros."""
    carried, (batch, steps) = len(inputs) - count, inputs[-1].shape[:2]
    lengths = conform(lengths or full((batch,), steps, INT64), 0, batch)
    inputs = [conform(x, 0, batch) for x in inputs]
    sequences = [
        reverse_sequence(x, lengths, batch_axis=0, time_axis=1) if backwards else x
        for x, backwards in zip(
            (conform(x, 1, steps) for x in inputs[carried:]), directions or [0] * count, strict=True
        )
    ]

    def one(item: Value) -> tuple[list[Value], list[Value]]:
        length, *own = (regions.at_step(x, 0, item) for x in (lengths, *inputs[:carried], *sequences))

        def advance(step: Value, *state: Value) -> tuple[list[Value], list[Value]]:
            results, live = body(*state, *(regions.at_step(x, 0, step) for x in own[carried:])), step < length
            kept = [live.where(reshape(new, old.shape), old) for new, old in zip(results, state, strict=False)]
            return kept, [live.where(row, 0) for row in results[carried:]]

        last, rows = regions.scan(steps, own[:carried], advance)
        return [], [*last, *rows]

    return tuple(regions.scan(batch, [], one)[1])
