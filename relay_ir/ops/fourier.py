"""The discrete Fourier transform at any length, in n log n steps.

A signal is [..., samples, parts], whose last axis holds the real part and perhaps the imaginary one. A target splits a
fixed length into factors that it can transform at once. A large prime or a dynamic length becomes a convolution whose
length is a power of two (Bluestein, 1970).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tcc.relay_ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from tcc.relay_ir.graph import Op, TensorType, Value, as_value, require
from tcc.relay_ir.ops.movement import pad, stack, take
from tcc.relay_ir.ops.pointwise import fmod, minimum, primitive
from tcc.relay_ir.ops.regions import Round, loop
from tcc.relay_ir.ops.views import full, iota, narrow, reshape, select, transpose
from tcc.relay_ir.symbolic import Dim, maximum, product, typical


@dataclass(frozen=True)
class Fourier(Op):
    """The first bins of the sums of x[j] exp(2 pi i sign j k / n), with as many parts. Each target lowers it."""

    sign: int
    bins: int
    parts: int = 2

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype in (FLOAT32, FLOAT64) and isinstance(x.shape[-2], int) and x.shape[-1] in (1, 2), self, x)
        return TensorType(x.dtype, (*x.shape[:-2], self.bins, self.parts))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        z = np.ascontiguousarray(x, np.float64).view(np.complex128 if x.shape[-1] == 2 else np.float64)[..., 0]
        y = (np.fft.fft(z) if self.sign < 0 else np.fft.ifft(z, norm="forward"))[..., : self.bins]
        return np.stack([y.real, y.imag][: self.parts], -1).astype(x.dtype)


@dataclass(frozen=True)
class Lowering:
    """A target's way: `whole` takes a length up to `longest` with no larger prime factor than `largest_prime`."""

    whole: Callable[[Fourier, Value], Value]
    longest: int
    largest_prime: int

    def __call__(self, op: Fourier, x: Value) -> Value:
        *batch, _, given = x.shape
        length = typical(x.shape[-2])
        primes = prime_factors(length)
        if max(primes, default=1) <= self.largest_prime and (length <= self.longest or len(primes) == 1):
            return self.whole(op, x)
        if len(primes) == 1:
            size = 1 << (2 * length - 2).bit_length()
            return _convolved(x, op.sign, op.bins, op.parts, size, as_value(size), self._full)
        even = length ** (1 / max(2, math.ceil(math.log(length, self.longest) - 1e-9)))
        first = min((n for n in range(2, math.isqrt(length) + 1) if length % n == 0), key=lambda n: abs(n - even))
        second, rest = length // first, -(-op.bins // first)
        y = self._full(transpose(reshape(x, (*batch, first, second, given)), -3, -2), op.sign)
        y = _times(y, turns(iota(second, 0, 2) * iota(first), length, op.sign, x.dtype))
        y = transpose(self(replace(op, bins=rest), transpose(y, -3, -2)), -3, -2)
        return narrow(reshape(y, (*batch, rest * first, op.parts)), len(batch), 0, op.bins)

    def _full(self, x: Value, sign: int) -> Value:
        return self(Fourier(sign, typical(x.shape[-2])), x)


def prime_factors(number: int) -> list[int]:
    least = next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)
    return [least, *prime_factors(number // least)] if number > 1 else []


def as_product(multiply: Callable[[Value, Value], Value], op: Fourier, x: Value) -> Value:
    *batch, length, given = x.shape
    circle = turns(iota(length, 0, 2) * iota(op.bins), length, op.sign, x.dtype)
    matrix = narrow(narrow(stack([circle, _quarter(circle)], 1), 1, 0, given), 3, 0, op.parts)
    rows, matrix = reshape(x, (product(batch), length * given)), reshape(matrix, (length * given, op.bins * op.parts))
    return reshape(multiply(rows, matrix), (*batch, op.bins, op.parts))


def forward(x: Value, bins: Dim | None = None) -> Value:
    return _transform(x, -1, x.shape[-2] if bins is None else bins, 2)


def backward(x: Value, bins: Dim | None = None) -> Value:
    """Not divided by the length."""
    return _transform(x, 1, x.shape[-2] if bins is None else bins, 2)


def backward_to_real(x: Value, length: Dim) -> Value:
    """Of the first half of a spectrum, where each bin but the two ends stands for its mirror image too."""
    x = pad(x, [(0, length // 2 + 1 - x.shape[-2]), (0, 0)])
    at = iota(x.shape[-2], 0, 2)
    is_alone = at.eq(0) | (at * 2).eq(length)
    x = is_alone.where(iota(x.shape[-1]).eq(0).where(x, 0), x * 2)
    return _transform(pad(x, [(0, length - x.shape[-2]), (0, 0)]), 1, length, 1)


def _transform(x: Value, sign: int, bins: Dim, parts: int) -> Value:
    if 0 in x.shape:
        return full((*x.shape[:-2], bins, parts), 0, x.dtype)
    if isinstance(x.shape[-2], int):
        return Fourier(sign, typical(bins), parts)(x)
    return _convolved_in_loops(x, sign, bins, parts)


def turns(steps: Value, period: Dim | Value, sign: int, dtype: DType) -> Value:
    """The points of the unit circle that lie so many steps round it."""
    whole = as_value(period)
    angle = fmod(steps, whole).cast(FLOAT64) * (2 * math.pi * sign) / whole.cast(FLOAT64)
    return stack([primitive("cos")(angle), primitive("sin")(angle)], angle.rank).cast(dtype)


def _quarter(z: Value) -> Value:
    """Times i."""
    return stack([-select(z, z.rank - 1, 1), select(z, z.rank - 1, 0)], z.rank - 1)


def _times(x: Value, z: Value) -> Value:
    real = narrow(x, x.rank - 1, 0, 1) * z
    return real if x.shape[-1] == 1 else real + narrow(x, x.rank - 1, 1, 1) * _quarter(z)


def _convolved(
    x: Value, sign: int, bins: Dim, parts: int, room: Dim, size: Value, transform: Callable[[Value, int], Value]
) -> Value:
    """`transform` takes `room` samples, of which the first `size` count."""
    length, axis = x.shape[-2], x.rank - 2

    def chirp(at: Value, way: int) -> Value:
        return turns(at * at, 2 * length, way, x.dtype)

    signal = pad(_times(x, chirp(iota(length), sign)), [(0, room - length), (0, 0)])
    taps = chirp(minimum(iota(room), size - iota(room)), -sign)
    y = transform(_times(transform(signal, -1), transform(taps, -1) / size.cast(x.dtype)), 1)
    return narrow(_times(narrow(y, axis, 0, bins), chirp(iota(bins), sign)), axis + 1, 0, parts)


def _convolved_in_loops(x: Value, sign: int, bins: Dim, parts: int) -> Value:
    """Stockham's stages of radix 2, in as much room as the power of two could need."""
    length = x.shape[-2]
    (size,) = loop(as_value(length) > 1, [as_value(1)], lambda size: Round(size * 2 < 2 * length - 1, [size * 2]))
    room = 4 * maximum(length, 1)
    at = iota(room) & (size - 1)

    def transform(signal: Value, way: int) -> Value:
        axis, circle = signal.rank - 2, turns(at, size, way, x.dtype)

        def stage(y: Value, span: Value, stride: Value) -> Round:
            source = ((at >> 1) & -span) | (at & (span - 1))
            even, odd = (take(y, axis, source + offset, trusted=True) for offset in (0, size >> 1))
            turned = _times(odd, take(circle, 0, (at * stride) & (size - 1), trusted=True))
            return Round(stride > 1, [even + turned, span * 2, stride >> 1])

        return loop(size > 1, [signal, as_value(1, INT64), size >> 1], stage)[0]

    return _convolved(x, sign, bins, parts, room, size, transform)
