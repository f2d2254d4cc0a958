"""Conversions between element types."""

from tcc.frontend.onnx.elements import Tensor, convert, format_of, numpy_type, storage, stored, tagged
from tcc.frontend.onnx.registry import rule
from tcc.relay_ir.dtypes import BOOL, UINT8
from tcc.relay_ir.graph import Bitcast


@rule("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, numpy_type(to), bool(saturate), round_mode)


@rule("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, format_of(like), bool(saturate), round_mode)


@rule("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    bits, format = stored(x), numpy_type(to)
    bits, dtype = bits.cast(UINT8) if bits.dtype is BOOL else bits, storage(format)
    return Bitcast(UINT8)(bits).ne(0) if dtype is BOOL else tagged(Bitcast(dtype)(bits), format)
