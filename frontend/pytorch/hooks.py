"""Runs a module's hooks, and the global ones, around a function that stands for its `forward`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

Function = Callable[..., Any]


def global_hooks() -> list[Function]:
    return [*_global_forward_pre_hooks.values(), *_global_forward_hooks.values()]


def own_hooks(module: nn.Module) -> list[Function]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def with_forwards(function: Function, forwards: Mapping[nn.Module, Function]) -> Function:
    """`function`, during which each of the modules has another `forward`. Their hooks see the modules themselves."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for module, forward in forwards.items():
                stack.enter_context(_replacing(vars(module), forward))
            return function(*args, **kwargs)

    return run


@contextmanager
def _replacing(attributes: dict[str, Any], forward: Function) -> Iterator[None]:
    before = {name: value for name, value in attributes.items() if name == "forward"}
    attributes["forward"] = forward
    try:
        yield
    finally:
        del attributes["forward"]
        attributes.update(before)
