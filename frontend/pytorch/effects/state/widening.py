"""Sorts the states that calls leave into a few phases, by widening whatever keeps changing.

A thing that keeps changing is first taken for a record, and forgotten. If the model turns out to need it, it is held in
the module's state where it is a tensor or a number. Failing that, each of its values makes a phase of its own.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from tcc.frontend.pytorch.effects import holders
from tcc.frontend.pytorch.effects.heap import ABSENT, Heap, Place
from tcc.frontend.pytorch.effects.holders import is_a
from tcc.frontend.pytorch.effects.state.states import Box, Edit, Leaf, Node, State
from tcc.frontend.pytorch.effects.unknown import Origins, Unknown, kind_of, origins_of
from tcc.relay_ir.graph import TensorType

_RESTLESS = 3  # the values that something takes before it is widened: a cache takes two
_CONTAINERS = (list, tuple, dict, set, deque)


class Spot(NamedTuple):
    """Where things of one class lie: a holder's id, then the keys down from it."""

    path: tuple[Any, ...]
    sort: type


class Slot(NamedTuple):
    """A tensor of the module's state."""

    spot: Spot
    type: TensorType


@dataclass(frozen=True)
class Kept:
    mark: Hashable
    leaf: Leaf = field(compare=False)


@dataclass(frozen=True)
class Forgotten:
    origins: Origins
    kind: type = field(compare=False)


@dataclass(frozen=True)
class Built:
    kind: type
    keys: tuple[Any, ...]
    parts: "tuple[Pattern, ...]"
    """The entries, then what is hidden."""
    thing: Any = field(compare=False)


@dataclass(frozen=True)
class Again:
    """The same object as at an earlier path."""

    path: tuple[Any, ...]


Pattern = Kept | Forgotten | Built | Again | Slot
Change = tuple[int, tuple[Any, ...] | None, tuple[tuple[Any, Pattern], ...]]
"""A holder's id, the order of its keys if that is new, and the entries that are."""


@dataclass(frozen=True)
class Phase:
    """All the states that one trace serves."""

    changes: tuple[Change, ...]
    slots: dict[Slot, Leaf] = field(compare=False)
    """With what the state that it was made from has for each."""
    kept: list[tuple[Spot, Leaf]] = field(compare=False)

    def install(self, heap: Heap, make: Callable[[Slot | Forgotten], Any]) -> None:
        made: dict[tuple[Any, ...], Any] = {}

        def thing(pattern: Pattern, path: tuple[Any, ...]) -> Any:
            if isinstance(pattern, Again):
                return made[pattern.path]
            if not isinstance(pattern, Built):
                made[path] = pattern.leaf.thing if isinstance(pattern, Kept) else make(pattern)
                return made[path]
            made[path] = old = pattern.thing
            keys = (*pattern.keys, *(("hidden", n) for n in range(len(pattern.parts) - len(pattern.keys))))
            parts = [thing(part, (*path, key)) for key, part in zip(keys, pattern.parts, strict=True)]
            entries = dict(zip(pattern.keys, parts, strict=False))
            if is_a(old, tuple) and any(x is not y for x, y in zip(old, parts, strict=False)):
                made[path] = getattr(old, "_make", type(old))(list(entries.values()))
            elif holders.is_holder(old):
                holders.write(old, entries)
            return made[path]

        heap.reset()
        for _, leaf in self.kept:
            if leaf.cell and leaf.content:
                leaf.cell.value = leaf.content
        for number, order, changed in self.changes:
            holder = heap.holders[number]
            entries = holder.before | {key: thing(pattern, (number, key)) for key, pattern in changed}
            holder.write(
                {key: entries[key] for key in (entries if order is None else order) if entries[key] is not ABSENT}
            )


class Widening:
    """What has been learnt of each spot. `original` freezes what a place held before the first call."""

    def __init__(self, heap: Heap, original: Callable[[Any], Node]) -> None:
        self.heap, self._original = heap, original
        self.needed: set[Spot] = set()
        """Those that cannot be forgotten."""
        self.fixed: set[Spot] = set()
        """Those whose numbers must be plain."""
        self.varied: set[Spot] = set()
        """Those that take values from the inputs."""
        self.places: dict[Place, None] = {}
        self._marks: dict[Spot, set[Hashable]] = defaultdict(set)
        self._forms: dict[Spot, set[Hashable]] = defaultdict(set)

    def observe(self, state: State) -> None:
        found: list[tuple[Spot, Leaf]] = []
        for number, edit in state.items():
            holder, seen = self.heap.holders[number], set[int]()
            after = edit.changed[holders.CONTENT].thing if is_a(holder.thing, holders.SEALED) else edit.order
            self._forms[Spot((number,), object)] |= {None, after}
            for key, node in edit.changed.items():
                if (number, key) not in self.places:
                    self.places[number, key] = None
                    self._observe(self._original(holder.before.get(key, ABSENT)), (number, key), set(), [])
                self._observe(node, (number, key), seen, found)
        # What depends on sizes can be held, unless its very shape does. Then all of it is taken for one cache.
        is_cache = any(leaf.is_sized and leaf.type is None for _, leaf in found)
        self.varied.update(spot for spot, leaf in found if leaf.varies or (leaf.is_sized and not is_cache))

    def _observe(self, node: Node, path: tuple[Any, ...], seen: set[int], found: list[tuple[Spot, Leaf]]) -> None:
        if isinstance(node, Leaf):
            self._marks[spot := Spot(path, node.sort)].add(node.mark)
            if node.type:
                self._forms[spot].add(node.type)
            found.append((spot, node))
        elif id(node) not in seen:
            seen.add(id(node))
            form = node.entries[holders.CONTENT].thing if is_a(node.thing, holders.SEALED) else tuple(node.entries)
            self._forms[Spot(path, type(node.thing))].add(form)
            for key, part in _parts(node):
                self._observe(part, (*path, key), seen, found)

    def is_restless(self, number: int) -> bool:
        """Whether a holder that was there before keeps getting other keys."""
        return len(self._forms.get(Spot((number,), object), ())) >= _RESTLESS

    def phase(self, state: State) -> Phase:
        forgotten = {n for n in {n for n, _ in self.places} if self._can_forget(n)}
        keys: dict[int, set[Any]] = defaultdict(set)
        for number, key in (*self.places, *(place for n in forgotten for place in self.heap.referrers[n] if place)):
            keys[number].add(key)
        maker, changes = _Patterns(self, forgotten), []
        for number, holder in list(self.heap.holders.items()):
            if (number in keys or number in state) and number not in forgotten:
                edit, changed = state.get(number, Edit({})), []
                for key in holder.before | edit.changed:
                    if key in keys[number]:
                        widened = maker.widened
                        node = edit.changed.get(key) or self._original(holder.before[key])
                        pattern = maker.pattern(node, (number, key))
                        if key in edit.changed or maker.widened > widened:
                            changed.append((key, pattern))
                if changed or edit.order is not None:
                    changes.append((number, edit.order, tuple(changed)))
        return Phase(tuple(changes), maker.slots, maker.kept)

    def _can_forget(self, number: int) -> bool:
        is_replaceable = bool(self.heap.referrers[number]) and None not in self.heap.referrers[number]
        return self.is_restless(number) and is_replaceable and Spot((number,), object) not in self.needed

    def name(self, spots: Iterable[Spot]) -> str:
        """Of the first, as the model's code would write it."""
        order = list(self.heap.holders)
        number, *keys = min((spot.path for spot in spots), key=lambda path: (order.index(path[0]), len(path)))
        holder = self.heap.holders[number]
        return holder.name_of(keys[0]) if keys else holder.name


class _Patterns:
    """Widens one state."""

    def __init__(self, widening: Widening, forgotten: set[int]) -> None:
        self.widening, self.forgotten = widening, forgotten
        self.slots: dict[Slot, Leaf] = {}
        self.kept: list[tuple[Spot, Leaf]] = []
        self.widened = 0
        self._first: dict[int, tuple[Any, ...]] = {}
        self._plain: set[int] = set()

    def pattern(self, node: Node, path: tuple[Any, ...]) -> Pattern:
        has_identity = is_a(node.thing, torch.Tensor) or (isinstance(node, Box) and not is_a(node.thing, tuple))
        if has_identity and self._first.setdefault(id(node.thing), path) != path:
            self.widened += id(node.thing) not in self._plain
            return Again(self._first[id(node.thing)])
        pattern = self._leaf(node, Spot(path, node.sort)) if isinstance(node, Leaf) else self._box(node, path)
        self.widened += isinstance(pattern, Slot | Forgotten)
        if isinstance(pattern, Kept):
            self._plain.add(id(node.thing))
        return pattern

    def _box(self, box: Box, path: tuple[Any, ...]) -> Pattern:
        spot = Spot(path, type(box.thing))
        if len(self.widening._forms.get(spot, ())) >= _RESTLESS and spot not in self.widening.needed:
            return _forgotten(spot, box.thing)
        parts = [
            # What is hidden cannot be replaced, although what it holds can.
            Kept(part.mark, part)
            if n >= len(box.entries) and isinstance(part, Leaf)
            else self.pattern(part, (*path, key))
            for n, (key, part) in enumerate(_parts(box))
        ]
        return Built(getattr(box.thing, "__code__", spot.sort), tuple(box.entries), tuple(parts), box.thing)

    def _leaf(self, leaf: Leaf, spot: Spot) -> Pattern:
        known, thing = self.widening, leaf.thing
        if type(thing) is Unknown:
            return Forgotten(origins_of(thing), kind_of(thing))
        if id(thing) in self.forgotten:
            return _forgotten(Spot((id(thing),), object), thing)
        is_varied, must_go = spot in known.varied, leaf.varies or (leaf.is_sized and spot in known.varied)
        is_restless = len(known._marks.get(spot, ())) >= _RESTLESS
        if leaf.sort is torch.Tensor:
            may_be_record = len(known._forms.get(spot, ())) >= _RESTLESS
        else:
            may_be_record = is_restless and not is_varied and leaf.sort not in (object, bool, holders.Content)
        is_free = self._is_free(leaf)
        if (must_go and not leaf.type) or (may_be_record and is_free and spot not in known.needed):
            return _forgotten(spot, thing)
        if leaf.type and (must_go or (is_free and (is_varied or is_restless) and spot not in known.fixed)):
            self.slots[slot := Slot(spot, leaf.type)] = leaf
            return slot
        self.kept.append((spot, leaf))
        return Kept(leaf.mark, leaf)

    def _is_free(self, leaf: Leaf) -> bool:
        """Whether a copy could stand for it: a real tensor must not be reached in any way that tcc does not follow."""
        heap = self.widening.heap
        if leaf.sort is not torch.Tensor or leaf.value:
            return True
        is_alone = heap.storages.get(heap.storage_of(leaf.thing)) == {id(leaf.thing)}
        return is_alone and heap.referrers[id(leaf.thing)] <= self.widening.places.keys()


def _parts(box: Box) -> list[tuple[Any, Node]]:
    return [*box.entries.items(), *((("hidden", n), part) for n, part in enumerate(box.hidden))]


def _forgotten(spot: Spot, thing: Any) -> Forgotten:
    is_data = spot.sort in (int, float, str, torch.Tensor) or is_a(thing, (np.generic, *holders.SEALED))
    kind = next((kind for kind in _CONTAINERS if is_a(thing, kind)), float if is_data else object)
    return Forgotten(frozenset([spot]), kind)
