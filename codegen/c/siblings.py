"""Finds launches in a row that need no barrier between them, as those for queries, keys and values do not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tcc.codegen.memory.plan import Allocation, Launch, Step


def in_runs(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """All the steps. Those of a run of several are launches of one anchor operator that may overlap in time."""
    run: list[Step] = []
    for step in steps:
        if not all(_are_siblings(step, other) for other in run):
            yield run
            run = []
        run.append(step)
    if run:
        yield run


def _are_siblings(a: Step, b: Step) -> bool:
    if not (isinstance(a, Launch) and isinstance(b, Launch) and a.group.anchor and b.group.anchor):
        return False
    return a.group.anchor.op == b.group.anchor.op and _spares(a, b) and _spares(b, a)


def _spares(writer: Launch, other: Launch) -> bool:
    touched = [place.allocation for place in (*other.reads.values(), *other.writes.values())]
    written = [place.allocation for place in writer.writes.values()]
    return all(x.region == "arena" and not (y.region == "arena" and _overlap(x, y)) for x in written for y in touched)


def _overlap(a: Allocation, b: Allocation) -> bool:
    """Allocations of dynamic size take turns in whole slots, which lie beyond all others."""
    if isinstance(a.bytes, int) and isinstance(b.bytes, int):
        assert isinstance(a.position, int) and isinstance(b.position, int)
        return a.position < b.position + b.bytes and b.position < a.position + a.bytes
    return a.position == b.position
