"""Applies one rule of the ATen table: prepares its operands, and holds its results to PyTorch's types."""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tcc.frontend.assumptions import is_equal, needing
from tcc.frontend.aten.checks import check
from tcc.frontend.aten.table import RULES, Operands, Rule
from tcc.frontend.pytorch.sizes.symbols import SYMBOLIC, Sizes
from tcc.frontend.pytorch.tensors import ir_dtype
from tcc.frontend.pytorch.tracing.variants import look_up
from tcc.relay_ir.dtypes import DType
from tcc.relay_ir.errors import InvalidGraphError
from tcc.relay_ir.graph import TensorType, Value, as_value
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.ops.measures import measured
from tcc.relay_ir.ops.views import leading, narrow, reshape
from tcc.relay_ir.symbolic import Dim, digest, free, typical, weight

_FILLING = ("full", "full_like", "new_full", "fill", "scalar_tensor", "masked_fill")
_IMPLIED = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
_MOST_UNIFIED = 4  # pairs of sizes that one call may assume to be equal


class _Role(enum.Enum):
    """What an operator's parameter takes."""

    OPERAND = enum.auto()  # a tensor to compute with, or a number in its place
    SCALAR = enum.auto()  # a coefficient, such as `alpha`: a plain number stays one
    OTHER = enum.auto()  # sizes, options and positions, which are never promoted


@cache
def find_rule(op: Any) -> Rule | None:
    return None if op._schema.is_mutable else look_up(RULES, op)


@cache
def _roles(op: Any) -> dict[str, _Role]:
    return {parameter.name: _role(parameter) for parameter in op._schema.arguments}


def _role(parameter: Any) -> _Role:
    kind = str(parameter.type).removeprefix("Optional[").removeprefix("List[").rstrip("]")
    if kind == "number":
        return _Role.OPERAND if parameter.name in ("self", "other") else _Role.SCALAR
    return _Role.OPERAND if kind == "Tensor" and parameter.name != "sorter" else _Role.OTHER


@dataclass
class Call:
    """One call of an operator that has a rule."""

    op: Any
    rule: Rule
    sizes: Sizes
    read: Callable[[torch.Tensor], Value]
    next_key: Callable[[], Value]

    def results(self, args: Sequence[Any], kwargs: dict[str, Any], types: list[Any]) -> list[Value]:
        """`types` has None for each result that PyTorch leaves out, as a backward pass does."""
        values = self.values(args, kwargs, types)
        return [conform(x.cast(wanted.dtype), wanted.shape) for x, wanted in zip(values, types, strict=True) if wanted]

    def values(self, args: Sequence[Any], kwargs: dict[str, Any], types: list[Any]) -> Sequence[Value]:
        """The results as the rule gives them."""
        roles, dtype = _roles(self.op), self._promoted_dtype(args, types)
        self._check_filling(args, types)
        positional = [self._convert(arg, role, dtype) for arg, role in zip(args, roles.values(), strict=False)]
        keywords = {name: self._convert(x, roles[name], dtype) for name, x in kwargs.items() if name not in _IMPLIED}
        values = _call_unifying(self.rule.function, positional, keywords | self._asked_for(types))
        return [values] if isinstance(values, Value) else values

    def _check_filling(self, args: Sequence[Any], types: list[Any]) -> None:
        """Eager refuses to fill integers with a number that they cannot hold. To unsigned ones, -1 is the highest."""
        if self.op._opname in _FILLING and self.sizes.depends_on_data(args[-1]) and (to := types[0].dtype).is_integer:
            value = self.sizes.value(args[-1])
            if value.dtype.is_float or (to.size < value.dtype.size):
                lowest = to.lowest if value.dtype.is_float else min(to.lowest, -to.highest)
                check((value >= lowest) & (value <= to.highest), f"value cannot be converted to {to} without overflow")

    def _promoted_dtype(self, args: Sequence[Any], types: list[Any]) -> DType | None:
        """The dtype that the rule takes its operands in, if it takes them in one."""
        is_number = self.op._opname == "_to_copy" and not isinstance(args[0], torch.Tensor)  # as vmap promotes one
        if self.rule.operands is Operands.PROMOTED or is_number:
            return next(filter(None, types)).dtype
        if self.rule.operands is Operands.COMPARED:
            with _disable_current_modes():  # one of them may be a real tensor
                return ir_dtype(torch.result_type(*map(_of_same_type, args[:2])))
        return None

    def _asked_for(self, types: list[Any]) -> dict[str, Any]:
        """The keywords that the rule has and the operator has not."""
        offers = {"out": lambda: types[0] if types else None, "outs": lambda: types, "random_key": self.next_key}
        return {name: make() for name, make in offers.items() if name in self.rule.parameters}

    def _convert(self, arg: Any, role: _Role, dtype: DType | None) -> Any:
        """One of torch's arguments, in the terms of the IR."""
        if isinstance(arg, list | tuple):
            return [self._convert(item, role, dtype) for item in arg]
        if isinstance(arg, torch.Tensor):
            return self._promote(self.read(arg), role, dtype)
        if isinstance(arg, SYMBOLIC) and role is not _Role.OTHER:
            return self._promote(self.sizes.value(arg), role, dtype)
        if isinstance(arg, SYMBOLIC):
            return self.sizes.dim(arg) if isinstance(arg, torch.SymInt) else arg.node.pytype(arg)
        if isinstance(arg, int | float) and role is _Role.OPERAND and dtype:
            return as_value(arg, self._scalar_dtype(dtype)).widened()
        return arg

    def _promote(self, value: Value, role: _Role, dtype: DType | None) -> Value:
        if dtype is None or role is _Role.OTHER:
            return value.widened() if self.rule.operands is Operands.WIDENED else value
        return value.cast(dtype if value.rank else self._scalar_dtype(dtype)).widened()

    def _scalar_dtype(self, dtype: DType) -> DType:
        """Eager arithmetic reads a scalar at full precision. A comparison rounds it, as it does any other operand."""
        return dtype.widened if self.rule.operands is Operands.PROMOTED else dtype


def _of_same_type(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return torch.empty([0] * min(x.dim(), 1), dtype=x.dtype)
    return x.node.pytype() if isinstance(x, SYMBOLIC) else x


def conform(value: Value, shape: Shape) -> Value:
    """The value in a shape that differs only by axes of size 1, and by how a dynamic size is spelled."""
    if value.shape == shape:
        return value
    ours = [axis for axis, size in enumerate(value.shape) if typical(size) != 1 or measured(size)]
    theirs = [size for size in shape if typical(size) != 1 or measured(size)]
    if len(ours) != len(theirs) and value.rank == len(shape):
        ours, theirs = list(range(value.rank)), list(shape)
    if len(ours) != len(theirs) or not all(map(_may_agree, (value.shape[axis] for axis in ours), theirs)):
        raise InvalidGraphError(f"a rule gave the shape {value.shape} where PyTorch gives {shape}")
    for axis, size in zip(ours, theirs, strict=True):
        with needing():
            is_equal(value.shape[axis], size)
        value = narrow(value, axis, 0, size)
    return reshape(value, shape)


def _may_agree(a: Dim, b: Dim) -> bool:
    """Sizes that depend on data have no example to tell."""
    return typical(a) == typical(b) or bool(measured(a - b))


def _call_unifying(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a rule. If dynamic sizes that agree in the example must agree for it to apply, assumes that they do."""
    try:
        return function(*args, **kwargs)
    except InvalidGraphError:
        for pairs in _guesses_of_equal_sizes([*args, *kwargs.values()]):
            simpler = {b: a for a, b in pairs}
            with suppress(InvalidGraphError):
                result = function(*_respelled(args, simpler), **{k: _respelled(x, simpler) for k, x in kwargs.items()})
                with needing():
                    for a, b in pairs:
                        is_equal(a, b)
                return result
        raise


def _guesses_of_equal_sizes(args: list[Any]) -> Iterator[Sequence[tuple[Dim, Dim]]]:
    """Sets of pairs of sizes that agree in the example, the smallest sets first. A pair has its simpler size first."""
    sizes = {size for value in _values(args) for size in value.shape}
    ordered = sorted(sizes, key=lambda size: (weight(size), digest(size)))
    pairs = [(a, b) for a, b in combinations(ordered, 2) if _may_agree(a, b) and free(a, b)]
    pairs = [(a, b) for a, b in pairs if typical(a) == typical(b) or (measured(a) and measured(b))]
    for count in range(1, _MOST_UNIFIED + 1):
        yield from combinations(pairs, count)


def _values(args: Any) -> Iterator[Value]:
    for arg in args:
        if isinstance(arg, Value):
            yield arg
        elif isinstance(arg, list):
            yield from _values(arg)


def _respelled(arg: Any, spellings: dict[Dim, Dim]) -> Any:
    if isinstance(arg, list):
        return [_respelled(item, spellings) for item in arg]
    if isinstance(arg, TensorType):
        return TensorType(arg.dtype, tuple(spellings.get(size, size) for size in arg.shape))
    return leading(arg, tuple(spellings.get(size, size) for size in arg.shape)) if isinstance(arg, Value) else arg
