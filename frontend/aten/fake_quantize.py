"""Fake quantisation, as models trained for quantisation have it. Each gives the values and which were in range."""

from typing import Any

from tcc.frontend.aten.table import Refusal, widened
from tcc.relay_ir.dtypes import BOOL, FLOAT32
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops.pointwise import clamp, is_nan, rint
from tcc.relay_ir.ops.views import along


@widened("fake_quantize_per_tensor_affine_cachemask")
def per_tensor(x: Value, scale: Any, zero: Any, low: int, high: int) -> tuple[Value, Value]:
    scale, zero = as_value(scale, FLOAT32).cast(FLOAT32), as_value(zero, x.dtype).cast(x.dtype)
    level = rint(x * (1 / scale).cast(x.dtype)) + zero
    held = is_nan(level).where(low, clamp(level, low, high))
    return (held - zero) * scale.cast(x.dtype), (level >= low) & (level <= high)


@widened("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def switchable(x: Value, scale: Value, zero: Value, enabled: Value, low: int, high: int) -> tuple[Value, Value]:
    result, in_range = per_tensor(x, scale, zero, low, high)
    return enabled.cast(BOOL).where(result, x), in_range | ~enabled.cast(BOOL)


@widened("fake_quantize_per_channel_affine_cachemask")
def per_channel(x: Value, scale: Value, zero: Value, axis: int, low: int, high: int) -> tuple[Value, Value]:
    if zero.dtype.is_float:
        raise Refusal("a zero point that is not an integer")
    return per_tensor(x, along(scale, axis, x.rank), along(zero, axis, x.rank), low, high)
