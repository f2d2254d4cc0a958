"""Quantisation, and the products of quantised tensors."""

from typing import Any

import ml_dtypes
import numpy as np

from tcc.frontend.onnx.elements import Tensor, convert, decode, dtype_of, format_of, is_integer, numpy_type
from tcc.frontend.onnx.folding import conform
from tcc.frontend.onnx.registry import axis_of, computes, rule
from tcc.frontend.onnx.rules.linear import conv, matmul
from tcc.relay_ir.dtypes import FLOAT32, FLOAT64
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import quantization as ops
from tcc.relay_ir.ops.resampling import repeat_each
from tcc.relay_ir.ops.views import along, narrow, reshape
from tcc.relay_ir.symbolic import ceil_div

computes("DynamicQuantizeLinear")(ops.dynamic_quantize)


def _spread(parameter: Tensor | None, x: Value, axis: int, block_size: int = 0) -> Any:
    """A scale or a zero point, for the whole tensor, for each slice or for each block, so that it broadcasts."""
    if parameter is None:
        return None
    value = decode(parameter)
    if value.numel == 1:
        return reshape(value, ())
    length = x.shape[axis := axis_of(axis, x.rank)]
    if not block_size:
        return along(conform(along(value, 0, 1), 0, length), axis, x.rank)
    return narrow(repeat_each(conform(value, axis, ceil_div(length, block_size)), axis, block_size), axis, 0, length)


@rule("QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
    output_dtype: int = 0,
    precision: int = 0,
) -> Tensor:
    format = format_of(zero_point) if zero_point else numpy_type(output_dtype) if output_dtype else np.dtype(np.uint8)
    dtype = dtype_of(precision) if precision else scale.dtype if isinstance(scale, Value) else FLOAT32
    dtype = dtype if dtype.is_float else FLOAT64
    step, zero = (_spread(parameter, x, axis, block_size) for parameter in (scale, zero_point))
    steps = (x.cast(dtype).widened() / step.cast(dtype).widened()).cast(dtype).widened()
    if is_integer(format):
        info = ml_dtypes.iinfo(format)
        return convert(ops.saturate(steps, zero, info.min, info.max), format)
    return convert(steps if zero is None else steps + zero.cast(steps.dtype), format, bool(saturate))


@rule("DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    codes = decode(x)
    y = ops.dequantize(codes, *(_spread(parameter, codes, axis, block_size) for parameter in (scale, zero_point)))
    return convert(y, numpy_type(output_dtype) if output_dtype else format_of(scale))


def _per_row(parameter: Tensor | None) -> Any:
    value = parameter and decode(parameter)
    return along(value, 0, 2) if value and value.rank == 1 and value.numel != 1 else per_column(value)


def per_column(parameter: Tensor | None) -> Any:
    value = parameter and decode(parameter)
    return reshape(value, ()) if value and value.numel == 1 else value


@rule("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Value:
    return matmul(ops.centred(decode(a), _per_row(a_zero)), ops.centred(decode(b), per_column(b_zero)))


@computes("ConvInteger")
def conv_integer(x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **options: Any) -> Value:
    return conv(ops.centred(x, _spread(x_zero, x, 1)), ops.centred(w, _spread(w_zero, w, 0)), **options)


def _requantize(total: Value, factor: Value, zero_point: Tensor) -> Tensor:
    # Float32 would round a large total before it is scaled.
    steps, format = total.cast(FLOAT64) * factor.cast(FLOAT64), format_of(zero_point)
    if not is_integer(format):
        return convert(steps + _per_row(zero_point).cast(FLOAT64), format)
    info = ml_dtypes.iinfo(format)
    return convert(ops.saturate(steps, _per_row(zero_point), info.min, info.max), format)


@rule("QLinearMatMul")
def qlinear_matmul(
    a: Tensor, a_scale: Value, a_zero: Tensor, b: Tensor, b_scale: Value, b_zero: Tensor, scale: Value, zero: Tensor
) -> Tensor:
    factor = _per_row(a_scale) * per_column(b_scale) / _per_row(scale)
    return _requantize(matmul_integer(a, b, a_zero, b_zero), factor, zero)


@computes("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **options: Any,
) -> Tensor:
    total = conv_integer(x, w, x_zero, w_zero, bias=bias, **options)
    return _requantize(total, reshape(x_scale, ()) * _spread(w_scale, total, 1) / reshape(scale, ()), reshape(zero, ()))
