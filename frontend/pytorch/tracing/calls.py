"""Sees a model's Python calls to torch, before the dispatcher does."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tcc.frontend.aten.table import Refusal
from tcc.frontend.pytorch import training
from tcc.frontend.pytorch.decompositions import operators
from tcc.frontend.pytorch.effects.bytecode import is_compared_by_identity
from tcc.frontend.pytorch.effects.ownership import is_model_frame
from tcc.frontend.pytorch.quantized.codes import QUERIES
from tcc.frontend.pytorch.tracing.control import ACTIVE
from tcc.frontend.pytorch.tracing.higher_order import HIGHER_ORDER, forget_callers
from tcc.frontend.pytorch.tracing.layouts import Layouts
from tcc.frontend.pytorch.tracing.lists import GrowingList
from tcc.relay_ir.errors import TccError, UnsupportedOpError

_ESCAPES = {
    torch.Tensor.numpy: "converts a tensor to numpy",
    torch.Tensor.__array__: "converts a tensor to numpy",
    **dict.fromkeys((torch.Tensor.apply_, torch.Tensor.map_, torch.Tensor.map2_), "calls Python for each element"),
    torch.Tensor.__dlpack__: "hands a tensor to another library",
}
_JOINS = (torch.stack, torch.cat, torch.concat, torch.concatenate)
_ADDRESSES = (torch.Tensor.data_ptr, torch.Tensor.untyped_storage)


class Escape(TccError):
    """The model does something to a tensor that no operator shows."""


class PythonCalls(TorchFunctionMode):
    """Keeps composite operators whole, and catches the methods that reach a tensor's data without an operator."""

    def __init__(
        self, locate: Callable[[], str], layouts: Layouts, assign: Callable[..., None], flags: set[Any]
    ) -> None:
        super().__init__()
        self.locate, self.layouts, self.assign, self.flags = locate, layouts, assign, flags

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in _ESCAPES:
            raise Escape(_ESCAPES[func])
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            return self.assign(*args)
        caller = sys._getframe(1)
        if func in _ADDRESSES and isinstance(args[0], FakeTensor) and is_model_frame(caller):
            raise Escape("asks where a tensor lies in memory")
        if isinstance(func, torch._ops.HigherOrderOperator):
            if func.name() not in HIGHER_ORDER:
                raise UnsupportedOpError({f"higher_order::{func.name()}": [self.locate()]})
            torch.compiler.disable(forget_callers)()
            # PyTorch calls these under torch.compile, which must not go on to compile the tracer.
            with self:
                return torch.compiler.disable(HIGHER_ORDER[func.name()])(*args, **kwargs or {})
        training.notice_function(func, kwargs or {})
        # None of the model's code runs inside, and Python is much slower while it is being followed.
        following = sys.gettrace()
        sys.settrace(None)
        try:
            with self.layouts.copies.unasked(func):
                result = self._call(func, args, kwargs)
            self.layouts.notice(func, args, kwargs or {}, result)
            if type(result) is torch.SymBool and is_model_frame(caller):
                if is_compared_by_identity(caller):
                    raise Escape("applies `is` to a number that is not known until it runs")
                if func is torch.Tensor.item:
                    self.flags |= result.node.expr.free_symbols
            return result
        finally:
            sys.settrace(following)

    def _call(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        func = _REPLACEMENTS.get(func, func)
        if args and type(args[0]) is GrowingList and func in _JOINS:
            return args[0].joined(*args[1:], *(kwargs or {}).values(), is_stacked=func is torch.stack)
        try:
            # Autograd is what splits composites such as attention, before any dispatch mode sees them.
            # Its record of views is quadratic in the length of a chain.
            with nullcontext() if torch.is_grad_enabled() else torch._C._AutoDispatchBelowADInplaceOrView():
                if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
                    args = (*_selected(args[0], _kept_symbolic(args[1])), *args[2:])
                if func is torch.Tensor.__setitem__ and _fills_a_symbolic_slice(*args[1:]):
                    return _fill(args[0][args[1]], args[2])
                return func(*args, **kwargs or {})
        except Refusal as refusal:
            if func is not _tensor_split:
                raise
            raise UnsupportedOpError({f"aten::tensor_split ({refusal})": [self.locate()]}) from None
        except GuardOnDataDependentSymNode:
            if getattr(func, "__module__", None) != "torch.nn.functional":
                raise
            raise UnsupportedOpError({f"{func.__name__} (choices that depend on data)": [self.locate()]}) from None


def _kept_symbolic(index: Any) -> Any:
    """A subscript in the form in which torch keeps it symbolic: numbers in slices, and 0-d tensors as indices."""
    if type(index) is tuple:
        return tuple(map(_kept_symbolic, index))
    if isinstance(index, slice):
        return slice(*(x.item() if isinstance(x, torch.Tensor) else x for x in (index.start, index.stop, index.step)))
    return torch.scalar_tensor(index, dtype=torch.int64) if isinstance(index, torch.SymInt) else index


def _selected(x: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Applies the 0-d tensors in a subscript, which torch 2.11 would force to plain numbers. Gives what is left.

    Beside a mask or a list, which axis is meant is left to torch.
    """
    items = list(index) if type(index) is tuple else [index]
    picks = [n for n, item in enumerate(items) if _is_positions(item) and item.dim() == 0]
    spans = [int(_is_positions(item) or type(item) in (int, slice)) for item in items]
    is_plain = all(span or item is None or item is Ellipsis for item, span in zip(items, spans, strict=True))
    if not (picks and is_plain and sum(spans) <= x.dim()):
        return x, index
    spans = [x.dim() - sum(spans) if item is Ellipsis else span for item, span in zip(items, spans, strict=True)]
    for n in reversed(picks):
        x = x.select(sum(spans[:n]), items.pop(n).item())
    return x, tuple(items)


def _is_positions(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype in (torch.int32, torch.int64)


def _fills_a_symbolic_slice(index: Any, value: Any) -> bool:
    """Torch 2.11 would ask whether the two shapes are equal, which may depend on data."""
    items = index if type(index) is tuple else (index,)
    ends = [end for item in items if isinstance(item, slice) for end in (item.start, item.stop)]
    is_view = all(item is None or item is Ellipsis or type(item) in (int, slice) for item in items)
    return is_view and isinstance(value, torch.Tensor) and any(isinstance(end, torch.SymInt) for end in ends)


def _fill(target: torch.Tensor, value: torch.Tensor) -> None:
    """Unlike `copy_`, an assignment drops spare leading axes of size 1."""
    target[(None,) * (value.dim() - target.dim())].copy_(value)


def _unbind(x: torch.Tensor, dim: int = 0) -> Any:
    """A loop over a tensor comes here. Where data decides its length, asking for that shows the loop to be one."""
    if x.dim() and ACTIVE.get().sizes.depends_on_data(x.size(dim)):
        int(x.size(dim))
    return x.unbind(dim)


def _to_list(tensor: torch.Tensor) -> Any:
    return [_to_list(part) for part in tensor.unbind()] if tensor.dim() else tensor.item()


def _equal(a: torch.Tensor, other: torch.Tensor) -> Any:
    return a.shape == other.shape and (a == other).all().item()


def _all_close(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


def _tensor_split(input: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    """Under autograd, this composite is taken apart before the tracer can rewrite it."""
    if "tensor_indices_or_sections" in kwargs:
        args = (kwargs.pop("tensor_indices_or_sections"), *args)
    split: Any = operators.tensor_split if args and isinstance(args[0], torch.Tensor) else torch.tensor_split
    return tuple(split(input, *args, **kwargs))


def _from_data(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`torch.tensor` or one of its kin, which may be given a list that holds tensors."""

    def made(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        leaves = tree_leaves(data) if isinstance(data, list | tuple) else []
        if not any(isinstance(leaf, torch.Tensor) for leaf in leaves):
            return make(data, *args, **kwargs)
        common = reduce(torch.promote_types, (torch.as_tensor(leaf).dtype for leaf in leaves))
        dtype = kwargs.get("dtype") or (args[0] if args else None) or common

        def stacked(item: Any) -> torch.Tensor:
            if isinstance(item, list | tuple):
                return torch.stack([stacked(each) for each in item])
            return torch.as_tensor(item, dtype=dtype, device=kwargs.get("device") or "cpu").reshape(())

        return stacked(data)

    return made


# Torch's own versions read a tensor's memory, or cannot return a symbolic number.
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **{make: _from_data(make) for make in (torch.tensor, torch.as_tensor)},
    torch.Tensor.__deepcopy__: lambda tensor, memo: tensor.detach().clone(),
    **QUERIES,
    torch.Tensor.tolist: _to_list,
    torch.linspace: operators.linspace,
    torch._VF._pad_packed_sequence: operators.pad_packed,
    torch.Tensor.unbind: _unbind,
    **dict.fromkeys((torch.tensor_split, torch.Tensor.tensor_split), _tensor_split),
    **dict.fromkeys((torch.equal, torch.Tensor.equal, torch.ops.aten.equal.default), _equal),
    **dict.fromkeys((torch.allclose, torch.Tensor.allclose, torch.ops.aten.allclose.default), _all_close),
}
