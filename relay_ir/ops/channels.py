"""Statistics of each channel over a whole batch, as training needs them. They are shaped to broadcast along axis 1.

They are taken a piece at a time. A piece stays in the cache for a second pass, and threads share the pieces as they do
a layer's pixels, where a plain reduction would have each thread read a few channels of every pixel.
"""

from __future__ import annotations

from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.reductions import PartialReduce, count, fold, mean
from tcc.relay_ir.ops.views import along, reshape
from tcc.relay_ir.symbolic import Dim, product, typical

_PIECE = 96  # pixels
_ACROSS = (0, 3)  # the axes that count the pieces


def channel_sums(x: Value) -> Value:
    return along(fold("add", _sums(_pieces(x)), _ACROSS), 1, x.rank)


def channel_moments(x: Value) -> tuple[Value, Value]:
    """The means and the sums of squared deviations. Pieces are merged as by Chan, Golub and LeVeque (1979)."""
    pieces = _pieces(x)
    size = count(pieces, _within(pieces))
    centres = fold("add", pieces, _within(pieces)) / size
    squares = _sums((pieces - centres) * (pieces - centres))
    centre = mean(centres, _ACROSS)
    squares = fold("add", squares + (centres - centre) * (centres - centre) * size, _ACROSS)
    return along(centre, 1, x.rank), along(squares, 1, x.rank)


def channel_projections(y: Value, x: Value, centre: Value) -> tuple[Value, Value]:
    """The sums of `y` and of `y * (x - centre)`, in one pass."""
    pieces = _pieces(y)
    partial = _sums(pieces), _sums(pieces * (_pieces(x) - along(centre, 2, pieces.rank)))
    plain, projected = (along(fold("add", each, _ACROSS), 1, x.rank) for each in partial)
    return plain, projected


def _pieces(x: Value) -> Value:
    """[groups of images, images, channels, bands, lines, ...]. Where no size divides suitably, there is one piece."""
    images, channels, lines, *rest = x.shape if x.rank > 2 else (*x.shape, 1)
    room = _PIECE // max(1, typical(product(rest)))
    band = _divisor(lines, room)
    together = _divisor(images, room // band) if band == lines else 1
    if product((together, band, *rest)) == 1 or 0 in x.shape:
        return reshape(x, (1, images, channels, 1, lines, *rest))
    return reshape(x, (images // together, together, channels, lines // band, band, *rest))


def _divisor(extent: Dim, most: int) -> int:
    return next((n for n in range(most, 1, -1) if isinstance(extent, int) and extent % n == 0), 1)


def _within(pieces: Value) -> tuple[int, ...]:
    return (1, *range(4, pieces.rank))


def _sums(pieces: Value) -> Value:
    if count(pieces, _ACROSS) == 1:
        return fold("add", pieces, _within(pieces))
    return PartialReduce("add", _within(pieces), typical(pieces.shape[1]))(pieces)
