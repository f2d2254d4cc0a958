"""Takes the tensors out of a call's nested arguments, and puts its results into the structure that the model returns.

A tree is a dict whose "kind" is tensor, complex, number, constant, float, tuple, list, dict or record.
"""

import collections
import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import cache, reduce
from operator import itemgetter
from typing import Any

import numpy as np

from tcc.relay_ir.errors import TccError
from tcc.relay_ir.program import CACHE_SETTINGS, CACHES, is_cache

Tree = dict[str, Any]
# A manifest must not be able to import what it likes. These are imported if need be; others only if the caller has.
_TRUSTED_PACKAGES = ("transformers",)


class Arguments:
    """Matches a call with the arguments that the model was compiled for."""

    def __init__(self, manifest: dict[str, Any]) -> None:
        self._inputs = manifest["inputs"]
        self._trees, self._positional, self._defaults = (
            manifest[key] for key in ("arguments", "positional", "defaults")
        )
        self._demands = manifest["demands"]
        self._writes = [
            (write["path"], write["keys"], {key: builder(tree) for key, tree in write["new"]})
            for write in manifest["writes"]
        ]
        plain = [{"kind": "tensor", "index": index} for index in range(len(self._inputs))]
        is_plain = (
            len(self._trees) == len(plain) and list(map(self._trees.get, self._positional[: len(plain)])) == plain
        )
        # The number of positional arguments that are the tensors as they stand, if there is such a call.
        self.plain_count = len(plain) if is_plain and "identity" not in self._demands else None

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if len(args) > len(self._positional):
            raise self._wrong_call(f"{len(args)} were given by position")
        given = dict(zip(self._positional, args, strict=False))
        if repeated := given.keys() & kwargs.keys():
            raise self._wrong_call(f"'{min(repeated)}' was given twice")
        given.update(kwargs)
        found: dict[int, Any] = {}
        for name, value in given.items():
            if name not in self._trees and name not in self._defaults:
                raise self._wrong_call(f"'{name}' was given")
            self._match(self._trees.get(name) or self._defaults[name], value, name, found)
        for name, tree in self._trees.items():
            if name not in given and self._defaults.get(name) != tree:
                raise self._wrong_call(f"'{name}' is missing")
        tensors = [found[index] for index in range(len(self._inputs))]
        if self._writes:
            _check_apart(given, "", {})
        if self._demands:
            self._check_demands(list(kwargs), tensors)
        return tensors

    def _check_demands(self, keywords: list[str], tensors: list[Any]) -> None:
        wanted = [name for name in self._trees if name in keywords and name not in self._positional]
        if "order" in self._demands and [name for name in keywords if name in wanted] != wanted:
            raise _misordered("the keyword arguments", wanted)
        first: dict[int, str] = {}
        for spec, tensor in zip(self._inputs, tensors, strict=True) if "identity" in self._demands else ():
            if (other := first.setdefault(id(tensor), spec["name"])) != spec["name"]:
                raise TccError(
                    f"'{spec['name']}' is the same tensor as '{other}', which in the example it was not, and the "
                    "model asks with `is`.\nCompile it with an example that passes one tensor for both."
                )

    def write_back(self, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Any]) -> None:
        """Leaves in the caller's containers what the model does."""
        given = dict(zip(self._positional, args, strict=False)) | dict(kwargs)
        containers = [reduce(_part, path, given) for path, _, _ in self._writes]
        for container, (_, keys, new) in zip(containers, self._writes, strict=True):
            entries = {key: new[key](results) if key in new else _part(container, key) for key in keys}
            if isinstance(container, list):
                container[:] = entries.values()
            elif isinstance(container, MutableMapping):
                container.clear()
                container.update(entries)
            else:
                for key in new:
                    setattr(container, key, entries[key])

    def _wrong_call(self, fault: str) -> TccError:
        count = len(self._trees)
        return TccError(
            f"this module takes {count} argument{'s' * (count != 1)} ({', '.join(self._trees)}), but {fault}.\n"
            "Call it with the arguments that it was compiled for."
        )

    def _match(self, tree: Tree, value: Any, path: str, found: dict[int, Any]) -> None:
        kind = tree["kind"]
        if kind == "tensor":
            if found.setdefault(tree["index"], value) is not value:
                raise _mismatch(path, "a tensor of its own", f"the same one as '{self._inputs[tree['index']]['name']}'")
        elif kind == "complex":
            found[tree["index"]] = _as_pairs(value, path, self._inputs[tree["index"]])
        elif kind == "number":
            dtype = self._inputs[tree["index"]]["dtype"]
            if not isinstance(value, int | float | np.number) or not np.can_cast(type(value), dtype, "same_kind"):
                raise _mismatch(path, _describe(value), f"a number of type {dtype}")
            found[tree["index"]] = np.array(value, dtype)
        elif kind in ("constant", "float"):
            # Equality is not enough: 1, 1.0 and True promote differently, and NaN differs from itself.
            value = value.item() if isinstance(value, np.generic) else value
            if _describe(value) != _describe(_constant(tree)):
                raise _mismatch(path, _describe(value), _describe(_constant(tree)))
        elif kind in ("tuple", "list") or (tree.get("is_tuple") and not hasattr(value, "_fields")):
            items = tree["items"] if kind != "record" else [item for _, item in tree["items"]]
            if not isinstance(value, tuple | list) or len(value) != len(items):
                raise _mismatch(path, _describe(value), f"a sequence of {len(items)}")
            if "kinds" in self._demands and isinstance(value, list) != (kind == "list"):
                raise _mismatch(path, _describe(value), "a list" if kind == "list" else "a tuple")
            for index, item in enumerate(items):
                self._match(item, value[index], f"{path}[{index}]", found)
        else:
            fields, keys = _fields(value), [key for key, _ in tree["items"]]
            extra = [key for key in fields if key not in keys and (kind == "dict" or fields[key] is not None)]
            if extra or not fields.keys() >= set(keys) or (kind == "dict" and not isinstance(value, Mapping)):
                raise _mismatch(path, _describe(value), f"one with the keys {keys}")
            if "order" in self._demands and [key for key in fields if key in keys] != keys:
                raise _misordered(f"the keys of '{path}'", keys)
            for key, item in tree["items"]:
                self._match(item, fields[key], f"{path}[{key!r}]", found)


def _as_pairs(z: Any, path: str, spec: dict[str, Any]) -> Any:
    if "complex" not in str(getattr(z, "dtype", "")):
        raise _mismatch(path, f"of {z.dtype}" if hasattr(z, "dtype") else _describe(z), "a complex tensor")
    if isinstance(z, np.ndarray | np.generic):
        return np.asarray(z)[..., None].view(z.real.dtype)
    if z.is_conj() and spec["is_updated"]:
        raise TccError(f"the model writes to '{path}', which is a conjugated view.\nPass its resolve_conj().")
    return sys.modules["torch"].view_as_real(z.resolve_conj())


def _from_pairs(pairs: Any) -> Any:
    if isinstance(pairs, np.ndarray):
        return pairs.view(f"c{2 * pairs.itemsize}")[..., 0]
    return sys.modules["torch"].view_as_complex(pairs)


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_cache(value):
        return {name: x for name, x in vars(value).items() if name not in CACHE_SETTINGS}
    return value._asdict() if hasattr(value, "_asdict") else {}


def _check_apart(node: Any, path: str, seen: dict[int, str]) -> None:
    parts = dict(enumerate(node)) if isinstance(node, list | tuple) else _fields(node)
    if parts and not isinstance(node, tuple) and seen.setdefault(id(node), path) != path:
        raise TccError(
            f"'{path}' is the same container as '{seen[id(node)]}', and the model writes to its containers.\n"
            "Pass a copy of one of them."
        )
    for key, part in parts.items():
        _check_apart(part, f"{path}.{key}".lstrip("."), seen)


def _part(container: Any, key: Any) -> Any:
    return container[key] if isinstance(container, Mapping) or isinstance(key, int) else getattr(container, key)


def _misordered(what: str, keys: list[Any]) -> TccError:
    return TccError(
        f"{what} are in another order than the example's, and the model's results depend on it.\n"
        f"Give them in the order {keys}, or compile the model with an example in this order."
    )


def _constant(tree: Tree) -> Any:
    return float(tree["value"]) if tree["kind"] == "float" else tree["value"]


def _describe(value: Any) -> str:
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    name = f"a {type(value).__name__}"
    if isinstance(value, tuple | list):
        return f"{name} of {len(value)}"
    return f"{name} with the keys {list(value)}" if isinstance(value, Mapping) else name


def _mismatch(path: str, given: str, wanted: str) -> TccError:
    return TccError(
        f"argument '{path}' is {given}, but this module was compiled for {wanted}.\n"
        "All but the values of tensors is fixed at compile time. Compile the model again with these arguments."
    )


def builder(tree: Tree) -> Callable[[Sequence[Any]], Any]:
    """The function that arranges a call's results as the tree says."""
    kind = tree["kind"]
    if kind == "tensor":
        return itemgetter(tree["index"])
    if kind == "complex":
        return lambda results: _from_pairs(results[tree["index"]])
    if kind == "number":
        return lambda results: results[tree["index"]].item()
    if kind in ("constant", "float"):
        return lambda results: _constant(tree)
    if kind in ("tuple", "list"):
        container, items = tuple if kind == "tuple" else list, [builder(item) for item in tree["items"]]
        return lambda results: container([item(results) for item in items])
    fields = {key: builder(item) for key, item in tree["items"]}
    if kind == "dict":
        return lambda results: {key: field(results) for key, field in fields.items()}
    record = tree["class"], tuple(fields), tree["is_tuple"]
    return lambda results: _record_maker(*record)({key: field(results) for key, field in fields.items()})


@cache
def _record_maker(name: str, keys: tuple[str, ...], is_tuple: bool) -> Callable[[dict[str, Any]], Any]:
    """Makes the model's own class where that is at hand and is a mere container, and else a stand-in."""
    found = _find_class(name)
    if is_tuple:
        if found and issubclass(found, tuple) and hasattr(found, "n_fields"):  # such as torch.return_types.max
            return lambda fields: found(tuple(fields.values()))
        if not (found and issubclass(found, tuple) and getattr(found, "_fields", None) == keys):
            label = name.replace(":", ".").rpartition(".")[2]
            make_class: Any = collections.namedtuple
            found = make_class(label if label.isidentifier() else "Result", keys, rename=True)
        return lambda fields: found(*fields.values())
    if found and dataclasses.is_dataclass(found):
        return lambda fields: _make_dataclass(found, fields)
    if found and found.__module__ == CACHES:
        return lambda fields: _make_cache(found, fields)
    if found and issubclass(found, dict) and not issubclass(found, collections.defaultdict):
        return found
    return dict


def _make_dataclass(cls: Any, fields: dict[str, Any]) -> Any:
    """The fields are what `__post_init__` left, so it must not run again, unless it fills a dict's items."""
    if issubclass(cls, dict):
        return cls(**fields)
    made = object.__new__(cls)
    for key, value in fields.items():
        object.__setattr__(made, key, value)
    return made


def _make_cache(cls: Any, fields: dict[str, Any]) -> Any:
    """A cache or one of its layers, whose settings follow from its tensors."""
    held = [x for part in fields.values() for x in (part.values() if isinstance(part, dict) else [part])]
    like = next((x for x in held if getattr(x, "ndim", 0)), None)
    return _make_dataclass(cls, {name: getattr(like, name, None) for name in CACHE_SETTINGS} | fields)


def _find_class(name: str) -> Any:
    module, _, path = name.partition(":")
    if module.partition(".")[0] in _TRUSTED_PACKAGES and sys.modules.get("torch"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None
