"""PyTorch's operators that take functions: `torch.cond`, `torch.while_loop`, `scan` and `map`."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo import _trace_wrapped_higher_order_op
from torch._higher_order_ops.flex_attention import math_attention
from torch.utils._pytree import tree_leaves

from tcc.frontend.pytorch.tracing.control import ACTIVE
from tcc.frontend.pytorch.tracing.lists import GrowingList, Grows
from tcc.relay_ir.ops.regions import mark

_WRAPPERS = ("_cond_op_wrapper", "_while_loop_op_wrapper", "_flex_attention_hop_wrapper", "run_flattened_scan")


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


def scan(
    body: Callable[..., Any], first: Sequence[Any], sequences: Sequence[Any], constant: Sequence[Any]
) -> tuple[Any, ...]:
    """The last state, and then what the rounds gave besides, stacked. The sequences run along their first axes."""
    control, start, length = ACTIVE.get(), mark(), sequences[0].size(0)
    stacks: list[GrowingList] = []

    def advance(state: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        step, *carried = state
        results = tree_leaves(body(*carried, *(x.select(0, step) for x in sequences), *constant))
        if len(stacks) < len(rows := results[len(first) :]):
            raise Grows([], rows)
        for stack, row in zip(stacks, rows, strict=True):
            stack.append(row)
        return step + 1 < length, (step + 1, *results[: len(first)])

    while True:
        try:
            _, *last = control.loop(length > 0, (0, *first), advance, length)
            return *last, *(stack.joined(is_stacked=True) for stack in stacks)
        except Grows as grows:
            stacks += [GrowingList([], row, start) for row in grows.like]


def map_(
    body: Callable[..., Any], sequences: Sequence[Any], constant: Sequence[Any], mutated_arg_indices: str = ""
) -> tuple[Any, ...]:
    return scan(body, (), sequences, constant)


def flex_attention(*args: Any, **kwargs: Any) -> Any:
    """PyTorch's plain definition. Its way of indexing differs from the usual one only in the gradient."""
    with patch.object(_trace_wrapped_higher_order_op, "mod_index", _trace_wrapped_higher_order_op.ModIndex.forward):
        return math_attention(*args, **kwargs)


def forget_callers() -> None:
    """Torch 2.11 never again compiles a function that it has once met under a dispatch mode. For the wrappers through
    which it calls these operators, that would break the model's next eager call."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in _WRAPPERS:
            reset_code(frame.f_code)


HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "cond": cond,
    "flex_attention": flex_attention,
    "map_impl": map_,
    "scan": scan,
    "with_effects": with_effects,
    "while_loop": while_loop,
}
