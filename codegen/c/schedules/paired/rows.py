"""Scales a strip of rows to the size of the weights, and finds the strips that pairing would get wrong.

Pairing turns an infinity into NaN, and can overflow or underflow where the result does not. Each shows in a row's
energy, the sum of its squares. It also leaves in each result a rounding error in proportion to that energy, whatever
weights it meets. So the energy must be spread over many numbers, and not lie in a few outliers. Nor may the excess
be far larger than the results, from which it is taken away.

A strip is a head and then [depth / lanes, rows, lanes]. The head has each row's excess, what undoes its scale, and
whether the strip is sound. One that is not holds its rows as they were.
"""

from __future__ import annotations

from collections.abc import Iterator

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.tiles import Tile
from tcc.codegen.loops.ir import Address, Buffer
from tcc.relay_ir.dtypes import BOOL, FLOAT32, INT32, INT64
from tcc.relay_ir.symbolic import Dim, Symbol, minimum, substitute
from tcc.relay_ir.terms import Term, scalar

HEAD, EXCESS, UNSCALE, IS_SOUND = 16, 0, 7, 14  # floats, and where its parts start, with room for seven rows

MOST_EXCESS = 4
"""In the usual size of a result. By chance it is about a half, but numbers in step with the signs make it grow."""

_AHEAD = 2  # rows, by which prefetching leads
_ENERGIES = 2.0**-70, 2.0**80
# Of a row's numbers, so many in effect must reach half of its root mean square: a share of them, and a few more.
_CLIP, _LEAST_SHARE, _LEAST_COUNT = 2.0**-2, 8, 4


def third_of(depth: Dim, lanes: int) -> Dim:
    """How many steps are paired with as many others."""
    return depth // (3 * lanes) * lanes


def strip_floats(tile: Tile, depth: int) -> int:
    return HEAD + -(-depth // tile.lanes) * tile.lanes * tile.rows


def place(tile: Tile, row: Dim, k: Dim) -> Dim:
    return HEAD + (k // tile.lanes * tile.rows + row) * tile.lanes + k % tile.lanes


def scale_strip(
    b: CpuBuilder, tile: Tile, table: Address, count: Dim, depth: int, exponent: int, strip: Address
) -> None:
    """`table` points at `count` rows. The last is repeated to fill the strip, so that one height serves all."""
    name = b.helper(f"scale_{tile.rows}_rows", lambda b: _define(b, tile))
    b.call(name, table, count, depth, exponent, strip)


def _define(b: CpuBuilder, tile: Tile) -> list[Buffer | Symbol]:
    table, strip, lanes = Buffer("rows", INT64, False), Buffer("strip", FLOAT32, True), tile.lanes
    count, depth, exponent = Symbol("count", 1, None, 0), Symbol("depth", 1, None, 0), Symbol("exponent", -99, 99, 0)
    third, steps = third_of(depth, lanes), scalar(depth).cast(FLOAT32)
    is_sound = b.variable(scalar(True, BOOL), prefix="sound")

    def each_row() -> Iterator[tuple[Dim, Buffer]]:
        with b.loop(tile.rows, "r") as r:
            yield r, b.pointer("row", FLOAT32, table[minimum(r, count - 1)])

    def lane_of(k: Dim) -> Symbol:
        lane = b.lane_of(k)
        assert lane
        return lane

    def add(total: Term, own: Symbol, k: Dim, term: Term) -> None:
        total = substitute(total, {own: lane_of(k)})
        b.assign(total, total + term)

    for r, row in each_row():
        with b.lane(lanes, lanes) as own:
            excess, *energies = (b.variable(scalar(0, FLOAT32), own) for _ in range(4))
            with b.loop(third, "k", step=lanes) as k:
                x = [row[n * third + k + own] for n in range(3)]
                for total, first, second in zip([excess, *energies], [x[0], *x], [x[1], *x], strict=True):
                    b.assign(total, Term.apply("fma", first, second, total))
            for k in b.vectors(depth - 3 * third, lanes):
                add(energies[0], own, k, row[3 * third + k] * row[3 * third + k])
            energy = b.across_lanes("add", b.let(energies[0] + energies[1] + energies[2]), own)
            turned = b.shuffle(own, excess, -excess, [n + n % 2 * lanes for n in range(lanes)])
            mean = b.let(energy * (1 / steps))
            shift = b.let(scalar(exponent).cast(INT32) - (((mean.bitcast(INT32) >> 23) - 126) >> 1))
            scale, clip = b.let(_two_to(shift)), b.let(mean * _CLIP)
            whole = b.across_lanes("add", turned, own)
            b.store(strip, EXCESS + r, whole * scale * scale)
            b.store(strip, UNSCALE + r, _two_to(-shift))
            later = b.pointer(
                "later", FLOAT32, table[0] + (table[minimum(1, count - 1)] - table[0]) * scalar(r + _AHEAD)
            )
            clipped = b.variable(scalar(0, FLOAT32), own)
            for k in b.vectors(depth, lanes):
                b.call("__builtin_prefetch", Address(later, substitute(k, {lane_of(k): 0})))
                b.store(strip, place(tile, r, k), row[k] * scale, all_lanes=True)
                add(clipped, own, k, Term.apply("min", row[k] * row[k], clip))
            is_spread = b.across_lanes("add", b.let(clipped), own) >= clip * (steps / _LEAST_SHARE + _LEAST_COUNT)
            is_small = Term.apply("abs", whole) <= Term.apply("sqrt", steps) * MOST_EXCESS * mean
            b.assign(is_sound, is_sound & is_spread & is_small & (energy > _ENERGIES[0]) & (energy < _ENERGIES[1]))
    b.store(strip, IS_SOUND, is_sound.cast(FLOAT32))
    with b.when(~is_sound):
        for r, row in each_row():
            b.store(strip, UNSCALE + r, scalar(1, FLOAT32))
            for k in b.vectors(depth, lanes):
                b.store(strip, place(tile, r, k), row[k], all_lanes=True)
    return [table, count, depth, exponent, strip]


def _two_to(exponent: Term) -> Term:
    return ((exponent + 127) << 23).bitcast(FLOAT32)
