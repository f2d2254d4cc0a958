"""Normalisation layers."""

from typing import Any

from tcc.frontend.onnx.elements import dtype_of
from tcc.frontend.onnx.registry import axes_of, axis_of, computes, one_of, rule
from tcc.frontend.onnx.rules.shapes import flatten
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import normalization as ops
from tcc.relay_ir.ops.pointwise import absolute, power, sqrt
from tcc.relay_ir.ops.pooling import Window, pool
from tcc.relay_ir.ops.reductions import fold, var_mean
from tcc.relay_ir.ops.resampling import repeat_each
from tcc.relay_ir.ops.views import along, move_axis, reshape


def _like(x: Value, *parameters: Value | None) -> list[Any]:
    return [parameter and parameter.cast(x.dtype) for parameter in parameters]


@rule("BatchNormalization")
def batch_norm(
    x: Value, *inputs: Value, epsilon: float, momentum: float, training_mode: int = 0, spatial: int = 1
) -> tuple[Value, ...]:
    if not spatial:  # each position has statistics of its own, so it is as good as a channel
        rows, vectors = flatten(x, axis=1), (along(each, 0, 1) for each in inputs)
        return (reshape(batch_norm(rows, *vectors, epsilon=epsilon, momentum=momentum)[0], x.shape),)
    scale, bias, *running = _like(wide := x.widened(), *inputs)
    if not training_mode:
        return (ops.batch_norm(wide, scale, bias, running[0], running[1], epsilon).cast(x.dtype),)
    variance, centre = (along(moment, 0, 1) for moment in var_mean(wide, [0, *range(2, x.rank)]))
    updated = (old * momentum + new * (1 - momentum) for old, new in zip(running, (centre, variance), strict=True))
    y = ops.batch_norm(wide, scale, bias, centre, variance, epsilon)
    return y.cast(x.dtype), *(moment.cast(inputs[2].dtype) for moment in updated)


@rule("LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Value, ...]:
    y, *statistics = ops.standardize(x.widened(), range(axis_of(axis, x.rank), x.rank), epsilon)
    return ops.affine(y, *_like(y, scale, bias)).cast(x.dtype), *(s.cast(dtype_of(stash_type)) for s in statistics)


@rule("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    axes = range(axis_of(axis, x.rank), x.rank)
    return ops.rms_norm(x.widened(), axes, scale.cast(x.dtype.widened), epsilon).cast(scale.dtype)


@computes("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    y, _, _ = ops.standardize(x, range(2, x.rank), epsilon)
    return ops.affine(y, ops.per_channel(scale, x), ops.per_channel(bias, x))


@computes("GroupNormalization")
def group_norm(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float, stash_type: int = 1) -> Value:
    # Before opset 21 there is one scale and one bias for each group, not for each channel.
    scale, bias = (repeat_each(vector, 0, x.shape[1] // vector.numel) for vector in (scale, bias))
    return ops.group_norm(x, num_groups, scale, bias, epsilon)[0]


@computes("MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, axes: list[int], epsilon: float = 1e-9) -> Value:
    variance, centre = var_mean(x, axes_of(axes, x.rank) or range(x.rank))
    return (x - centre) / (sqrt(variance) + epsilon)


@computes("LpNormalization")
def lp_norm(x: Value, *, axis: int, p: int) -> Value:
    total = fold("add", one_of(p, {1: absolute(x), 2: x * x}), [axis_of(axis, x.rank)])
    return total.eq(0).where(0, x / (total if p == 1 else sqrt(total)))


@computes("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    squares = pool("add", move_axis(x * x, 1, x.rank - 1), [Window(x.shape[1], size, 1, (size - 1) // 2, size // 2)], 0)
    return x / power(move_axis(squares, x.rank - 1, 1) * (alpha / size) + bias, beta)
