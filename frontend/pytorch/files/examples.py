"""Makes up example tensors for models that record the shapes of their inputs but not the values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tcc.relay_ir.errors import TccError


@dataclass(frozen=True)
class Recorded:
    """What a model remembers of one input tensor."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device | str = "cpu"


def stand_ins(inputs: Any) -> Iterator[Any]:
    """Inputs like these that hold none of their values: ordinary ones first, then some that more models accept."""
    recorded = tree_map_only(torch.Tensor, lambda x: Recorded(x.shape, x.stride(), x.dtype, x.device), inputs)
    yield make_up(recorded)
    yield make_up(recorded, between=(0.1, 0.9))
    yield make_up(recorded, between=(1, 3))


def make_up(recorded: Any, between: tuple[float, float] | None = None) -> Any:
    """Replace each `Recorded` in a nested value by a tensor, leaving torch's global generator alone."""
    generator = torch.Generator().manual_seed(0)

    def tensor(like: Recorded) -> torch.Tensor:
        span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.strides, strict=True) if size)
        if between:
            values = torch.empty(span).uniform_(*between, generator=generator)
        elif like.dtype.is_floating_point:
            values = torch.randn(span, generator=generator)
        else:
            # 0 and 1 are valid as a mask, a token type and an index into nearly any table.
            values = torch.randint(2, (span,), generator=generator)
        return values.to(like.device, like.dtype).as_strided(like.shape, like.strides)

    try:
        return tree_map_only(Recorded, tensor, recorded)
    except (RuntimeError, TypeError) as error:
        raise TccError(
            f"cannot make inputs like those that the model records: {str(error).splitlines()[0]}\n"
            "Pass example_inputs, or on the command line --input-shapes."
        ) from error
