"""A value that tcc cannot know or keep: a log that grows, the time, a number drawn in Python.

A model may pass one around and compute more of them. If nothing else depends on it, the program is right without it.
"""

from __future__ import annotations

import operator
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NoReturn, Protocol

import numpy as np
from torch.utils._pytree import tree_leaves

from tcc.frontend.pytorch.effects import bytecode
from tcc.frontend.pytorch.effects.ownership import asking_frame, is_model_frame, is_reporting_frame

Origins = frozenset[Hashable]
"""What an unknown value comes from: paths in the heap, or texts that say what the model did."""

TEXT = "<not known until the model runs>"

_CONTAINERS = (list, tuple, dict, set, deque)
_WRITES = frozenset(("appendleft", "extend", "insert", "add", "update", "clear", "discard"))
_REMOVALS = frozenset(("pop", "popleft", "popitem"))
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_GATHERING = frozenset(("cat", "concat", "stack", "add", "sub", "mul", "div", "maximum", "minimum"))


class Witness(Protocol):
    def read(self, origins: Origins) -> BaseException: ...
    def touch(self, origins: Origins) -> None: ...
    def guess(self, origins: Origins) -> bool: ...
    def pretend(self, frame: Any, origins: Origins, is_text: bool) -> None: ...
    def note_append(self) -> bool: ...


class Unknown:
    """`kind` is the class that it stands for, where that is known. A number may have `bounds`.

    Of a list, the items that this call has appended are known.
    """

    __slots__ = ("_bounds", "_kind", "_origins", "_tail", "_witness")
    __array_ufunc__ = None

    def __init__(self, witness: Witness, origins: Origins, kind: type = float, bounds: Any = None) -> None:
        for name, value in zip(self.__slots__, (bounds, kind, origins, list[Any](), witness), strict=True):
            object.__setattr__(self, name, value)

    def derived(self, *others: Any, kind: type | None = None) -> Unknown:
        origins = self._origins.union(*(each._origins for each in unknowns(others)))
        self._witness.touch(origins)
        return Unknown(self._witness, origins, kind or self._kind)

    def _read(self, *_: Any, **__: Any) -> NoReturn:
        raise self._witness.read(self._origins)

    __complex__ = __contains__ = __hash__ = __setattr__ = __reduce_ex__ = _read

    def _pretend(self, value: Any) -> Any:
        """A value to report or record, for the caller of the method that calls this."""
        if not is_reporting_frame(frame := sys._getframe(2)):
            asker = asking_frame(frame)
            self._witness.pretend(asker, self._origins, is_text=False) if asker else self._read()
        return value

    def __float__(self) -> float:
        return self._pretend(1.0)

    def __index__(self) -> int:
        return self._pretend(1)

    __int__ = __len__ = __index__

    def __iter__(self) -> Iterator[float]:
        return self._pretend(iter([1.0]))

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self._pretend(np.ones(1))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self._witness.touch(self._origins)
        return self._read() if asking_frame(frame := sys._getframe(1)) and not is_reporting_frame(frame) else Unknown

    def __bool__(self) -> bool:
        return self._witness.guess(self._origins)

    def __format__(self, spec: str = "") -> str:
        if frame := asking_frame(sys._getframe(1)):
            self._witness.pretend(frame, self._origins, is_text=True)
        return TEXT

    __repr__ = __format__

    def __getattr__(self, name: str) -> Any:
        is_probe = not is_model_frame(sys._getframe(1)) and self._kind is list and not hasattr(list, name)  # numpy's
        if name.startswith("_") or is_probe:
            raise AttributeError(name)
        if issubclass(self._kind, _CONTAINERS) and name == "append":
            return self._append
        if issubclass(self._kind, _CONTAINERS):
            return self._store if name in _WRITES else self._remove if name in _REMOVALS else self._read()
        return self._read() if self._kind is object else self.derived()

    def __call__(self, *args: Any, **kwargs: Any) -> Unknown:
        # A method could write to such an argument, as `shuffle` does.
        if self._kind is object or any(isinstance(x, list | dict | np.ndarray) for x in (*args, *kwargs.values())):
            self._read()
        return self.derived(args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        first = key.start if type(key) is slice and key.stop is key.step is None else key
        if type(first) is int and -len(self._tail) <= first < 0:
            return self._tail[key]
        # An item could be None, and nothing can answer for `is`.
        return self._read() if issubclass(self._kind, _CONTAINERS) and type(key) is not slice else self.derived(key)

    def _append(self, item: Any) -> None:
        self._tail.append(item) if self._witness.note_append() else self._tail.clear()

    def _store(self, *_: Any, **__: Any) -> None:
        self._tail.clear()

    __setitem__ = __delitem__ = _store

    def _remove(self, *where: Any, **_: Any) -> Any:
        if self._tail and not where and self._kind is list:
            return self._tail.pop()
        self._tail.clear()
        if not bytecode.is_discarded(sys._getframe(1)):
            self._read()
        return None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Unknown:
        first, *others = unknowns((args, kwargs))
        merged = first.derived(others)
        return merged if getattr(func, "__name__", "") in _GATHERING and "out" not in (kwargs or {}) else merged._read()


def unknowns(tree: Any) -> Iterable[Unknown]:
    return [leaf for leaf in tree_leaves(tree) if type(leaf) is Unknown]


def origins_of(value: Unknown) -> Origins:
    return value._origins


def kind_of(value: Unknown) -> type:
    return value._kind


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Unknown, Any], Any]:
    def compared(self: Unknown, other: Any) -> Any:
        if self._bounds and type(other) in (int, float) and len({compare(end, other) for end in self._bounds}) == 1:
            return compare(self._bounds[0], other)
        return self.derived(other, kind=bool)

    return compared


for _name in ("lt", "le", "gt", "ge"):
    setattr(Unknown, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "eq", "ne", "neg", "abs", "round"):
    setattr(Unknown, f"__{_name}__", Unknown.derived)
