"""Turns one TorchScript operator into a Python function, by its schema: a `torch.ops` overload or a builtin."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tcc.frontend.pytorch.files.errors import OUTSIDE_OPERATORS
from tcc.frontend.pytorch.script.builtins import BUILTINS, CONVERSIONS, DTYPES, TENSOR_QUERIES
from tcc.frontend.pytorch.script.numbers import Number, fold

_NO_SCHEMA = "(no schema)"
_LAYOUTS = (torch.strided, torch.sparse_coo)
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
_ENUMERATIONS: dict[str, Sequence[Any]] = {
    "ScalarTypeType": DTYPES,
    "LayoutType": _LAYOUTS,
    "MemoryFormatType": _MEMORY_FORMATS,
}


@cache
def resolve(kind: str, schema_text: str) -> Callable[..., Any] | None:
    """The function that performs a node of this kind and schema on the node's inputs, or None if there is none."""
    if kind.partition("::")[2] in OUTSIDE_OPERATORS:
        return None
    if kind in CONVERSIONS:
        return CONVERSIONS[kind]
    if kind in TENSOR_QUERIES:
        return lambda x, *args: TENSOR_QUERIES[kind](as_tensors(x), *args)
    if kind == "aten::_convolution":
        # A trace records this private form, whose last arguments only steer cuDNN.
        convolution = _Overload(torch.ops.aten.convolution.default)
        return lambda *args: convolution(*args[: len(convolution.arguments)])
    if schema_text == _NO_SCHEMA:
        return BUILTINS.get(kind)
    schema = torch._C.parse_schema(schema_text)
    dispatched = torch._C._dispatch_has_kernel(".".join(filter(None, (schema.name, schema.overload_name))))
    if not dispatched and kind in BUILTINS:
        # TorchScript's `2 ** 3` and `max(1, 0.5)` are floats.
        gives_float = [each.type.kind() for each in schema.returns] == ["FloatType"]
        return (lambda *args: torch.sym_float(BUILTINS[kind](*args))) if gives_float else BUILTINS[kind]
    if not dispatched and any(
        argument.is_write and argument.type.kind() != "TensorType" for argument in schema.arguments
    ):
        # `torch.ops` would change a copy of the list or dict, and the change would be lost.
        return None
    namespace, name = kind.split("::")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    overload = getattr(packet, schema.overload_name or "default", None)
    return None if overload is None else _Overload(overload)


def as_tensors(value: Any) -> Any:
    """`value` with every `Number` in it made a tensor."""
    return tree_map_only(Number, Number.tensor, value)


class _Overload:
    """Calls a `torch.ops` overload on the values of a node's inputs, which are all positional."""

    def __init__(self, overload: Any) -> None:
        self.overload = overload
        self.name = overload._schema.name.split("::")[1]
        self.arguments = overload._schema.arguments
        self.is_view = overload.is_view
        self.types = [_without_optional(argument.real_type).kind() for argument in self.arguments]
        self.takes_numbers = overload.namespace == "aten" and torch._C._should_allow_numbers_as_tensors(self.name)

    def __call__(self, *args: Any) -> Any:
        return fold(self.name, self._call, args) or self._call(args)

    def _call(self, args: Sequence[Any]) -> Any:
        positional, keywords = [], {}
        for place, (argument, arg) in enumerate(zip(self.arguments, args, strict=True)):
            value = self._convert(place, arg)
            if argument.kwarg_only:
                keywords[argument.name] = value
            else:
                positional.append(value)
        return self.overload(*positional, **keywords)

    def _convert(self, place: int, arg: Any) -> Any:
        kind = self.types[place]
        if isinstance(arg, Number):
            if self.arguments[place].is_write or (self.is_view and not arg.from_size and arg.constant is None):
                arg.shared = arg.tensor()
            # Python's own numbers promote as these two dtypes do.
            was_number = arg.from_size and arg.shared is None and arg.dtype in (torch.int64, torch.float32)
            return arg.value if was_number and self.takes_numbers and place > 0 else arg.tensor()
        if isinstance(arg, list):
            return [item.tensor() if isinstance(item, Number) else item for item in arg]
        if kind == "TensorType" and isinstance(arg, int | float) and not self.takes_numbers:
            return torch.tensor(arg)
        if kind in _ENUMERATIONS and isinstance(arg, int):
            return _ENUMERATIONS[kind][arg]
        return arg


def _without_optional(declared: Any) -> Any:
    return declared.getElementType() if declared.kind() == "OptionalType" else declared
