"""Operators that read or write at positions which another tensor gives."""

from collections.abc import Sequence

from tcc.frontend.assumptions import is_at_most
from tcc.frontend.onnx import integers
from tcc.frontend.onnx.folding import UnknownValueError, conform, dims, number, numbers
from tcc.frontend.onnx.registry import axis_of, moves, one_of
from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops.movement import Gather, Scatter, flat_positions, merge, take, triangle, wrap_negative
from tcc.relay_ir.ops.pointwise import remainder
from tcc.relay_ir.ops.views import along, expand, full, iota, leading, narrow, reshape, select, unsqueeze
from tcc.relay_ir.symbolic import product

_COMBINE = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}


@moves("Gather")
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    size = x.shape[axis := axis_of(axis, x.rank)]
    run = _as_run(indices)
    if run and is_at_most(run[-1] + 1 if run.start >= 0 else -run.start, size):
        part = narrow(x, axis, run.start if run.start >= 0 else run.start + size, len(run), run.step)
        return reshape(part, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return take(x, axis, wrap_negative(indices, size))


def _as_run(indices: Value) -> range | None:
    """Constant indices that rise evenly and do not change sign, which are a slice."""
    try:
        at = numbers(indices)
    except UnknownValueError:
        return None
    if not at or at[0] < 0 <= at[-1]:
        return None
    run = range(at[0], at[-1] + 1, max(at[1] - at[0], 1) if len(at) > 1 else 1)
    return run if len(run) == len(at) and list(run) == at else None


def _check_covers(x: Value, indices: Value, axis: int) -> None:
    sizes = enumerate(zip(indices.shape, x.shape, strict=True))
    if not all(is_at_most(a, b) for other, (a, b) in sizes if other != axis):
        raise ValueError("the indices are larger than the data")


@moves("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    _check_covers(x, indices, axis := axis_of(axis, x.rank))
    return Gather((axis,))(leading(x, indices.shape, axis), wrap_negative(indices, x.shape[axis]))


def _coordinates(indices: Value, sizes: Sequence) -> list[Value]:
    return [wrap_negative(select(indices, indices.rank - 1, n), size) for n, size in enumerate(sizes)]


@moves("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    end = batch_dims + number(as_value(indices.shape[-1]))
    if end > x.rank:
        raise ValueError("the indices have more coordinates than the data has axes")
    for axis in range(batch_dims):
        indices = conform(indices, axis, x.shape[axis])
    flat = (*x.shape[:batch_dims], product(indices.shape[batch_dims:-1]), *[1] * (x.rank - batch_dims - 1))
    coordinates = [reshape(at, flat) for at in _coordinates(indices, x.shape[batch_dims:end])]
    return reshape(Gather(tuple(range(batch_dims, end)))(x, *coordinates), (*indices.shape[:-1], *x.shape[end:]))


def _scatter(base: Value, axis: int, indices: Value, updates: Value, reduction: str) -> Value:
    def total(base: Value, updates: Value) -> Value:
        return Scatter(axis, "add")(base, indices, updates)

    if reduction == "mean":
        count = total(full(base.shape, 1, INT64), full(updates.shape, 1, INT64))
        if base.dtype.is_integer:
            return integers.quotient(total, count, base, updates, towards_zero=False)
        return (total(base.widened(), updates.widened()) / count.cast(base.dtype.widened)).cast(base.dtype)
    return merge(base, axis, indices, updates, one_of(reduction, _COMBINE)).cast(base.dtype)


@moves("ScatterElements", "Scatter")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none") -> Value:
    _check_covers(x, indices, axis := axis_of(axis, x.rank))
    for other, size in enumerate(indices.shape):
        updates = conform(updates, other, size)
    return _scatter(x, axis, wrap_negative(indices, x.shape[axis]), updates, reduction)


@moves("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    depth = number(as_value(indices.shape[-1]))
    for axis, size in zip(range(updates.rank), (*indices.shape[:-1], *x.shape[depth:]), strict=True):
        updates = conform(updates, axis, size)
    rows = expand(flat_positions(_coordinates(indices, x.shape[:depth]), x.shape[:depth]), indices.shape[:-1])
    width = product(x.shape[depth:])
    table, updates = reshape(x, (product(x.shape[:depth]), width)), reshape(updates, (rows.numel, width))
    return reshape(_scatter(table, 0, along(rows, 0, 2), updates, reduction), x.shape)


@moves("TensorScatter")
def tensor_scatter(cache: Value, update: Value, starts: Value | None = None, *, mode: str, axis: int) -> Value:
    at = iota(update.shape[axis := axis_of(axis, cache.rank)], axis, cache.rank)
    at = at if starts is None else at + along(conform(starts, 0, update.shape[0]), 0, cache.rank)
    at = remainder(at, as_value(cache.shape[axis])) if one_of(mode, {"linear": False, "circular": True}) else at
    for other in set(range(cache.rank)) - {axis}:
        update = conform(update, other, cache.shape[other])
    return Scatter(axis)(cache, at, update)


@moves("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int, opset: int) -> Value:
    axis, (classes,) = axis_of(axis, indices.rank + 1), dims(depth.cast(INT64))
    counts_from_the_end = opset >= 11 and indices.dtype.is_signed
    at = wrap_negative(indices, classes) if counts_from_the_end else indices.cast(INT64)
    hot = unsqueeze(at, axis).eq(iota(classes, axis, indices.rank + 1))
    return hot.where(select(values, 0, 1), select(values, 0, 0))


@moves("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int) -> Value:
    return triangle(bool(upper), x, 0 if k is None else reshape(k, ()))


@moves("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    lengths = along(conform(lengths, 0, x.shape[batch_axis]), batch_axis, x.rank)
    step = iota(x.shape[time_axis], time_axis, x.rank)
    at = (step < lengths).where(lengths - 1 - step, step)
    return Gather((time_axis,))(x, reshape(at, (*[1] * (x.rank - at.rank), *at.shape)))
