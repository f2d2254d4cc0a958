"""The transforms of the weights, of a patch of input and of its products, and the order of the stored weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.tiles import Tile
from tcc.codegen.loops.ir import Address, Buffer
from tcc.relay_ir.dtypes import FLOAT32
from tcc.relay_ir.terms import Term

# These points give a fifth of the squared rounding error of the usual 1 and 2, and their powers are exact in float32.
_A, _B = 0.625, 1.5
POINTS = {2: (0, 1, -1), 4: (0, _A, -_A, _B, -_B)}

_INNER_TAPS = (1, 3, 4, 5, 7)


def weight_transform(size: int) -> np.ndarray:
    """From a kernel's nine taps to its slots: one for each position of a patch, and then taps as they are.

    The positions at the corners hold the corner taps unchanged, so five more slots keep the whole kernel exactly.
    """
    points = np.array(POINTS[size], float)
    middle = [p ** np.arange(3) / np.prod(p - points[points != p]) for p in points[1:]]
    one_axis = np.array([(1, 0, 0), *middle, (0, 0, 1)])
    return np.concatenate([np.kron(one_axis, one_axis), np.eye(9)[list(_INNER_TAPS)]])


def tap_slots(size: int) -> list[int]:
    """The slot in which each tap is kept."""
    side = size + 2
    corners = {0: 0, 2: side - 1, 6: side * (side - 1), 8: side * side - 1}
    return [corners[tap] if tap in corners else side * side + _INNER_TAPS.index(tap) for tap in range(9)]


def _fma(factor: float, x: Term, addend: Term) -> Term:
    return Term.apply("fma", x, factor, addend)


def transform_input(d: Sequence[Term]) -> list[Term]:
    if len(d) == 4:
        return [d[0] - d[2], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    ends = [_fma((_A * _B) ** 2, d[n], _fma(-(_A**2) - _B**2, d[n + 2], d[n + 4])) for n in (0, 1)]
    middle = [
        _fma(sign * point, _fma(-(other**2), d[1], d[3]), _fma(-(other**2), d[2], d[4]))
        for point, other in ((_A, _B), (_B, _A))
        for sign in (1, -1)
    ]
    return [ends[0], *middle, ends[1]]


def transform_output(m: Sequence[Term]) -> list[Term]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        _fma((_A * _B) ** -2, m[0], even[0]) + even[1],
        _fma(_A, odd[0], odd[1] * _B),
        _fma(_A**2, even[0], even[1] * _B**2),
        _fma(_A**3, odd[0], _fma(_B**3, odd[1], m[5])),
    ]


def transform_rows(kernel: CpuBuilder, size: int, lanes: int, pixels: Address, channels: int) -> None:
    """The input's second step, in place in [side, side, channels]. Kernels share its code."""
    side, patch = size + 2, Buffer("patch", FLOAT32, True)

    def define(b: CpuBuilder) -> list[Buffer]:
        with b.loop(side, "row") as i:
            for c in b.vectors(channels, lanes):
                row = [b.let(patch[(i * side + j) * channels + c]) for j in range(side)]
                for n, value in enumerate(transform_input(row)):
                    b.store(patch, (i * side + n) * channels + c, value)
        return [patch]

    kernel.call(kernel.helper(f"transform_rows_{size}x{size}x{channels}", define), pixels)


def transform_columns(kernel: CpuBuilder, size: int, tile: Tile, sums: Address) -> None:
    """The output's first step, in place in [side, side, tile.columns]. Kernels share its code."""
    side, patch = size + 2, Buffer("patch", FLOAT32, True)

    def define(b: CpuBuilder) -> list[Buffer]:
        for c in b.vectors(side * tile.columns, tile.lanes):
            column = [b.let(patch[i * side * tile.columns + c]) for i in range(side)]
            for n, value in enumerate(transform_output(column)):
                b.store(patch, n * side * tile.columns + c, value)
        return [patch]

    kernel.call(kernel.helper(f"transform_columns_{size}x{size}x{tile.columns}", define), sums)
