"""Makes traced tensors and numbers answer the model's questions about their class and their text as real ones do."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tcc.frontend.pytorch.effects import bytecode
from tcc.frontend.pytorch.effects.ownership import asking_frame, is_model_frame
from tcc.frontend.pytorch.effects.unknown import TEXT, Unknown
from tcc.frontend.pytorch.tracing import raises
from tcc.frontend.pytorch.tracing.lists import GrowingList

if TYPE_CHECKING:
    from tcc.frontend.pytorch.effects.watcher import Watcher

_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@contextmanager
def disguised(watcher: Watcher) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in (FakeTensor, *_NUMBERS):
            for name in ("__repr__", "__format__"):
                stack.enter_context(patch.object(kind, name, _text(watcher, getattr(kind, name))))
        for kind in _NUMBERS:
            # `isinstance` and `match` ask for `__class__` when the type itself does not fit.
            stack.enter_context(patch.object(kind, "__getattribute__", _attribute))
            stack.enter_context(patch.object(kind, "__getattr__", _missing(watcher), create=True))
            stack.enter_context(patch.object(kind, "__bool__", _truth(watcher, kind.__bool__)))  # type: ignore[attr-defined]
        stack.enter_context(patch.object(torch.SymBool, "__init__", _making_bool(watcher, torch.SymBool.__init__)))
        yield


def tensors_disguised() -> AbstractContextManager[Any]:
    """This slows every use of a traced tensor, so it waits for code that asks for `__class__`."""
    return patch.object(FakeTensor, "__getattribute__", _attribute)


def _attribute(traced: Any, name: str) -> Any:
    if name == "__class__" and asking_frame(sys._getframe(1)):
        return _NUMBERS.get(type(traced), torch.Tensor)
    return object.__getattribute__(traced, name)


def _missing(watcher: Watcher) -> Callable[[Any, str], Any]:
    def attribute(self: Any, name: str) -> Any:
        if watcher.is_asked_by(sys._getframe(1)) and hasattr(_NUMBERS[type(self)], name):
            watcher.refuse(f"asks for `{name}` of a number that is not known until it runs", "Use the tensor instead.")
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    return attribute


def _truth(watcher: Watcher, original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def truth(self: Any) -> bool:
        is_asked = watcher.run.numbers and watcher.is_tracing and asking_frame(sys._getframe(1))
        # An assertion needs no second route: generated code checks it.
        answer = watcher.decide(self) if is_asked and not raises.on_either_side() else None
        return original(self) if answer is None else answer

    return truth


def _text(watcher: Watcher, original: Callable[..., str]) -> Callable[..., str]:
    def text(self: Any, *args: Any, **kwargs: Any) -> str:
        if not (watcher.is_tracing and (frame := asking_frame(sys._getframe(1)))):
            return original(self, *args, **kwargs)
        watcher.pretend(frame, frozenset(), is_text=True)
        return TEXT

    return text


def _making_bool(watcher: Watcher, original: Callable[..., None]) -> Callable[..., None]:
    def init(self: Any, node: Any) -> None:
        original(self, node)
        if watcher.is_tracing and sys.gettrace() is not None:
            frame: Any = sys._getframe(1)
            while frame and not is_model_frame(frame):
                frame = frame.f_back
            if frame and bytecode.is_compared_by_identity(frame):
                watcher.refuse_identity()

    return init


class _Type(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return type(*args, **kwargs)
        kind = type(args[0])
        return args[0]._read() if kind is Unknown else torch.Tensor if kind is FakeTensor else _NUMBERS.get(kind, kind)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is type

    def __hash__(cls) -> int:
        return hash(type)

    def __getitem__(cls, kind: Any) -> Any:
        return type[kind]


def _length(value: Any) -> Any:
    """Python's own would force one that depends on data to be a plain number."""
    if type(value) is GrowingList:
        return value.length
    if type(value) is FakeTensor and value.dim() and free_unbacked_symbols(value.size(0)):
        return value.size(0)
    return value.derived(kind=int) if type(value) is Unknown else builtins.len(value)


BUILTINS: dict[str, Any] = {"type": _Type("type", (type,), {}), "len": _length}
"""What is put into the globals of model code that uses these names."""
