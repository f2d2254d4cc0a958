"""Notices dropout and batch norm that a trace runs in training mode: nearly always a mistake in a model to deploy."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

_SWITCHES = ("train", "training", "use_input_stats", "dropout_p")
_seen: ContextVar[list[str]] = ContextVar("training")


@contextmanager
def noticing() -> Iterator[list[str]]:
    """Lists the operators that run in training mode. Where these blocks nest, only the outermost is told."""
    seen: list[str] = []
    token = _seen.set(_seen.get(seen))
    try:
        yield seen
    finally:
        _seen.reset(token)


def notice(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if defaults := _parameters(op):
        given = defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)
        if _trains(given):
            _seen.get([]).append(op.name())


def notice_function(function: Any, kwargs: Mapping[str, Any]) -> None:
    """With gradients on, autograd takes dropout apart before the tracer sees it."""
    if getattr(function, "__module__", None) == "torch.nn.functional" and kwargs.get("training") and kwargs.get("p"):
        _seen.get([]).append(function.__name__)


@cache
def _parameters(op: Any) -> dict[str, Any]:
    """With their defaults. There are none for an operator that has no training mode."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults if op.namespace == "aten" and not defaults.keys().isdisjoint(_SWITCHES) else {}


def _trains(given: Mapping[str, Any]) -> bool:
    if any(name in given and given[name] in (False, 0) for name in (*_SWITCHES, "p", "dropout")):
        return False
    # Without running statistics a norm does the same in both modes, and an RNN drops only between its layers.
    if "eps" in given:
        return given.get("running_mean") is not None
    return given.get("num_layers") != 1
