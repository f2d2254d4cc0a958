"""Sums up what a model's calls leave in Python, so that traces at different sizes can be compared."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from tcc.frontend.pytorch.effects.state.widening import Again, Built, Kept, Pattern, Phase

Footprint = dict[tuple[Any, ...], list[Hashable] | None]
"""For each path, the values that it takes from phase to phase. None if the trace serves any value."""


def footprint(phases: Iterable[Phase]) -> Footprint:
    found: dict[tuple[Any, ...], list[Hashable]] = defaultdict(list)
    widened: Footprint = {}

    def note(pattern: Pattern, path: tuple[Any, ...]) -> None:
        if isinstance(pattern, Built):
            found[path].append((pattern.kind, pattern.keys))
            for key, part in zip(pattern.keys, pattern.parts, strict=False):
                note(part, (*path, key))
        elif isinstance(pattern, Again):
            found[path].append(pattern)
        elif isinstance(pattern, Kept) and not pattern.leaf.is_sized:
            found[path].append(pattern.leaf.type if pattern.leaf.cell else pattern.mark)
        else:
            widened[path] = None

    for phase in phases:
        for number, order, changed in phase.changes:
            if order is not None:
                found[number, None].append(order)
            for key, pattern in changed:
                note(pattern, (number, key))
    return {path: list(dict.fromkeys(marks)) for path, marks in found.items()} | widened


def covers(general: Footprint, special: Footprint) -> bool:
    """Whether the first trace has seen every state that the calls of the second leave."""

    def is_widened(path: tuple[Any, ...]) -> bool:
        return any(general.get(path[:end], ()) is None for end in range(2, len(path) + 1))

    return all(is_widened(path) or general.get(path, ()) == special.get(path, ()) for path in general | special)
