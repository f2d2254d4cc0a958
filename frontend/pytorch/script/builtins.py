"""TorchScript's operators on lists, dicts, strings, numbers and tensor metadata, as Python functions.

Torch's own versions would copy lists instead of changing them, and would force symbolic sizes to integers.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tcc.frontend.pytorch.script.numbers import Number, scalar
from tcc.frontend.pytorch.sizes.symbols import SYMBOLIC
from tcc.frontend.pytorch.tracing.control import UNSET

# TorchScript holds these as integers: their places in c10's enumerations.
DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32),
    torch.bfloat16,
)


def _returning_self(method: str) -> Callable[..., Any]:
    def call(container: Any, *args: Any) -> Any:
        getattr(container, method)(*args)
        return container

    return call


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *args: getattr(owner, name)(*args)


def _nothing(*args: Any) -> None:
    return None


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *args: functools.reduce(pick, args[0] if len(args) == 1 else args)


def _tensor(data: Any, dtype: int | None = None, device: Any = None, requires_grad: bool = False) -> torch.Tensor:
    wanted = None if dtype is None else DTYPES[dtype]
    if isinstance(data, list) and any(isinstance(leaf, SYMBOLIC) for leaf in tree_leaves(data)):
        return torch.stack([_tensor(item, dtype, device) for item in data])
    if isinstance(data, SYMBOLIC):
        return torch.scalar_tensor(data, dtype=wanted or torch.tensor(data.node.pytype()).dtype, device=device)
    return torch.as_tensor(data, dtype=wanted, device=device)


def _truth(x: Any) -> Any:
    number = scalar(x)
    return number if isinstance(number, bool | torch.SymBool) else number != 0


def _sort(items: list[Any], reverse: bool = False) -> None:
    items.sort(reverse=reverse)


def _range_length(start: Any, stop: Any, step: Any) -> Any:
    return torch.sym_max(0, -((start - stop) // step))


def _list_with_default(sizes: list[Any], defaults: list[Any]) -> list[Any]:
    return [default if size is None else size for size, default in zip(sizes, defaults[-len(sizes) :], strict=True)]


# These read a number out of a tensor or put one in, so they see a `Number` as it is.
CONVERSIONS: dict[str, Callable[..., Any]] = {
    "prim::NumToTensor": Number.of,
    "aten::Bool": _truth,
    "aten::is_nonzero": _truth,
    "aten::Int": lambda x: torch.sym_int(scalar(x)),
    "aten::IntImplicit": lambda x: torch.sym_int(scalar(x)),
    "aten::Float": lambda x: torch.sym_float(scalar(x)),
    "aten::FloatImplicit": lambda x: torch.sym_float(scalar(x)),
    "aten::ScalarImplicit": scalar,
    "aten::item": scalar,
}

OF_GROWING_LISTS: dict[str, Callable[..., Any]] = {
    "aten::append": _method("append"),
    "aten::len": operator.attrgetter("length"),
    "aten::stack": lambda items, dim: items.joined(dim, is_stacked=True),
    **dict.fromkeys(("aten::cat", "aten::concat"), lambda items, dim: items.joined(dim, is_stacked=False)),
}

# These take precedence over a dispatcher operator of the same name.
TENSOR_QUERIES: dict[str, Callable[..., Any]] = {
    "aten::size": lambda x, dim=None: list(x.shape) if dim is None else x.size(dim),
    "aten::stride": lambda x, dim=None: list(x.stride()) if dim is None else x.stride(dim),
    **{f"aten::{name}": _method(name) for name in ("dim", "numel", "storage_offset", "element_size")},
    **{f"aten::{name}": _method(name) for name in ("is_floating_point", "is_complex")},
    **{
        f"prim::{name}": operator.attrgetter(name)
        for name in ("device", "is_cpu", "is_cuda", "is_meta", "is_mkldnn", "is_nested", "is_quantized", "is_sparse")
    },
    "prim::data": _method("detach"),
    "prim::dtype": lambda x: DTYPES.index(x.dtype),
    "prim::requires_grad": operator.attrgetter("requires_grad"),
    "prim::shape": lambda x: list(x.shape),
}

# These stand for the overloads that do not go through torch's dispatcher: `aten::add` here adds numbers or lists.
BUILTINS: dict[str, Callable[..., Any]] = {
    **{
        f"aten::{name}": getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "pow", "eq", "ne", "lt", "le", "gt", "ge", "floordiv")
    },
    **{
        f"aten::{name}": getattr(operator, name)
        for name in ("__and__", "__or__", "__xor__", "__lshift__", "__rshift__", "__getitem__", "__contains__")
    },
    **{f"aten::{name}": _returning_self(name) for name in ("append", "extend", "insert", "clear", "reverse", "remove")},
    **{f"aten::{name}": _method(name) for name in ("pop", "popitem", "get", "setdefault", "update", "copy", "format")},
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::sqrt": lambda x: torch.sym_sqrt(torch.sym_float(x)),
    "prim::abs": abs,
    "prim::min": _extreme(torch.sym_min),
    "prim::max": _extreme(torch.sym_max),
    "aten::sum": sum,
    "aten::all": all,
    "aten::any": any,
    "aten::__not__": torch.sym_not,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::len": lambda x: x.size(0) if isinstance(x, torch.Tensor) else len(x),
    "aten::list": list,
    "aten::dict": dict,
    "aten::keys": list,
    "aten::values": lambda table: list(table.values()),
    "aten::items": lambda table: list(table.items()),
    "aten::slice": lambda items, start, stop, step: items[start:stop:step],
    "aten::sort": _sort,
    "aten::sorted": sorted,
    "aten::add_": operator.iadd,
    "aten::mul_": operator.imul,
    "aten::_set_item": _returning_self("__setitem__"),
    "aten::Delete": operator.delitem,
    "aten::__range_length": _range_length,
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "aten::list_with_default": _list_with_default,
    "aten::_infer_size": lambda a, b: list(torch.broadcast_shapes(a, b)),
    "aten::_unwrap_optional": lambda x: x,
    "aten::str": str,
    "aten::tensor": _tensor,
    "aten::as_tensor": _tensor,
    "aten::warn": _nothing,
    "aten::set_grad_enabled": _nothing,
    "prim::AddStatValue": _nothing,
    "prim::Print": _nothing,
    "prim::Uninitialized": lambda: UNSET,
    "prim::unchecked_cast": lambda x: x,
    "prim::unchecked_unwrap_optional": lambda x: x,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::EnumName": operator.attrgetter("name"),
    "prim::EnumValue": operator.attrgetter("value"),
    "prim::tolist": lambda x, *types: x.tolist(),
    "prim::type": operator.attrgetter("type"),
    "aten::wait": lambda x: x,
}
