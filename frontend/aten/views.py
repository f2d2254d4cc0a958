"""Operators whose results share their operand's storage."""

from collections.abc import Sequence
from typing import Any

from tcc.frontend.assumptions import fixed, is_at_least, is_equal, needing
from tcc.frontend.aten.table import axes_of, axis_of, view
from tcc.relay_ir.dtypes import BOOL
from tcc.relay_ir.graph import Bitcast, TensorType, Value
from tcc.relay_ir.indexing import dense_strides, replaced
from tcc.relay_ir.ops import views as ops
from tcc.relay_ir.ops.bits import Reinterpret
from tcc.relay_ir.symbolic import Dim, ceil_div, maximum, minimum, total, typical

_UNBOUNDED = 2**62

view("alias", "detach")(lambda x: x)
view("permute")(lambda x, dims: ops.permute(x, [axis_of(x, dim) for dim in dims]))
view("transpose")(lambda x, a, b: ops.transpose(x, a, b) if x.rank else x)
view("t")(lambda x: ops.transpose(x) if x.rank == 2 else x)


def from_start(index: Dim, size: Dim) -> Dim:
    return index if is_at_least(index, 0) else index + size


def slice_start(start: Dim | None, size: Dim) -> Dim:
    return 0 if start is None else minimum(maximum(from_start(start, size), 0), size)


view("unsqueeze")(lambda x, dim, *, out: ops.reshape(x, out.shape))


@view("view", "_unsafe_view", "_reshape_alias")
def reshape(x: Value, sizes: Sequence[Dim], *strides: Any, out: TensorType) -> Value:
    """Where the sizes asked for are the example's, PyTorch's rule may give the operand's own in their place."""
    with needing():
        for asked, given in zip(sizes, out.shape, strict=True):
            if typical(asked) >= 0:
                is_equal(asked, given)
    return ops.reshape(x, out.shape)


@view("view.dtype")
def reinterpret(x: Value, dtype: Any, *, out: TensorType) -> Value:
    if x.dtype.size == out.dtype.size and BOOL not in (x.dtype, out.dtype):
        return x if x.dtype is out.dtype else Bitcast(out.dtype)(x)
    is_equal(x.shape[-1] * x.dtype.size % out.dtype.size if x.rank else 0, 0)
    return Reinterpret(out.dtype)(x)


@view("squeeze")
def squeeze(x: Value, dims: int | Sequence[int] | None = None) -> Value:
    return x if dims == [] else ops.squeeze(x, [axis for axis in axes_of(x, dims) if is_equal(x.shape[axis], 1)])


@view("expand")
def expand(x: Value, size: Sequence[Dim], implicit: bool = False, *, out: TensorType) -> Value:
    kept = [old if old != 1 else new for old, new in zip(x.shape, out.shape[len(size) - x.rank :], strict=True)]
    return ops.expand(x, (*out.shape[: len(size) - x.rank], *kept))


@view("select")
def select(x: Value, dim: int, index: Dim) -> Value:
    return ops.select(x, axis_of(x, dim), from_start(index, x.shape[dim]))


@view("slice")
def slice_(x: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: Dim = 1) -> Value:
    size = x.shape[dim]
    first = slice_start(start, size)
    last = size if end is None or (isinstance(end, int) and end >= _UNBOUNDED) else slice_start(end, size)
    return ops.narrow(x, axis_of(x, dim), first, ceil_div(maximum(last - first, 0), step), step)


@view("unbind")
def unbind(x: Value, dim: int = 0) -> list[Value]:
    return [ops.select(x, axis_of(x, dim), i) for i in range(fixed(x.shape[dim]))]


@view("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(x: Value, sizes: Sequence[Dim], dim: int = 0) -> list[Value]:
    is_equal(total(sizes), x.shape[dim])
    return ops.split(x, axis_of(x, dim), sizes)


@view("split.Tensor", "unsafe_split")
def split(x: Value, size: Dim, dim: int = 0) -> list[Value]:
    sizes, rest = [], x.shape[dim]
    while not is_at_least(size, rest):
        sizes.append(size)
        rest -= size
    return split_with_sizes(x, [*sizes, rest], dim)


@view("unfold")
def unfold(x: Value, dim: int, size: Dim, step: Dim) -> Value:
    if not x.rank:
        return ops.narrow(ops.reshape(x, (1,)), 0, 0, size)
    with needing():
        is_at_least(x.shape[dim], size)
    return ops.Windows(axis_of(x, dim), (x.shape[dim] - size) // step + 1, size, step)(x)


@view("diagonal")
def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    rows, columns = axis_of(x, dim1), axis_of(x, dim2)
    x = ops.permute(x, [*(axis for axis in range(x.rank) if axis not in (rows, columns)), rows, columns])
    height, width = x.shape[-2:]
    length = maximum(minimum(height + min(offset, 0), width - max(offset, 0)), 0)
    flat = ops.reshape(x, replaced(x.shape[:-1], x.rank - 2, height * width))
    start = abs(offset) * dense_strides(x.shape)[-1 if offset >= 0 else -2]
    return ops.narrow(flat, x.rank - 2, start if length != 0 else 0, length, width + 1)
