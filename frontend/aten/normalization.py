"""Normalisation layers and softmax."""

import math
from collections.abc import Sequence

import numpy as np

from tcc.frontend.assumptions import assume_equal
from tcc.frontend.aten.indexing import at_least_1d
from tcc.frontend.aten.table import aten, axis_of, widened
from tcc.relay_ir.graph import TensorType, Value
from tcc.relay_ir.ops import normalization as ops
from tcc.relay_ir.ops import reductions
from tcc.relay_ir.ops.channels import channel_moments
from tcc.relay_ir.ops.pointwise import rsqrt
from tcc.relay_ir.ops.views import along, full
from tcc.relay_ir.symbolic import Dim

Parameter = Value | None


@aten("_softmax")
def softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    return reductions.softmax(at_least_1d(x), axis_of(x, dim))


@aten("_log_softmax")
def log_softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    return reductions.log_softmax(at_least_1d(x), axis_of(x, dim))


@aten("_safe_softmax")
def safe_softmax(x: Value, dim: int, dtype: object = None) -> Value:
    hidden = reductions.fold("max", at_least_1d(x), [axis_of(x, dim)]).eq(-math.inf)
    return hidden.where(0, softmax(x, dim))


@widened("native_layer_norm")
def layer_norm(x: Value, shape: Sequence[Dim], weight: Parameter, bias: Parameter, eps: float) -> tuple[Value, ...]:
    assume_equal(x.shape[-len(shape) :], shape)
    result, centre, scale = ops.standardize(x, range(x.rank - len(shape), x.rank), eps)
    return ops.affine(result, weight, bias), centre, scale


@aten("rms_norm")
def rms_norm(x: Value, shape: Sequence[Dim], weight: Parameter = None, eps: float | None = None) -> Value:
    assume_equal(x.shape[-len(shape) :], shape)
    eps = float(np.finfo(x.dtype.numpy).eps) if eps is None else eps
    return ops.rms_norm(x, range(x.rank - len(shape), x.rank), weight, eps)


@widened("native_group_norm")
def group_norm(
    x: Value, weight: Parameter, bias: Parameter, batch: Dim, channels: Dim, pixels: Dim, groups: int, eps: float
) -> tuple[Value, ...]:
    return ops.group_norm(x, groups, weight, bias, eps)


@widened("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Value,
    weight: Parameter,
    bias: Parameter,
    centre: Value,
    variance: Value,
    momentum: float,
    eps: float,
    *,
    outs: Sequence[TensorType],
) -> tuple[Value, ...]:
    # The statistics that a backward pass reads are empty on the CPU.
    saved = (full((0,), 0, x.dtype),) * 2 if outs[1].shape == (0,) else (centre, rsqrt(variance + eps))
    return ops.batch_norm(x, weight, bias, centre, variance, eps), *saved


@widened("_native_batch_norm_legit.no_stats")
def batch_norm_of_batch(
    x: Value, weight: Parameter, bias: Parameter, training: bool, momentum: float, eps: float
) -> tuple[Value, ...]:
    result, centre, scale = ops.standardize(x, [0, *range(2, x.rank)], eps)
    result = ops.affine(result, ops.per_channel(weight, x), ops.per_channel(bias, x))
    return result, along(centre, 0, 1), along(scale, 0, 1)


@widened("_native_batch_norm_legit_functional")
def batch_norm_step(
    x: Value,
    weight: Parameter,
    bias: Parameter,
    running_mean: Value,
    running_variance: Value,
    training: bool,
    momentum: float,
    eps: float,
    *,
    outs: Sequence[TensorType],
) -> tuple[Value, ...]:
    """As the graph of a training step has it, with the new running statistics as its last results."""
    running = running_mean, running_variance
    if not training:
        return *batch_norm(x, weight, bias, *running, momentum, eps, outs=outs), *running
    (centre, squares), size = channel_moments(x), reductions.count(x, [0, *range(2, x.rank)])
    scale = rsqrt(squares / size + eps)
    seen = (along(each, 0, 1) for each in (centre, squares / (size - 1)))
    updated = [momentum * new + (1 - momentum) * old for new, old in zip(seen, running, strict=True)]
    result = ops.affine(x - centre, ops.affine(scale, ops.per_channel(weight, x), None), ops.per_channel(bias, x))
    return result, along(centre, 0, 1), along(scale, 0, 1), *updated
