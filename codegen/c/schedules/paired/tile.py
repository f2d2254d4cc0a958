"""The register tile: a scaled strip times panels, in pairs if the strip is sound."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.paired.rows import EXCESS, IS_SOUND, UNSCALE, place, third_of
from tcc.codegen.c.schedules.tiles import Tile
from tcc.codegen.loops.ir import Address, Buffer
from tcc.relay_ir.dtypes import FLOAT32, INT64, UINT8
from tcc.relay_ir.symbolic import Dim, Symbol, minimum
from tcc.relay_ir.terms import Term, nonnegative, scalar

_LINE = 64  # bytes, of the cache
_TURN = 6  # steps along the depth: two pairs, and two that are multiplied plainly
_SPARE = 5  # registers: three numbers of a row, and two sums

_STRIP, _PANELS, _TERMS, _AHEAD = (Buffer(x, FLOAT32, False) for x in ("strip", "panels", "terms", "ahead"))
_OUT = Buffer("out", FLOAT32, True)
_COUNT, _DEPTH, _PART, _STRIDE, _PACE = (Symbol(x, 0, None, 0) for x in ("count", "depth", "part", "stride", "pace"))


def multiply_pairs(
    b: CpuBuilder,
    tile: Tile,
    strip: Address,
    panels: Address,
    terms: Address,
    count: Dim,
    depth: int,
    part: int,
    out: Address,
    out_stride: Dim,
    ahead: Address,
    pace: Dim,
) -> None:
    """`terms` are those of the panels' columns. Sums are taken in parts, each with an even number `part` of pairs.

    Meanwhile it prefetches from `ahead`, `pace` bytes for each step along the depth.
    """
    most = b.habits.most_lines
    lines = min(-(-_TURN * pace // _LINE), most) if isinstance(pace, int) else most // 2
    name = b.helper(f"pairs_{tile}_prefetching_{lines}", lambda b: _define(b, tile, lines))
    b.call(name, strip, panels, terms, count, depth, part, out, out_stride, ahead, pace)


def _define(b: CpuBuilder, tile: Tile, lines: int) -> list[Buffer | Symbol]:
    with b.loop(_COUNT, "panel") as panel, b.lane(tile.lanes, tile.lanes) as lane:
        steps = _Panel(b, tile, lines, panel, lane)
        with b.loop(steps.third, "part", step=_PART) as first:
            steps.sum_part(first, minimum(steps.third, first + _PART))
    return [_STRIP, _PANELS, _TERMS, _COUNT, _DEPTH, _PART, _OUT, _STRIDE, _AHEAD, _PACE]


class _Panel:
    def __init__(self, b: CpuBuilder, tile: Tile, lines: int, panel: Dim, lane: Symbol) -> None:
        self.b, self.tile, self.lines, self.lane, self.third = b, tile, lines, lane, third_of(_DEPTH, tile.lanes)
        self.columns = [n * tile.lanes + lane for n in range(tile.vectors)]
        self.weights = b.pointer("weights", FLOAT32, Address(_PANELS, panel * _DEPTH * tile.columns))
        self.out = b.pointer("out", FLOAT32, Address(_OUT, panel * tile.columns), written=True)
        self.later = b.pointer("later", UINT8, Term("address", INT64, _AHEAD, 0) + scalar(panel * _DEPTH * _PACE))
        # As if written, so that what is loaded through these is not held in registers through the loops.
        self.terms = b.pointer("terms", FLOAT32, Address(_TERMS, panel * 2 * tile.columns), written=True)
        self.head = b.pointer("head", FLOAT32, Address(_STRIP), written=True)

    def sum_part(self, first: Dim, last: Dim) -> None:
        """The last part takes the steps that are left over too."""
        b, tile, third, head = self.b, self.tile, self.third, self.head
        self.sums = [[b.variable(scalar(0, FLOAT32), self.lane) for _ in self.columns] for _ in range(tile.rows)]
        end = 3 * last + last // third * (_DEPTH - 3 * third)
        with b.when(head[IS_SOUND].ne(0)):
            self.add_pairs(first, last)
            self.add_plainly(3 * third, end, unscales=False)
            with b.when(nonnegative(-first)):
                for r, column, total in self.each_sum():
                    b.assign(total, total - (head[EXCESS + r] + self.terms[column]))
            for r, column, total in self.each_sum():
                unscaled = total * head[UNSCALE + r]
                b.assign(total, Term.apply("fma", unscaled, self.terms[tile.columns + column], scalar(0, FLOAT32)))
        with b.otherwise():
            self.add_plainly(3 * first, end, unscales=True)
        with b.when(nonnegative(first - 1)):
            for r, column, total in self.each_sum():
                b.assign(total, total + self.out[r * _STRIDE + column])
        for r, column, total in self.each_sum():
            b.store(self.out, r * _STRIDE + column, total)

    def each_sum(self) -> Iterator[tuple[int, Dim, Term]]:
        for r, sums in enumerate(self.sums):
            for column, total in zip(self.columns, sums, strict=True):
                yield r, column, total

    def add_pairs(self, first: Dim, last: Dim) -> None:
        """Pairs and plain steps take turns row by row, if the weights of both fit in registers."""
        b, tile, third = self.b, self.tile, self.third
        order = list(itertools.product(range(tile.rows), (True, False)))
        if (tile.rows + 3) * tile.vectors + _SPARE > b.cpu.registers:
            order.sort(key=lambda each: not each[1])
        with b.loop(last, "k", first, step=2) as k:
            for line in range(self.lines):
                b.call("tcc_prefetch", Address(self.later, 3 * k * _PACE + line * _LINE))
            rows = [
                b.pointer("x", FLOAT32, Address(_STRIP, place(tile, 0, k) + n * third * tile.rows)) for n in range(3)
            ]
            weights = [b.pointer("w", FLOAT32, Address(self.weights, (n * third + k) * tile.columns)) for n in range(3)]
            for step, (r, is_pair) in itertools.product(range(2), order):
                for column, total in zip(self.columns, self.sums[r], strict=True):
                    x0, x1, x2 = (row[r * tile.lanes + step] for row in rows)
                    w0, w1, w2 = (Term("held", FLOAT32, each[step * tile.columns + column]) for each in weights)
                    factors = (x2, w2) if not is_pair else (x0 - w1, w0 - x1) if step else (x0 + w1, x1 + w0)
                    b.assign(total, Term("accumulate", FLOAT32, *factors, total))

    def add_plainly(self, first: Dim, last: Dim, unscales: bool) -> None:
        """A row that was not scaled might overflow with weights that were."""
        b, tile = self.b, self.tile
        with b.loop(last, "k", first) as k:
            if self.lines:
                b.call("tcc_prefetch", Address(self.later, k * _PACE))
            row = b.pointer("x", FLOAT32, Address(_STRIP, place(tile, 0, k)))
            weights = [self.weights[k * tile.columns + column] for column in self.columns]
            if unscales:
                weights = [
                    b.let(w * self.terms[tile.columns + at]) for w, at in zip(weights, self.columns, strict=True)
                ]
            for r, sums in enumerate(self.sums):
                for weight, total in zip(weights, sums, strict=True):
                    b.assign(total, Term.apply("fma", row[r * tile.lanes], weight, total))
