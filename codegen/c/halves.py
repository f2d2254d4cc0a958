"""Conversions between float32 and the 16-bit floats, in integer arithmetic. They round to nearest, ties to even."""

from __future__ import annotations

from tcc.relay_ir.dtypes import BFLOAT16, FLOAT32, INT32, UINT16, DType
from tcc.relay_ir.terms import Term

_EXPONENT = 0x7F800000
_REBIAS = 127 - 15


def widen(half: Term) -> Term:
    bits = half.bitcast(UINT16).cast(INT32)
    if half.dtype is BFLOAT16:
        return (bits << 16).bitcast(FLOAT32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.bitcast(FLOAT32) * 2.0**_REBIAS).bitcast(INT32)
    return ((magnitude >= 0x7C00 << 13).where(magnitude | _EXPONENT, finite) | ((bits >> 15) << 31)).bitcast(FLOAT32)


def narrow(x: Term, dtype: DType) -> Term:
    bits = x.bitcast(INT32)
    if dtype is BFLOAT16:
        return x.eq(x).where(_round_off(bits, 16), 0x7FC0).cast(UINT16).bitcast(dtype)
    magnitude = bits & 0x7FFFFFFF
    normal = Term.apply("min", _round_off(magnitude - (_REBIAS << 23), 13), 0x7C00)
    # Adding 0.5 leaves a float32 whose last place is the smallest float16.
    subnormal = (magnitude.bitcast(FLOAT32) + 0.5).bitcast(INT32) - 0x3F000000
    result = x.eq(x).where((magnitude < (_REBIAS + 1) << 23).where(subnormal, normal), 0x7E00)
    return (result | ((bits >> 16) & 0x8000)).cast(UINT16).bitcast(dtype)


def _round_off(bits: Term, places: int) -> Term:
    return (bits + ((1 << places - 1) - 1) + ((bits >> places) & 1)) >> places
