"""Packs a convolution's weights at run time. Their taps lie side by side, and in a panel each tap has its own rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.transposing import transposed
from tcc.codegen.c.schedules.winograd.transforms import weight_transform
from tcc.codegen.loops.ir import Address
from tcc.codegen.memory.access import Access
from tcc.codegen.options import Config
from tcc.relay_ir.graph import TensorType
from tcc.relay_ir.indexing import Index, counters, replaced
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.symbolic import Dim, Symbol, substitute
from tcc.relay_ir.terms import Term, walk


@dataclass(frozen=True)
class FilterPanels(Anchor):
    """A dense copy of [groups, panels, taps × channels, columns], or its transform for a size of Winograd's patch."""

    taps: int
    patch: int | None = None

    def infer(self, panels: TensorType) -> TensorType:
        slots = len(weight_transform(self.patch)) if self.patch else self.taps
        return TensorType(panels.dtype, replaced(panels.shape, 2, panels.shape[2] // self.taps * slots))

    def products(self, panels: TensorType) -> Dim:
        return 0

    def fuses_operand(self, number: int) -> bool:
        return True


@dataclass(frozen=True)
class Turning(Config):
    direction: int  # 1 or -1 if it loads vectors of taps, from the first or the last, and transposes them; else 0
    channels_inside: bool  # whether neighbouring tasks take neighbouring channels, and not columns
    ahead: int  # channels, by which it prefetches
    cycles: float = field(repr=False)


def read_weight(access: Access, op: FilterPanels) -> tuple[Index, Term]:
    """Counters for the group, panel, tap, channel and column, and the weight at them."""
    (panels,) = access.operands()
    groups, count, depth, columns = panels.shape
    group, panel, tap, channel, column = index = counters("w", (groups, count, op.taps, depth // op.taps, columns))
    return index, panels[(group, panel, tap * (depth // op.taps) + channel, column)]


def schedule_filter_panels(b: CpuBuilder, access: Access, op: FilterPanels, config: Turning) -> None:
    dtype, (groups, count, depth, columns) = access.anchor.operands[0].type
    (index, weight), lanes, channels = read_weight(access, op), b.width(dtype), depth // op.taps
    inner = [columns // lanes, channels] if config.channels_inside else [channels, columns // lanes]
    for group, panel, *rest in b.tasks([groups, count, *inner], config.cycles):
        vector, channel = rest if config.channels_inside else rest[::-1]

        def placed(term: Term, tap: Dim, lane: Dim, ahead: int = 0) -> Term:
            at = group, panel, tap, channel + ahead, vector * lanes + lane
            return substitute(term, {i: x for i, x in zip(index, at, strict=True) if isinstance(i, Symbol)})

        for load in (x for x in walk([weight]) if x.op == "load" and config.ahead):
            with b.loop(lanes, "column", unroll=lanes) as n:
                b.call("tcc_prefetch", Address(*placed(load, 0, n, config.ahead).operands))
        with b.lane(lanes, lanes) as lane:
            for slot, term in _slots(b, op, config.direction, lane, partial(placed, weight)):
                b.store(*access.finish((group, panel, slot * channels + channel, vector * lanes + lane), term))


def _slots(
    b: CpuBuilder, op: FilterPanels, direction: int, lane: Symbol, read: Callable[[Dim, Dim], Term]
) -> Iterator[tuple[Dim, Term]]:
    """The vector for each tap, or for each slot of the transform. `read` takes a tap and a column."""
    if not (direction or op.patch):
        with b.loop(op.taps, "tap") as tap:
            yield tap, read(tap, lane)
        return
    width = b.lanes[lane].width
    with b.lane(width, min(width, op.taps)) as along:
        if direction:
            square = [b.let(read(along if direction > 0 else op.taps - 1 - along, n)) for n in range(width)]
            taps = [substitute(x, {along: lane}) for x in transposed(b, along, square)[: op.taps][::direction]]
        else:
            taps = [b.let(read(tap, lane)) for tap in range(op.taps)]
        yield from enumerate(_transformed(taps, op.patch) if op.patch else taps)


def _transformed(taps: Sequence[Term], patch: int) -> Iterator[Term]:
    """A tap that is kept stays exactly as it is, whatever the others hold."""
    for row in weight_transform(patch).tolist():
        (total, first), *others = ((tap, factor) for tap, factor in zip(taps, row, strict=True) if factor)
        total = total if first == 1 else total * first
        for tap, factor in others:
            total = Term.apply("fma", tap, factor, total)
        yield total
