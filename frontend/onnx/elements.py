"""ONNX's element types. Those of 8 bits or fewer that the IR lacks travel as bit patterns, one to a byte."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from tcc.relay_ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Bitcast, Value, constant
from tcc.relay_ir.ops.movement import take
from tcc.relay_ir.ops.pointwise import absolute, clamp, is_nan, maximum, minimum, rint

_NATIVE = {dtype.numpy: dtype for dtype in DType}


@dataclass(frozen=True)
class Narrow:
    """A tensor of float8, float4, int4 or the like."""

    bits: Value
    format: np.dtype


Tensor = Value | Narrow


def numpy_type(code: int) -> np.dtype:
    if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
        raise TccError(f"{code} is not an element type of ONNX.\nExport the model again.")
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def storage(format: np.dtype) -> DType:
    """The IR's type for tensors of this format."""
    if format not in _NATIVE and (format.itemsize != 1 or format.kind in "OSU"):
        kind = "strings" if format.kind in "OSU" else format.name
        raise TccError(f"tcc does not support tensors of {kind}.\nDo that part of the work outside the model.")
    return _NATIVE.get(format, UINT8)


def dtype_of(code: int) -> DType:
    if (format := numpy_type(code)) not in _NATIVE:
        raise ValueError(f"it cannot produce {format.name}")
    return _NATIVE[format]


def format_of(x: Tensor) -> np.dtype:
    return x.format if isinstance(x, Narrow) else x.dtype.numpy


def stored(x: Any) -> Any:
    return x.bits if isinstance(x, Narrow) else x


def tagged(x: Value, format: np.dtype) -> Tensor:
    return x if format in _NATIVE else Narrow(x, format)


def as_stored(x: Any) -> Any:
    """An array as a module takes it. Anything else stays as it is."""
    return x.view(storage(x.dtype).numpy) if isinstance(x, np.ndarray) else x


def from_array(array: np.ndarray) -> Tensor:
    return tagged(constant(as_stored(array)), array.dtype)


def is_integer(format: np.dtype) -> bool:
    return "int" in format.name


def decode(x: Tensor) -> Value:
    """The numbers that a tensor holds, in a type that the IR can compute with."""
    if isinstance(x, Value):
        return x.widened()
    if is_integer(x.format):
        info = ml_dtypes.iinfo(x.format)
        return ((x.bits.cast(INT32) - info.min) & (2**info.bits - 1)) + info.min
    with np.errstate(invalid="ignore"):
        table = np.arange(256, dtype=np.uint8).view(x.format).astype(np.float32)
    return take(constant(table), 0, x.bits, trusted=True)


def convert(x: Tensor, format: np.dtype, saturate: bool = True, round_mode: str = "up") -> Tensor:
    dtype = storage(format)
    if format == format_of(x):
        return x
    if format in _NATIVE:
        return (x if isinstance(x, Value) else decode(x)).cast(dtype)
    x = decode(x)
    if is_integer(format):
        info = ml_dtypes.iinfo(format)
        if x.dtype.is_float:  # the result is undefined out of range, where ONNX's reference gives zero
            x = ((x > info.min - 1) & (x < info.max + 1)).where(x, 0)
        code = x.cast(INT32) & (2**info.bits - 1)
    elif ml_dtypes.finfo(format).nmant == 0:
        code = _encode_exponent(x.cast(FLOAT32), saturate, round_mode)
    else:
        code = _encode_float(x if x.dtype is FLOAT64 else x.cast(FLOAT32), format, saturate)
    return Narrow(code.cast(UINT8), format)


def _encode_float(x: Value, format: np.dtype, saturate: bool) -> Value:
    """Rounds to nearest, with ties to even."""

    def code_of(number: float) -> int:
        return int(np.array(number, np.float32).astype(format).view(np.uint8))

    info, wide, word = ml_dtypes.finfo(format), np.finfo(x.dtype.numpy), INT64 if x.dtype is FLOAT64 else INT32
    largest, bias = float(info.max), wide.maxexp - 1
    size = is_nan(x).where(0, minimum(absolute(x), largest if saturate else 2 * largest))
    exponent = maximum((Bitcast(word)(size) >> wide.nmant) - bias, info.minexp)
    steps = rint(size * Bitcast(x.dtype)((info.nmant + bias - exponent) << wide.nmant))
    # The leading one of a normal number carries into the exponent's field, as does a mantissa that rounds up.
    code = ((exponent - info.minexp) << info.nmant) + steps.cast(word)
    code = (code > code_of(largest)).where(code_of(np.inf), code)
    negative = Bitcast(word)(x) < 0
    if code_of(-0.0) == 0:  # the pattern of -0 means NaN in these formats
        negative &= code.ne(0)
    return is_nan(x).where(code_of(np.nan), negative.where(code | 1 << (info.bits - 1), code))


def _encode_exponent(x: Value, saturate: bool, round_mode: str) -> Value:
    """To float8e8m0, which holds only the powers of two from 2^-127 to 2^127, and NaN."""
    size = absolute(x).cast(FLOAT64)  # in which the least of them is a normal number
    carry = {"up": 2**52 - 1, "nearest": 2**51, "down": 0}[round_mode]
    code = ((Bitcast(INT64)(size) + carry) >> 52) - (1023 - 127)
    held = clamp(code, 0, 254)
    return (is_nan(x) if saturate else is_nan(x) | code.ne(held) | (size < 2.0**-127)).where(255, held)
