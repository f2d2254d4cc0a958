"""Python's builtins for rewritten functions. They keep symbolic what depends on data, and leave all else to Python."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tcc.frontend.pytorch.tracing.control import ACTIVE
from tcc.frontend.pytorch.tracing.lists import GrowingList


class Counted(NamedTuple):
    """What a loop runs over, if its length is not known until the model runs."""

    length: Any
    at: Callable[[Any], Any]


def _is_data(number: Any) -> bool:
    return ACTIVE.get().sizes.depends_on_data(number)


def counted(x: Any, always: bool = False) -> Counted | None:
    if type(x) is Counted:
        return x
    if type(x) is GrowingList:
        return Counted(x.length, x.__getitem__)
    if isinstance(x, torch.Tensor) and x.dim() and (always or _is_data(x.size(0))):
        return Counted(x.size(0), lambda step: x.select(0, step))
    return None


def _converted(convert: Callable[[Any], Any], x: Any = 0, *rest: Any) -> Any:
    number = x.item() if isinstance(x, torch.Tensor) and x.numel() == 1 else x
    if rest or not _is_data(number):
        return NotImplemented
    return convert(torch.sym_ite(number, 1, 0) if type(number) is torch.SymBool else number)


def _extreme(pick: Callable[[Any, Any], Any], *operands: Any) -> Any:
    """Of integers. Beside a number, a 0-d tensor is read: Python would give now the one and now the other."""
    items = operands[0] if len(operands) == 1 and type(operands[0]) in (list, tuple, torch.Size) else operands
    tensors = [x for x in items if isinstance(x, torch.Tensor)]
    if len(tensors) == len(items) or any(x.dim() or x.dtype != torch.int64 for x in tensors):
        return NotImplemented
    numbers = [x.item() if isinstance(x, torch.Tensor) else x for x in items]
    fits = len(numbers) > 1 and all(type(x) in (int, torch.SymInt) for x in numbers) and any(map(_is_data, numbers))
    return functools.reduce(pick, numbers) if fits else NotImplemented


def _range(*bounds: Any) -> Any:
    numbers = [x.item() if isinstance(x, torch.Tensor) else x for x in bounds]
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if not (_is_data(start) or _is_data(stop)) or type(step) is not int or not step:
        return NotImplemented
    span = stop - start if step > 0 else start - stop
    return Counted(torch.sym_max((span + abs(step) - 1) // abs(step), 0), lambda n: start + n * step)


def _zip(*sources: Any, strict: bool = False) -> Any:
    parts = [each for x in sources if (each := counted(x, always=True))]
    if len(parts) < len(sources) or not any(map(counted, sources)):
        return NotImplemented
    for part in parts[1:] * strict:
        torch._check_value(part.length == parts[0].length, lambda: "zip() is given arguments of different lengths")
    length = functools.reduce(torch.sym_min, (part.length for part in parts))
    return Counted(length, lambda n: tuple(part.at(n) for part in parts))


def _enumerate(source: Any, start: Any = 0) -> Any:
    items = counted(source)
    return Counted(items.length, lambda n: (start + n, items.at(n))) if items else NotImplemented


_SYMBOLIC: dict[int, Callable[..., Any]] = {
    id(int): functools.partial(_converted, torch.sym_int),
    id(float): functools.partial(_converted, torch.sym_float),
    id(min): functools.partial(_extreme, torch.sym_min),
    id(max): functools.partial(_extreme, torch.sym_max),
    id(range): _range,
    id(zip): _zip,
    id(enumerate): _enumerate,
}


def numeric(function: Any) -> Any:
    """What to call in the place of a builtin, unless the model has given its name to something else."""
    if id(function) not in _SYMBOLIC or ACTIVE.get(None) is None:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        is_plain = kwargs and function not in (zip, enumerate)
        if not is_plain and (result := _SYMBOLIC[id(function)](*args, **kwargs)) is not NotImplemented:
            return result
        if any(type(x) is Counted for x in args):
            raise ACTIVE.get().error("it pairs what it runs over with something that is not a tensor")
        return function(*args, **kwargs)

    return call
