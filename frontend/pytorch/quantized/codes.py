"""Fake tensors cannot be quantised, so a trace holds plain integers and marks them with what they mean."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tcc.frontend.aten.table import Refusal

_STORAGE = {torch.quint8: torch.uint8, torch.qint8: torch.int8}
_FROM_DATA = "a scale or a zero point that depends on data"
_MARK = "_tcc_grid"


class Grid(NamedTuple):
    """A code stands for `(code - zero) * scale`. The scale is NaN where the data decides it."""

    scale: float
    zero: int
    dtype: torch.dtype

    @property
    def limits(self) -> tuple[int, int]:
        info = torch.iinfo(_STORAGE[self.dtype])
        return info.min, info.max

    @property
    def inverse(self) -> float:
        return float(1 / np.float32(self.scale))

    def code(self, number: float) -> int:
        return int(np.clip(np.rint(np.float32(number) * np.float32(self.inverse)) + self.zero, *self.limits))


def make_grid(scale: Any, zero: Any, dtype: torch.dtype) -> Grid:
    scale, zero = (x.item() if isinstance(x, Tensor) else x for x in (scale, zero))
    if not isinstance(scale, int | float) or not isinstance(zero, int):
        raise Refusal(_FROM_DATA)
    if dtype not in _STORAGE:
        raise Refusal(str(dtype).removeprefix("torch."))
    return Grid(scale, zero, dtype)


def grid_of(x: Any) -> Grid | None:
    return vars(x).get(_MARK) if isinstance(x, Tensor) else None


def grid(x: Tensor) -> Grid:
    if (found := grid_of(x)) is None:
        raise Refusal("a tensor that is not quantised")
    if math.isnan(found.scale):
        raise Refusal(_FROM_DATA)
    return found


def marked(codes: Tensor, on: Grid) -> Tensor:
    vars(codes)[_MARK] = on
    return codes


def adopted(x: Any) -> Any:
    """A quantised tensor of the model's own, as marked codes. Anything else stays as it is."""
    if not isinstance(x, Tensor) or not x.is_quantized:
        return x
    with _disable_current_modes():
        if x.qscheme() != torch.per_tensor_affine:
            return x
        codes, scale, zero = x.int_repr(), x.q_scale(), x.q_zero_point()
    return marked(codes.clone(), make_grid(scale, zero, x.dtype))


def steps(x: Tensor) -> Tensor:
    """From the zero point, as floats. A product of these takes the integer kernels."""
    return (x.to(torch.int32) - grid(x).zero).to(torch.float32)


def real(x: Tensor) -> Tensor:
    return steps(x) * grid(x).scale


def from_steps(x: Tensor, on: Grid) -> Tensor:
    return marked((x.round() + on.zero).clamp(*on.limits).to(_STORAGE[on.dtype]), on)


def quantize(x: Tensor, on: Grid) -> Tensor:
    return from_steps(x * on.inverse, on)


def refuse_quantized(x: Any, place: str) -> None:
    if grid_of(x):
        raise Refusal(f"a quantised tensor {place}; dequantise it first")


# What the model's own code is told.
QUERIES: dict[Any, Any] = {
    Tensor.is_quantized.__get__: lambda x: x.is_quantized or bool(grid_of(x)),  # type: ignore[attr-defined]
    Tensor.dtype.__get__: lambda x: (grid_of(x) or x).dtype,  # type: ignore[attr-defined]
}
