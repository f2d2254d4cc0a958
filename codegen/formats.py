"""The formats that weights are stored in, one row for each. Those narrower than float32 are the `precision` options.

The 16-bit floats are converted in integer arithmetic, which any CPU has. They round to nearest, ties to even.
"""

from __future__ import annotations

from tcc.relay_ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT16, Format
from tcc.relay_ir.terms import Term

_EXPONENT = 0x7F800000
_REBIAS = 127 - 15


def _unpack_bfloat16(half: Term) -> Term:
    return (half.bitcast(UINT16).cast(INT32) << 16).bitcast(FLOAT32)


def _pack_bfloat16(x: Term) -> Term:
    return x.eq(x).where(_round_off(x.bitcast(INT32), 16), 0x7FC0).cast(UINT16).bitcast(BFLOAT16)


def _unpack_float16(half: Term) -> Term:
    bits = half.bitcast(UINT16).cast(INT32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.bitcast(FLOAT32) * 2.0**_REBIAS).bitcast(INT32)
    return ((magnitude >= 0x7C00 << 13).where(magnitude | _EXPONENT, finite) | ((bits >> 15) << 31)).bitcast(FLOAT32)


def _pack_float16(x: Term) -> Term:
    bits = x.bitcast(INT32)
    magnitude = bits & 0x7FFFFFFF
    normal = Term.apply("min", _round_off(magnitude - (_REBIAS << 23), 13), 0x7C00)
    # Adding 0.5 leaves a float32 whose last place is the smallest float16.
    subnormal = (magnitude.bitcast(FLOAT32) + 0.5).bitcast(INT32) - 0x3F000000
    result = x.eq(x).where((magnitude < (_REBIAS + 1) << 23).where(subnormal, normal), 0x7E00)
    return (result | ((bits >> 16) & 0x8000)).cast(UINT16).bitcast(FLOAT16)


def _round_off(bits: Term, places: int) -> Term:
    return (bits + ((1 << places - 1) - 1) + ((bits >> places) & 1)) >> places


def _unpack_codes(codes: Term) -> Term:
    return codes.cast(FLOAT32)


_INT8 = Format("int8", INT8, bits=8, unpack=_unpack_codes, group="channel", scale=FLOAT32)
FORMATS = {
    row.dtype: row
    for row in (
        Format("float32", FLOAT32, bits=32, unpack=lambda x: x),
        Format("bf16", BFLOAT16, bits=16, unpack=_unpack_bfloat16, pack=_pack_bfloat16),
        Format("fp16", FLOAT16, bits=16, unpack=_unpack_float16, pack=_pack_float16),
        _INT8,
        Format("int4", INT32, bits=4, unpack=_unpack_codes, group=32, scale=UINT16, otherwise=_INT8),
    )
}
PRECISIONS = {row.name: row for row in FORMATS.values() if row.bits < FORMATS[FLOAT32].bits}
