"""Result types for the operators whose own rule in PyTorch is missing or wrong, or fixes a dynamic size."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def _recurrent(x: Tensor, initial: Any, *options: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = options
    states = [initial] if isinstance(initial, Tensor) else initial
    steps, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    rows = x.new_empty(steps, batch, states[0].shape[2] * (1 + bidirectional))
    return rows.transpose(0, 1) if batch_first else rows, *(state.new_empty(state.shape) for state in states)


def _with_mask(x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def _unique(op: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Torch 2.11 gives the inverse and the counts the type of the values."""
    values, *others = op(*args, **kwargs)
    return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in others)


SHAPES: dict[str, Callable[..., Any]] = {
    **{
        x: partial(_unique, getattr(torch.ops.aten, x).default)
        for x in ("_unique2", "unique_dim", "unique_consecutive")
    },
    "geqrf": lambda a: (a.new_empty(a.mT.shape).mT, a.new_empty(*a.shape[:-2], torch.sym_min(*a.shape[-2:]))),
    "_standard_gamma": lambda shape, generator=None: shape.new_empty(shape.shape),
    **dict.fromkeys(("rnn_tanh.input", "rnn_relu.input", "gru.input", "lstm.input"), _recurrent),
    **dict.fromkeys(
        (
            "fake_quantize_per_tensor_affine_cachemask",
            "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
            "fake_quantize_per_channel_affine_cachemask",
        ),
        _with_mask,
    ),
}
