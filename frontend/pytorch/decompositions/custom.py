"""Lets a user define an operator that tcc lacks, in terms of those that it has."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from tcc.frontend.aten.table import RULES
from tcc.frontend.pytorch.decompositions.operators import DECOMPOSITIONS
from tcc.frontend.pytorch.tracing.variants import look_up
from tcc.relay_ir.errors import TccError

Function = TypeVar("Function", bound=Callable[..., Any])
_defined: set[str] = set()


def define_operator(operator: Any) -> Callable[[Function], Function]:
    """Have tcc compile the decorated function wherever a model calls `operator`. Eager PyTorch is not affected.

    `operator` is a name such as "mylib::swish", an entry of `torch.ops`, or what `torch.library.custom_op` returned.
    The function takes the operator's arguments and calls torch. Where the operator writes to one, so must it.
    """
    overloads = _overloads(operator)

    def register(function: Function) -> Function:
        names = {op: f"{op._schema.name.removeprefix('aten::')}.{op._overloadname}" for op in overloads}
        for op, name in names.items():
            if name not in _defined and (look_up(RULES, op) or look_up(DECOMPOSITIONS, op)):
                raise TccError(f"tcc already compiles {op.name()}.\nDefine only an operator that it lacks.")
        _defined.update(names.values())
        DECOMPOSITIONS.update({name: functools.partial(_perform, op, function) for op, name in names.items()})
        return function

    return register


def _overloads(operator: Any) -> list[Any]:
    found = getattr(operator, "_opoverload", operator)
    if isinstance(found, str):
        try:
            found = functools.reduce(getattr, found.replace("::", ".").split("."), torch.ops)
        except AttributeError:
            found = None
    if isinstance(found, torch._ops.OpOverload):
        return [found]
    if not isinstance(found, torch._ops.OpOverloadPacket):
        raise TccError(
            f"PyTorch has no operator {operator!r}.\n"
            'Import or load the library that defines it first, and name it as in "mylib::swish".'
        )
    overloads = [getattr(found, name) for name in found.overloads()]
    return [op for op in overloads if not any(each.is_out for each in op._schema.arguments)] or overloads


def _perform(op: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The dispatcher leaves out trailing arguments that have their defaults.
    for each in op._schema.arguments[len(args) :]:
        if not each.kwarg_only:
            args = (*args, each.default_value)
        else:
            kwargs.setdefault(each.name, each.default_value)
    result = function(*args, **kwargs)
    if any(each.alias_info for each in op._schema.returns):
        return result
    # The operator promises results with storage of their own, even where the definition returns an argument.
    return tree_map_only(torch.Tensor, torch.clone, result)
