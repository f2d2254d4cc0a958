"""Python's own arithmetic, for numbers that are read out of tensors. Torch's raises no errors, and knows no NaN."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tcc.frontend.pytorch.locations import is_framework
from tcc.frontend.pytorch.sizes.symbols import SYMBOLIC, is_rounded
from tcc.frontend.pytorch.tracing.control import ACTIVE
from tcc.relay_ir.dtypes import FLOAT64
from tcc.relay_ir.graph import Value, as_value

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
_REGROUPED = ("__add__", "__sub__", "__mul__", "__rmul__")
_IEEE: dict[str, Callable[[Value, Value], Value]] = {
    **{f"__{name}__": getattr(Value, f"__{name}__") for name in ("add", "sub", "mul", "rmul", "lt", "le", "gt", "ge")},
    "__eq__": Value.eq,
    "__ne__": Value.ne,
}


@contextmanager
def checking_arithmetic() -> Iterator[None]:
    with ExitStack() as stack:
        for kind, rules in ((torch.SymInt, _DIVISIONS), (torch.SymFloat, _DIVISIONS | _ROUNDINGS)):
            for name in rules.keys() & vars(kind).keys():
                stack.enter_context(patch.object(kind, name, _checked(getattr(kind, name), rules[name])))
        for name in _IEEE:
            stack.enter_context(patch.object(torch.SymFloat, name, _uncancelled(getattr(torch.SymFloat, name), name)))
        yield


def _uncancelled(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Sympy takes `v - v` for 0 and `v != v` for false. Where it would so drop a number, the graph computes instead."""

    def exact(a: Any, b: Any) -> Any:
        result = method(*map(_sealed, (a, b))) if name in _REGROUPED else method(a, b)
        control = ACTIVE.get(None)
        if control and isinstance(b, (int, float, *SYMBOLIC)) and _data(a) | _data(b) > _data(result):
            sizes = control.sizes
            values = [sizes.value(x).cast(FLOAT64) if isinstance(x, SYMBOLIC) else as_value(x, FLOAT64) for x in (a, b)]
            return sizes.datum(_IEEE[name](*values))
        return result

    return exact


def _sealed(x: Any) -> Any:
    """Sympy takes `n * 0.7 * 10` for `n * 7.0`, which rounds otherwise. It does not look into a division."""
    is_open = isinstance(x, torch.SymFloat) and (x.node.expr.is_Add or x.node.expr.is_Mul)
    return x / 1.0 if is_open and is_rounded(x.node.expr) and not _data(x) else x


def _data(number: Any) -> set[Any]:
    return set(free_unbacked_symbols(number)) if isinstance(number, SYMBOLIC) else set()


def _checked(method: Callable[..., Any], rule: _Rule) -> Callable[..., Any]:
    def checked(*args: Any) -> Any:
        # TorchScript's numbers, and those inside operators, follow the rules of C++.
        is_python = not is_framework(sys._getframe(1).f_code.co_filename) and not any(map(torch.is_tensor, args))
        if is_python and (control := ACTIVE.get(None)):
            for number, *error in rule(*args):
                if control.sizes.depends_on_data(number):
                    control.tracer.checks.assume(number, *error)
        return method(*args)

    return checked
