"""Activation functions."""

from tcc.frontend.aten.table import aten
from tcc.relay_ir.dtypes import Number
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import pointwise as ops

aten("relu")(ops.relu)
aten("sigmoid")(ops.sigmoid)
aten("silu")(ops.silu)
aten("gelu")(ops.gelu)
aten("elu")(ops.elu)
aten("softplus")(ops.softplus)
aten("mish")(ops.mish)
aten("hardsigmoid")(ops.hardsigmoid)
aten("hardswish")(ops.hardswish)
aten("leaky_relu", "_prelu_kernel")(ops.leaky_relu)


@aten("hardtanh")
def hardtanh(x: Value, low: Number = -1, high: Number = 1) -> Value:
    return ops.clamp(x, low, high)


@aten("threshold")
def threshold(x: Value, limit: Number, fill: Number) -> Value:
    return (x <= limit).where(fill, x)
