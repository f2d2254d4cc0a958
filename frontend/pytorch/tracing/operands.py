"""Applies one rule of the ATen table: prepares its operands, and holds its results to PyTorch's types."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tcc.frontend.aten.assumptions import is_equal, needing
from tcc.frontend.aten.table import RULES, Operands, Refusal, Rule
from tcc.frontend.pytorch.sizes.symbols import SYMBOLIC, Sizes
from tcc.frontend.pytorch.tensors import ir_dtype
from tcc.frontend.pytorch.tracing.variants import look_up
from tcc.relay_ir.dtypes import DType
from tcc.relay_ir.errors import InvalidGraphError
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.ops.views import narrow, reshape
from tcc.relay_ir.symbolic import Dim, digest, free, typical, weight

_IMPLIED = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})


@cache
def find_rule(op: Any) -> Rule | None:
    return None if op._schema.is_mutable else look_up(RULES, op)


@cache
def _roles(op: Any) -> dict[str, str]:
    """What each parameter takes: an "operand", a "scalar", a "float", or anything else that stays as it is."""
    roles = {}
    for argument in op._schema.arguments:
        kind = str(argument.type).removeprefix("Optional[").removeprefix("List[").rstrip("]")
        is_operand = (kind == "Tensor" and argument.name != "sorter") or (
            kind == "number" and argument.name in ("self", "other")
        )
        roles[argument.name] = "operand" if is_operand else "scalar" if kind == "number" else kind
    return roles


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
        roles, dtype = _roles(self.op), None
        if self.rule.operands is Operands.PROMOTED:
            dtype = next(filter(None, types)).dtype
        elif self.rule.operands is Operands.COMPARED:
            with _disable_current_modes():  # one of them may be a real tensor
                dtype = ir_dtype(torch.result_type(*map(_of_same_type, args[:2])))
        positional = [self._convert(arg, role, dtype) for arg, role in zip(args, roles.values(), strict=False)]
        keywords = {name: self._convert(x, roles[name], dtype) for name, x in kwargs.items() if name not in _IMPLIED}
        extra = {"out": types[0] if types else None, "outs": types}
        keywords |= {name: value for name, value in extra.items() if name in self.rule.parameters}
        if "random_key" in self.rule.parameters:
            keywords["random_key"] = self.next_key()
        values = _unifying(self.rule.function, positional, keywords)
        return [values] if isinstance(values, Value) else values

    def _convert(self, arg: Any, role: str, dtype: DType | None) -> Any:
        if isinstance(arg, list | tuple):
            return [self._convert(item, role, dtype) for item in arg]
        if isinstance(arg, complex):
            raise Refusal("a complex number")
        if isinstance(arg, torch.Tensor):
            value = self.read(arg)
        elif isinstance(arg, SYMBOLIC) and role in ("operand", "scalar"):
            value = self.sizes.value(arg)
        elif isinstance(arg, SYMBOLIC):
            return self.sizes.dim(arg) if isinstance(arg, torch.SymInt) else arg.node.pytype(arg)
        elif isinstance(arg, int | float) and role == "operand" and dtype:
            return as_value(arg, dtype if self.rule.operands is Operands.COMPARED else dtype.widened).widened()
        else:
            return arg
        if dtype is None or role not in ("operand", "scalar"):
            return value.widened() if self.rule.operands is Operands.WIDENED else value
        # Eager arithmetic reads a scalar at full precision, but rounds any other operand to the result's dtype.
        exact = value.rank == 0 and self.rule.operands is Operands.PROMOTED
        return value.cast(dtype.widened) if exact else value.cast(dtype).widened()


def _of_same_type(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return torch.empty([0] * min(x.dim(), 1), dtype=x.dtype)
    return x.node.pytype() if isinstance(x, SYMBOLIC) else x


def conform(value: Value, shape: Shape) -> Value:
    """The value in a shape that differs only by axes of size 1, and by how a dynamic size is spelled."""
    if value.shape == shape:
        return value
    ours = [axis for axis, size in enumerate(value.shape) if typical(size) != 1]
    theirs = [size for size in shape if typical(size) != 1]
    if [typical(value.shape[axis]) for axis in ours] != [typical(size) for size in theirs]:
        raise InvalidGraphError(f"a rule gave the shape {value.shape} where PyTorch gives {shape}")
    for axis, size in zip(ours, theirs, strict=True):
        with needing():
            is_equal(value.shape[axis], size)
        value = narrow(value, axis, 0, size)
    return reshape(value, shape)


def _unifying(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a rule. If dynamic sizes that agree in the example must agree for it to apply, assumes that they do."""
    try:
        return function(*args, **kwargs)
    except InvalidGraphError:
        sizes = {size for value in _values([*args, *kwargs.values()]) for size in value.shape}
        ordered = sorted(sizes, key=lambda size: (weight(size), digest(size)))
        pairs = [(a, b) for a, b in combinations(ordered, 2) if typical(a) == typical(b) and free(a, b)]
        for count in range(1, min(len(pairs), 4) + 1):
            for chosen in combinations(pairs, count):
                same = {b: a for a, b in chosen}
                try:
                    result = function(*_merged(args, same), **{name: _merged(x, same) for name, x in kwargs.items()})
                except InvalidGraphError:
                    continue
                with needing():
                    for a, b in chosen:
                        is_equal(a, b)
                return result
        raise


def _values(args: Any) -> Iterator[Value]:
    for arg in args:
        if isinstance(arg, Value):
            yield arg
        elif isinstance(arg, list):
            yield from _values(arg)


def _merged(arg: Any, same: dict[Dim, Dim]) -> Any:
    if isinstance(arg, list):
        return [_merged(item, same) for item in arg]
    for axis, size in enumerate(arg.shape if isinstance(arg, Value) else ()):
        arg = narrow(arg, axis, 0, same.get(size, size))
    return arg
