"""Operators that make a tensor from numbers alone. Uninitialised memory is zero."""

from typing import Any

from tcc.frontend.aten.table import kept
from tcc.relay_ir.dtypes import FLOAT64, INT64
from tcc.relay_ir.graph import TensorType, Value, as_value
from tcc.relay_ir.ops.views import full, iota


@kept("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@kept("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def zeros(*args: Any, out: TensorType) -> Value:
    return full(out.shape, 0, out.dtype)


@kept("ones", "ones_like", "new_ones")
def ones(*args: Any, out: TensorType) -> Value:
    return full(out.shape, 1, out.dtype)


@kept("full", "full_like", "new_full", "fill", "scalar_tensor")
def filled(*args: Any, out: TensorType) -> Value:
    return full(out.shape, args[-1], out.dtype)


@kept("arange")
def arange(*args: Any, out: TensorType) -> Value:
    dtype = FLOAT64 if out.dtype.is_float else INT64
    steps = iota(out.shape[0]).cast(dtype)
    if len(args) == 3 and args[2] != 1:
        steps = steps * as_value(args[2], dtype).cast(dtype)
    return steps if len(args) == 1 or args[0] == 0 else steps + as_value(args[0], dtype).cast(dtype)


@kept("eye")
def eye(*sizes: Any, out: TensorType) -> Value:
    return iota(out.shape[0], 0, 2).eq(iota(out.shape[1]))
