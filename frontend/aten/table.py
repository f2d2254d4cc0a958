"""The registry of rules, and what a rule may count on.

A rule takes the operator's arguments with tensors as `Value`s and sizes as `Dim`s. Keyword options that the result's
type already tells, such as `dtype` and `device`, are left out; a rule that has the keyword `out` gets that type,
and one with `outs` the types of all results. One with `random_key` gets a key that no other call has.
What it returns is cast to PyTorch's result dtype, and may differ from the result's shape by axes of size 1.
"""

import enum
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tcc.relay_ir.graph import Value


class Operands(enum.Enum):
    """How a rule's tensors are prepared. Promotion also makes tensors of numbers that stand in for them."""

    PROMOTED = enum.auto()  # to the first result's dtype, with 16-bit floats widened
    COMPARED = enum.auto()  # likewise, but to the common dtype of the first two
    WIDENED = enum.auto()  # 16-bit floats become float32; indices and masks stay
    KEPT = enum.auto()
    VIEWED = enum.auto()  # kept, and the results share the first one's storage: chains of one-operand IR views


class Refusal(Exception):
    """The operator is known, but not with these arguments. The message names them."""


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    operands: Operands
    parameters: frozenset[str]


RULES: dict[str, Rule] = {}
Function = TypeVar("Function", bound=Callable[..., Any])


def aten(*names: str, operands: Operands = Operands.PROMOTED) -> Callable[[Function], Function]:
    """Registers a rule for one overload ("max.dim") or for all ("add"). In-place and `out=` forms follow from it.

    An operator of another library has its namespace too, as in "torchvision::roi_align".
    """

    def register(function: Function) -> Function:
        rule = Rule(function, operands, frozenset(inspect.signature(function).parameters))
        for name in names:
            assert name not in RULES, f"{name} has two rules"
            RULES[name] = rule
        return function

    return register


def compared(*names: str) -> Callable[[Function], Function]:
    return aten(*names, operands=Operands.COMPARED)


def widened(*names: str) -> Callable[[Function], Function]:
    return aten(*names, operands=Operands.WIDENED)


def kept(*names: str) -> Callable[[Function], Function]:
    return aten(*names, operands=Operands.KEPT)


def view(*names: str) -> Callable[[Function], Function]:
    return aten(*names, operands=Operands.VIEWED)


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.rank, 1)


def axes_of(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    """The axes that a reduction's `dim` names. None and an empty list mean all."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.rank for dim in dims) if dims and x.rank else list(range(x.rank))


def per_axis(option: Any, count: int) -> list[Any]:
    """A stride, a padding or the like, which may be given once for all spatial axes."""
    values = list(option) if isinstance(option, Sequence) else [option]
    return values * count if len(values) == 1 else values
