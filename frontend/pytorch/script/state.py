"""The attributes of a TorchScript model. Assignments go to Python dicts, where they are state like any other."""

from typing import Any

import torch

from tcc.frontend.pytorch.effects.holders import script_variables


class Attributes:
    def __init__(self, model: Any) -> None:
        modules: list[Any] = (
            [layer._c for layer in model.modules()] if isinstance(model, torch.jit.ScriptModule) else []
        )
        self.variables = {each: {name: each.getattr(name) for name in script_variables(each)} for each in modules}

    def get(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, torch._C.ScriptObject):
            return getattr(owner, name)
        if name in self.variables.get(owner, ()):
            return self.variables[owner][name]
        value = owner.getattr(name)  # type: ignore[attr-defined]
        if isinstance(value, list | dict):  # each reading gives a new copy
            self.set(owner, name, value)
        return value

    def set(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, torch._C.ScriptObject):
            self.variables.setdefault(owner, {})[name] = value
        else:
            setattr(owner, name, value)

    def values(self) -> list[Any]:
        return [value for each in self.variables.values() for value in each.values()]
