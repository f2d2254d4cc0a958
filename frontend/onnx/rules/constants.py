"""Operators that make a tensor from attributes or sizes."""

from typing import Any

import numpy as np

from tcc.frontend.onnx.elements import Tensor, dtype_of, from_array, stored, tagged
from tcc.frontend.onnx.folding import as_sizes, integers
from tcc.frontend.onnx.registry import computes, rule
from tcc.frontend.onnx.rules.shapes import sizes_of
from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops.pointwise import ceil, clamp, floor_divide
from tcc.relay_ir.ops.views import expand, iota, reshape
from tcc.relay_ir.symbolic import ceil_div, maximum


@rule("Constant")
def constant(**attributes: Any) -> Tensor:
    ((kind, value),) = attributes.items()
    return from_array(np.asarray(value, np.float32 if "float" in kind else np.int64 if "int" in kind else None))


@rule("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: np.ndarray | None = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return tagged(expand(stored(from_array(fill)), sizes_of(shape)), fill.dtype)


@rule("EyeLike")
def eye_like(x: Value, *, k: int, dtype: int | None = None) -> Value:
    rows, columns = x.shape
    return (iota(rows, 0, 2) + k).eq(iota(columns)).cast(x.dtype if dtype is None else dtype_of(dtype))


@computes("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    if start.dtype.is_float:
        (count,) = integers(ceil((limit - start) / delta).cast(INT64))
    else:
        (first,), (last,), (step,) = map(integers, (start, limit, delta))
        if isinstance(first, Value) or isinstance(last, Value) or not isinstance(step, int):
            count = last if (first, step) == (0, 1) else -floor_divide(as_value(first) - last, as_value(step))
        else:
            count = ceil_div(last - first, step) if step > 0 else ceil_div(first - last, -step)
    (length,) = as_sizes([clamp(count, 0, None) if isinstance(count, Value) else maximum(count, 0)])
    return iota(length).cast(start.dtype) * reshape(delta, ()) + reshape(start, ())
