"""Keeps a trace's arithmetic on sizes in Python.

A trace spells `x.size(0) * 3` as NumToTensor, a tensor multiply and Int. Running that on tensors would turn a size
into data, so such values travel as `Number` until they meet a real tensor.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tcc.frontend.pytorch.sizes.symbols import SYMBOLIC


@dataclass
class Number:
    """A 0-d tensor whose value is a Python number or a symbolic size."""

    value: Any
    dtype: torch.dtype
    from_size: bool = False
    """Whether it stands for what was a Python number in the model, and not for a tensor."""
    constant: torch.Tensor | None = None
    """The graph's own tensor, if this is one of its constants."""
    shared: torch.Tensor | None = None
    """The tensor that replaces this number once it is viewed or written, since `value` may then go stale."""

    @staticmethod
    def of(value: Any) -> "Number":
        if isinstance(value, bool | torch.SymBool):
            return Number(value, torch.bool, from_size=True)
        return Number(value, torch.int64 if isinstance(value, int | torch.SymInt) else torch.float64, from_size=True)

    def tensor(self) -> torch.Tensor:
        for known in (self.shared, self.constant):
            if known is not None:
                return known
        return torch.scalar_tensor(self.value, dtype=self.dtype)


def current(value: Any) -> Any:
    """`value`, or the tensor that has replaced it."""
    return value.shared if isinstance(value, Number) and value.shared is not None else value


def scalar(value: Any) -> Any:
    """The Python or symbolic number held by a one-element tensor, a `Number` or a number."""
    if isinstance(value, Number):
        return value.value
    return value.item() if isinstance(value, torch.Tensor) else value


def fold(name: str, call: Callable[[Sequence[Any]], Any], args: Sequence[Any]) -> Number | None:
    """The result of the ATen operator `name` if its operands are all numbers, else None."""
    in_place = name.endswith("_") and not name.endswith("__")
    rule = _ARITHMETIC.get(name[:-1] if in_place else name)
    numbers = [arg for arg in args if isinstance(arg, Number)]
    if rule is None or not numbers or any(isinstance(arg, torch.Tensor) for arg in args):
        return None
    from_size = any(number.from_size for number in numbers)
    # Torch itself decides the dtype, and the rounding too where every value is known.
    with _disable_current_modes():
        result = call([_stand_in(arg) for arg in args])
        if not isinstance(result, torch.Tensor):
            return None
        if not any(isinstance(scalar(arg), SYMBOLIC) for arg in args):
            return Number(result.item(), result.dtype, from_size)
    value = rule(*map(scalar, args))
    if result.dtype.is_floating_point:
        return Number(torch.sym_float(value), result.dtype, from_size)
    return Number(torch.sym_int(value) if isinstance(value, torch.SymFloat) else value, result.dtype, from_size)


def _stand_in(arg: Any) -> Any:
    if isinstance(arg, Number):
        return torch.tensor(_stand_in(arg.value), dtype=arg.dtype)
    return arg.node.pytype(1) if isinstance(arg, SYMBOLIC) else arg


def _divide(a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding is None:
        return a / b
    if rounding == "floor":
        return a // b
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


def _same(value: Any, *options: Any) -> Any:
    return value


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("mul", "neg", "abs", "pow", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    **dict.fromkeys(("to", "type_as", "detach", "clone", "contiguous", "lift_fresh"), _same),
    **dict.fromkeys(("min", "minimum", "clamp_max"), torch.sym_min),
    **dict.fromkeys(("max", "maximum", "clamp_min"), torch.sym_max),
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": _divide,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "reciprocal": lambda a: 1 / a,
    "sqrt": torch.sym_sqrt,
    "__and__": operator.and_,
    "__or__": operator.or_,
}
