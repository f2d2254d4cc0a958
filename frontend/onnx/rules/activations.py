"""Activation functions."""

import math
from typing import Any

from tcc.frontend.onnx.folding import broadcastable
from tcc.frontend.onnx.registry import computes, one_of
from tcc.relay_ir.dtypes import FLOAT64, INT64
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import pointwise as ops

computes("Relu")(ops.relu)
computes("Sigmoid")(ops.sigmoid)
computes("HardSwish")(ops.hardswish)
computes("Mish")(ops.mish)
computes("Softplus")(ops.softplus)


@computes("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return ops.leaky_relu(x, alpha)


@computes("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return ops.leaky_relu(*broadcastable(x, slope))


@computes("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float) -> Value:
    return (x > alpha).where(x, 0)


@computes("Shrink")
def shrink(x: Value, *, bias: float, lambd: float) -> Any:
    """For integers. ONNX's function casts both attributes to their type, where an unsigned `-lambd` wraps."""
    if x.dtype.is_float:
        return NotImplemented
    real = x.cast(FLOAT64)

    def moved(by: float) -> Value:  # and rounded towards zero
        down = (x.cast(INT64) + math.floor(by)).cast(x.dtype)
        return down if by.is_integer() else down + (real + by < 0).cast(x.dtype)

    return (real < -lambd).where(moved(bias), (real > lambd).where(moved(-bias), 0))


@computes("Elu", "Selu")
def elu(x: Value, *, alpha: float, gamma: float = 1) -> Value:
    return ops.elu(x, alpha, gamma)


@computes("Celu")
def celu(x: Value, *, alpha: float) -> Value:
    return ops.elu(x, alpha, 1, 1 / alpha)


@computes("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.clamp(x * alpha + beta, 0, 1)


@computes("Gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    return ops.gelu(x, one_of(approximate, {"none": "none", "tanh": "tanh"}))


@computes("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + ops.absolute(x))
