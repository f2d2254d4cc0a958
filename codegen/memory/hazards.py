"""Says whether values that share memory can do so safely, and which kernels that leaves with nothing to do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tcc.relay_ir.graph import Pointwise, Value
from tcc.relay_ir.indexing import Index, broadcast_index, counters
from tcc.relay_ir.ops.movement import Concat, Copy, Patch
from tcc.relay_ir.ops.views import View
from tcc.relay_ir.passes.fuse import Group
from tcc.relay_ir.passes.isolate import written_in_place

if TYPE_CHECKING:
    from tcc.codegen.memory.plan import Allocation, Place


def has_work(group: Group, places: Mapping[Value, Place]) -> bool:
    """False where the results are empty, or already lie where they belong."""
    if group.anchor and any(region.checks for region in group.anchor.op.regions):
        return True
    if all(0 in root.shape for root in group.roots) or (group.anchor and isinstance(group.anchor.op, Concat | Patch)):
        return False
    if len(group.roots) > 1 or not all(isinstance(node.op, View | Copy) for node in group.nodes):
        return True
    (source,), home = group.nodes[0].operands, places[group.roots[0]].allocation
    return not (source in places and places[source].allocation is home and _reads_own_element(group, source, places))


def overwritten(groups: Sequence[Group], places: Mapping[Value, Place]) -> set[Allocation]:
    """The allocations that are written between the making of some value in them and a read of it."""
    made: dict[Value, int] = {}
    written: dict[Allocation, int] = {}
    spoilt = set()
    for time, group in enumerate(groups):
        targets = {places[root].allocation for root in group.roots} if has_work(group, places) else set()
        for value in _reads(group):
            if value in places:
                home = places[value].allocation
                stale = written.get(home, -1) > made.get(value, -1)
                if stale or (home in targets and not _reads_own_element(group, value, places)):
                    spoilt.add(home)
        made |= dict.fromkeys(group.roots, time)
        written |= dict.fromkeys(targets, time)
    return spoilt


def _reads(group: Group) -> Iterator[Value]:
    inside = set(group.nodes)
    for node in group.nodes:
        own = len(written_in_place(node)) if node is group.anchor else 0
        yield from (x for x in node.operands[own:] if x.node not in inside)


def _reads_own_element(group: Group, source: Value, places: Mapping[Value, Place]) -> bool:
    """Whether the kernel reads the source only at the address that it is about to write."""
    if group.anchor or len(group.roots) > 1:
        return False
    root = group.roots[0]
    start = counters("i", root.shape)
    indices: dict[Value, set[Index | None]] = {root: {start}}  # None is any index at all
    for node in reversed(group.nodes):
        for index in indices.get(Value(node), ()):
            for x in node.operands:
                at = None
                if index is not None and isinstance(node.op, View):
                    at = broadcast_index(node.op.source(index, x.shape), x.shape)
                elif index is not None and isinstance(node.op, Pointwise):
                    at = broadcast_index(index, x.shape)
                indices.setdefault(x, set()).add(at)
    return all(at is not None and places[source].at(at) == places[root].at(start) for at in indices.get(source, ()))
