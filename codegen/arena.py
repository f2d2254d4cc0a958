"""Packs the intermediate tensors of a plan into one block of memory, reusing what is no longer needed."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tcc.codegen.plan import Allocation, Branch, Launch, Step
from tcc.relay_ir.symbolic import Dim, maximum, typical

_Lives = dict[Allocation, tuple[int, int]]  # the first and last step that touch each


def pack_arena(steps: Sequence[Step]) -> Dim:
    """Gives each allocation in the arena its position, and returns the arena's size in bytes."""
    lives: _Lives = {}
    _trace(steps, lives, 0)
    largest_first = sorted((x for x in lives if x.region == "arena"), key=lambda x: -typical(x.bytes))
    end: Dim = _pack_fixed([x for x in largest_first if isinstance(x.bytes, int)], lives)

    # Sizes that are not known yet cannot be fitted into gaps, so such allocations share whole slots.
    slots: list[tuple[set[int], list[Allocation]]] = []
    for allocation in (x for x in largest_first if not isinstance(x.bytes, int)):
        times = _times(lives[allocation])
        slot = next((slot for slot in slots if slot[0].isdisjoint(times)), None)
        if slot is None:
            slots.append(slot := (set(), []))
        slot[0].update(times)
        slot[1].append(allocation)
    for _, members in slots:
        for allocation in members:
            allocation.position = end
        end += functools.reduce(maximum, dict.fromkeys(x.bytes for x in members))
    return end


def _times(life: tuple[int, int]) -> range:
    return range(life[0], life[1] + 1)


def _pack_fixed(allocations: Sequence[Allocation], lives: _Lives) -> int:
    """Each goes in the lowest gap that stays open throughout its life."""
    taken: dict[int, list[tuple[int, int]]] = {}
    end = 0
    for allocation in allocations:
        start, size = 0, typical(allocation.bytes)
        for low, high in sorted({span for time in _times(lives[allocation]) for span in taken.get(time, ())}):
            if start + size <= low:
                break
            start = max(start, high)
        allocation.position, end = start, max(end, start + size)
        for time in _times(lives[allocation]):
            taken.setdefault(time, []).append((start, start + size))
    return end


def _trace(steps: Sequence[Step], lives: _Lives, time: int) -> int:
    for step in steps:
        time += 1
        for place in [*step.reads.values(), *step.writes.values()] if isinstance(step, Launch) else [step.condition]:
            lives[place.allocation] = lives.get(place.allocation, (time,))[0], time
        if isinstance(step, Branch):
            time = _trace(step.otherwise, lives, _trace(step.then, lives, time))
        elif not isinstance(step, Launch):
            start, time = time, _trace(step.body, lives, time)
            # What a loop takes from outside is needed again in the next round.
            lives |= {x: (first, time) for x, (first, last) in lives.items() if first <= start <= last}
    return time
