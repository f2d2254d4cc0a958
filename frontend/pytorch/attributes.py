"""Remembers the attributes of modules, so that tracing can see what it changed and put everything back."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tcc.relay_ir.errors import TccError

_ABSENT = object()
_CONTAINERS = (list, dict, set, deque, tuple)


def state_error(name: str) -> TccError:
    return TccError(
        f"the model changes its attribute '{name}' from call to call in a way that cannot be compiled.\n"
        "Keep state in a buffer of fixed shape and dtype, or pass it in and return it."
    )


@dataclass(frozen=True)
class Change:
    name: str
    holder: dict[Any, Any]
    key: Any
    old: Any
    new: Any

    def undo(self) -> None:
        self.holder[self.key] = self.old


class Snapshot:
    """Covers each module's attributes, and the lists, dicts, sets and deques among them, however nested."""

    def __init__(self) -> None:
        self.layers: dict[int, str] = {}
        """The path and class of each module by its id; empty for the top one."""
        self._saved: dict[int, tuple[str, Any, dict[Any, Any]]] = {}

    def watch(self, top: nn.Module, name: str = "") -> None:
        for path, module in top.named_modules(prefix=name):
            if id(module) not in self.layers:
                self.layers[id(module)] = path and f"{path} ({type(module).__name__})"
                self._save(path, vars(module))

    def _save(self, path: str, holder: Any) -> None:
        if id(holder) not in self._saved:
            self._saved[id(holder)] = path, holder, (entries := _entries(holder))
            for key, value in entries.items():
                if isinstance(value, _CONTAINERS):
                    self._save(path if key in ("_buffers", "_parameters") else f"{path}.{key}".lstrip("."), value)

    def changes(self) -> list[Change]:
        """The entries that were assigned, added or removed."""
        found = []
        for path, holder, before in self._saved.values():
            after = _entries(holder)
            for key in before | after:
                if not _same(old := before.get(key, _ABSENT), new := after.get(key, _ABSENT)):
                    found.append(Change(f"{path}.{key}".lstrip("."), holder, key, old, new))
        return found

    def restore(self) -> None:
        for _, holder, before in self._saved.values():
            after = _entries(holder)
            if isinstance(holder, dict):
                # Entry by entry, since another thread may be running the model.
                for key in after.keys() - before.keys():
                    del holder[key]
                for key, old in before.items():
                    if after.get(key, _ABSENT) is not old:
                        holder[key] = old
            elif isinstance(holder, set):
                holder ^= after.keys() ^ before.keys()
            elif len(after) != len(before) or not all(map(_same, after.values(), before.values())):
                holder.clear()
                holder.extend(before.values())


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, set):
        return dict.fromkeys(holder)
    return dict(holder if isinstance(holder, dict) else enumerate(holder))


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str | torch.dtype) and old == new)
