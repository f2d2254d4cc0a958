"""Reads `dynamic_shapes`, in torch.export's format, into a shape over symbols for each input."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tcc.frontend.pytorch.trees import children
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.program import is_cache
from tcc.relay_ir.symbolic import Dim, Symbol, free, substitute

_STAND_IN = 2
"""The size to trace with where the example's is 0 or 1, which torch would take for empty or for a broadcast."""


@dataclass
class Declaration:
    """The inputs' shapes, by label."""

    static: frozenset[str]
    """The names of the optional sizes that turned out to be fixed."""
    shapes: dict[str, Shape] = field(default_factory=dict)
    examples: dict[Symbol, int] = field(default_factory=dict)
    optional: set[Symbol] = field(default_factory=set)
    """Those given as `Dim.AUTO`, which the model may fix."""

    def read(self, arguments: dict[str, Any], specification: Any) -> None:
        if isinstance(specification, Narrowed):
            whole, sizes = specification.declaration, specification.sizes
            self.shapes = {label: tuple(substitute(n, sizes) for n in shape) for label, shape in whole.shapes.items()}
            self.examples = {symbol: size for symbol, size in whole.examples.items() if symbol not in sizes}
            return
        if hasattr(specification, "dynamic_shapes"):
            specification = _from_collection(arguments, specification)
        if isinstance(specification, Mapping):
            if unknown := [name for name in specification if name not in arguments]:
                raise _error(f"names '{unknown[0]}', but the model's inputs are ({', '.join(arguments)})")
            entries = [specification.get(name) for name in arguments]
        else:
            entries = _entries("the model's inputs", arguments, specification)
        for (name, argument), entry in zip(arguments.items(), entries, strict=True):
            self._read(name, argument, entry)

    def _read(self, label: str, argument: Any, entry: Any) -> None:
        if isinstance(argument, torch.Tensor):
            sizes = _by_axis(label, argument.dim(), entry)
            self.shapes[label] = tuple(self._size(label, a, n, sizes.get(a)) for a, n in enumerate(argument.shape))
        elif is_cache(argument):
            axes = {} if entry is None else _by_axis(label, 4, entry)
            self._read_cache(label, argument, axes, re.sub(r"\W", "_", f"{label}_length"))
        elif (parts := children(argument)) is not None:
            for (key, part), inner in zip(parts.items(), _entries(f"'{label}'", parts, entry), strict=True):
                self._read(f"{label}.{key}", part, inner)
        elif entry not in (None, True) and getattr(getattr(entry, "type", None), "name", "") not in ("AUTO", "STATIC"):
            raise _error(f"makes '{label}' dynamic, but it is not a tensor and so is fixed at compile time")

    def _read_cache(self, label: str, node: Any, axes: dict[int, Any], length: str) -> None:
        """`axes` are those of all its keys and values. Where these grow, their length is dynamic in any case."""
        for key, part in (children(node) or {}).items():
            inner, batch = f"{label}.{key}", {0: axes.get(0)}
            if not isinstance(part, torch.Tensor):
                source = batch | {2: torch.export.Dim.AUTO if axes else None}
                self._read_cache(inner, part, source if key == "cross_attention_cache" else axes, length)
            elif key not in ("keys", "values") or part.dim() != 4:
                self._read(inner, part, batch if part.dim() > 1 else None)
            elif 2 in axes or node.is_compileable or node.is_sliding or length in self.static:
                self._read(inner, part, axes)
            else:
                self._read(inner, part, axes | {2: torch.export.Dim(length)})
                self.optional |= free(self.shapes[inner][2])

    def _size(self, label: str, axis: int, example: int, entry: Any) -> Dim:
        where = f"axis {axis} of '{label}'"
        if isinstance(entry, bool):
            entry = torch.export.Dim.DYNAMIC if entry else None
        if isinstance(entry, str) and entry.isidentifier():
            return self._symbol(entry, None, None, example, where)
        if entry is None or isinstance(entry, int):
            if entry not in (None, example):
                raise _error(f"fixes {where} at {entry}, but the example has {example}")
            return example
        if isinstance(entry, torch.export.Dim):
            root = getattr(entry, "root", entry)
            derive = getattr(entry, "fn", int)
            offset, scale = derive(0), derive(1) - derive(0)
            if (example - offset) % scale:
                raise _error(f"gives {where} as {entry.__name__}, which the example's {example} is not")
            return self._symbol(root.__name__, root.min, root.max, (example - offset) // scale, where) * scale + offset
        kind = getattr(getattr(entry, "type", None), "name", None)
        if kind not in ("AUTO", "DYNAMIC", "STATIC"):
            raise _error(f"gives {where} as {entry!r}, which is not a torch.export.Dim, a name, an integer or None")
        name = re.sub(r"\W", "_", f"{label}_{axis}")
        if kind == "STATIC" or name in self.static:
            return example
        symbol = self._symbol(name, entry.min, entry.max, example, where)
        if kind == "AUTO":
            self.optional.add(symbol)
        return symbol

    def _symbol(self, name: str, least: Any, most: Any, example: int, where: str) -> Symbol:
        lo, last = int(least or 0), most if isinstance(most, int) else None
        if example < lo or (last is not None and example > last):
            raise _error(f"holds {name} to [{lo}, {'inf' if last is None else last}], but at {where} it is {example}")
        symbol = Symbol(name, lo, last, max(example, min(_STAND_IN, last or _STAND_IN)))
        for other, size in self.examples.items():
            if other.name == name and (other is not symbol or size != example):
                problem = f"is both {size} and {example}" if size != example else "has two different ranges"
                raise _error(f"uses {name} at {where} and elsewhere, but it {problem}")
        self.examples[symbol] = example
        return symbol


@dataclass(frozen=True)
class Narrowed:
    """Stands for `dynamic_shapes` in another trace of a model, in which some of its dynamic sizes are fixed."""

    declaration: Declaration
    sizes: Mapping[Symbol, int]


def _from_collection(arguments: dict[str, Any], collection: Any) -> Any:
    if not isinstance(collection, torch.export.ShapesCollection):
        raise _error(f"is a {type(collection).__name__}, which tcc does not read")

    def entry(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return collection[argument]
        parts = children(argument)
        return parts and [entry(part) for part in parts.values()]

    return [entry(argument) for argument in arguments.values()]


def _entries(owner: str, parts: Mapping[Any, Any], entry: Any) -> list[Any]:
    if entry is None or isinstance(entry, bool):
        return [entry or None] * len(parts)
    if isinstance(entry, Mapping) and entry.keys() <= parts.keys():
        return [entry.get(key) for key in parts]
    if isinstance(entry, Sequence) and len(entry) == len(parts):
        return list(entry)
    raise _error(f"does not have one entry for each of {owner}: ({', '.join(map(str, parts))})")


def _by_axis(label: str, rank: int, entry: Any) -> dict[int, Any]:
    if entry is None or isinstance(entry, bool):
        return dict.fromkeys(range(rank), torch.export.Dim.AUTO if entry else None)
    if isinstance(entry, Mapping) and all(isinstance(axis, int) and -rank <= axis < rank for axis in entry):
        return {axis % rank: size for axis, size in entry.items()}
    if isinstance(entry, Sequence) and len(entry) == rank:
        return dict(enumerate(entry))
    raise _error(f"gives {entry!r} for '{label}', which has {rank} axes")


def _error(problem: str) -> TccError:
    return TccError(
        f"dynamic_shapes {problem}.\n"
        "Give each input's dynamic axes as torch.export takes them, or by name, as in {'x': {0: 'batch'}}."
    )
