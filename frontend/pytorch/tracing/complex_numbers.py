"""Traces complex tensors. The value of one is real, with a last axis for the two parts, as `view_as_real` shows it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tcc.frontend.aten.table import Refusal
from tcc.frontend.pytorch.decompositions.complex_numbers import DATA, FORMULAS, REAL, SEPARATE, VIEWS, Parts
from tcc.frontend.pytorch.tensors import pair_layout
from tcc.frontend.pytorch.tracing.storage import Handle, make_rivals
from tcc.frontend.pytorch.tracing.variants import base_name, look_up
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import fourier
from tcc.relay_ir.ops.movement import pad_axis
from tcc.relay_ir.ops.pointwise import primitive
from tcc.relay_ir.ops.views import move_axis, select, unsqueeze
from tcc.relay_ir.symbolic import Dim, product

if TYPE_CHECKING:
    from tcc.frontend.pytorch.tracing.dispatch import Tracer

aten = torch.ops.aten
_MAKERS = (aten.complex.default, aten.polar.default, aten.view_as_complex.default, aten._fft_r2c.default)


def take_part(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return op in _MAKERS or (_is_complex([*args, *kwargs.values()]) and op is not aten.lift_fresh.default)


def _is_complex(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(map(_is_complex, x))
    return x.dtype.is_complex if isinstance(x, Tensor) else isinstance(x, complex) or getattr(x, "is_complex", False)


def pairs_of(tracer: "Tracer", z: Tensor) -> Handle:
    """The real view."""
    handle = tracer.handle(z)
    shape, strides, offset = pair_layout(handle.tensor)
    return _alias(tracer, tracer.fake(shape, strides, z.dtype.to_real(), z.device, offset), handle)


def _alias(tracer: "Tracer", tensor: Tensor, handle: Handle) -> Handle:
    tracer.handles[id(tensor)] = replace(handle, tensor=tensor)
    return tracer.handles[id(tensor)]


def perform(tracer: "Tracer", op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`NotImplemented` leaves the operator to PyTorch's own decomposition."""
    name = base_name(op) if op.namespace == "aten" else ""
    if op._schema.is_mutable or not name:
        return NotImplemented
    if name == "_assert_tensor_metadata":
        return None
    if name in ("view_as_real", "view_as_complex"):
        return _alias(tracer, tracer.run_fake(op, args, kwargs), tracer.handle(args[0])).tensor
    if view := look_up(VIEWS, op):
        is_picked = name == "select" and tracer.sizes.depends_on_data(args[2])  # the real view's handle has the place
        results = tracer.run_fake(op, (*args[:2], 0) if is_picked else args, kwargs)
        with tracer:
            views = view(args[0], pairs_of(tracer, args[0]).tensor, *args[1:], **kwargs)
        for result, each in [(results, views)] if isinstance(results, Tensor) else zip(results, views, strict=True):
            _alias(tracer, result, tracer.handle(each))
        return results
    if name == "index":  # its sizes may depend on data, and must be found once for both parts
        with tracer:
            return torch.view_as_complex(aten.index(pairs_of(tracer, args[0]).tensor, args[1]).contiguous())
    if name in ("_fft_r2c", "_fft_c2c", "_fft_c2r"):
        result = tracer.run_fake(op, args, kwargs)
        return tracer.filled(result, [_fourier(name, tracer, result, *args)])
    if name == "resolve_conj" and not tracer.handle(args[0]).cell.rivals:
        return args[0]
    if name in ("_conj", "resolve_conj"):
        return _maybe_a_view(tracer, aten._conj_physical if name == "_conj" else aten.clone, args[0])
    if name in FORMULAS or name in REAL or {name, f"{name}.{op._overloadname}"} & SEPARATE:
        return _by_parts(tracer, op, args, kwargs)
    if name in ("_local_scalar_dense", "view"):
        raise Refusal("a complex number")
    return NotImplemented


def _maybe_a_view(tracer: "Tracer", op: Any, z: Tensor) -> Tensor:
    """A copy where eager may have a view. A model that writes to one and then reads the other is refused."""
    with tracer:
        result = op(z)
    make_rivals(tracer.handle(result).cell, tracer.handle(z).cell)
    return result


def _by_parts(tracer: "Tracer", op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    name, result = base_name(op), tracer.run_fake(op, args, kwargs)
    tensors = [x for x in (result, *args) if isinstance(x, Tensor) and x.dtype.is_complex]
    real = (tensors[0].dtype if tensors else torch.complex128).to_real()
    real = torch.result_type(*args).to_real() if name in ("eq", "ne") else real
    real = real if name in FORMULAS else result.dtype.to_real()

    def parts(x: Any) -> Any:
        if isinstance(x, Tensor):
            pairs = pairs_of(tracer, x).tensor.to(real) if x.dtype.is_complex else None
            return Parts(x := x.to(real), torch.zeros_like(x)) if pairs is None else Parts(*pairs.unbind(-1))
        if isinstance(x, list | tuple):
            return Parts(*map(list, zip(*((each.re, each.im) for each in map(parts, x)), strict=True)))
        return Parts(x.real, x.imag) if isinstance(x, complex) else Parts(x, 0)

    def operand(x: Any, parameter: str) -> Any:
        if not isinstance(x, Tensor) and parameter in ("self", "other"):
            return Parts(*(torch.full((), each, dtype=real, device=result.device) for each in vars(parts(x)).values()))
        return parts(x) if isinstance(x, Tensor) else x

    named = list(zip((each.name for each in op._schema.arguments), args, strict=False))
    with tracer:
        if name in FORMULAS:
            found = FORMULAS[name](*(operand(x, parameter) for parameter, x in named), **kwargs)
        else:
            kwargs = kwargs | {"dtype": real} if kwargs.get("dtype") else kwargs
            both = [parts(x) if parameter in DATA else Parts(x, x) for parameter, x in named]
            re = op(*(each.re for each in both), **kwargs)
            found = Parts(re, torch.zeros_like(re) if name in REAL else op(*(each.im for each in both), **kwargs))
        if isinstance(found, Parts) and result.dtype.is_complex:
            found = torch.stack([found.re.expand(result.shape), found.im.expand(result.shape)], -1)
        elif isinstance(found, Parts):
            found = (found.re != 0) | (found.im != 0) if result.dtype is torch.bool else found.re
    return tracer.filled(result, [tracer.handle(found).read()])


def _fourier(name: str, tracer: "Tracer", result: Tensor, x: Tensor, dims: Any, norm: int, option: Any) -> Value:
    """The last of the axes is the real one, if there is one. `norm` is twice the power of the divisor."""
    value, shape = tracer.handle(x).read().widened(), tracer.sizes.shape(result.shape)
    if name == "_fft_r2c":
        value, dims = unsqueeze(value, value.rank), dims[::-1]
    lengths: list[Dim] = []
    for number, axis in enumerate(dims):
        moved, size = move_axis(value, axis, value.rank - 2), shape[axis]
        if name == "_fft_c2r" and number == len(dims) - 1:
            y = fourier.backward_to_real(moved, size)
        else:
            is_forward = name == "_fft_r2c" or (name == "_fft_c2c" and option)
            y = (fourier.forward if is_forward else fourier.backward)(moved, size if name == "_fft_r2c" else None)
        lengths.append(y.shape[-2] if name == "_fft_c2r" else moved.shape[-2])
        value = move_axis(y, value.rank - 2, axis)
    if norm:
        count = as_value(product(lengths), value.dtype)
        value = value * (1 / (primitive("sqrt")(count) if norm == 1 else count))
    last = value.rank - 1
    return pad_axis(value, last, 0, 2 - value.shape[last]) if result.dtype.is_complex else select(value, last, 0)
