"""Reading and writing at positions that tensors give."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tcc.frontend.aten.arithmetic import add
from tcc.frontend.aten.checks import check
from tcc.frontend.aten.table import Refusal, axis_of, kept
from tcc.relay_ir.dtypes import BOOL, INT64, UINT8, Number
from tcc.relay_ir.graph import TensorType, Value, as_value, broadcast_shapes
from tcc.relay_ir.indexing import replaced
from tcc.relay_ir.ops import movement as ops
from tcc.relay_ir.ops.pointwise import floor_divide, maximum, scaled
from tcc.relay_ir.ops.pooling import unpool
from tcc.relay_ir.ops.reductions import Scan, fold
from tcc.relay_ir.ops.views import along, expand, full, leading, permute, reshape
from tcc.relay_ir.primitives import identity
from tcc.relay_ir.symbolic import Dim, product

Indices = Sequence[Value | None]


def at_least_1d(x: Value) -> Value:
    return x if x.rank else reshape(x, (1,))


@kept("embedding")
def embedding(table: Value, indices: Value, *options: Any) -> Value:
    return ops.take(table, 0, indices)


@kept("index_select")
def index_select(x: Value, dim: int, indices: Value) -> Value:
    return ops.take(at_least_1d(x), axis_of(x, dim), at_least_1d(indices))


@kept("take")
def take(x: Value, indices: Value) -> Value:
    return ops.take(along(x, 0, 1), 0, ops.wrap_negative(indices, x.numel))


@kept("gather")
def gather(x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    if indices.numel == 0:
        return full(indices.shape, 0, x.dtype)
    x, indices, axis = at_least_1d(x), at_least_1d(indices), axis_of(x, dim)
    return ops.Gather((axis,))(leading(x, indices.shape, axis), indices)


def _indexed_axes(x: Value, indices: Indices) -> tuple[list[int], list[Value], int]:
    """The indexed axes, their indices counted from the start, and where the indices' own axes go in the result."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (BOOL, UINT8) for index in given.values()):
        raise Refusal("a mask as an index, which gives a size that depends on data")
    axes = list(given)
    adjacent = axes[-1] - axes[0] + 1 == len(axes)
    return axes, [ops.wrap_negative(given[axis], x.shape[axis]) for axis in axes], axes[0] if adjacent else 0


@kept("index.Tensor", "_unsafe_index")
def index(x: Value, indices: Indices) -> Value:
    axes, positions, first = _indexed_axes(x, indices)
    rest = [axis for axis in range(x.rank) if axis not in axes]
    x = permute(x, [*rest[:first], *axes, *rest[first:]])
    before, after, end = x.shape[:first], x.shape[first + len(axes) :], first + len(axes)
    shape = broadcast_shapes(*(at.shape for at in positions))
    x = reshape(x, (*x.shape[:end], *[1] * len(shape), *after))
    positions = [reshape(at, (*[1] * (end + len(shape) - at.rank), *at.shape, *[1] * len(after))) for at in positions]
    return reshape(ops.Gather(tuple(range(first, end)))(x, *positions), (*before, *shape, *after))


@kept("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(x: Value, indices: Indices, updates: Value, accumulate: bool = False, unsafe: bool = False) -> Value:
    given = [(axis, at) for axis, at in enumerate(indices) if at is not None]
    updates = updates.cast(x.dtype)
    if len(given) == 1 and given[0][1].dtype in (BOOL, UINT8):
        return _put_by_mask(x, given[0][0], given[0][1].cast(BOOL), updates, accumulate)
    axes, positions, first = _indexed_axes(x, indices)
    rest = [axis for axis in range(x.rank) if axis not in axes]
    order = [*rest[:first], *axes, *rest[first:]]
    moved, sizes = permute(x, order), [x.shape[axis] for axis in axes]
    before, after = moved.shape[:first], moved.shape[first + len(axes) :]
    flat = positions[0] if len(axes) == 1 else ops.flat_positions(positions, sizes)
    shape = (*before, *flat.shape, *after)
    updates = expand(reshape(updates, updates.shape[max(updates.rank - len(shape), 0) :]), shape)
    base, updates = reshape(moved, (*before, product(sizes), *after)), reshape(updates, (*before, flat.numel, *after))
    result = ops.merge(base, first, along(flat, first, base.rank), updates, "add" if accumulate else None)
    return permute(reshape(result, moved.shape), [order.index(axis) for axis in range(x.rank)])


def _ranks(mask: Value) -> Value:
    """How many elements are set before each one that is set, and 0 at the others."""
    return mask.where(reshape(Scan("add", 0)(along(mask, 0, 1).cast(INT64)), mask.shape) - 1, 0)


def _put_by_mask(x: Value, first: int, mask: Value, updates: Value, accumulate: bool) -> Value:
    after, rank = x.rank - first - mask.rank, x.rank - mask.rank + 1
    updates = reshape(updates, ((1,) * rank + updates.shape)[-rank:])
    if (count := updates.shape[first]) == 1:
        updates = reshape(updates, replaced(updates.shape, first, *[1] * mask.rank))
    else:
        fits = fold("add", mask.cast(INT64), range(mask.rank)).eq(count)
        check(fits, "a mask does not select as many elements as it is given", RuntimeError, IndexError)
        updates = ops.take(updates, first, _ranks(mask)) if count != 0 else x
    updates = add(x.widened(), updates.widened()).cast(x.dtype) if accumulate else updates
    return reshape(mask, mask.shape + (1,) * after).where(updates, x)


@kept("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value, *, out: TensorType) -> Value:
    mask = expand(mask, out.shape)
    if source.numel == 0:
        check(~mask, "masked_scatter has fewer elements in its source than its mask selects", RuntimeError, IndexError)
        return x
    return mask.where(ops.take(along(source, 0, 1), 0, _ranks(mask)), x)


@kept("masked_scatter_backward")
def masked_scatter_backward(gradient: Value, mask: Value, shape: Sequence[Dim]) -> Value:
    mask = expand(mask, gradient.shape)
    return ops.put(full(shape, 0, gradient.dtype.widened), _ranks(mask), mask.where(gradient.widened(), 0), "add")


@kept("put")
def put(x: Value, indices: Value, source: Value, accumulate: bool = False) -> Value:
    return reshape(index_put(along(x, 0, 1), [along(indices, 0, 1)], along(source, 0, 1), accumulate), x.shape)


def max_unpool(axes: int, x: Value, indices: Value, *options: Any, out: TensorType) -> Value:
    return unpool(axes, x, indices, out.shape)


kept("max_unpool2d")(partial(max_unpool, 2))
kept("max_unpool3d")(partial(max_unpool, 3))


def _scatter(x: Value, dim: int, indices: Value, source: Value | Number, combine: str | None) -> Value:
    if indices.numel == 0:
        return x
    indices = at_least_1d(indices)
    updates = leading(as_value(source, x.dtype).cast(x.dtype), indices.shape)
    return ops.merge(at_least_1d(x), axis_of(x, dim), indices, expand(updates, indices.shape), combine)


@kept("scatter")
def scatter(x: Value, dim: int, indices: Value, source: Value | Number, reduce: str | None = None) -> Value:
    return _scatter(x, dim, indices, source, "mul" if reduce == "multiply" else reduce)


@kept("scatter_add")
def scatter_add(x: Value, dim: int, indices: Value, source: Value) -> Value:
    return _scatter(x, dim, indices, source, "add")


@kept("scatter_reduce")
def scatter_reduce(x: Value, dim: int, indices: Value, source: Value, reduce: str, include_self: bool = True) -> Value:
    combine = {"prod": "mul", "amax": "max", "amin": "min", "max": "max", "min": "min"}.get(reduce, "add")
    base = x if include_self else _scatter(x, dim, indices, identity(combine, x.dtype), None)
    result = _scatter(base, dim, indices, source, combine).widened()
    if reduce != "mean":
        return result
    counts = maximum(_scatter(full(x.shape, int(include_self), INT64), dim, indices, 1, "add"), 1).cast(result.dtype)
    return result / counts if result.dtype.is_float else floor_divide(result, counts)


def _along(x: Value, dim: int, indices: Value, source: Value) -> tuple[Value, Value]:
    """The indices and source of an `index_*` operator as `scatter` takes them."""
    axis, shape = axis_of(x, dim), at_least_1d(x).shape
    shape = replaced(shape, axis, indices.numel)
    return expand(along(indices, axis, len(shape)), shape), expand(source, shape)


@kept("index_add")
def index_add(x: Value, dim: int, indices: Value, source: Value, alpha: Number = 1) -> Value:
    return _scatter(x.widened(), dim, *_along(x, dim, indices, scaled(source.widened(), alpha)), "add")


@kept("index_copy")
def index_copy(x: Value, dim: int, indices: Value, source: Value) -> Value:
    return _scatter(x, dim, *_along(x, dim, indices, source), None)


@kept("index_fill")
def index_fill(x: Value, dim: int, indices: Value, fill: Value | Number) -> Value:
    indices = ops.wrap_negative(indices, at_least_1d(x).shape[dim])
    return index_copy(x, dim, indices, as_value(fill, x.dtype))


@kept("index_reduce")
def index_reduce(x: Value, dim: int, indices: Value, source: Value, reduce: str, include_self: bool = True) -> Value:
    return scatter_reduce(x, dim, *_along(x, dim, indices, source), reduce, include_self)
