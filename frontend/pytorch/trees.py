"""Nested arguments and results: tuples, lists, dicts, named tuples, dataclasses and transformers' caches."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tcc.relay_ir.limits import check_nesting
from tcc.relay_ir.program import CACHE_SETTINGS, Record, Slot, Tree, is_cache

Leaf = Callable[[str, Any], Any]
"""Takes a leaf's label, such as "pair.0", and the leaf."""


def children(node: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, field or position. None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, tuple | list):
        return dict(zip(_field_names(node) or range(len(node)), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if is_cache(node):
        return {name: x for name, x in vars(node).items() if name not in CACHE_SETTINGS}
    return None


def _field_names(node: Any) -> tuple[str, ...]:
    # torch.return_types are struct sequences, which have no `_fields`.
    return getattr(node, "_fields", None) or getattr(node, "__match_args__", ())


def describe(node: Any, label: str, leaf: Leaf, depth: int = 0) -> Tree:
    """The structure as a signature holds it."""
    parts = children(node)
    if parts is None:
        return leaf(label, node)
    check_nesting(depth + 1, "the model's arguments or results")
    parts = {key: describe(part, f"{label}.{key}", leaf, depth + 1) for key, part in parts.items()}
    if isinstance(node, tuple | list) and not _field_names(node):
        return list(parts.values()) if isinstance(node, list) else tuple(parts.values())
    if type(node) is dict or type(node).__module__.startswith("torch.fx"):
        return parts
    return Record(f"{type(node).__module__}:{type(node).__qualname__}", parts, isinstance(node, tuple))


def filled(tree: Tree, parts: Sequence[Tree]) -> Tree:
    """The tree with one of the parts for each slot."""
    if isinstance(tree, Slot):
        return parts[tree.index]
    if isinstance(tree, Record):
        return dataclasses.replace(tree, fields=filled(tree.fields, parts))
    if isinstance(tree, dict):
        return {key: filled(item, parts) for key, item in tree.items()}
    return type(tree)(filled(item, parts) for item in tree)


def rebuild(node: Any, label: str, leaf: Leaf) -> Any:
    """The same containers, around other leaves."""
    parts = children(node)
    if parts is None:
        return leaf(label, node)
    parts = {key: rebuild(part, f"{label}.{key}", leaf) for key, part in parts.items()}
    if isinstance(node, tuple | list):
        return getattr(node, "_make", type(node))(list(parts.values()))
    if is_cache(node) or (dataclasses.is_dataclass(node) and not isinstance(node, Mapping)):
        node = copy.copy(node)
        for name, part in parts.items():
            object.__setattr__(node, name, part)
        return node
    return type(node)(**parts) if dataclasses.is_dataclass(node) else _same_mapping(node, parts)  # type: ignore[misc]


def _same_mapping(node: Any, parts: dict[Any, Any]) -> Any:
    try:
        return type(node)(parts)
    except TypeError:
        return parts
