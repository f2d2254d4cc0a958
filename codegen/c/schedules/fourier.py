"""Short Fourier transforms, one in each lane, so that no butterfly crosses lanes.

A task transposes a vector's worth of rows into scratch, takes them through Stockham's stages, and transposes them back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.transposing import transposed
from tcc.codegen.loops.ir import Buffer
from tcc.codegen.memory.access import Access
from tcc.codegen.options import Config
from tcc.relay_ir.graph import Operand, TensorType, Value
from tcc.relay_ir.ops.fourier import Fourier, turns
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.ops.movement import pad
from tcc.relay_ir.ops.views import iota, narrow, reshape
from tcc.relay_ir.symbolic import Dim, Symbol, ceil_div, minimum, product, typical
from tcc.relay_ir.terms import Term, nonnegative, scalar


@dataclass(frozen=True)
class LaneFourier(Anchor):
    """Of rows of complex numbers, given the points of the circle. A real row counts as half as many complex ones."""

    sign: int
    bins: int
    is_real: bool

    def infer(self, x: TensorType, circle: TensorType) -> TensorType:
        return TensorType(x.dtype, (x.shape[0], 2 * self.bins))

    def evaluate(self, x: np.ndarray, circle: np.ndarray) -> np.ndarray:
        signals = x.reshape(len(x), len(circle), -1)
        return Fourier(self.sign, self.bins).evaluate(signals).reshape(len(x), -1)

    def products(self, x: TensorType, circle: TensorType) -> Dim:
        return product(x.shape) * typical(x.shape[1]).bit_length()

    def fuses_operand(self, number: int) -> bool:
        return number == 0


@dataclass(frozen=True)
class Stages(Config):
    radices: tuple[int, ...]


def in_lanes(op: Fourier, x: Value) -> Value:
    *batch, length, given = x.shape
    is_real = given == 1 and length % 2 == 0 and op.bins <= typical(length) // 2 + 1
    x = x if is_real else pad(x, [(0, 2 - given)])
    rows = reshape(x, (product(batch), length * x.shape[-1]))
    y = LaneFourier(op.sign, op.bins, is_real)(rows, turns(iota(length), length, op.sign, x.dtype))
    return narrow(reshape(y, (*batch, op.bins, 2)), x.rank - 1, 0, op.parts)


class _Number(NamedTuple):
    re: Term
    im: Term

    def plus(self, other: _Number) -> _Number:
        return _Number(self.re + other.re, self.im + other.im)

    def minus(self, other: _Number) -> _Number:
        return _Number(self.re - other.re, self.im - other.im)

    def times(self, other: _Number) -> _Number:
        return _Number(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def scaled(self, factor: float) -> _Number:
        return _Number(self.re * factor, self.im * factor)

    def fork(self, other: _Number, sign: int) -> tuple[_Number, _Number]:
        """This plus and minus the other times i and the sign."""
        pair = _Number(self.re - other.im, self.im + other.re), _Number(self.re + other.im, self.im - other.re)
        return pair if sign > 0 else (pair[1], pair[0])


@dataclass(frozen=True)
class _Signals:
    """A vector for each real number, in scratch."""

    b: CpuBuilder
    buffer: Buffer
    width: int

    def read(self, at: Dim, lane: Symbol) -> _Number:
        return _Number(*(self.b.let(self.buffer[(2 * at + part) * self.width + lane]) for part in (0, 1)))

    def write(self, at: Dim, lane: Symbol, number: _Number) -> None:
        for part, term in enumerate(number):
            self.b.store(self.buffer, (2 * at + part) * self.width + lane, term)


def schedule_fourier(b: CpuBuilder, access: Access, op: LaneFourier, config: Stages) -> None:
    x, circle = access.operands()
    rows, length, width = x.shape[0], typical(x.shape[1]) // 2, b.width(x.dtype)
    source, target = (_Signals(b, b.scratch("signals", x.dtype, 2 * (length + 1) * width), width) for _ in range(2))
    for (block,) in b.tasks([ceil_div(rows, width)], 8 * length * length.bit_length()):
        _gather(source, 2 * length, lambda row, at: x[minimum(block * width + row, rows - 1), at])
        for done, radix in enumerate(config.radices):
            _stage(source, target, circle, op.sign, length, math.prod(config.radices[:done]), radix)
            source, target = target, source
        if op.is_real:
            _untangle(source, target, circle, length)
            source = target
        _scatter(source, access, 2 * op.bins, block * width, rows)


def _gather(target: _Signals, count: int, read: Callable[[Dim, Dim], Term]) -> None:
    b, width = target.b, target.width
    if count >= width:
        with b.loop(count // width, "j") as j, b.lane(width, width) as lane:
            for n, vector in enumerate(transposed(b, lane, [b.let(read(n, j * width + lane)) for n in range(width)])):
                b.store(target.buffer, (j * width + n) * width + lane, vector)
    if count % width:
        with b.loop(width) as row, b.loop(count, "j", count - count % width) as at:
            b.store(target.buffer, at * width + row, read(row, at))


def _scatter(source: _Signals, access: Access, count: int, first: Dim, rows: Dim) -> None:
    b, width = source.b, source.width
    if count >= width:
        with b.loop(count // width, "j") as j, b.lane(width, width) as lane:
            square = [b.let(source.buffer[(j * width + n) * width + lane]) for n in range(width)]
            for n, vector in enumerate(transposed(b, lane, square)):
                with b.when(nonnegative(rows - 1 - first - n)):
                    b.store(*access.finish((first + n, j * width + lane), vector))
    if count % width:
        with b.loop(minimum(width, rows - first)) as row, b.loop(count, "j", count - count % width) as at:
            b.store(*access.finish((first + row, at), b.let(source.buffer[at * width + row])))


def _stage(source: _Signals, target: _Signals, circle: Operand, sign: int, length: int, span: int, radix: int) -> None:
    """Joins transforms of `span` points into ones `radix` times as long."""
    b, groups, pitch = source.b, length // (span * radix), circle.shape[0] // (span * radix)
    with b.loop(span, "k") as k, b.loop(groups, "g") as group, b.lane(source.width, source.width) as lane:
        given = [source.read((n * groups + group) * span + k, lane) for n in range(radix)]
        turned = [x.times(_point(circle, k * n * pitch)) if k * n != 0 else x for n, x in enumerate(given)]
        for n, y in enumerate(_butterfly(turned, sign)):
            target.write((group * radix + n) * span + k, lane, y)


def _point(circle: Operand, at: Dim) -> _Number:
    return _Number(circle[at, 0], circle[at, 1])


def _butterfly(x: Sequence[_Number], sign: int) -> list[_Number]:
    """Of 2 or 4 points, or an odd number."""
    if len(x) == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if len(x) == 4:
        (even, even_gap), (odd, odd_gap) = _butterfly(x[::2], sign), _butterfly(x[1::2], sign)
        second, fourth = even_gap.fork(odd_gap, sign)
        return [even.plus(odd), second, even.minus(odd), fourth]
    steps = range(1, len(x) // 2 + 1)
    sums, gaps = [x[n].plus(x[-n]) for n in steps], [x[n].minus(x[-n]) for n in steps]
    y = [_total([x[0], *sums])] * len(x)
    for k in steps:
        angles = [2 * math.pi * n * k / len(x) for n in steps]
        along = _total([x[0], *(each.scaled(math.cos(a)) for each, a in zip(sums, angles, strict=True))])
        y[k], y[-k] = along.fork(_total([each.scaled(math.sin(a)) for each, a in zip(gaps, angles, strict=True)]), sign)
    return y


def _total(numbers: Sequence[_Number]) -> _Number:
    return _total(numbers[:-1]).plus(numbers[-1]) if len(numbers) > 1 else numbers[0]


def _untangle(source: _Signals, target: _Signals, circle: Operand, length: int) -> None:
    """A real signal's even and odd samples were the two parts. Each bin and its mirror image give theirs apart."""
    b = source.b
    with b.lane(source.width, source.width) as lane:
        z, zero = source.read(0, lane), scalar(0, circle.dtype)
        target.write(0, lane, _Number(z.re + z.im, zero))
        target.write(length, lane, _Number(z.re - z.im, zero))
    if length > 1:
        with b.loop(length // 2 + 1, "k", 1) as k, b.lane(source.width, source.width) as lane:
            z, mirror = source.read(k, lane), source.read(length - k, lane)
            even = _Number(z.re + mirror.re, z.im - mirror.im).scaled(0.5)
            odd = _Number(z.im + mirror.im, mirror.re - z.re).times(_point(circle, k).scaled(0.5))
            target.write(k, lane, even.plus(odd))
            target.write(length - k, lane, _Number(even.re - odd.re, odd.im - even.im))
