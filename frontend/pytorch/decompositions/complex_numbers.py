"""Operators on complex numbers, in terms of real ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tcc.frontend.aten.table import Refusal

aten = torch.ops.aten
_LARGEST_UNROLLED_POWER = 8


@dataclass(frozen=True)
class Parts:
    re: Any
    im: Any

    def __add__(self, other: Parts) -> Parts:
        return Parts(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Parts) -> Parts:
        return Parts(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Parts) -> Parts:
        return bilinear(lambda a, b: a * b, self, other)

    def __truediv__(self, other: Parts) -> Parts:
        """Scaled by the divisor's larger part, so that no square overflows (Smith, 1962)."""
        is_flat = other.re.abs() >= other.im.abs()
        large, small = torch.where(is_flat, other.re, other.im), torch.where(is_flat, other.im, other.re)
        ratio = torch.where(large == 0, 0, small / large)
        along, across = torch.where(is_flat, 1, ratio), torch.where(is_flat, ratio, 1)
        size = torch.where(large == 0, 0, large + small * ratio)
        return Parts((self.re * along + self.im * across) / size, (self.im * along - self.re * across) / size)

    def like(self, number: complex) -> Parts:
        return Parts(self.re.new_full((), number.real), self.re.new_full((), number.imag))


def bilinear(function: Callable[..., Any], a: Parts, b: Parts) -> Parts:
    return Parts(function(a.re, b.re) - function(a.im, b.im), function(a.re, b.im) + function(a.im, b.re))


def _abs(z: Parts) -> Tensor:
    return torch.hypot(z.re, z.im)


def _polar(length: Tensor, angle: Tensor) -> Parts:
    return Parts(length * angle.cos(), length * angle.sin())


def _exp(z: Parts) -> Parts:
    turned = _polar(z.re.exp(), z.im)
    return Parts(turned.re, torch.where(z.im == 0, z.im, turned.im))


def _log(z: Parts) -> Parts:
    return Parts(_abs(z).log(), torch.atan2(z.im, z.re))


def _sqrt(z: Parts) -> Parts:
    large = (_abs(z) / 2 + z.re.abs() / 2).sqrt()
    small = torch.where(large == 0, 0, z.im.abs() / (2 * large))
    return Parts(torch.where(z.re >= 0, large, small), torch.where(z.re >= 0, small, large).copysign(z.im))


def _pow(z: Parts, exponent: Any) -> Parts:
    if not isinstance(exponent, Parts):
        if not isinstance(exponent, complex) and exponent in range(_LARGEST_UNROLLED_POWER + 1):
            return math.prod([z] * int(exponent - 1), start=z) if exponent else z.like(1)
        exponent = z.like(complex(exponent))
    y, is_zero = _exp(_log(z) * exponent), (z.re == 0) & (z.im == 0) & (exponent.re > 0)
    return Parts(torch.where(is_zero, 0, y.re), torch.where(is_zero, 0, y.im))


def _sign(z: Parts) -> Parts:
    size = _abs(z)
    return Parts(torch.where(size == 0, 0, z.re / size), torch.where(size == 0, 0, z.im / size))


def _divide(a: Parts, b: Parts, rounding_mode: str | None = None) -> Parts:
    if rounding_mode:
        raise Refusal("rounding a complex number")
    return a / b


def _add(sign: int, a: Parts, b: Parts, alpha: Any = 1) -> Parts:
    b = b if alpha == 1 else b * b.like(complex(alpha))
    return a + b if sign > 0 else a - b


def _convolution(x: Parts, weight: Parts, bias: Parts | None, *options: Any) -> Parts:
    y = bilinear(lambda a, b: aten.convolution(a, b, None, *options), x, weight)
    axes = (..., *[None] * (x.re.dim() - 2))
    return y + Parts(bias.re[axes], bias.im[axes]) if bias else y


FORMULAS: dict[str, Callable[..., Parts | Tensor]] = {
    "add": partial(_add, 1),
    "sub": partial(_add, -1),
    "mul": Parts.__mul__,
    "div": _divide,
    "reciprocal": lambda z: z.like(1) / z,
    "abs": _abs,
    "angle": lambda z: torch.atan2(z.im, z.re),
    "sgn": _sign,
    **dict.fromkeys(("_conj", "_conj_physical"), lambda z: Parts(z.re, -z.im)),
    "complex": lambda re, im: Parts(re.re, im.re),
    "polar": lambda length, angle: _polar(length.re, angle.re),
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "rsqrt": lambda z: z.like(1) / _sqrt(z),
    "pow": _pow,
    "sin": lambda z: Parts(z.re.sin() * z.im.cosh(), z.re.cos() * z.im.sinh()),
    "cos": lambda z: Parts(z.re.cos() * z.im.cosh(), -z.re.sin() * z.im.sinh()),
    "sinh": lambda z: Parts(z.re.sinh() * z.im.cos(), z.re.cosh() * z.im.sin()),
    "cosh": lambda z: Parts(z.re.cosh() * z.im.cos(), z.re.sinh() * z.im.sin()),
    "eq": lambda a, b: (a.re == b.re) & (a.im == b.im),
    "ne": lambda a, b: (a.re != b.re) | (a.im != b.im),
    "isnan": lambda z: z.re.isnan() | z.im.isnan(),
    **{name: partial(bilinear, getattr(aten, name)) for name in ("mm", "bmm", "mv", "dot")},
    "convolution": _convolution,
}
"""Each takes `Parts` for its tensors, and for numbers that stand in for those."""

SEPARATE = frozenset(
    (
        *("clone", "copy", "_to_copy", "neg", "sum", "mean", "cumsum", "where", "masked_fill", "fill", "cat", "stack"),
        *("flip", "roll", "repeat", "tril", "triu", "gather", "index_select", "index_put", "index_copy", "index_fill"),
        *("scatter.src", "scatter.value", "scatter_add", "slice_scatter", "select_scatter", "diagonal_scatter"),
        *("constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
        *("unfold_backward", "slice_backward", "select_backward", "diagonal_backward", "nan_to_num"),
        *("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "scalar_tensor"),
        *("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"),
    )
)
"""Those that treat the two parts alike and apart."""

REAL = frozenset(("ones", "ones_like", "new_ones", "eye"))
"""Those whose imaginary part is zero."""

DATA = frozenset(
    ("self", "other", "src", "source", "values", "value", "fill_value", "s", "tensors", "grad_in", "grad_output")
)
"""The parameters that hold numbers, as opposed to positions and masks."""


def _counted(z: Tensor, dim: int, more: int = 0) -> int:
    return dim % max(z.dim() + more, 1)


def _along(op: Any, position: int = 0, more: int = 0) -> Callable[..., Any]:
    """A view whose argument at a position after the tensor is an axis, by default the first."""

    def view(z: Tensor, pairs: Tensor, *args: Any) -> Any:
        given = list(args)
        if position < len(given):
            given[position] = _counted(z, given[position], more)
        return op(pairs, *given)

    return view


def _squeeze(z: Tensor, pairs: Tensor, dims: Any = None) -> Tensor:
    dims = range(z.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    return pairs.squeeze([_counted(z, dim) for dim in dims])


def _as_strided(z: Tensor, pairs: Tensor, size: Any, stride: Any, offset: Any = None) -> Tensor:
    return pairs.as_strided([*size, 2], [*(2 * step for step in stride), 1], None if offset is None else 2 * offset)


def _diagonal(z: Tensor, pairs: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return pairs.diagonal(offset, _counted(z, dim1), _counted(z, dim2)).mT


def _unfold(z: Tensor, pairs: Tensor, dim: int, size: Any, step: Any) -> Tensor:
    return pairs.unfold(_counted(z, dim), size, step).mT if z.dim() else pairs[None][:size]


VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "detach"), lambda z, pairs: aten.alias(pairs)),
    **dict.fromkeys(("view.default", "_unsafe_view"), lambda z, pairs, size: pairs.view([*size, 2])),
    "_reshape_alias": lambda z, pairs, size, stride: pairs.view([*size, 2]),
    "expand": lambda z, pairs, size, implicit=False: pairs.expand([*size, 2]),
    "permute": lambda z, pairs, dims: pairs.permute([*(_counted(z, dim) for dim in dims), z.dim()]),
    "transpose": lambda z, pairs, a, b: pairs.transpose(_counted(z, a), _counted(z, b)),
    "t": lambda z, pairs: pairs.transpose(0, int(z.dim() == 2)),
    "squeeze": _squeeze,
    "unsqueeze": _along(aten.unsqueeze, more=1),
    **{name: _along(getattr(aten, name)) for name in ("select", "slice", "unbind")},
    **dict.fromkeys(("split.Tensor", "unsafe_split"), _along(aten.split, 1)),
    **dict.fromkeys(("split_with_sizes", "unsafe_split_with_sizes"), _along(aten.split_with_sizes, 1)),
    "as_strided": _as_strided,
    "diagonal": _diagonal,
    "unfold": _unfold,
}
"""Each is given the tensor and its real view, and gives the same view of the latter."""
