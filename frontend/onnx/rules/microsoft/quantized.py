"""The 8-bit operators that ONNX Runtime's quantiser writes. Their products take the integer kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tcc.frontend.onnx.elements import Tensor
from tcc.frontend.onnx.folding import broadcastable
from tcc.frontend.onnx.registry import MICROSOFT, RULES, computes, rule
from tcc.frontend.onnx.rules import pooling, quantization, recurrent, shapes
from tcc.frontend.onnx.rules.microsoft import normalization
from tcc.frontend.onnx.rules.microsoft.fused import plus
from tcc.frontend.onnx.rules.quantization import matmul_integer, per_column
from tcc.relay_ir.dtypes import FLOAT32, DType
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import quantization as ops
from tcc.relay_ir.ops.pointwise import floor, leaky_relu, scaled, sigmoid
from tcc.relay_ir.ops.views import move_axis, reshape, select, transpose


@rule(f"{MICROSOFT}.QuantizeLinear")
def quantize_linear(x: Value, scale: Value, zero_point: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return quantization.quantize_linear(x, scale, zero_point, axis=axis)


@rule(f"{MICROSOFT}.DequantizeLinear")
def dequantize_linear(x: Tensor, scale: Value, zero_point: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return quantization.dequantize_linear(x, scale, zero_point, axis=axis)


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return ops.dequantize(x, reshape(scale, ()), zero and reshape(zero, ()))


def _codes(x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return ops.quantize(x, reshape(scale, ()), reshape(zero or as_value(0, dtype), ()))


@rule(f"{MICROSOFT}.MatMulIntegerToFloat")
def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    # The optimiser takes both scales from the product that followed, so either may be the one for each column.
    sums, *scales = broadcastable(matmul_integer(a, b, a_zero, b_zero), per_column(a_scale), per_column(b_scale))
    return plus(sums.cast(FLOAT32) * (scales[0] * scales[1]), bias).cast(a_scale.dtype)


@computes(f"{MICROSOFT}.DynamicQuantizeMatMul")
def dynamic_matmul(a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None) -> Value:
    codes, scale, zero = ops.dynamic_quantize(a)
    return matmul_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@computes(f"{MICROSOFT}.DynamicQuantizeLSTM")
def dynamic_lstm(
    x: Value, w: Value, r: Value, *rest: Any, direction: str = "forward", input_forget: int = 0, **options: Any
) -> tuple[Value, ...]:
    *usual, w_scale, w_zero, r_scale, r_zero = rest

    def products(number: int) -> list[Callable[..., Value]]:
        pairs = ((select(part, 0, number) for part in pair) for pair in ((w_scale, w_zero), (r_scale, r_zero)))
        return [partial(dynamic_matmul, b_scale=scale, b_zero=zero) for scale, zero in pairs]

    inputs = x, transpose(w), transpose(r), *usual
    return recurrent.lstm(*inputs, direction=direction, input_forget=input_forget, products=products, **options)


@rule(f"{MICROSOFT}.QGemm")
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    sums = plus(matmul_integer(transpose(a) if transA else a, transpose(b) if transB else b, a_zero, b_zero), c)
    y = sums.cast(FLOAT32) * (scaled(per_column(a_scale), alpha) * per_column(b_scale))
    return y if scale is None else _codes(y, scale, zero, a.dtype)


@rule(f"{MICROSOFT}.QLinearAdd")
def add(*inputs: Any) -> Value:
    return _binary("add", *inputs)


@rule(f"{MICROSOFT}.QLinearMul")
def multiply(*inputs: Any) -> Value:
    return _binary("mul", *inputs)


def _binary(
    name: str,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    """ONNX Runtime adds the zero point before it rounds, which decides where a tie goes."""
    steps = Value.apply(name, *broadcastable(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))) / reshape(scale, ())
    return _codes(plus(steps, zero and reshape(zero, ()).cast(FLOAT32)), as_value(1, FLOAT32), None, a.dtype)


def _channels_first(function: Callable[..., Any]) -> Callable[..., Value]:
    def apply(x: Value, *inputs: Any, channels_last: int = 0, **options: Any) -> Value:
        if not channels_last:
            return function(x, *inputs, **options)
        return move_axis(function(move_axis(x, x.rank - 1, 1), *inputs, **options), 1, x.rank - 1)

    return apply


def _unary(name: str, function: Callable[..., Value]) -> None:
    @rule(f"{MICROSOFT}.QLinear{name}")
    def apply(x: Value, x_scale: Value, x_zero: Any, scale: Value, zero: Any = None, **options: Any) -> Value:
        return _codes(function(_real(x, x_scale, x_zero), **options), scale, zero, x.dtype)


_unary("Sigmoid", sigmoid)
_unary("LeakyRelu", lambda x, alpha=0.01: leaky_relu(x, alpha))
_unary("AveragePool", _channels_first(partial(pooling.average_pool, count_include_pad=0)))
_unary("GlobalAveragePool", _channels_first(pooling.global_average_pool))
rule(f"{MICROSOFT}.QLinearConv")(_channels_first(partial(quantization.qlinear_conv, group=1)))


@computes(f"{MICROSOFT}.NhwcMaxPool")
def max_pool(x: Value, **sliding: Any) -> Value:
    return move_axis(pooling.max_pool(move_axis(x, x.rank - 1, 1), **sliding)[0], 1, x.rank - 1)


@rule(f"{MICROSOFT}.QLinearSoftmax")
def softmax(x: Value, x_scale: Value, x_zero: Any, scale: Value, zero: Value, **options: Any) -> Value:
    """Its attribute `opset` is that of the Softmax that it stands for. A whole number of steps make up 1."""
    y = RULES["Softmax"].apply(_real(x, x_scale, x_zero), **({"axis": -1} | options))
    return _codes(y, 1 / floor(1 / scale), zero, x.dtype)


@rule(f"{MICROSOFT}.QLinearConcat")
def concat(scale: Value, zero: Value, *triples: Any, axis: int) -> Value:
    parts = (_real(*triples[start : start + 3]) for start in range(0, len(triples), 3))
    return shapes.concat(*(_codes(part, scale, zero, zero.dtype) for part in parts), axis=axis)


@rule(f"{MICROSOFT}.QLinearWhere")
def where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Any,
    b: Value,
    b_scale: Value,
    b_zero: Any,
    scale: Value,
    zero: Any,
) -> Value:
    y = Value.where(*broadcastable(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero)))
    return _codes(y, scale, zero, a.dtype)


@rule(f"{MICROSOFT}.QEmbedLayerNormalization")
def embed_layer_norm(ids: Value, segment_ids: Value | None, *rest: Any, epsilon: float = 1e-12) -> tuple[Value, ...]:
    """The three tables, the scale and the shift come as codes, then a mask, then their scales and zero points."""
    codes, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]
    parts: list[Any] = [x and _real(x, scale, zero) for x, scale, zero in zip(codes, scales, zeros, strict=True)]
    return normalization.embed_layer_norm(ids, segment_ids, *parts, mask=mask, epsilon=epsilon)[:2]  # type: ignore[misc]
