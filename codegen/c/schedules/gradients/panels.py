"""Packs a convolution's weights at run time. Their taps lie side by side, and in a panel each tap has its own rows."""

from __future__ import annotations

from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.transposing import transposed
from tcc.codegen.memory.access import Access
from tcc.codegen.options import Config
from tcc.relay_ir.graph import Operand, TensorType
from tcc.relay_ir.indexing import Index, counters
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.symbolic import Dim, Symbol, substitute
from tcc.relay_ir.terms import Term


@dataclass(frozen=True)
class FilterPanels(Anchor):
    """A dense copy of [groups, panels, taps × channels, columns]."""

    taps: int

    def infer(self, panels: TensorType) -> TensorType:
        return panels

    def element(self, index: Index, panels: Operand) -> Term:
        return panels[index]

    def products(self, panels: TensorType) -> Dim:
        return 0

    def fuses_operand(self, number: int) -> bool:
        return True


@dataclass(frozen=True)
class Turning(Config):
    direction: int  # 1 or -1 if it loads vectors of taps, from the first or the last, and transposes them; else 0
    channels_inside: bool  # whether neighbouring tasks take neighbouring channels, and not columns
    cycles: float = field(repr=False)


def read_weight(access: Access, op: FilterPanels) -> tuple[Index, Term]:
    """Counters for the group, panel, tap, channel and column, and the weight at them."""
    (panels,) = access.operands()
    groups, count, depth, columns = panels.shape
    group, panel, tap, channel, column = index = counters("w", (groups, count, op.taps, depth // op.taps, columns))
    return index, panels[(group, panel, tap * (depth // op.taps) + channel, column)]


def schedule_filter_panels(b: CpuBuilder, access: Access, op: FilterPanels, config: Turning) -> None:
    dtype, (groups, count, depth, columns) = access.anchor.types[0]
    (index, weight), lanes, channels = read_weight(access, op), b.width(dtype), depth // op.taps
    inner = [columns // lanes, channels] if config.channels_inside else [channels, columns // lanes]
    for group, panel, *rest in b.tasks([groups, count, *inner], config.cycles):
        vector, channel = rest if config.channels_inside else rest[::-1]

        def read(tap: Dim, lane: Dim) -> Term:
            at = group, panel, tap, channel, vector * lanes + lane
            return substitute(weight, {i: x for i, x in zip(index, at, strict=True) if isinstance(i, Symbol)})

        def write(tap: Dim, lane: Symbol, term: Term) -> None:
            b.store(*access.finish((group, panel, tap * channels + channel, vector * lanes + lane), term))

        with b.lane(lanes, lanes) as lane:
            if not config.direction:
                with b.loop(op.taps, "tap") as tap:
                    write(tap, lane, read(tap, lane))
                continue
            start = 0 if config.direction > 0 else op.taps - 1
            with b.lane(lanes, op.taps) as along:
                square = [b.let(read(start + along * config.direction, n)) for n in range(lanes)]
                for n, turned in enumerate(transposed(b, along, square)[: op.taps]):
                    write(start + n * config.direction, lane, substitute(turned, {along: lane}))
