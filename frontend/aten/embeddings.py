"""Bags of embeddings and one-hot codes."""

from collections.abc import Sequence
from typing import Any

from tcc.frontend.aten.checks import check
from tcc.frontend.aten.ordering import search
from tcc.frontend.aten.table import Refusal, kept, widened
from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import TensorType, Value
from tcc.relay_ir.ops.movement import Scatter, take
from tcc.relay_ir.ops.pointwise import clamp, maximum
from tcc.relay_ir.ops.views import full, iota, unsqueeze
from tcc.relay_ir.symbolic import Dim, product

SUM, MEAN, MAX = range(3)  # the modes of a bag


@kept("one_hot")
def one_hot(x: Value, classes: Dim = -1) -> Value:
    if classes == -1:
        raise Refusal("a number of classes that depends on data")
    check((x >= 0) & (x < classes), "one_hot expects class values from 0 to num_classes - 1", RuntimeError, IndexError)
    return unsqueeze(x, x.rank).eq(iota(classes))


@widened("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    weights: Value | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
    *,
    outs: Sequence[TensorType],
) -> list[Value]:
    """Then each index's bag, each bag's size and the row of each maximum, where PyTorch keeps them for its backward."""
    (bags, width), indices = outs[0].shape, indices.cast(INT64)
    fits = (offsets >= 0) & (offsets <= indices.numel) & (offsets.eq(0) | (iota(offsets.numel) > 0))
    check(fits, "embedding_bag expects offsets that start at 0 and stay within its indices")
    bag = search(offsets.cast(INT64), iota(indices.numel), right=True) - 1
    counted = indices.ne(padding) & (bag >= 0) & (bag < bags)
    at, rows = clamp(bag, 0, bags - 1), take(table, 0, indices)
    if bags == 0:
        return [full(out.shape, 0, out.dtype) for out in outs]

    def into_bags(combine: str, fill: Any, x: Value) -> Value:
        return Scatter(0, combine)(
            full((bags, x.shape[1]), fill, x.dtype), unsqueeze(at, 1), unsqueeze(counted, 1).where(x, fill)
        )

    sizes = into_bags("add", 0, full((indices.numel, 1), 1, INT64))
    chosen = sizes
    if mode == MAX:
        result = (sizes > 0).where(into_bags("max", rows.dtype.lowest, rows), 0)
        place = rows.eq(take(result, 0, at, trusted=True)).where(iota(indices.numel, 0, 2), indices.numel - 1)
        first = into_bags("min", indices.numel - 1, place)
        chosen = (
            (sizes > 0).where(take(indices, 0, first, trusted=True), 0)
            if indices.numel != 0
            else full((bags, width), 0, INT64)
        )
    else:
        result = into_bags("add", 0, rows if weights is None else rows * unsqueeze(weights, 1))
        result = result / maximum(sizes, 1).cast(result.dtype) if mode == MEAN else result
    saved = zip((bag, sizes, chosen), outs[1:], strict=True)
    return [result, *(x if x.numel == product(out.shape) else full(out.shape, 0, out.dtype) for x, out in saved)]
