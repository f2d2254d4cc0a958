"""PyTorch's operators that take functions: `torch.cond` and `torch.while_loop`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tcc.frontend.pytorch.control import ACTIVE


def cond(predicate: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Sequence[Any]) -> Any:
    control = ACTIVE.get()
    if isinstance(truth := control.truth(predicate), bool):
        return (then if truth else otherwise)(*operands)
    return control.branch(truth, lambda: then(*operands), lambda: otherwise(*operands))


def while_loop(
    condition: Callable[..., Any], body: Callable[..., Any], carried: Sequence[Any], constant: Sequence[Any]
) -> tuple[Any, ...]:
    control = ACTIVE.get()

    def advance(state: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        new = body(*state, *constant)
        new = (new,) if isinstance(new, torch.Tensor) else tuple(new)
        return condition(*new, *constant), new

    return control.loop(control.truth(condition(*carried, *constant)), tuple(carried), advance)


HIGHER_ORDER: dict[str, Callable[..., Any]] = {"cond": cond, "while_loop": while_loop}
