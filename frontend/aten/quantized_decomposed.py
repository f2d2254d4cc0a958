"""The `quantized_decomposed` operators, in which PyTorch's export spells a quantised model."""

from typing import Any

from tcc.frontend.aten.table import Refusal, kept, widened
from tcc.relay_ir.dtypes import FLOAT32, FLOAT64, INT8, INT32, UINT8, DType
from tcc.relay_ir.graph import Cast, Constant, TensorType, Value, as_value
from tcc.relay_ir.ops.pointwise import absolute, clamp, maximum, minimum, rint
from tcc.relay_ir.ops.quantization import dequantize, saturate
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import Reshape, along, full, reshape
from tcc.relay_ir.symbolic import ceil_div


def _names(*names: str) -> list[str]:
    return [f"quantized_decomposed::{name}" for name in names]


def _single(parameter: Any, dtype: DType) -> Value:
    """An argument that is a number in one overload and a tensor of one element in another."""
    return reshape(parameter, ()).cast(dtype) if isinstance(parameter, Value) else as_value(parameter, dtype)


def _codes(steps: Value, zero: Value, low: Any, high: Any, dtype: DType) -> Value:
    if not dtype.is_integer:
        raise Refusal(f"codes of type {dtype}")
    return saturate(steps, zero, _single(low, steps.dtype), _single(high, steps.dtype)).cast(dtype)  # type: ignore[arg-type]


def _as_code(zero: Value, dtype: DType) -> Value:
    """A zero point in the type of the codes, where it is known to fit. That lets products use integer kernels."""
    source = zero
    while isinstance(source.op, Reshape) or (isinstance(source.op, Cast) and source.dtype.size > dtype.size):
        source = source.operands[0]
    known = source.op.array if isinstance(source.op, Constant) else None
    fits = known is not None and ((known >= dtype.lowest) & (known <= dtype.highest)).all()
    return zero.cast(dtype) if fits or source.dtype is dtype else zero


@widened(*_names("quantize_per_tensor"))
def quantize_per_tensor(x: Value, scale: Any, zero: Any, low: Any, high: Any, *dtype: Any, out: TensorType) -> Value:
    inverse = (1 / _single(scale, FLOAT64)).cast(x.dtype)
    return _codes(x * inverse, _single(zero, INT32), low, high, out.dtype)


@kept(*_names("dequantize_per_tensor"))
def dequantize_per_tensor(
    x: Value, scale: Any, zero: Any, *limits: Any, out: TensorType, out_dtype: Any = None
) -> Value:
    zero = _as_code(reshape(zero, ()), x.dtype) if isinstance(zero, Value) else as_value(zero, INT32)
    return dequantize(x, _single(scale, out.dtype.widened), zero)


@widened(*_names("quantize_per_channel"))
def quantize_per_channel(
    x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int, *dtype: Any, out: TensorType
) -> Value:
    scales, zeros = (along(each, axis % x.rank, x.rank) for each in (scales, zeros))
    wide = FLOAT64 if FLOAT64 in (x.dtype, scales.dtype) else FLOAT32
    return _codes(x.cast(wide) * (1 / scales).cast(wide), zeros, low, high, out.dtype)


@widened(*_names("dequantize_per_channel"))
def dequantize_per_channel(
    x: Value, scales: Value, zeros: Value | None, axis: int, *limits: Any, out: TensorType, out_dtype: Any = None
) -> Value:
    if zeros and zeros.dtype.is_float:
        raise Refusal("zero points that are not integers")
    zeros = zeros and along(_as_code(zeros, x.dtype), axis % x.rank, x.rank)
    return dequantize(x, along(scales.cast(out.dtype.widened), axis % x.rank, x.rank), zeros)


def _extremes(x: Value) -> tuple[Value, Value]:
    return minimum(fold("min", x, range(x.rank)), 0), maximum(fold("max", x, range(x.rank)), 0)


def _code_type(dtype: Any) -> DType:
    return DType(str(dtype).removeprefix("torch."))


@widened(*_names("choose_qparams"))
def choose_qparams(x: Value, low: int, high: int, eps: float, dtype: Any) -> list[Value]:
    least, most = _extremes(x)
    scale = maximum((most - least) / (high - low), eps)
    return [scale, clamp(low - rint(least / scale), low, high).cast(_code_type(dtype))]


@widened(*_names("choose_qparams_symmetric"))
def choose_qparams_symmetric(x: Value, low: int, high: int, eps: float, dtype: Any) -> list[Value]:
    least, most = _extremes(x)
    zero = as_value(128 * (_code_type(dtype) is UINT8), _code_type(dtype))
    return [maximum(maximum(-least, most) / ((high - low) / 2), eps), zero]


def _by_row(x: Value, scales: Value, zeros: Value, low: int, high: int, dtype: DType) -> Value:
    """Unlike the others, these add the zero point before they round."""
    if not dtype.is_integer:
        raise Refusal(f"codes of type {dtype}")
    wide = FLOAT64 if FLOAT64 in (x.dtype, scales.dtype) else FLOAT32
    return clamp(rint(x.cast(wide) * (1 / scales).cast(wide) + zeros.cast(wide)), low, high).cast(dtype)


def _from_rows(x: Value, scales: Value, zeros: Value | None, dtype: DType) -> Value:
    zeros = zeros and _as_code(zeros, x.dtype)
    if zeros and zeros.dtype.is_float:
        return (x.cast(dtype) - zeros.cast(dtype)) * scales.cast(dtype)
    return dequantize(x, scales.cast(dtype), zeros)


@widened(*_names("quantize_per_token"))
def quantize_per_token(x: Value, scales: Value, zeros: Value, low: int, high: int, dtype: Any) -> Value:
    return _by_row(x, scales, zeros, low, high, _code_type(dtype))


@widened(*_names("dequantize_per_token"))
def dequantize_per_token(x: Value, scales: Value, zeros: Value, *limits: Any, out: TensorType) -> Value:
    return _from_rows(x, scales, zeros, out.dtype.widened)


def _in_groups(x: Value, size: int, *parameters: Value | None) -> list[Any]:
    """As [rows, groups, size]. A row that is shorter than a group is one."""
    rows, count = x.shape[0], ceil_div(x.shape[1], size)
    return [reshape(x, (rows, count, x.shape[1] // count)), *(p and reshape(p, (rows, count, 1)) for p in parameters)]


@widened(*_names("quantize_per_channel_group"))
def quantize_per_group(
    x: Value, scales: Value, zeros: Value, low: int, high: int, dtype: Any, size: int = 128
) -> Value:
    groups, scales, zeros = _in_groups(x, size, scales, zeros)
    return reshape(_by_row(groups, scales, zeros, low, high, _code_type(dtype)), x.shape)


@widened(*_names("dequantize_per_channel_group"))
def dequantize_per_group(
    x: Value, scales: Value, zeros: Value | None, low: int, high: int, *options: Any, out: TensorType
) -> Value:
    groups, scales, zeros = _in_groups(x, options[1] if options[1:] else 128, scales, zeros)
    return reshape(_from_rows(groups, scales, zeros, out.dtype.widened), x.shape)


@widened(*_names("choose_qparams_per_token"))
def choose_per_token(x: Value, dtype: Any) -> list[Value]:
    scales = maximum(fold("max", absolute(x), [x.rank - 1]), 1e-5) / 127
    return [scales, full(scales.shape, 0, INT8)]


@widened(*_names("choose_qparams_per_token_asymmetric", "_choose_qparams_per_token_asymmetric_impl"))
def choose_asymmetric_per_token(x: Value, dtype: Any) -> list[Value]:
    least, most = minimum(fold("min", x, [x.rank - 1]), 0), maximum(fold("max", x, [x.rank - 1]), 0)
    scales = maximum((most - least) / 255, 2.0**-23)
    below, above = least / scales, most / scales
    zeros = ((below - 128) + (above + 127) > 0).where(-128 - below, 127 - above)
    return [scales, rint(clamp(zeros, -128, 127)).cast(INT8)]
