"""Result types for the operators whose own rule in PyTorch is missing or wrong, or fixes a dynamic size."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only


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


def _packed(data: Tensor, sizes: Tensor, initial: Any, *options: Any) -> tuple[Tensor, ...]:
    states = [initial] if isinstance(initial, Tensor) else initial
    return data.new_empty(data.shape[0], states[0].shape[2] * (1 + options[-1])), *(
        x.new_empty(x.shape) for x in states
    )


def clamped_slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor | None:
    """A window on a dynamic axis, which may be the shorter of the two. PyTorch's rule would go by the example.

    None leaves it to that rule: for a single element, which may broadcast, and where only margins are cut.
    """
    size, end = x.shape[dim], None if isinstance(end, int) and end >= 2**62 else end
    start = 0 if start is None else start
    numbers = size, start, 0 if end is None else end, step
    if isinstance(size, int) or any(map(free_unbacked_symbols, numbers)) or not isinstance(step, int):
        return None
    first = size + start if start < 0 else start
    last = size if end is None else size + end if end < 0 else end
    if isinstance(size - (last - first), int) or not (size - (last - first)).node.expr.free_symbols:
        return None
    first = first if statically_known_true(first >= 0) else torch.sym_max(first, 0)
    last = last if statically_known_true(last <= size) else torch.sym_min(last, size)
    count = last - first if statically_known_true(last >= first) else torch.sym_max(last - first, 0)
    if (count := (count + step - 1) // step) < 2:
        return None
    shape, strides = list(x.shape), list(x.stride())
    shape[dim], strides[dim] = count, strides[dim] * step
    return x.as_strided(shape, strides, x.storage_offset() + first * x.stride(dim))


def on_zeros(op: Any, args: Any, kwargs: Any) -> Any:
    """An operator's results in PyTorch, for their types alone. Another library's may not be safe to call."""
    if op.namespace != "aten" or op._schema.is_mutable:
        raise NotImplementedError
    with _disable_current_modes():
        args, kwargs = tree_map_only(Tensor, lambda x: torch.zeros([*map(int, x.shape)], dtype=x.dtype), (args, kwargs))
        return op(*args, **kwargs)


SHAPES: dict[str, Callable[..., Any]] = {
    **{
        x: partial(_unique, getattr(torch.ops.aten, x).default)
        for x in ("_unique2", "unique_dim", "unique_consecutive")
    },
    "geqrf": lambda a: (a.new_empty(a.mT.shape).mT, a.new_empty(*a.shape[:-2], torch.sym_min(*a.shape[-2:]))),
    **dict.fromkeys(("rnn_tanh.data", "rnn_relu.data", "gru.data", "lstm.data"), _packed),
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
