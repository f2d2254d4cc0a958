"""Special functions. They are computed in float64, whatever their operands are."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tcc.frontend.aten.checks import check
from tcc.frontend.aten.table import aten
from tcc.relay_ir.dtypes import FLOAT64, INT32, INT64, Number
from tcc.relay_ir.graph import Bitcast, Value, as_value, broadcast_shapes
from tcc.relay_ir.ops import bessel, special
from tcc.relay_ir.ops.bessel import sin
from tcc.relay_ir.ops.pointwise import absolute, exp, fmod, is_nan, primitive, trunc
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.regions import Round, loop
from tcc.relay_ir.ops.views import expand, full, reshape

_MOST_DEGREES = 2**20  # each is a round of a loop


def _in_float64(name: str, function: Callable[..., Value]) -> None:
    aten(name)(lambda *args: function(*(x.cast(FLOAT64) if isinstance(x, Value) else x for x in args)))


def polygamma(n: int, x: Value) -> Value:
    if n == 0:
        return special.digamma(x)
    result = special.zeta(as_value(n + 1, FLOAT64), x) * ((-1) ** (n + 1) * math.gamma(n + 1))
    return x.eq(math.inf).where(0, x.eq(-math.inf).where(math.nan, result)) if n == 1 else result


def bessel_i(order: int, x: Value) -> Value:
    """The exponential is in the operand's own type, so that it overflows where eager's does."""
    return bessel.scaled_bessel_i(order, x.cast(FLOAT64)).cast(x.dtype) * exp(absolute(x))


aten("digamma")(special.digamma)
_in_float64("polygamma", polygamma)
_in_float64("special_zeta", special.zeta)
_in_float64("erfinv", special.erfinv)
_in_float64("special_erfcx", special.erfcx)
_in_float64("special_ndtri", special.ndtri)
_in_float64("special_log_ndtr", special.log_ndtr)
_in_float64("igamma", partial(special.incomplete_gamma, upper=False))
_in_float64("igammac", partial(special.incomplete_gamma, upper=True))
_in_float64("special_airy_ai", bessel.airy_ai)
_in_float64("special_spherical_bessel_j0", lambda x: absolute(x).eq(math.inf).where(0, x.eq(0).where(1, sin(x) / x)))
for _order, _name in enumerate(("i0", "special_i1")):
    _in_float64(f"special_bessel_j{_order}", partial(bessel.bessel_j, _order))
    _in_float64(f"special_bessel_y{_order}", partial(bessel.bessel_y, _order))
    aten(f"special_modified_bessel_i{_order}", _name)(partial(bessel_i, _order))
    _in_float64(f"special_i{_order}e", partial(bessel.scaled_bessel_i, _order))
    _in_float64(f"special_modified_bessel_k{_order}", partial(bessel.bessel_k, _order))
    _in_float64(f"special_scaled_modified_bessel_k{_order}", partial(bessel.bessel_k, _order, scaled=True))


def chebyshev(kind: str, shifted: bool, x: Value | Number, degree: Value | Number) -> Value:
    """In closed form: each kind is a ratio of sines and cosines inside [-1, 1], and of hyperbolic ones outside."""
    x, n = as_value(2 * x - 1 if shifted else x, FLOAT64), trunc(as_value(degree, FLOAT64))

    def at_size(kind: str) -> Value:
        size, values = absolute(x), []
        for angle, odd, even in (("acos", "sin", "cos"), ("acosh", "sinh", "cosh")):
            theta, function = primitive(angle)(size), primitive(even if kind in "tv" else odd)
            offset = {"t": 0, "u": 1, "v": 0.5, "w": 0.5}[kind]
            values.append(function((n + offset) * theta) / function(offset * theta))
        return size.eq(1).where({"u": n + 1, "w": 2 * n + 1}.get(kind, 1), (size < 1).where(*values))

    mirrored = at_size({"v": "w", "w": "v"}.get(kind, kind)) * (1 - 2 * fmod(n, 2))
    return (n < 0).where(0, n.eq(0).where(1, (x < 0).where(mirrored, at_size(kind))))


for _kind in "tuvw":
    _in_float64(f"special_chebyshev_polynomial_{_kind}", partial(chebyshev, _kind, False))
    _in_float64(f"special_shifted_chebyshev_polynomial_{_kind}", partial(chebyshev, _kind, True))


def by_recurrence(step: Callable[..., Value], x: Value, degree: Value | Number) -> Value:
    degree = as_value(degree, x.dtype)
    shape, count = broadcast_shapes(x.shape, degree.shape), trunc(degree)

    def advance(k: Value, before: Value, current: Value) -> Round:
        return Round(k + 1 < most, [k + 1, current, (k < count).where(step(k, x, current, before), current)])

    most = reshape(fold("max", (count < _MOST_DEGREES).where(count, 0), range(count.rank)), ())
    check(~(count >= _MOST_DEGREES), f"tcc computes polynomials of degrees below {_MOST_DEGREES}.")
    start = [as_value(0, x.dtype), full(shape, 0, x.dtype), expand((count >= 0).cast(x.dtype), shape)]
    return loop(most > 0, start, advance)[2]


_RECURRENCES: dict[str, Any] = {
    "hermite_polynomial_h": lambda k, x, p, q: 2 * x * p - 2 * k * q,
    "hermite_polynomial_he": lambda k, x, p, q: x * p - k * q,
    "laguerre_polynomial_l": lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
    "legendre_polynomial_p": lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
}
for _name, _step in _RECURRENCES.items():
    aten(f"special_{_name}")(partial(by_recurrence, _step))


@aten("angle")
def angle(x: Value) -> Value:
    return is_nan(x).where(x, (x < 0).where(math.pi, as_value(0, x.dtype)))


@aten("frexp")
def frexp(x: Value) -> tuple[Value, Value]:
    x = x.cast(FLOAT64)
    tiny = absolute(x) < 2.0**-1000  # scaled out of the subnormal range
    bits = Bitcast(INT64)(tiny.where(x * 2.0**100, x))
    exponent = ((bits >> 52) & 0x7FF) - tiny.where(1122, as_value(1022))
    mantissa = Bitcast(FLOAT64)((bits & ~(0x7FF << 52)) | (1022 << 52))
    regular = x.ne(0) & (absolute(x) < math.inf)
    return regular.where(mantissa, x), regular.where(exponent, 0).cast(INT32)
