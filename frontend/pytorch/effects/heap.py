"""Remembers all that a model can reach, so that tracing can see what a call changed and put everything back."""

import operator
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from tcc.frontend.pytorch.effects import holders
from tcc.frontend.pytorch.effects.holders import CONTENT, Attribute, Entries, is_a
from tcc.frontend.pytorch.effects.ownership import is_library, package

Place = tuple[int, Any]
"""The id of a holder, and the key of one of its entries."""
ABSENT = object()

_ATOMS = frozenset((type(None), bool, int, float, str, bytes, torch.dtype))
_CONTAINERS = frozenset((dict, OrderedDict, list, set))
_OF_EVERY_LAYER = frozenset(vars(torch.nn.Module()))
_TRANSPARENT = ("_modules", "_buffers", "_parameters")


@dataclass
class Holder:
    """A mutable object that was there before the model ran."""

    thing: Any
    name: str
    before: Entries = field(default_factory=dict)
    glance: list[Any] | None = None
    unnamed: set[Any] | None = None
    """If it is entered by name, the keys that still wait for that."""

    def is_untouched(self) -> bool:
        """A quick test, which may miss that it is."""
        if self.glance is None:
            return False
        now = holders.glance(self.thing) or []
        return len(now) == len(self.glance) and all(map(operator.is_, now, self.glance))

    def read(self) -> Entries:
        return holders.read(self.thing)

    def write(self, entries: Entries) -> None:
        holders.write(self.thing, entries)

    def name_of(self, key: Any) -> str:
        key = key.name if type(key) is Attribute else key
        part = str(key) if type(key) in (str, int) and key not in _TRANSPARENT else ""
        return f"{self.name}.{part}".strip(".")


@dataclass
class Namespace(Holder):
    """A module's globals. Only the names that running code mentions count, since the rest may be anything."""

    names: dict[str, None] = field(default_factory=dict)

    def read(self) -> Entries:
        # An import adds a module to its package, and must not be undone.
        found = ((name, self.thing.get(name, ABSENT)) for name in self.names)
        return {name: x for name, x in found if x is not ABSENT and not is_a(x, ModuleType)}

    def write(self, entries: Entries) -> None:
        for name in self.read().keys() - entries.keys():
            del self.thing[name]
        self.thing.update(entries)


class Heap:
    """`stand_in` may give a substitute for a value whose effects could not be seen or undone.

    With `by_name`, an attribute that only the model's own code could touch is left alone until such code names it.
    It may be large, or another thread's, whose writes must not be undone.
    """

    def __init__(self, stand_in: Callable[[Any], Any], by_name: bool = False) -> None:
        self.holders: dict[int, Holder] = {}
        self.referrers: dict[int, set[Place | None]] = defaultdict(set)
        """Where each object is referred to, by its id. None is a reference that cannot be replaced."""
        self.storages: dict[int, set[int]] = defaultdict(set)
        """The ids of the tensors on each storage."""
        self.seen: dict[int, Any] = {}
        self._stand_in, self._by_name = stand_in, by_name
        self._postponed: dict[str, list[Holder]] = defaultdict(list)
        self._opened: set[int] = set()
        self._replaced: list[tuple[Holder, Any, Any]] = []
        self._namespaces: list[tuple[dict[str, Any], bool]] = []
        self._names: set[str] = set()
        self._stored: set[str] = set()
        self._waiting: deque[tuple[Any, str, Place | None]] = deque()

    def watch(self, value: Any, name: str = "") -> None:
        self._waiting.append((value, name, None))
        self._walk()

    def watch_globals(self, scope: dict[str, Any], names: Iterable[str], stored: frozenset[str]) -> None:
        """For code about to run. An attribute's name may be that of a global in any module that has been reached."""
        self._enter_globals(scope, names)
        self._names.update(new := set(names) - self._names | stored - self._stored)
        self._stored |= stored
        for each, is_own in list(self._namespaces):
            self._enter_module(each, is_own, new)
        for name in sorted(new):
            for holder in self._postponed.pop(name, ()):
                self._catch_up(holder, [Attribute(name)])
        self._walk()

    def open(self, values: Iterable[Any]) -> None:
        """For code that may touch any attribute of these, or of what they hold."""
        stack = list(values)
        while stack:
            if type(value := stack.pop()) in _ATOMS or id(value) in self._opened:
                continue
            if (holder := self.holders.get(id(value))) is None:
                stack += [each for each in value if id(each) in self.seen] if type(value) in (tuple, list) else []
            elif not isinstance(holder, Namespace):
                self._opened.add(id(value))
                self._catch_up(holder, list(holder.unnamed or ()))
                holder.unnamed = None
                self._walk()
                stack += [*holder.before.values(), type(value)]

    def _catch_up(self, holder: Holder, keys: list[Any]) -> None:
        if holder.unnamed and (keys := [key for key in keys if key in holder.unnamed]):
            holder.unnamed -= set(keys)
            self._enter(holder, {key: holder.before[key] for key in keys if key in holder.before})
            holder.glance = None

    def changes(self) -> Iterator[tuple[Holder, Entries]]:
        for holder in [each for each in self.holders.values() if not each.is_untouched()]:
            now = holder.read()
            if holder.unnamed is not None and not is_a(holder.thing, torch.nn.Module):  # torch sets a layer's too
                for key in [key for key in holder.before | now if key.name not in self._names]:
                    holder.before.update({key: now[key]}) if key in now else holder.before.pop(key)
            if not holders.same_entries(now, holder.before) and not _is_copy(holder, now):
                yield holder, now

    def reset(self) -> None:
        for holder, _ in self.changes():
            holder.write(holder.before)

    def restore(self) -> None:
        """The last step, which also takes the substitutes out."""
        self.reset()
        for holder, key, original in self._replaced:
            holder.write(holder.read() | {key: original})

    @property
    def arrays(self) -> list[tuple[np.ndarray, bool]]:
        """Each with whether it has changed."""
        found = [holder for holder in self.holders.values() if is_a(holder.thing, np.ndarray)]
        return [(holder.thing, holder.read() != holder.before) for holder in found]

    def storage_of(self, tensor: torch.Tensor) -> int:
        is_plain = tensor.layout == torch.strided and not tensor.is_nested and not torch.nn.parameter.is_lazy(tensor)
        return tensor.untyped_storage()._cdata if is_plain else id(tensor)

    def _walk(self) -> None:
        with torch._C.DisableTorchFunction():
            while self._waiting:
                self._visit(*self._waiting.popleft())

    def _visit(self, value: Any, name: str, place: Place | None) -> None:
        if type(value) in _ATOMS:
            return
        is_new_place = place not in self.referrers[id(value)]
        self.referrers[id(value)].add(place)
        if is_a(value, tuple) and is_new_place:
            self._waiting.extend((item, f"{name}.{n}", place) for n, item in enumerate(tuple.__iter__(value)))
        if id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if type(value) in _CONTAINERS and not value:  # as most of a layer's are
            self.holders[id(value)] = Holder(value, name, {}, [])
            return
        if is_a(value, ModuleType) or (type(value) is dict and "__builtins__" in value):
            scope = value if type(value) is dict else object.__getattribute__(value, "__dict__")
            if package(scope.get("__name__")) not in ("tcc", "sys"):
                self._namespaces.append((scope, is_own := not is_library(scope.get("__name__"))))
                self._enter_module(scope, is_own, self._names)
            return
        if is_a(value, torch.Tensor):
            self.storages[self.storage_of(value)].add(id(value))
        if holders.is_holder(value):
            holder = self.holders[id(value)] = Holder(value, name)
            holder.before = holder.read()
            if self._by_name and holders.is_wholly_the_models(value):
                holder.unnamed = {key for key, part in holder.before.items() if self._can_wait(key, part)}
                for key in holder.unnamed:
                    self._postponed[key.name].append(holder)
            self._enter(holder, {key: x for key, x in holder.before.items() if key not in (holder.unnamed or ())})
            holder.glance = holders.glance(value)
        cells = value.__code__.co_freevars if is_a(value, FunctionType) else ()
        for number, part in enumerate(holders.hidden(value)):
            label = (
                cells[number] if is_a(part, CellType) else getattr(part, "__name__", "") if is_a(part, type) else name
            )
            self._waiting.append((part, label, None))

    def _can_wait(self, key: Attribute, value: Any) -> bool:
        """Functions, and the attributes of every layer, are reached with no mention in the model's code."""
        is_implicit = key.name in _OF_EVERY_LAYER or is_a(value, (FunctionType, property, staticmethod, classmethod))
        return not (is_implicit or key.name in self._names or type(value) in _ATOMS or key.name == "forward")

    def _enter_module(self, scope: dict[str, Any], is_own: bool, names: set[str]) -> None:
        present = sorted(names & scope.keys())
        if not is_own:
            present = [name for name in present if name in self._stored or self._is_notable(scope[name])]
        self._enter_globals(scope, present)

    def _is_notable(self, value: Any) -> bool:
        """Whether a library's global is of interest even though the model does not assign to it."""
        is_module = is_a(value, ModuleType) and package(value.__name__) != "torch"
        return is_module or value is os.environ or self._stand_in(value) is not value

    def _enter_globals(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        holder = self.holders.get(id(scope))
        if not isinstance(holder, Namespace):
            holder = self.holders[id(scope)] = Namespace(scope, "")
        new = dict.fromkeys(name for name in names if name not in holder.names and name[:2] + name[-2:] != "____")
        holder.names |= new
        self._waiting.extend((scope[name], name, None) for name in new if is_a(scope.get(name), ModuleType))
        self._enter(holder, {name: x for name, x in holder.read().items() if name in new} if new else {})

    def _enter(self, holder: Holder, entries: Entries) -> None:
        for key, value in entries.items():
            if type(key) not in _ATOMS and type(key) is not Attribute:
                self._waiting.append((key, holder.name, None))
            holder.before[key] = value
            if type(value) not in _ATOMS and (key is not CONTENT or not is_a(holder.thing, holders.SEALED)):
                if type(value) not in _CONTAINERS and (substitute := self._stand_in(value)) is not value:
                    self._replaced.append((holder, key, value))
                    holder.before[key] = substitute
                    holder.write(holder.read() | {key: substitute})
                    if not callable(value):  # nothing reaches it but through the substitute
                        continue
                self._waiting.append((value, holder.name_of(key), (id(holder.thing), key)))


def _is_copy(holder: Holder, now: Entries) -> bool:
    """TorchScript hands out a new copy of a list or a dict each time that it is read."""

    def alike(a: Any, b: Any) -> bool:
        if type(a) is type(b) and type(a) in (list, tuple, dict):
            a, b = (list(each.items()) if type(each) is dict else each for each in (a, b))
            return len(a) == len(b) and all(map(alike, a, b))
        return holders.is_same(a, b)

    return is_a(holder.thing, torch._C.ScriptModule) and alike(now, holder.before)
