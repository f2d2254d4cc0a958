"""Distances between rows."""

from tcc.frontend.aten.ordering import search
from tcc.frontend.aten.reductions import vector_norm
from tcc.frontend.aten.table import aten
from tcc.relay_ir.graph import TensorType, Value
from tcc.relay_ir.ops.movement import take
from tcc.relay_ir.ops.views import full, iota, unsqueeze


@aten("_cdist_forward")
def cdist(a: Value, b: Value, p: float, compute_mode: int | None, *, out: TensorType) -> Value:
    if a.shape[-1] == 0:
        return full(out.shape, 0, out.dtype)
    return vector_norm(unsqueeze(a, a.rank - 1) - unsqueeze(b, b.rank - 2), p, -1)


@aten("_pdist_forward")
def pdist(x: Value, p: float = 2, *, out: TensorType) -> Value:
    if 0 in (*x.shape, *out.shape):
        return full(out.shape, 0, out.dtype)
    row, pair = iota(x.shape[0]), iota(out.shape[0])
    starts = row * (2 * x.shape[0] - 1 - row) / 2
    first = search(starts, pair, right=True) - 1
    second = pair - take(starts, 0, first, trusted=True) + first + 1
    return vector_norm(take(x, 0, first, trusted=True) - take(x, 0, second, trusted=True), p, -1)
