"""Lets a PyTorch model run many times from the same state, and leaves the user's objects as they were."""

import copy
import io
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import CodeType, FunctionType, GeneratorType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tcc.frontend.pytorch.effects import bytecode
from tcc.frontend.pytorch.effects.heap import Heap
from tcc.frontend.pytorch.effects.holders import GENERATORS, is_a
from tcc.frontend.pytorch.effects.ownership import is_library
from tcc.frontend.pytorch.sources import Inputs, Source, inspect_model
from tcc.relay_ir.errors import TccError

_SHARED = (GeneratorType, io.IOBase, type(threading.Lock()), type(threading.RLock()))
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
    shared = {id(x): x for layer in owner.modules() for x in vars(layer).values() if isinstance(x, _SHARED)}
    try:
        return copy.deepcopy(model, computed | shared)
    except (TypeError, NotImplementedError) as error:
        raise TccError(
            f"verification works on a copy of the model, which cannot be made: {error}.\n"
            "Take that attribute off the model while it is verified."
        ) from error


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
    heap = _reached_by(model)
    owner = owner_of(model)
    own = set() if owner is None else {id(x) for x in (*owner.parameters(), *owner.buffers())}
    saved = [(x, x.data, x.data.clone()) for x in heap.seen.values() if _is_dense(x) and id(x) not in own]
    try:
        yield
    finally:
        heap.restore()
        for each in saved:
            _put_values_back(*each)


def _reached_by(model: Any) -> Heap:
    """Tracing watches the code that runs. Here nothing is traced, so all of the user's code counts that might run."""
    heap = Heap(stand_in=lambda value: value)
    heap.watch(model)
    done = 0
    while reached := list(heap.seen.values())[done:]:
        done += len(reached)
        for function in filter(_is_users_function, reached):
            for facts in map(bytecode.facts, _with_nested(function.__code__)):
                heap.watch_globals(function.__globals__, sorted(facts.names), facts.stored)
    # These move on, so that a model that draws from one is seen not to repeat its answer.
    heap.holders = {key: x for key, x in heap.holders.items() if not is_a(x.thing, (*GENERATORS, io.IOBase))}
    return heap


def _with_nested(code: CodeType) -> list[CodeType]:
    return [code, *(each for inner in code.co_consts if isinstance(inner, CodeType) for each in _with_nested(inner))]


def _is_users_function(x: Any) -> bool:
    """One from outside the installed libraries."""
    is_own = type(x) is FunctionType and not is_library(x.__globals__.get("__name__"))
    return is_own and not x.__code__.co_filename.startswith(_LIBRARIES)


def _is_dense(x: Any) -> bool:
    is_tensor = type(x) in (torch.Tensor, nn.Parameter)
    return is_tensor and x.layout == torch.strided and not (x.is_meta or x.is_quantized or x.is_nested)


def _put_values_back(x: torch.Tensor, memory: torch.Tensor, before: torch.Tensor) -> None:
    if (x.data_ptr(), x.shape) != (memory.data_ptr(), memory.shape):
        x.data = memory
    if not (memory.equal(before) or memory.allclose(before, 0, 0, equal_nan=True)):
        with torch.inference_mode(memory.is_inference()):
            memory.copy_(before)
