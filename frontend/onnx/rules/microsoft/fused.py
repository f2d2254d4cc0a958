"""Layers that ONNX Runtime's optimiser has merged into one node. They are taken apart, and fuse again by rule."""

from collections.abc import Callable, Sequence
from typing import Any

from tcc.frontend.onnx.folding import broadcastable
from tcc.frontend.onnx.registry import MICROSOFT, computes, refuse
from tcc.frontend.onnx.rules import activations, early, linear
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import pointwise as ops
from tcc.relay_ir.ops.views import move_axis, transpose

# Each takes its parameters by position.
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x: x,
    "Relu": ops.relu,
    "Tanh": ops.tanh,
    "Sigmoid": ops.sigmoid,
    "Softplus": ops.softplus,
    "Softsign": activations.softsign,
    "HardSwish": ops.hardswish,
    "Clip": ops.clamp,
    "LeakyRelu": ops.leaky_relu,
    "Elu": lambda x, alpha=1: ops.elu(x, alpha),
    "Selu": ops.elu,
    "HardSigmoid": lambda x, alpha, beta: activations.hard_sigmoid(x, alpha=alpha, beta=beta),
    "ThresholdedRelu": lambda x, alpha: activations.thresholded_relu(x, alpha=alpha),
    "ScaledTanh": lambda x, alpha, beta: early.scaled_tanh(x, alpha=alpha, beta=beta),
    "ParametricSoftplus": lambda x, alpha, beta: early.parametric_softplus(x, alpha=alpha, beta=beta),
}


def plus(x: Value, addend: Value | None) -> Value:
    return x if addend is None else Value.apply("add", *broadcastable(x, addend.widened()))


def _activated(x: Value, name: str, parameters: Sequence[float | None]) -> Value:
    refuse({f"the activation {name}": name not in _ACTIVATIONS})
    return _ACTIVATIONS[name](x, *(each for each in parameters if each is not None))


@computes(f"{MICROSOFT}.Gelu", f"{MICROSOFT}.BiasGelu")
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias))


@computes(f"{MICROSOFT}.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias), "tanh")


@computes(f"{MICROSOFT}.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * ops.sigmoid(ops.scaled(x, alpha))


@computes(f"{MICROSOFT}.FusedMatMul", f"{MICROSOFT}.TransposeMatMul", widen=False)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def turned(x: Value, last_two: int, batch: int) -> Value:
        x = move_axis(x, 0, x.rank - 2) if batch else x
        return transpose(x) if last_two and x.rank > 1 else x

    return ops.scaled(linear.matmul(turned(a, transA, transBatchA), turned(b, transB, transBatchB)), alpha)


@computes(f"{MICROSOFT}.FusedGemm", widen=False)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = linear.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(y, activation, (activation_alpha, activation_beta, activation_gamma))


@computes(f"{MICROSOFT}.FusedConv", widen=False)
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **options: Any,
) -> Value:
    return _activated(plus(linear.conv(x, w, bias, group=group, **options), residual), activation, activation_params)
