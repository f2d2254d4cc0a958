"""Linear quantisation: a real number is `(code - zero_point) * scale`. Ties round to even."""

from __future__ import annotations

from tcc.relay_ir.dtypes import FLOAT32, INT32, UINT8, DType
from tcc.relay_ir.graph import Bitcast, Value
from tcc.relay_ir.ops.pointwise import clamp, maximum, minimum, rint
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import reshape

# Floats near this are whole numbers, so adding it rounds, and leaves the integer in the low bits with no conversion.
_ROUNDER = 1.5 * 2**23


def saturate(steps: Value, zero_point: Value | None, low: float, high: float) -> Value:
    """The code nearest to a number of steps from the zero point, as an int32."""
    code = rint(steps) if zero_point is None else rint(steps) + zero_point.cast(steps.dtype)
    return clamp(code, low, high).cast(INT32)


def quantize(x: Value, scale: Value, zero_point: Value) -> Value:
    """From float32 to the zero point's type, of at most 16 bits."""
    return _low_bits(x / scale + _ROUNDER + zero_point.cast(FLOAT32), zero_point.dtype)


def quantize_by_product(x: Value, inverse: Value, zero_point: Value) -> Value:
    """Quicker, and may round the other way near a tie."""
    return _low_bits(Value.apply("fma", x, inverse, zero_point.cast(FLOAT32) + _ROUNDER), zero_point.dtype)


def _low_bits(code: Value, dtype: DType) -> Value:
    return Bitcast(INT32)(clamp(code, _ROUNDER + dtype.lowest, _ROUNDER + dtype.highest)).cast(dtype)


def centred(code: Value, zero_point: Value | None) -> Value:
    """The steps from the zero point. Integers become int32, which is what Matmul and Conv multiply."""
    dtype = INT32 if code.dtype.is_integer else code.dtype
    return code.cast(dtype) if zero_point is None else code.cast(dtype) - zero_point.cast(dtype)


def dequantize(code: Value, scale: Value, zero_point: Value | None) -> Value:
    return centred(code, zero_point).cast(scale.dtype) * scale


def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    """The uint8 codes, scale and zero point for a range that covers the tensor and zero.

    The two extremes come from one pass over the input, and the codes from a second.
    """
    low = minimum(reshape(fold("min", x, range(x.rank)), ()), 0)
    high = maximum(reshape(fold("max", x, range(x.rank)), ()), 0)
    scale = high.eq(low).where(1, (high - low) / UINT8.highest).cast(FLOAT32)
    zero_point = saturate(-low / scale, None, UINT8.lowest, UINT8.highest).cast(UINT8)
    return quantize(x, scale, zero_point), scale, zero_point
