"""Element types. The 16-bit floats are for storage only: arithmetic on them is done in float32 between casts."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np

Number = bool | int | float


class DType(enum.Enum):
    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    def __str__(self) -> str:
        return self.value

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        # Imported only then, so that loading a module needs numpy alone.
        return np.dtype(import_module("ml_dtypes").bfloat16 if self is DType.BFLOAT16 else self.value)

    @cached_property
    def size(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.value

    @cached_property
    def is_signed(self) -> bool:
        return self.is_float or self.value.startswith("int")

    @cached_property
    def is_half(self) -> bool:
        return self.is_float and self.size == 2

    @property
    def widened(self) -> DType:
        """The type in which arithmetic on this one is done."""
        return DType.FLOAT32 if self.is_half else self

    @property
    def lowest(self) -> Number:
        return -math.inf if self.is_float else int(np.iinfo(self.numpy).min) if self.is_integer else False

    @property
    def highest(self) -> Number:
        return math.inf if self.is_float else int(np.iinfo(self.numpy).max) if self.is_integer else True

    def convert(self, number: Number) -> Number:
        """The number as this type holds it: floats round and integers wrap."""
        if self.is_float:
            with np.errstate(over="ignore"):
                return float(np.array(number, self.widened.numpy).astype(self.numpy))
        if self.is_integer:
            lowest = int(self.lowest)
            return ((int(number) if math.isfinite(number) else lowest) - lowest) % 256**self.size + lowest
        return bool(number)


BOOL, UINT8, UINT16, UINT32, UINT64 = DType.BOOL, DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64
INT8, INT16, INT32, INT64 = DType.INT8, DType.INT16, DType.INT32, DType.INT64
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64


class Format(NamedTuple):
    """A way to store weights. The rows are in codegen/formats.py."""

    name: str
    dtype: DType
    bits: int
    unpack: Callable[[Any], Any]
    """What is stored as float32, before any scale."""
    pack: Callable[[Any], Any] = lambda x: x
    """The reverse, for a format without scales, in which kernels may also leave their results."""
    group: Literal["channel"] | int | None = None
    """The weights that share a scale, if they have one: all those of an output channel or a table's row, or so many."""
    scale: DType = FLOAT32
    """The type of those scales."""
    otherwise: Any = None
    """The format of the layers that groups do not suit."""

    @property
    def largest_code(self) -> int:
        return (1 << self.bits - 1) - 1
