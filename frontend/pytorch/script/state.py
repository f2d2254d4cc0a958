"""The attributes of a TorchScript module during one call. Assignments never reach the module as such."""

from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from tcc.frontend.pytorch.attributes import state_error


class Attributes:
    """Reads attributes, and turns `self.state = new` into one in-place write when the call ends."""

    def __init__(self, assigned: set[str]) -> None:
        self._assigned = assigned
        self._current: dict[tuple[Any, str], Any] = {}
        self._initial: dict[tuple[Any, str], Any] = {}
        self._containers: list[tuple[str, Any, Any]] = []  # each with its name and what it held when it was read

    def get(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, torch._C.ScriptObject):
            return getattr(owner, name)
        key = owner, name
        if key not in self._current:
            value = owner.getattr(name)  # type: ignore[attr-defined]
            if isinstance(value, list | dict | tuple):
                self._containers.append((name, value, tree_flatten(value)))
            if name in self._assigned:
                self._initial[key] = value
                # The final write must not show through results that still refer to the old value.
                value = value.clone() if isinstance(value, torch.Tensor) else value
            self._current[key] = value
        return self._current[key]

    def set(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, SimpleNamespace):
            setattr(owner, name, value)
        else:
            self._current[owner, name] = value

    def values(self) -> list[Any]:
        return list(self._current.values())

    def assignments(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor that `write_back` would write to now, and what it would write."""
        pairs = [(old, self._current.get(key)) for key, old in self._initial.items()]
        return [(old, new) for old, new in pairs if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)]

    def write_back(self) -> None:
        """Store what the next call will read. An attribute that is assigned before it is read carries no state."""
        for name, container, (leaves, structure) in self._containers:
            now, arrangement = tree_flatten(container)
            if arrangement != structure or any(a is not b for a, b in zip(now, leaves, strict=True)):
                raise state_error(name)
        for key, old in self._initial.items():
            new = self._current[key]
            if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
                if (old.shape, old.dtype) == (new.shape, new.dtype):
                    old.detach().copy_(new)
                    continue
            elif new is old or (isinstance(new, int | float | str) and new == old):
                continue
            raise state_error(key[1])
