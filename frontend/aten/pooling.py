"""Pooling over one to three axes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tcc.frontend.assumptions import assume_nonempty, is_at_least
from tcc.frontend.aten.table import aten, per_axis
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import pooling as ops
from tcc.relay_ir.symbolic import Dim, minimum

Sizes = Sequence[int] | int


def windows(
    shape: Sequence[Dim], kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[ops.Window]:
    """For the pooled axes' `shape`. With `ceil_mode` a last window may hang out, but must start inside the input."""
    options = (per_axis(option, len(shape)) for option in (kernel, stride or kernel, padding, dilation))
    result = []
    for length, size, step, pad, gap in zip(shape, *options, strict=True):
        count = (length + 2 * pad - (size - 1) * gap - 1 + (step - 1) * ceil_mode) // step + 1
        count = minimum(count, (length + pad - 1) // step + 1) if ceil_mode else count
        is_at_least(count, 1)
        result.append(ops.Window(count, size, step, pad, pad, gap))
    return result


def max_pool(
    axes: int, x: Value, kernel: Sizes, stride: Sizes = (), padding: Sizes = 0, dilation: Sizes = 1, ceil: bool = False
) -> tuple[Value, Value]:
    return ops.max_pool(x, windows(x.shape[-axes:], kernel, stride, padding, dilation, ceil))


def average_pool(
    axes: int,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    return ops.average_pool(x, windows(x.shape[-axes:], kernel, stride, padding, 1, ceil_mode), count_padding, divisor)


def adaptive(pool: Callable[..., Any], x: Value, size: Sequence[Dim]) -> Any:
    assume_nonempty(x.shape[-len(size) :])
    return pool(x, tuple(size))


for _axes in (2, 3):
    aten(f"max_pool{_axes}d_with_indices")(partial(max_pool, _axes))
    aten(f"avg_pool{_axes}d")(partial(average_pool, _axes))
    aten(f"adaptive_max_pool{_axes}d")(partial(adaptive, ops.adaptive_max_pool))
    aten(f"_adaptive_avg_pool{_axes}d")(partial(adaptive, ops.adaptive_average_pool))
