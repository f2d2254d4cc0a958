"""PyTorch's operators that take functions: `torch.cond` and `torch.while_loop`."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.eval_frame import reset_code
from torch._higher_order_ops.flex_attention import math_attention

from tcc.frontend.pytorch.tracing.control import ACTIVE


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


def with_effects(token: Any, op: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The token only keeps such calls in order."""
    result = op(*args, **kwargs)
    return token, *(result if isinstance(result, tuple) else [result])


def forget_callers() -> None:
    """Torch 2.11 never again compiles a function that it has once met under a dispatch mode. For the wrappers through
    which it calls these operators, that would break the model's next eager call."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in ("_cond_op_wrapper", "_while_loop_op_wrapper", "_flex_attention_hop_wrapper"):
            reset_code(frame.f_code)


HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "cond": cond,
    "flex_attention": math_attention,
    "with_effects": with_effects,
    "while_loop": while_loop,
}
