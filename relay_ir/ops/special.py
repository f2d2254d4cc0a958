"""Special functions, as compositions of the primitives. All but `digamma` take float64."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tcc.relay_ir.graph import Value, constant
from tcc.relay_ir.ops.pointwise import absolute, erf, exp, expm1, floor, fmod, log, log1p, power, primitive, sqrt
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import squeeze, unsqueeze

erfc, lgamma, tan = primitive("erfc"), primitive("lgamma"), primitive("tan")

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """From the constant term up."""
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * x
    return result + coefficients[0]


def digamma(x: Value) -> Value:
    """Stirling's series at a shifted argument, and reflection below zero."""
    shift, terms = (10, 7) if x.dtype.size == 8 else (6, 3)
    y = (x < 0).where(1 - x, x)
    far = y + shift
    series = polynomial(1 / (far * far), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI[:terms], 1))])
    result = log(far) - 0.5 / far - series
    for step in reversed(range(shift)):
        result = result - 1 / (y + step if step else y)
    offset = x - primitive("rint")(x)
    return (x < 0).where(offset.eq(0).where(math.nan, result - math.pi / tan(offset * math.pi)), result)


def _zeta_of_positive(s: Value, q: Value) -> Value:
    """By the Euler-Maclaurin formula, after the first terms of the sum."""
    direct = 12
    head = fold(
        "add",
        power(unsqueeze(q, q.rank) + constant(np.arange(direct, dtype=float)), -unsqueeze(s, s.rank)),
        [max(s.rank, q.rank)],
    )
    far = q + direct
    last = power(far, -s)
    tail, factor = far / (s - 1) + 0.5, s / far
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail, factor = (
            tail + factor * (bernoulli / math.factorial(2 * k)),
            factor * (s + (2 * k - 1)) * (s + 2 * k) / (far * far),
        )
    return squeeze(head, [head.rank - 1]) + last.eq(0).where(0, last * tail)


def zeta(s: Value, q: Value) -> Value:
    """Hurwitz's zeta function. For a negative `q`, the terms with negative bases are a difference of two others."""
    fraction = q - floor(q)
    negative = (_zeta_of_positive(s, 1 - fraction) - _zeta_of_positive(s, 1 - q)) * (1 - 2 * fmod(s, 2))
    result = _zeta_of_positive(s, (q > 0).where(q, fraction)) + (q > 0).where(0, negative)
    result = (q <= 0).where(q.eq(floor(q)).where(math.inf, s.eq(floor(s)).where(result, math.nan)), result)
    return s.eq(1).where(math.inf, ((s < 1) | q.eq(math.inf)).where(math.nan, result))


def erfcx(x: Value) -> Value:
    """exp(x²) erfc(x), by its asymptotic series where erfc would underflow."""
    odd_products = [math.prod(range(1, 2 * k, 2)) for k in range(8)]
    series = polynomial(-0.5 / (x * x), odd_products) / (x * math.sqrt(math.pi))
    return (x > 20).where(series, exp(x * x) * erfc(x))


def log_ndtr(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    return (x < -1).where(log(erfcx(-t) / 2) - t * t, log1p(-erfc(t) / 2))


def _inverse_erf(y: Value, rest: Value) -> Value:
    """The z with erf(z) = y >= 0, given 1 - y too. Winitzki's approximation, refined by Halley's method."""
    gap = (y < 0.5).where(log1p(-y * y), log(rest * (1 + y)))
    middle, scaled = 2 / (math.pi * 0.147) + gap / 2, -gap / 0.147
    z = sqrt(sqrt(middle * middle + scaled) - middle)
    z = (y < 1e-3).where(y * (math.sqrt(math.pi) / 2), z)
    for _ in range(4):
        growth = exp(z * z / 2)
        step = (y < 0.5).where(erf(z) - y, rest - erfc(z)) * growth * growth * (math.sqrt(math.pi) / 2)
        z = z - step / (1 + z * step)
    return rest.eq(0).where(math.inf, z)


def erfinv(x: Value) -> Value:
    z = _inverse_erf(absolute(x), 1 - absolute(x))
    return (x < 0).where(-z, z)


def ndtri(p: Value) -> Value:
    """The quantile of the standard normal distribution."""
    rest = 2 * (p < 0.5).where(p, 1 - p)
    z = _inverse_erf(1 - rest, rest) * math.sqrt(2)
    return (p < 0.5).where(-z, z)


def _beyond_linear(t: Value) -> Value:
    """exp(t) - 1 - t."""
    return (absolute(t) < 1e-3).where(polynomial(t, [0, 0, 1 / 2, 1 / 6, 1 / 24, 1 / 120]), expm1(t) - t)


def incomplete_gamma(a: Value, x: Value, upper: bool) -> Value:
    """Regularised. The smaller tail is an integral in log(t), where the trapezoidal rule converges fast."""
    spacing = 0.15
    nodes = constant(np.exp(np.arange(-32, 4.5, spacing)))
    below = (x < a) | (x < 1)
    scale = (below & (a < 1)).where(1 / a, 1 / (absolute(a - x) + sqrt(x)))
    t = unsqueeze(scale, scale.rank) * nodes
    signed = unsqueeze(below, below.rank).where(-t, t)
    integrand = exp(unsqueeze(a - x, scale.rank) * signed - unsqueeze(x, x.rank) * _beyond_linear(signed)) * t
    integral = squeeze(fold("add", integrand, [t.rank - 1]), [t.rank - 1]) * spacing
    # For a large `a` the terms of the logarithm nearly cancel, so Stirling's series cancels them by hand.
    stirling = log(a / (2 * math.pi)) / 2 - 1 / (12 * a) - a * _beyond_linear(log1p((x - a) / a))
    tail = exp((a > 1e4).where(stirling, a * log(x) - x - lgamma(a))) * integral
    result = below.eq(upper).where(1 - tail, tail)
    none, everything = x.eq(0) | a.eq(math.inf), a.eq(0) | x.eq(math.inf)
    result = none.where(float(upper), everything.where(float(not upper), result))
    return ((a < 0) | (x < 0) | (none & everything) | (a.eq(0) & x.ne(x))).where(math.nan, result)
