"""The real tensors that a model reaches without being given them: its weights, its buffers, and those in closures."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tcc.frontend.aten.table import Refusal
from tcc.frontend.pytorch.tensors import (
    check_plain,
    identity,
    ir_dtype,
    overlaps_array,
    pair_layout,
    part_dtype,
    to_array,
)
from tcc.frontend.pytorch.tracing.storage import Handle
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.formulas import SMALL_ELEMENTS
from tcc.relay_ir.graph import Value, as_value, constant, placeholder


@dataclass(frozen=True)
class Lifted:
    real: torch.Tensor
    handle: Handle
    initial: Value


class Outside:
    """Puts each into the graph on first sight. Those that an earlier trace saw written become state.

    A large one is not copied until the module's weights are packed.
    """

    def __init__(self, written: Collection[Any]) -> None:
        self.written = written
        self.lifted: dict[Any, Lifted] = {}
        self.literals: list[Lifted] = []
        """What `torch.tensor` and `torch.from_numpy` made, of which the second may be memory that outlives the call."""

    def check_arrays(self, arrays: Sequence[tuple[np.ndarray, bool]]) -> None:
        """Refuses a write to memory that is both a tensor's and an array's. Each array says whether it has changed."""
        written = [x.real for x in (*self.literals, *self.lifted.values()) if x.handle.cell.value != x.initial]
        self.literals.clear()
        for array, has_changed in arrays:
            suspects = [*written, *(each.real for each in self.lifted.values() if has_changed)]
            if any(overlaps_array(real, array) for real in suspects):
                raise TccError(
                    "the model writes to memory that a tensor shares with a numpy array of its own.\n"
                    "Keep that state in a tensor alone, or clone() what torch.from_numpy gives."
                )

    def lift(self, real: torch.Tensor, stand_for: Callable[[torch.Tensor, Value], Handle]) -> Handle:
        _check_has_data(real)
        key = identity(real)
        if key not in self.lifted:
            if key in self.written:
                value = placeholder(f"state{len(self.state)}", part_dtype(real), pair_layout(real)[0])
            elif real.numel() > SMALL_ELEMENTS:
                value = constant(to_array(real, may_share=True))
            else:
                value = self.constant(real)
            self.lifted[key] = Lifted(real, stand_for(real, value), value)
        return self.lifted[key].handle

    @staticmethod
    def constant(real: torch.Tensor) -> Value:
        _check_has_data(real)
        if real.dim() == 0 and not real.is_complex():
            return as_value(real.item(), ir_dtype(real.dtype))
        return constant(to_array(real))

    @property
    def state(self) -> list[Lifted]:
        return [lifted for key, lifted in self.lifted.items() if key in self.written]


def _check_has_data(real: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(real) or real.is_meta:
        raise Refusal("a weight that has no values yet")
    check_plain(real)
    if type(real).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Refusal(f"a {type(real).__name__}")
