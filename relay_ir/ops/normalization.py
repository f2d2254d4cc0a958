"""Normalisation layers. Channels are on axis 1."""

from __future__ import annotations

from collections.abc import Sequence

from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.pointwise import rsqrt
from tcc.relay_ir.ops.reductions import mean, var_mean
from tcc.relay_ir.ops.views import along, reshape


def affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def per_channel(vector: Value | None, x: Value) -> Value | None:
    return None if vector is None else along(vector, 1, x.rank)


def standardize(x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """The standardised tensor, the mean, and the reciprocal of the standard deviation."""
    variance, centre = var_mean(x, axes)
    scale = rsqrt(variance + eps)
    return (x - centre) * scale, centre, scale


def batch_norm(x: Value, weight: Value | None, bias: Value | None, centre: Value, variance: Value, eps: float) -> Value:
    """With given statistics: one scale and one shift, which fold into a preceding layer's weights."""
    scale = affine(rsqrt(variance + eps), weight, None)
    return affine(x, per_channel(scale, x), per_channel(affine(-centre, scale, bias), x))


def group_norm(x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float) -> tuple[Value, ...]:
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    result, centre, scale = standardize(grouped, range(2, grouped.rank), eps)
    return affine(reshape(result, x.shape), per_channel(weight, x), per_channel(bias, x)), centre, scale


def rms_norm(x: Value, axes: Sequence[int], weight: Value | None, eps: float) -> Value:
    return affine(x * rsqrt(mean(x * x, axes) + eps), weight, None)
