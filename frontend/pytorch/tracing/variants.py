"""Derives an operator's in-place, `out=` and `_foreach_` forms from the plain one, so that only that needs a rule."""

from functools import cache
from typing import Any

import torch

from tcc.frontend.aten.table import Refusal

_TENSOR_OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory"})


def base_name(op: Any) -> str:
    return op._schema.name.partition("::")[2]


def look_up(table: dict[str, Any], op: Any) -> Any:
    """The entry for this overload, or else for all of the operator's."""
    name = op._schema.name.removeprefix("aten::")
    return table.get(f"{name}.{op._overloadname}") or table.get(name)


def out_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_write and argument.kwarg_only]


@cache
def functional(op: Any) -> Any:
    """The overload that returns what `op` writes, or None."""
    name, outs = base_name(op), out_names(op)
    if not outs:
        if any(argument.is_write for argument in op._schema.arguments[1:]):
            return None
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    wanted = _parameters(op, {*outs})
    fitting = (
        each
        for each in overloads
        if not each._schema.is_mutable
        and torch._C._dispatch_has_kernel(each.name())
        and wanted in (_parameters(each, set()), _parameters(each, _TENSOR_OPTIONS))
    )
    return next(fitting, None)


def _parameters(op: Any, skipped: Any) -> list[tuple[str, bool]]:
    return [(str(each.type), each.kwarg_only) for each in op._schema.arguments if each.name not in skipped]


def for_each(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Performs a `_foreach_` operator, which optimisers use, as one call for each tensor of its lists."""
    name = base_name(op).removeprefix("_foreach_")
    name = {"maximum_": "clamp_min_", "minimum_": "clamp_max_", "maximum": "clamp_min", "minimum": "clamp_max"}.get(
        name, name
    )
    single = torch.linalg.vector_norm if name == "norm" else getattr(torch.ops.aten, name, None)
    if single is None or out_names(op) or (name.startswith("addc") and op._overloadname == "Tensor"):
        raise Refusal
    count = next(len(arg) for arg in args if isinstance(arg, list))
    rows = [[arg[n] if isinstance(arg, list) else arg for arg in args] for n in range(count)]
    if name.startswith("addc") and len(args) > 3:
        results = [single(*row[:3], value=row[3]) for row in rows]
    else:
        results = [single(*row, **kwargs) for row in rows]
    return None if op._schema.is_mutable else results
