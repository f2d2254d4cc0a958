"""Remembers what a statement can reach in Python, so that it can be run again, and its runs compared."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tcc.frontend.pytorch.effects import holders
from tcc.frontend.pytorch.effects.heap import Place
from tcc.frontend.pytorch.effects.holders import is_a
from tcc.frontend.pytorch.effects.watcher import Watcher
from tcc.frontend.pytorch.tracing.lists import GrowingList


class Snapshot:
    """The objects that the call itself made are read whole. For those that were there before it, the watcher tells."""

    def __init__(self, watcher: Watcher, roots: Iterable[Any]) -> None:
        self.watcher, self.questions = watcher, len(watcher.run.questions)
        self.own: dict[int, tuple[Any, holders.Entries]] = {}
        self._has_iterator = False
        with watcher.paused():
            self._outer = self._changes()
            stack, seen = list(roots), dict[int, Any]()
            while stack:
                if id(x := stack.pop()) in seen or id(x) in watcher.heap.seen or is_a(x, (torch.Tensor, GrowingList)):
                    continue
                seen[id(x)] = x
                self._has_iterator |= is_a(x, Iterator)
                if holders.is_holder(x):
                    self.own[id(x)] = x, holders.read(x)
                stack += [*holders.entries(x).values(), *holders.hidden(x)]

    @property
    def can_restore(self) -> bool:
        """What an iterator has given, or the watcher has been asked, cannot be taken back."""
        return not self._has_iterator and len(self.watcher.run.questions) == self.questions

    def restore(self) -> None:
        with self.watcher.paused():
            self.watcher.heap.reset()
            for number, entries in self._outer.items():
                self.watcher.heap.holders[number].write(entries)
            for holder, entries in self.own.values():
                holders.write(holder, entries)

    def has_outer_changes(self) -> bool:
        with self.watcher.paused():
            now = self._changes()
        return now.keys() != self._outer.keys() or not all(
            holders.same_entries(x, self._outer[n]) for n, x in now.items()
        )

    def before(self) -> dict[Place, Any]:
        return {(number, key): x for number, (_, entries) in self.own.items() for key, x in entries.items()}

    def now(self) -> dict[Place, Any]:
        return {(number, key): x for number, (holder, _) in self.own.items() for key, x in holders.read(holder).items()}

    def put(self, values: dict[Place, Any]) -> None:
        for (number, key), value in values.items():
            holders.write(holder := self.own[number][0], holders.read(holder) | {key: value})

    def _changes(self) -> dict[int, holders.Entries]:
        return {id(holder.thing): entries for holder, entries in self.watcher.heap.changes()}
