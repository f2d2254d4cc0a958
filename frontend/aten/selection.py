"""Operators whose results have sizes that depend on data."""

from tcc.frontend.aten.indexing import at_least_1d
from tcc.frontend.aten.table import axis_of, kept, view, widened
from tcc.frontend.aten.views import from_start
from tcc.relay_ir.dtypes import BOOL, FLOAT64, INT64
from tcc.relay_ir.graph import Value, as_value, broadcast_shapes
from tcc.relay_ir.ops import selection as ops
from tcc.relay_ir.ops import views
from tcc.relay_ir.ops.views import along, expand, full, reshape
from tcc.relay_ir.symbolic import Dim

kept("nonzero")(ops.nonzero)


@kept("masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    shape = broadcast_shapes(x.shape, mask.shape, (1,))
    return ops.compress(expand(x, shape), 0, expand(mask, shape))


def _unique(x: Value, dim: int | None, consecutive: bool, inverse: bool, counts: bool) -> list[Value]:
    """Along a dimension, PyTorch gives the inverse and the counts even when they are not asked for."""
    nothing = full((0,), 0, INT64)
    if dim is not None:
        found = ops.unique(at_least_1d(x), axis_of(x, dim), consecutive)
        return [found.values, found.inverse, found.counts]
    found = ops.unique(along(x, 0, 1), 0, consecutive)
    return [found.values, reshape(found.inverse, x.shape) if inverse else nothing, found.counts if counts else nothing]


@kept("_unique2")
def unique(x: Value, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> list[Value]:
    return _unique(x, None, False, return_inverse, return_counts)


@kept("unique_dim")
def unique_dim(x: Value, dim: int, *options: bool) -> list[Value]:
    return _unique(x, dim, False, True, True)


@kept("unique_consecutive")
def unique_consecutive(x: Value, inverse: bool = False, counts: bool = False, dim: int | None = None) -> list[Value]:
    return _unique(x, dim, True, inverse, counts)


@view("narrow.default")
def narrow(x: Value, dim: int, start: Dim, length: Dim) -> Value:
    """Unlike a slice, it is never cut short, so its size stays simple when its start depends on data."""
    return views.narrow(x, axis_of(x, dim), from_start(start, x.shape[dim]), length)


@widened("torchvision::nms")
def nms(boxes: Value, scores: Value, threshold: float) -> Value:
    return ops.suppress(boxes, scores, as_value(threshold, FLOAT64), as_value(True, BOOL), scores.numel)[0]
