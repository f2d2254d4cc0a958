"""Reads and writes what any mutable object holds, as one dict of entries."""

import array
import io
import pickle
import random
import threading
from abc import ABC
from collections import OrderedDict, deque
from contextvars import ContextVar
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic, NamedTuple, cast
from weakref import ReferenceType

import numpy as np
import torch

from tcc.frontend.pytorch.effects.ownership import is_library, is_model_class, is_reporting, package

Entries = dict[Any, Any]
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
SEALED = (np.ndarray, bytearray, array.array, io.IOBase, *GENERATORS)
"""These have one entry, which stands for all of their content."""

_MOST_CLASSES = 4096
_BARE_CLASSES = (object, ABC, Generic, SimpleNamespace, torch.nn.Module)
_ENTERED = ("torch.nn", "torch.distributions", "torch.ao", "torch.optim", "torch.utils.data", "torch.quasirandom")
_MACHINERY = frozenset(
    (
        *("logging", "threading", "multiprocessing", "concurrent", "asyncio", "importlib", "_frozen_importlib"),
        *("enum", "typing", "pathlib", "tcc", "sympy", "numpy", "torch"),
    )
)


class Attribute(NamedTuple):
    """The key of an attribute, beside the plain keys of a container's items."""

    name: str


CONTENT = Attribute("")


class Content:
    """A copy of a sealed object's content, which compares by its bytes."""

    def __init__(self, value: Any, text: bytes) -> None:
        self.value, self.text = value, text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Content) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` that runs none of the value's code."""
    return issubclass(type(value), kinds)


def is_holder(value: Any) -> bool:
    if is_a(value, type):
        return is_model_class(value)
    if is_a(value, np.ndarray):
        return value.flags.writeable and not is_a(value, np.memmap)
    if is_a(value, io.IOBase):
        return not value.closed and value.readable() and value.seekable()
    if is_a(value, FunctionType):
        return not is_library(value.__globals__.get("__name__"))
    kind: Any = type(value)
    return _has_entries(kind)


@lru_cache(_MOST_CLASSES)
def _has_entries(kind: Any) -> bool:
    if issubclass(kind, (ModuleType, tuple, int, float, str, random.SystemRandom)):
        return False
    if issubclass(
        kind, (dict, list, set, deque, CellType, ContextVar, torch.nn.Module, torch._C.ScriptModule, *SEALED)
    ):
        return True
    module = str(kind.__module__)
    is_machinery = (package(module) in _MACHINERY and is_library(module)) or is_reporting(module)
    if is_machinery and not module.startswith(_ENTERED) and kind not in (torch.Tensor, threading.Event):
        return False
    return _has_dict(kind) or bool(_slots(kind))


def is_wholly_the_models(holder: Any) -> bool:
    """Whether it has only attributes, and no library has methods that use them."""
    kind: Any = holder if is_a(holder, type) else type(holder)
    return all(is_model_class(base) or base in _BARE_CLASSES for base in kind.__mro__)


def hidden(value: Any) -> list[Any]:
    """What can be reached through a value, other than its entries."""
    if is_a(value, FunctionType):
        if is_holder(value):
            return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
        # A library's decorator keeps the model's function in a closure.
        return [x for cell in value.__closure__ or () for x in read(cell).values() if callable(x)]
    if is_a(value, MethodType):
        return [value.__func__, value.__self__]
    if is_a(value, BuiltinMethodType):
        return [value.__self__]
    if is_a(value, partial):
        return [value.func, value.args, value.keywords]
    if is_a(value, property):
        return [value.fget, value.fset]
    if is_a(value, (staticmethod, classmethod)):
        return [value.__func__]
    if is_a(value, ReferenceType):
        return [value()]
    if is_a(value, (frozenset, MappingProxyType)):
        return list(value.values() if is_a(value, MappingProxyType) else value)
    if is_a(value, type):
        return [*value.__bases__, type(value)] if is_model_class(value) else []
    return [type(value)] if is_model_class(type(value)) else []


def glance(holder: Any) -> list[Any] | None:
    """Objects that are all the same ones for as long as the entries are. None where only `read` can tell."""
    kind: Any = type(holder)
    if kind is dict or kind is OrderedDict:
        return [*holder, *holder.values()]
    if kind is list or kind is set:
        return [*holder]
    if not _is_plain(kind):
        return None
    attributes = _attributes(holder)
    return [*attributes, *attributes.values(), *(_autograd(holder).values() if issubclass(kind, torch.Tensor) else ())]


def read(holder: Any) -> Entries:
    kind: Any = type(holder)
    if kind is dict or kind is OrderedDict:
        return dict(holder.items())
    if issubclass(kind, type):
        return {
            Attribute(name): x
            for name, x in vars(holder).items()
            if name[:2] + name[-2:] != "____" or is_a(x, FunctionType)
        }
    if issubclass(kind, SEALED):
        return {CONTENT: _content(holder)}
    entries = _items(holder)
    if _has_dict(kind):
        entries |= {Attribute(name): x for name, x in _attributes(holder).items()}
    if issubclass(kind, torch.Tensor):
        entries |= {Attribute(name): x for name, x in _autograd(holder).items()}
    for name, slot in _slots(kind).items():
        try:
            entries[Attribute(name)] = slot.__get__(holder)
        except AttributeError:
            continue
    return entries


def _autograd(tensor: torch.Tensor) -> dict[str, Any]:
    with torch._C.DisableTorchFunction():
        return {"requires_grad": tensor.requires_grad, "grad": tensor.grad} if tensor.is_leaf else {}


def entries(value: Any) -> Entries:
    """Of anything."""
    return dict(enumerate(tuple.__iter__(value))) if is_a(value, tuple) else read(value) if is_holder(value) else {}


def _items(holder: Any) -> Entries:
    if is_a(holder, dict):
        return dict(_base(holder).items(holder))
    if is_a(holder, (list, deque)):
        return dict(enumerate(_base(holder).__iter__(holder)))
    if is_a(holder, set):
        return dict.fromkeys(set.__iter__(holder))
    if is_a(holder, torch._C.ScriptModule):
        return {name: holder.getattr(name) for name in script_variables(holder)}
    try:
        if is_a(holder, (CellType, ContextVar)):
            return {CONTENT: holder.cell_contents if is_a(holder, CellType) else holder.get()}
    except (ValueError, LookupError):
        pass
    return {}


def write(holder: Any, entries: Entries) -> None:
    """Changes only what differs, since another thread may be running the model."""
    now = read(holder)
    if is_a(holder, SEALED):
        if now != entries:
            _set_content(holder, entries[CONTENT])
        return
    for key in now | entries:
        if type(key) is Attribute and (key not in now or key not in entries or now[key] is not entries[key]):
            _set_attribute(holder, key, *([entries[key]] if key in entries else []))
    now, items = ({key: x for key, x in each.items() if type(key) is not Attribute} for each in (now, entries))
    if same_entries(now, items):
        return
    if is_a(holder, torch._C.ScriptModule):
        for name, value in items.items():
            holder.setattr(name, value)
    elif is_a(holder, dict):
        base, kept = _base(holder), [key for key in now if key in items]
        for key in now:
            if key not in items or not same_keys(kept, list(items)[: len(kept)]):
                base.__delitem__(holder, key)
        for key, value in items.items():
            base.__setitem__(holder, key, value)
    else:
        _base(holder).clear(holder)
        set.update(holder, items) if is_a(holder, set) else _base(holder).extend(holder, items.values())


def _set_attribute(holder: Any, key: Attribute, *value: Any) -> None:
    """With no value, removes it."""
    if is_a(holder, CellType):
        (setattr if value else delattr)(holder, "cell_contents", *value)
    elif is_a(holder, ContextVar):
        for each in value:
            holder.set(each)
    elif key.name in ("requires_grad", "grad") and is_a(holder, torch.Tensor):
        with torch._C.DisableTorchFunction():
            setattr(holder, key.name, *value)
    elif is_a(holder, type):
        (type.__setattr__ if value else type.__delattr__)(holder, key.name, *value)
    elif slot := _slots(cast(Any, type(holder))).get(key.name):
        (slot.__set__ if value else slot.__delete__)(holder, *value)
    else:
        (dict.__setitem__ if value else dict.__delitem__)(_attributes(holder), key.name, *value)


def same_keys(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(x is y or (hash(x) == hash(y) and x == y) for x, y in zip(a, b, strict=True))


def same_entries(a: Entries, b: Entries) -> bool:
    return same_keys(a, b) and all(map(is_same, a.values(), b.values()))


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    return a == b if type(a) in (str, bytes, int, Content) else type(a) is float and repr(a) == repr(b)


def script_variables(module: Any) -> list[str]:
    """The attributes of a TorchScript module that its own methods may change, and the tensors that could alias one."""
    graphs = [module._get_method(method).graph for method in module._method_names()]
    assigned = [node.s("name") for graph in graphs for node in graph.findAllNodes("prim::SetAttr")]
    kinds = ("ListType", "DictType", *["TensorType"] * bool(assigned))
    reads = [node for graph in graphs for node in graph.findAllNodes("prim::GetAttr")]
    names = dict.fromkeys([*assigned, *(node.s("name") for node in reads if node.output().type().kind() in kinds)])
    return [name for name in names if module.hasattr(name)]


def _content(holder: Any) -> Content:
    if is_a(holder, GENERATORS):
        if is_a(holder, np.random.Generator):
            state = holder.bit_generator.state
        else:
            state = holder.getstate() if is_a(holder, random.Random) else holder.get_state(legacy=False)
        return Content(state, pickle.dumps(state))
    if is_a(holder, io.IOBase):
        return Content(position := 0 if holder.closed else holder.tell(), str(position).encode())
    if is_a(holder, np.ndarray):
        return Content(holder.copy(), holder.tobytes()) if holder.dtype.hasobject else Content(None, holder.tobytes())
    return Content(None, bytes(holder))


def _set_content(holder: Any, content: Content) -> None:
    value = content.text if content.value is None else content.value
    if is_a(holder, np.random.Generator):
        holder.bit_generator.state = value
    elif is_a(holder, GENERATORS):
        (holder.setstate if is_a(holder, random.Random) else holder.set_state)(value)
    elif is_a(holder, io.IOBase):
        if not holder.closed:
            holder.seek(value)
    elif is_a(holder, np.ndarray):
        holder[...] = value if holder.dtype.hasobject else np.frombuffer(value, holder.dtype).reshape(holder.shape)
    else:
        holder[:] = array.array(holder.typecode, value) if is_a(holder, array.array) else value


def _base(holder: Any) -> Any:
    """The builtin container whose methods reach the items, whatever a subclass overrides."""
    return next(base for base in (OrderedDict, dict, list, deque, set) if is_a(holder, base))


def _attributes(holder: Any) -> dict[str, Any]:
    return (threading.local if is_a(holder, threading.local) else object).__getattribute__(holder, "__dict__")


@lru_cache(_MOST_CLASSES)
def _is_plain(kind: type) -> bool:
    """Whether its instances' entries are those of their `__dict__`."""
    is_special = issubclass(kind, (type, dict, list, set, deque, torch._C.ScriptModule, *SEALED))
    return not is_special and _has_dict(kind) and not _slots(kind)


@lru_cache(_MOST_CLASSES)
def _has_dict(kind: type) -> bool:
    found = (vars(base).get("__dict__") for base in kind.__mro__)
    return issubclass(kind, threading.local) or any(
        isinstance(each, GetSetDescriptorType | MemberDescriptorType) for each in found
    )


@lru_cache(_MOST_CLASSES)
def _slots(kind: type) -> dict[str, Any]:
    own = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: x for base in own for name, x in vars(base).items() if isinstance(x, MemberDescriptorType)}
