"""Lets a PyTorch model run many times from the same state, and leaves the user's objects as they were."""

import copy
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tcc.frontend.pytorch.sources import Inputs, Source, inspect_model

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def copy_inputs(inputs: Any) -> Any:
    """A copy that keeps strides, offsets and shared storage, which `Tensor.clone` does not."""
    return copy.deepcopy(tree_map_only(torch.Tensor, _once_each(torch.Tensor.detach), inputs))


def _once_each(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """So that a tensor that is passed twice stays one tensor."""
    made: dict[int, Any] = {}
    return lambda x: made[id(x)] if id(x) in made else made.setdefault(id(x), function(x))


def owner_of(model: Any) -> nn.Module | None:
    return owner if isinstance(owner := getattr(model, "__self__", model), nn.Module) else None


def copy_model(model: Any) -> Any:
    """A copy of a module, or of a method with its module. A function is returned as it is."""
    if (owner := owner_of(model)) is None:
        return model
    # deepcopy refuses computed tensors, such as the weight that weight_norm leaves on a layer.
    computed = {
        id(value): value.detach().clone()
        for layer in owner.modules()
        for value in vars(layer).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    generators = {id(x): x for layer in owner.modules() for x in vars(layer).values() if isinstance(x, GeneratorType)}
    return copy.deepcopy(model, computed | generators)


def fresh_source(model: Any, inputs: Inputs) -> Source:
    """Of a copy of a model in any form, with copies of the inputs."""
    spare = copy.deepcopy(model) if isinstance(model, torch.export.ExportedProgram) else copy_model(model)
    args, kwargs = copy_inputs(inputs)
    return replace(inspect_model(spare)[0], args=args, kwargs=kwargs)


@contextmanager
def borrowed(model: Any) -> Iterator[Any]:
    """A model that may be run, and that leaves no trace of it in the original."""
    with restoring(spare := copy_model(model)):
        yield spare


@contextmanager
def restoring(model: Any) -> Iterator[None]:
    """Puts back what no copy holds: the closures, globals and classes of the user's code, and all that they reach."""
    undo: list[Callable[[], Any]] = []
    owner = owner_of(model)
    found: dict[int, Any] = {} if owner is None else {id(x): x for x in (*owner.parameters(), *owner.buffers())}
    pending = [model]
    while pending:
        if id(x := pending.pop()) not in found:
            found[id(x)] = x
            pending += _save(x, undo)
    try:
        yield
    finally:
        for step in undo:
            step()


def _save(x: Any, undo: list[Callable[[], Any]]) -> list[Any]:
    """Notes how to restore one object, and gives those that it refers to."""
    match x:
        case torch.Tensor() if type(x) in (torch.Tensor, nn.Parameter):
            if x.layout == torch.strided and not (x.is_meta or x.is_quantized or x.is_nested):
                undo.append(partial(_put_values_back, x, x.data, x.data.clone()))
        case np.ndarray() if x.flags.writeable:
            undo.append(partial(np.copyto, x, x.copy()))
        case list() | deque() | set():
            undo.append(partial(_refill, x, items := list(x)))
            return items
        case dict():
            undo.append(partial(_refill, x, dict(x)))
            return [*x.values()]
        case tuple():
            return [*x]
        case CellType():
            with suppress(ValueError):  # it is empty
                undo.append(partial(setattr, x, "cell_contents", x.cell_contents))
                return [x.cell_contents]
        case MethodType():
            return [x.__self__, x.__func__]
        case staticmethod() | classmethod():
            return [x.__func__]
        case property():
            return [x.fget, x.fset]
        case partial():
            return [x.func, x.args, x.keywords]
        case FunctionType():
            names = _names(x.__code__) if _is_users(x) else set()
            scope = x.__globals__
            undo.append(partial(_put_back, scope, dict(scope), names, scope.__setitem__, scope.__delitem__))
            return [x.__closure__, x.__defaults__, vars(x), *map(scope.get, names)]
        case type() | ModuleType():
            if _is_users(x):
                undo.append(partial(_put_back, vars(x), dict(vars(x)), None, partial(setattr, x), partial(delattr, x)))
                values = [value for name, value in vars(x).items() if name != "__builtins__"]
                return [*values, *getattr(x, "__bases__", ())]
        case _ if isinstance(x, nn.Module | SimpleNamespace) or _is_users(type(x)):
            return [type(x), getattr(x, "__dict__", None)]
    return []


def _put_values_back(x: torch.Tensor, memory: torch.Tensor, before: torch.Tensor) -> None:
    if (x.data_ptr(), x.shape) != (memory.data_ptr(), memory.shape):
        x.data = memory
    if not (memory.equal(before) or memory.allclose(before, 0, 0, equal_nan=True)):
        with torch.inference_mode(memory.is_inference()):
            memory.copy_(before)


def _put_back(now: Mapping[str, Any], before: dict[str, Any], names: set[str] | None, assign: Any, delete: Any) -> None:
    for name in {*now, *before} if names is None else names:
        if name not in before and name in now:
            delete(name)
        elif name in before and (name not in now or now[name] is not before[name]):
            assign(name, before[name])


def _refill(container: Any, before: list[Any] | dict[Any, Any]) -> None:
    def ids(x: Any) -> list[int]:
        return list(map(id, (*x, *x.values()) if isinstance(x, dict) else x))

    if ids(container) != ids(before):
        container.clear()
        (container.update if isinstance(container, set | dict) else container.extend)(before)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_users(x: Any) -> bool:
    """Whether a function, class or Python module comes from outside the installed libraries."""
    name = str(x.__name__ if isinstance(x, ModuleType) else x.__module__)
    if name.partition(".")[0] in (*sys.stdlib_module_names, "torch", "tcc"):
        return False
    return not str(getattr(sys.modules.get(name), "__file__", "")).startswith(_LIBRARIES)
