"""Remembers the attributes of modules, so that tracing can see what it changed and put everything back."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_ABSENT = object()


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
    """Covers each module's attributes, and the lists, dicts and sets among them."""

    def __init__(self) -> None:
        self.layers: dict[int, str] = {}
        """The path and class of each module by its id; empty for the top one."""
        self._saved: dict[int, tuple[str, Any, Any]] = {}

    def watch(self, top: nn.Module, name: str = "") -> None:
        for path, module in top.named_modules(prefix=name):
            if id(module) not in self.layers:
                self.layers[id(module)] = path and f"{path} ({type(module).__name__})"
                self._save(path, vars(module))
                for key, value in vars(module).items():
                    if isinstance(value, list | dict | set):
                        self._save(path if key in ("_buffers", "_parameters") else f"{path}.{key}".lstrip("."), value)

    def _save(self, path: str, holder: Any) -> None:
        plain = dict if isinstance(holder, dict) else list if isinstance(holder, list) else set
        self._saved.setdefault(id(holder), (path, holder, plain(holder)))

    def changes(self) -> list[Change]:
        """The entries that were assigned or added. A change to a set goes unseen."""
        found = []
        for path, holder, saved in self._saved.values():
            if holder and not isinstance(holder, set):
                before, after = (each if isinstance(each, dict) else dict(enumerate(each)) for each in (saved, holder))
                for key, new in after.items():
                    if not _same(old := before.get(key, _ABSENT), new):
                        found.append(Change(f"{path}.{key}".lstrip("."), holder, key, old, new))
        return found

    def restore(self) -> None:
        for _, holder, saved in self._saved.values():
            if isinstance(holder, list):
                if len(holder) != len(saved) or not all(map(_same, holder, saved)):
                    holder[:] = saved
            elif isinstance(holder, set):
                holder &= saved
                holder |= saved
            elif holder or saved:
                # Entry by entry, since another thread may be running the model.
                for key in holder.keys() - saved.keys():
                    del holder[key]
                for key, old in saved.items():
                    if holder.get(key, _ABSENT) is not old:
                        holder[key] = old


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str | torch.dtype) and old == new)
