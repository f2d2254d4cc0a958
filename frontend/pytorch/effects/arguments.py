"""Finds what a call did to the lists, dicts and dataclasses that it was given."""

from typing import Any

from tcc.frontend.pytorch import trees
from tcc.frontend.pytorch.effects.heap import ABSENT
from tcc.frontend.pytorch.effects.holders import is_same
from tcc.relay_ir.program import Write


class Containers:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self._before: list[tuple[tuple[Any, ...], Any, dict[Any, Any]]] = []
        for name, argument in arguments.items():
            self._remember((name,), argument)

    def _remember(self, path: tuple[Any, ...], node: Any) -> None:
        if (parts := trees.children(node)) is not None:
            self._before.append((path, node, parts))
            for key, part in parts.items():
                self._remember((*path, key), part)

    def writes(self, leaf: trees.Leaf) -> tuple[Write, ...]:
        found = []
        for path, node, before in self._before:
            after = trees.children(node) or {}
            new = {key: x for key, x in after.items() if not is_same(x, before.get(key, ABSENT))}
            if new or list(after) != list(before):
                label = ".".join(map(str, path))
                described = {key: trees.describe(x, f"{label}.{key}", leaf) for key, x in new.items()}
                found.append(Write(path, tuple(after), described))
        return tuple(found)
