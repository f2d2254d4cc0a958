"""Bessel functions of orders 0 and 1, and Airy's Ai, in float64.

Each is a Chebyshev interpolant of its smooth part, fitted on first use to an integral that defines the function.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.pointwise import absolute, exp, log, primitive, sqrt
from tcc.relay_ir.ops.special import polynomial

sin, cos = primitive("sin"), primitive("cos")
Smooth = Callable[[float, np.ndarray], Any]

_DEGREE = 31


@cache
def _coefficients(function: Smooth, order: float, end: float) -> list[float]:
    fitted = np.polynomial.chebyshev.chebinterpolate(lambda t: function(order, (t + 1) * end / 2), _DEGREE)
    return np.polynomial.chebyshev.chebtrim(fitted, 1e-15 * abs(fitted).max()).tolist()


def _fitted(function: Smooth, order: float, u: Value, end: float) -> Value:
    """The function at 0 <= u <= end, by Clenshaw's recurrence."""
    first, *rest = _coefficients(function, order, end)
    t = u * (2 / end) - 1
    twice, near, far = t + t, t * 0 + rest[-1], t * 0
    for coefficient in rest[-2::-1]:
        near, far = twice * near - far + coefficient, near
    return t * near - far + first


def _hankel(order: float, z: np.ndarray) -> np.ndarray:
    """The mean of (1 + z u / 2) ** (order - 1/2) over the gamma distribution of shape order + 1/2."""
    t = (np.arange(4000) + 0.5) / 2000  # u = t ** 6 makes the integrand smooth and even for these orders
    weights = np.exp(-(t**6)) * t ** (6 * order + 2)
    return (1 + z[:, None] * t**6 / 2) ** (order - 0.5) @ weights / weights.sum()


def _amplitude(order: float, inverse: np.ndarray) -> np.ndarray:
    return _hankel(order, 1j * inverse).real


def _quadrature(order: float, inverse: np.ndarray) -> np.ndarray:
    return _hankel(order, 1j * inverse).imag


def _series(order: float, square: np.ndarray) -> np.ndarray:
    """I(x) / x ** order as a function of x². At -x² it is J(x) / x ** order."""
    terms = ((square / 4) ** k / (math.factorial(k) * math.gamma(k + order + 1)) for k in range(40))
    return sum(terms) / 2**order  # type: ignore[return-value]


def _near_j(order: float, square: np.ndarray) -> np.ndarray:
    return _series(order, -square)


def _near_y(order: float, square: np.ndarray) -> np.ndarray:
    x = np.sqrt(square)
    wave = np.sqrt(2 / (np.pi * x)) * np.exp(1j * (x - (2 * order + 1) * np.pi / 4)) * _hankel(order, 1j / x)
    return (wave.imag - 2 / np.pi * np.log(x) * x**order * _near_j(order, square)) * x**order


def _near_i(order: float, x: np.ndarray) -> np.ndarray:
    return _series(order, x * x) * np.exp(-x)


def _far_i(order: float, inverse: np.ndarray) -> np.ndarray:
    angles = (np.arange(4000) + 0.5) * np.pi / 4000
    return np.mean(np.exp(-2 * np.sin(angles / 2) ** 2 / inverse[:, None]) * np.cos(order * angles), 1) / np.sqrt(
        inverse
    )


def _near_k(order: float, square: np.ndarray) -> np.ndarray:
    x = np.sqrt(square)
    k = np.sqrt(np.pi / (2 * x)) * np.exp(-x) * _hankel(order, 1 / x)
    return (k + (-1) ** order * np.log(x) * x**order * _series(order, square)) * x**order


def _wave(order: float, x: Value, phase: float) -> Value:
    """The real part of the Hankel function with its phase delayed, for x >= 3."""
    p, q = _fitted(_amplitude, order, 1 / x, 1 / 3), _fitted(_quadrature, order, 1 / x, 1 / 3)
    c, s = math.cos(phase), math.sin(phase)
    return sqrt(2 / math.pi / x) * (cos(x) * (p * c + q * s) + sin(x) * (p * s - q * c))


def _odd(order: int, x: Value, magnitude: Value) -> Value:
    return (x < 0).where(-magnitude, magnitude) if order else magnitude


def bessel_j(order: int, x: Value) -> Value:
    size, near = absolute(x), _fitted(_near_j, order, x * x, 9)
    return (size <= 3).where(
        near * x if order else near, _odd(order, x, _wave(order, size, (2 * order + 1) * math.pi / 4))
    )


def bessel_y(order: int, x: Value) -> Value:
    smooth, j = _fitted(_near_y, order, x * x, 9), _fitted(_near_j, order, x * x, 9)
    near = (smooth / x if order else smooth) + 2 / math.pi * log(x) * (j * x if order else j)
    return x.eq(0).where(-math.inf, (x <= 3).where(near, _wave(order, x, (2 * order + 3) * math.pi / 4)))


def scaled_bessel_i(order: int, x: Value) -> Value:
    size = absolute(x)
    near, far = _fitted(_near_i, order, size, 8), _fitted(_far_i, order, 1 / size, 1 / 8) / sqrt(size)
    return (size <= 8).where(near * x if order else near, _odd(order, x, far))


def bessel_k(order: int, x: Value, scaled: bool = False) -> Value:
    smooth, i = _fitted(_near_k, order, x * x, 4), _fitted(_series, order, x * x, 4)
    near = smooth / x + log(x) * i * x if order else smooth - log(x) * i
    far = sqrt(math.pi / 2 / x) * _fitted(_hankel, order, 1 / x, 1 / 2)
    return x.eq(0).where(math.inf, (x <= 2).where(near * exp(x) if scaled else near, far if scaled else far * exp(-x)))


def airy_ai(x: Value) -> Value:
    taylor = [1 / (3 ** (2 / 3) * math.gamma(2 / 3)), -1 / (3 ** (1 / 3) * math.gamma(1 / 3)), 0.0]
    for n in range(3, 50):
        taylor.append(taylor[n - 3] / (n * (n - 1)))
    size = absolute(x)
    z = size * sqrt(size) * (2 / 3)
    decaying = exp(-z) * _fitted(_hankel, 1 / 3, 1 / z, 1 / 2) / (2 * sqrt(math.pi * sqrt(size)))
    result = (size <= 3).where(
        polynomial(x, taylor), (x > 0).where(decaying, sqrt(size / 3) * _wave(1 / 3, z, math.pi / 4))
    )
    return size.eq(math.inf).where(math.nan, result)
