"""Dimensions as a manifest holds them: a number, a size's name, or a list such as ["+", ["*", 2, "batch"], 1]."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Dim = int | str | list[Any]

# A divisor is zero only in the strides of an empty tensor, which are never followed.
_OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "//": lambda pair: pair[1] and pair[0] // pair[1],
    "%": lambda pair: pair[1] and pair[0] % pair[1],
    "min": min,
    "max": max,
}


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, list):
        return _OPERATORS[dim[0]]([evaluate(operand, sizes) for operand in dim[1:]])
    return sizes[dim] if isinstance(dim, str) else dim


def evaluate_all(dims: Sequence[Dim], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([evaluate(dim, sizes) for dim in dims])


def show(dim: Dim) -> int | str:
    if not isinstance(dim, list):
        return dim
    operator, *operands = dim
    if operator in ("min", "max"):
        return f"{operator}({', '.join(str(show(operand)) for operand in operands)})"
    parts = [f"({show(each)})" if isinstance(each, list) and operator != "+" else str(show(each)) for each in operands]
    return ("*" if operator == "*" else f" {operator} ").join(parts).replace("+ -", "- ")


def show_shape(shape: Sequence[Dim]) -> str:
    return f"({', '.join(str(show(dim)) for dim in shape)}{',' * (len(shape) == 1)})"
