"""The table from ONNX operators to their rules.

A rule takes a node's inputs by position, with None for one that is left out, and its attributes by name, with the
defaults of the model's opset filled in. It may also ask for `opset`, for `outputs` (which ones the node names), and
for `key`, which gives a key for random numbers. An operator that ONNX does not define has no schema but its rule's
signature, so the defaults are there, and what that does not take is refused.
A rule for an operator that ONNX defines by a function may return `NotImplemented`, to have that inlined instead.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tcc.frontend.onnx.elements import Narrow, stored
from tcc.relay_ir.dtypes import FLOAT32, UINT8
from tcc.relay_ir.graph import Value

Function = TypeVar("Function", bound=Callable[..., Any])


MICROSOFT = "com.microsoft"
UNOFFICIAL = "unofficial"
"""Stands for the domain of what ONNX Runtime takes in ONNX's own, though the model's opset does not define it."""


class UnsupportedFeatureError(Exception):
    """A valid node asks for something that its rule does not do."""


def refuse(features: Mapping[str, Any]) -> None:
    """Each is described by its key, and is asked for if its value is true."""
    if asked := [feature for feature, is_asked in features.items() if is_asked]:
        raise UnsupportedFeatureError(" and ".join(asked))


@dataclass(frozen=True)
class Rule:
    apply: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]

    def lacks(self, inputs: Sequence[str], attributes: Sequence[str]) -> list[str]:
        """What a node has that the signature does not take. A rule that passes options on is judged when it runs."""
        kinds, kind = [each.kind for each in self.parameters.values()], inspect.Parameter
        most = len(inputs) if kind.VAR_POSITIONAL in kinds else kinds.count(kind.POSITIONAL_OR_KEYWORD)
        unknown = [] if kind.VAR_KEYWORD in kinds else [name for name in attributes if name not in self.parameters]
        extra = [f"the input '{name}'" for name in inputs[most:] if name]
        return extra + [f"the attribute {name}" for name in unknown]


RULES: dict[str, Rule] = {}


def _register(names: Sequence[str], call: Callable[..., Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for name in names:
            RULES[name] = Rule(functools.partial(call, function), inspect.signature(function).parameters)
        return function

    return decorate


def rule(*names: str) -> Callable[[Function], Function]:
    """A rule that takes its inputs as they are. It returns a tuple for several outputs; a list is a sequence."""
    return _register(names, lambda function, /, *inputs, **attributes: function(*inputs, **attributes))


def computes(*names: str, widen: bool = True) -> Callable[[Function], Function]:
    """A rule for arithmetic. 16-bit floats are widened, and results are rounded to the first input's type."""

    def call(function: Callable[..., Any], /, *inputs: Any, **attributes: Any) -> Any:
        if not all(x is None or isinstance(x, Value) for x in inputs):
            raise ValueError("it does not take sequences, or types such as float8 and int4")
        result = function(*(x and x.widened() for x in inputs) if widen else inputs, **attributes)
        dtype = inputs[0].dtype
        return _each(result, lambda x: x.cast(dtype) if dtype.is_half and x.dtype is FLOAT32 else x)

    return _register(names, call)


def moves(*names: str) -> Callable[[Function], Function]:
    """A rule that only rearranges elements, and so serves every type."""

    def call(function: Callable[..., Any], /, *inputs: Any, **attributes: Any) -> Any:
        result = function(*map(stored, inputs), **attributes)
        format = next((x.format for x in inputs if isinstance(x, Narrow)), None)
        return _each(result, lambda x: Narrow(x, format) if format is not None and x.dtype is UINT8 else x)

    return _register(names, call)


def _each(result: Any, change: Callable[[Value], Any]) -> Any:
    if isinstance(result, tuple | list):
        return type(result)(_each(part, change) for part in result)
    return change(result) if isinstance(result, Value) else result


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    result = [axis_of(axis, rank) for axis in axes]
    if len(set(result)) != len(result):
        raise ValueError(f"an axis is repeated in {list(axes)}")
    return result


def one_of(option: Any, choices: dict[Any, Any]) -> Any:
    if option not in choices:
        raise ValueError(f"{option!r} is not one of {', '.join(map(str, choices))}")
    return choices[option]
