"""Samplers. An element is a function of a key and of its own position, so no schedule or thread count changes it.

Parameters are not checked here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tcc.relay_ir.dtypes import FLOAT32, INT32, INT64, UINT32, UINT64, DType
from tcc.relay_ir.graph import Op, Operand, TensorType, Value, broadcast_shapes, require
from tcc.relay_ir.indexing import Index, Shape, flatten_index
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.symbolic import Dim, bounds, product
from tcc.relay_ir.terms import Term, reduce, scalar

_KEY_STEP = 0x9E3779B97F4A7C15  # odd, so the keys of one seed never repeat
_ATTEMPTS = 16  # of a rejection sampler; all of them fail less often than once in a billion draws
_DRAW_BITS = 10
_SMALL_RATE = 10
_MOST_EVENTS = 34  # at a small rate, more are rarer than any draw of a uniform

_log, _log1p, _exp, _sqrt, _cos, _floor, _abs = (
    partial(Term.apply, name) for name in ("log", "log1p", "exp", "sqrt", "cos", "floor", "abs")
)


@dataclass(frozen=True)
class _Source:
    """The random numbers of one element. Draws with different numbers are independent."""

    key: Term
    low: Term
    high: Term
    dtype: DType

    def words(self, draw: Term | int) -> list[Term]:
        key = self.key.cast(UINT32), (self.key >> 32).cast(UINT32)
        counter = self.low, self.high + (draw.cast(UINT32) if isinstance(draw, Term) else draw)
        return [Term.apply(f"threefry{n}", *key, *counter) for n in range(2)]

    def bits(self, draw: Term | int = 0) -> Term:
        low, high = (word.cast(UINT64) for word in self.words(draw))
        return (high << 32) | low

    def fractions(self, draw: Term | int = 0) -> list[Term]:
        """Two uniforms strictly between 0 and 1, with all the bits that are drawn kept near 0."""
        if self.dtype is FLOAT32:
            whole = [(word >> 1).cast(INT32).cast(FLOAT32) for word in self.words(draw)]
            return [Term.apply("min", (x + 0.5) * 2.0**-31, 1 - 2.0**-24) for x in whole]
        return [((self.bits(draw * 2 + n) >> 12).cast(INT64).cast(self.dtype) + 0.5) * 2.0**-52 for n in range(2)]

    def uniform(self) -> Term:
        """From 0 up to 1, in the finest even steps that the type holds."""
        if self.dtype is FLOAT32:
            return (self.words(0)[0] >> 8).cast(INT32).cast(FLOAT32) * 2.0**-24
        return (self.bits() >> 11).cast(INT64).cast(self.dtype) * 2.0**-53

    def exponential(self, draw: Term | int = 0) -> Term:
        return -_log(self.fractions(draw)[0])

    def normal(self, draw: Term | int = 0) -> Term:
        """Box and Muller's transform."""
        u, v = self.fractions(draw)
        return _sqrt(_log(u) * -2) * _cos(v * math.pi)

    def gamma(self, shape: Term) -> Term:
        """Marsaglia and Tsang, "A simple method for generating gamma variables" (2000)."""
        d = (shape < 1).where(shape + 1, shape) - 1 / 3
        c = 1 / _sqrt(d * 9)

        def attempt(n: Term) -> tuple[Term, Term]:
            x = self.normal(n * 2 + 1)
            y = c * x
            excess = y * (3 + y * (3 + y))  # (1 + y)³ − 1
            limit = x * x * 0.5 + d * (_log1p(y) * 3 - excess)
            return d * (1 + y) * (1 + y) * (1 + y), -self.exponential(n * 2 + 2) < limit

        result = _first_accepted(attempt) * (shape < 1).where(_exp(-self.exponential() / shape), 1)
        smallest = 2.0 ** (-126 if self.dtype is FLOAT32 else -1022)
        return (result > smallest).where(result, smallest)  # as in PyTorch, for NaN too

    def poisson(self, rate: Term) -> Term:
        """Hörmann, "The transformed rejection method for generating Poisson random variables" (1993)."""
        b = _sqrt(rate) * 2.53 + 0.931
        a, height = b * 0.02483 - 0.059, 1.1328 / (b - 3.4) + 1.1239

        def attempt(n: Term) -> tuple[Term, Term]:
            u, v = self.fractions(n + 1)
            edge = Term.apply("min", u, 1 - u)
            k = _floor((a * 2 / edge + b) * (u - 0.5) + 0.43 + rate)
            under = _log(v * height / (a / (edge * edge) + b)) <= _log_poisson(k, rate)
            return k, ((k >= 0) & under) | ~(rate >= _SMALL_RATE)

        return (rate < _SMALL_RATE).where(_by_inversion(self.fractions()[0], rate), _first_accepted(attempt))


def _first_accepted(attempt: Callable[[Term], tuple[Term, Term]]) -> Term:
    """`attempt` gives a proposal and its verdict. Finding the number and then proposing again carries no state."""

    def number(index: Index) -> Term:
        n = scalar(index[0], INT32)
        return attempt(n)[1].where(n, _ATTEMPTS)

    return attempt(reduce("min", [_ATTEMPTS], number))[0]


def _log_poisson(k: Term, rate: Term) -> Term:
    """The log of the mass at k. Stirling's series for (k + 1)! lets the large terms cancel before they are rounded."""
    n = k + 1
    series = (1 / 12 - (1 / 360 - (1 / 1260) / (n * n)) / (n * n)) / n
    return (n - rate) - k * _log1p((n - rate) / rate) - _log(n * math.tau) * 0.5 - series


def _by_inversion(u: Term, rate: Term) -> Term:
    """Counts the upper tails that exceed u. They are summed from the far end, so that the small ones are exact."""
    masses = [_exp(-rate)]
    for k in range(1, _MOST_EVENTS + 1):
        # Masses too small to matter are dropped before they become subnormal, which is slow.
        earlier = (masses[-1] > 1e-15).where(masses[-1], 0) if k % 4 == 0 else masses[-1]
        masses.append(earlier * (rate * (1 / k)))
    tail = count = scalar(0, rate.dtype)
    for mass in masses[:0:-1]:
        tail = tail + mass
        count = count + (u < tail).where(scalar(1, rate.dtype), 0)
    return count


@dataclass(frozen=True)
class Sample(Op):
    """Draws for an int64 key: bits (uint64), uniform, normal, exponential, gamma(shape) or poisson(rate)."""

    distribution: str
    type: TensorType

    @property
    def name(self) -> str:
        return self.distribution

    def infer(self, key: TensorType, *parameters: TensorType) -> TensorType:
        dtype, shape = self.type
        fits = all(x.dtype is dtype and broadcast_shapes(x.shape, shape) == shape for x in parameters)
        require(key == (INT64, ()) and fits and not dtype.is_half, self, key, *parameters)
        return self.type

    def element(self, index: Index, key: Operand, *parameters: Operand) -> Term:
        dtype, shape = self.type
        position = scalar(flatten_index(index, shape))
        high = scalar(0) if bounds(product(shape))[1] <= 2**32 else (position >> 32) << _DRAW_BITS
        source = _Source(key[()], position.cast(UINT32), high.cast(UINT32), dtype)
        return getattr(source, self.distribution)(*(x.broadcast(index) for x in parameters))


def next_key(key: Value) -> Value:
    return key + _KEY_STEP


def sample(distribution: str, key: Value, dtype: DType, shape: Sequence[Dim], *parameters: Value) -> Value:
    """The 16-bit floats are drawn as float32."""
    return Sample(distribution, TensorType(dtype.widened, tuple(shape)))(key, *parameters)


def integers(key: Value, shape: Shape, low: int, high: Dim) -> Value:
    """From `low` up to `high`, as int64. Taking 64 bits modulo the range favours no value by more than range / 2⁶⁴."""
    bits = sample("bits", key, UINT64, shape)
    return (bits if high - low == 2**64 else Value.apply("fmod", bits, high - low)).cast(INT64) + low


def permutation(key: Value, size: Dim) -> Value:
    return Sort(0).results(sample("bits", key, UINT64, (size,)))[1]
