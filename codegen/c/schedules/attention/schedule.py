"""Attention's kernel. Queries go in panels, but for a last one that would be mostly empty."""

from __future__ import annotations

from dataclasses import dataclass

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.attention.few import Few, attend_singly
from tcc.codegen.c.schedules.attention.heads import Heads
from tcc.codegen.c.schedules.attention.pairs import PanelsOfPairs, attend_in_pairs
from tcc.codegen.c.schedules.attention.panels import Panels, attend_in_panels
from tcc.codegen.c.schedules.matrices.attention import PanelsOnTiles, attend_on_tiles
from tcc.codegen.memory.access import Access
from tcc.codegen.options import Config
from tcc.relay_ir.ops.linear import Attention
from tcc.relay_ir.symbolic import indicator


@dataclass(frozen=True)
class Queries(Config):
    group: int  # heads that share their keys and values, and so a task
    panels: Panels
    few: Few


def schedule_attention(b: CpuBuilder, access: Access, op: Attention, config: Queries) -> None:
    heads, width, most = Heads(access, op, config.group), config.panels.tile.columns, config.few.singly_up_to
    count, rest = (heads.queries + width - 1 - most) // width, heads.queries % width
    if count != 0 and isinstance(config.panels, PanelsOnTiles):
        attend_on_tiles(b, heads, count, config.panels)
    elif count != 0 and isinstance(config.panels, PanelsOfPairs):
        attend_in_pairs(b, heads, count, config.panels)
    elif count != 0:
        attend_in_panels(b, heads, count, config.panels)
    if most and (few := rest * indicator(most - rest)) != 0:
        attend_singly(b, heads, heads.queries - rest, few, config.few)
