"""Python's own errors in arithmetic, for numbers that are read out of tensors. Torch's symbolic numbers raise none."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from tcc.frontend.pytorch.locations import is_library
from tcc.frontend.pytorch.tracing.control import ACTIVE

_Rule = Callable[..., Iterator[Any]]
"""Given a method's arguments, yields each number that must be true, with the message and the kinds of the error."""


def _dividing(a: Any, b: Any) -> Iterator[Any]:
    yield b, "division by zero", ZeroDivisionError


def _rounding(x: Any, digits: Any = None) -> Iterator[Any]:
    if digits is None:
        yield x <= sys.float_info.max, "cannot convert float infinity or NaN to integer", ValueError, OverflowError
        yield x >= -sys.float_info.max, "cannot convert float infinity to integer", OverflowError


_DIVISIONS: dict[str, _Rule] = {
    **{f"__{name}__": _dividing for name in ("truediv", "floordiv", "mod")},
    **{f"__r{name}__": lambda a, b: _dividing(b, a) for name in ("truediv", "floordiv", "mod")},
}
_ROUNDINGS: dict[str, _Rule] = {f"__{name}__": _rounding for name in ("floor", "ceil", "trunc", "round")}


@contextmanager
def checking_arithmetic() -> Iterator[None]:
    with ExitStack() as stack:
        for kind, rules in ((torch.SymInt, _DIVISIONS), (torch.SymFloat, _DIVISIONS | _ROUNDINGS)):
            for name in rules.keys() & vars(kind).keys():
                stack.enter_context(patch.object(kind, name, _checked(getattr(kind, name), rules[name])))
        yield


def _checked(method: Callable[..., Any], rule: _Rule) -> Callable[..., Any]:
    def checked(*args: Any) -> Any:
        # TorchScript's numbers, and those inside operators, follow the rules of C++.
        is_python = not is_library(sys._getframe(1).f_code.co_filename) and not any(map(torch.is_tensor, args))
        if is_python and (control := ACTIVE.get(None)):
            for number, *error in rule(*args):
                if control.sizes.depends_on_data(number):
                    control.tracer.checks.assume(number, *error)
        return method(*args)

    return checked
