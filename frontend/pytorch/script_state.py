"""The attributes of a TorchScript module during one call. Assignments never reach the module as such."""

from types import SimpleNamespace
from typing import Any

import torch

from tcc.relay_ir.errors import TccError


class Attributes:
    """Reads attributes, and turns `self.state = new` into one in-place write when the call ends."""

    def __init__(self, assigned: set[str]) -> None:
        self._assigned = assigned
        self._current: dict[tuple[Any, str], Any] = {}
        self._initial: dict[tuple[Any, str], Any] = {}

    def get(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, torch._C.ScriptObject):
            return getattr(owner, name)
        key = owner, name
        if key not in self._current:
            value = owner.getattr(name)  # type: ignore[attr-defined]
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

    def write_back(self) -> None:
        """Store what the next call will read. An attribute that is assigned before it is read carries no state."""
        for key, old in self._initial.items():
            new = self._current[key]
            if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
                if (old.shape, old.dtype) == (new.shape, new.dtype):
                    old.detach().copy_(new)
                    continue
            elif new is old or (isinstance(new, int | float | str) and new == old):
                continue
            raise TccError(
                f"the model changes its attribute '{key[1]}' from call to call in a way that cannot be compiled.\n"
                "Keep state in a buffer of fixed shape and dtype, or pass it in and return it."
            )
