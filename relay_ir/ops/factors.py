"""Factorisations and solvers, for batches of matrices. Each is a loop that updates the whole matrix under a mask.

Pivots, signs and the packing of factors are LAPACK's.
"""

from __future__ import annotations

from collections.abc import Sequence

from tcc.relay_ir.dtypes import FLOAT64, DType
from tcc.relay_ir.graph import Value, as_value, broadcast_shapes
from tcc.relay_ir.ops.movement import Gather, concat, triangle
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.pointwise import absolute, fmod, primitive, sqrt
from tcc.relay_ir.ops.reductions import extreme, fold
from tcc.relay_ir.ops.regions import Round, at_step, loop, scan
from tcc.relay_ir.ops.views import expand, full, iota, move_axis, narrow, reshape, transpose, unsqueeze
from tcc.relay_ir.symbolic import Dim, minimum

_ORTHOGONAL = 4e-16  # the cosine below which two columns are left alone
_MOST_SWEEPS = 60  # about ten are usual


def identity(batch: Sequence[Dim], rows: Dim, columns: Dim, dtype: DType) -> Value:
    return expand(iota(rows, 0, 2).eq(iota(columns)).cast(dtype), (*batch, rows, columns))


def diagonal(a: Value) -> Value:
    """As [..., 1, n]."""
    count = minimum(*a.shape[-2:])
    flat = reshape(a, (*a.shape[:-2], 1, a.shape[-2] * a.shape[-1]))
    return narrow(flat, a.rank - 1, 0, count, a.shape[-1] + 1)


def _row(a: Value, k: Value) -> Value:
    return unsqueeze(at_step(a, a.rank - 2, k), a.rank - 2)


def _column(a: Value, k: Value) -> Value:
    return unsqueeze(at_step(a, a.rank - 1, k), a.rank - 1)


def _down(combine: str, a: Value) -> Value:
    return fold(combine, a, [a.rank - 2])


def _places(a: Value) -> tuple[Value, Value]:
    return iota(a.shape[-2], 0, 2), iota(a.shape[-1])


def _by_matrix(steps: Value) -> Value:
    """Of a [..., 1, 1] for each step."""
    return move_axis(reshape(steps, steps.shape[:-2]), 0, steps.rank - 3)


def cholesky(a: Value) -> tuple[Value, Value]:
    """The lower factor, and the order of the first leading minor that is not positive, or else 0."""
    rows, columns = _places(a)

    def step(k: Value, a: Value, failed: Value) -> tuple[list[Value], list[Value]]:
        column = _column(a, k)
        corner = _row(column, k)
        column = rows.eq(k).where(sqrt(corner), column / sqrt(corner))
        a = (columns < k).where(a, columns.eq(k).where(column, a - column * transpose(column)))
        return [a, (failed.eq(0) & ~(corner > 0)).where(k + 1, failed)], []

    (a, failed), _ = scan(a.shape[-1], [a, full((*a.shape[:-2], 1, 1), 0, as_value(0).dtype)], step)
    return triangle(False, a), reshape(failed, a.shape[:-2])


def lu(a: Value) -> tuple[Value, Value]:
    """Both factors in one matrix, and the row that each step swapped with its own, from 0."""
    rows, columns = _places(a)

    def step(k: Value, a: Value) -> tuple[list[Value], list[Value]]:
        _, pivot = extreme("max", (rows >= k).where(absolute(_column(a, k)), -1), [a.rank - 2])
        a = _swapped(a, k, pivot := expand(pivot, (*a.shape[:-2], 1, 1)), trusted=True)
        row, column = _row(a, k), _column(a, k)
        column = _column(row, k).eq(0).where(column, column / _column(row, k))
        return [((rows > k) & (columns >= k)).where(columns.eq(k).where(column, a - column * row), a)], [pivot]

    (a,), (pivots,) = scan(minimum(*a.shape[-2:]), [a], step)
    return a, _by_matrix(pivots)


def _swapped(a: Value, k: Value, other: Value, trusted: bool) -> Value:
    rows, _ = _places(a)
    sources = rows.eq(k).where(other, rows.eq(other).where(k, rows))
    return a if 0 in a.shape else Gather((a.rank - 2,), trusted)(a, sources)


def swap_rows(b: Value, pivots: Value, reverse: bool = False) -> Value:
    """Makes the swaps of `lu`, or undoes them."""
    batch = broadcast_shapes(b.shape[:-2], pivots.shape[:-1])
    pivots = unsqueeze(expand(pivots, (*batch, pivots.shape[-1])), len(batch))
    order = expand(iota(b.shape[-2], 0, 2), (*batch, b.shape[-2], 1))
    (order,), _ = scan(
        pivots.shape[-1], [order], lambda k, x: ([_swapped(x, k, _column(pivots, k), False)], []), reverse
    )
    b = expand(b, (*batch, *b.shape[-2:]))
    return b if 0 in b.shape else Gather((len(batch),), True)(b, order)


def solve_triangular(a: Value, b: Value, upper: bool, unit: bool = False) -> Value:
    """The x for which a x = b. It reads only one triangle, and with `unit` not the diagonal."""
    b, (rows, _) = expand(b, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])), _places(b)

    def step(k: Value, b: Value) -> tuple[list[Value], list[Value]]:
        column = _column(a, k)
        found = _row(b, k) if unit else _row(b, k) / _row(column, k)
        return [rows.eq(k).where(found, (rows < k if upper else rows > k).where(b - column * found, b))], []

    return scan(a.shape[-1], [b], step, upper)[0][0]


def solve_factored(factors: Value, pivots: Value, b: Value, transposed: bool = False) -> Value:
    if transposed:
        factors = transpose(factors)
        return swap_rows(solve_triangular(factors, solve_triangular(factors, b, False), True, unit=True), pivots, True)
    return solve_triangular(factors, solve_triangular(factors, swap_rows(b, pivots), False, unit=True), True)


def householder(a: Value) -> tuple[Value, Value]:
    """R, with the vector of each reflection below its diagonal, and the weight of each reflection."""
    rows, columns = _places(a)

    def step(k: Value, a: Value) -> tuple[list[Value], list[Value]]:
        column = _column(a, k)
        corner, below = _row(column, k), (rows > k).where(column, 0)
        largest = _down("max", absolute(below))
        length = primitive("hypot")(corner, largest * sqrt(_down("add", (below / largest) * (below / largest))))
        new = largest.eq(0).where(corner, (1 / corner < 0).where(length, -length))
        weight, below = (largest.eq(0).where(0, x) for x in ((new - corner) / new, below / (corner - new)))
        column = (rows < k).where(column, rows.eq(k).where(new, below))
        return [(columns > k).where(_reflected(a, below, weight, k), columns.eq(k).where(column, a))], [weight]

    (a,), (weights,) = scan(minimum(*a.shape[-2:]), [a], step)
    return a, _by_matrix(weights)


def _reflected(c: Value, column: Value, weight: Value, k: Value) -> Value:
    rows, _ = _places(c)
    vector = rows.eq(k).where(1, column)
    return (rows < k).where(c, c - vector * (weight * _down("add", (rows < k).where(0, vector * c))))


def reflect(vectors: Value, weights: Value, c: Value, transposed: bool = False) -> Value:
    """Q c, for the Q of `householder`."""
    weights = unsqueeze(weights, weights.rank - 1)

    def step(k: Value, c: Value) -> tuple[list[Value], list[Value]]:
        return [_reflected(c, _column(vectors, k), _column(weights, k), k)], []

    return scan(weights.shape[-1], [c], step, not transposed)[0][0]


def singular(a: Value) -> tuple[Value, Value, Value]:
    """Of a tall matrix, in float64: its singular values as a row, largest first, a V, and V.

    Pairs of columns are rotated until all are orthogonal (Hestenes, 1958). In each round, each column has one partner.
    """
    *batch, height, width = a.shape
    a, last, at = a.cast(FLOAT64), a.rank - 1, iota(width)
    if 0 in a.shape:
        return full((*batch, 1, width), 0, FLOAT64), a, identity(batch, width, width, FLOAT64)
    scale = fold("max", absolute(a), [last - 1, last])
    scale = scale.eq(0).where(1, scale)

    def turn(both: Value, number: Value, quiet: Value) -> Round:
        partner = reshape(fmod(number + width - at, width), (*[1] * last, width))
        other = Gather((last,), True)(both, partner)
        x, y = (narrow(each, last - 1, 0, height) for each in (both, other))
        own, its, shared = _down("add", x * x), _down("add", y * y), _down("add", x * y)
        moves = (absolute(shared) > sqrt(own) * sqrt(its) * _ORTHOGONAL) & partner.ne(at)
        cotangent = (its - own) / (shared * 2)
        tangent = 1 / (absolute(cotangent) + primitive("hypot")(cotangent, 1))
        tangent = moves.where(((cotangent > 0) | (cotangent.eq(0) & (at < partner))).where(tangent, -tangent), 0)
        quiet = reshape(fold("max", moves, range(a.rank)), ()).where(0, quiet + 1)
        turned = (both - other * tangent) / sqrt(tangent * tangent + 1)
        return Round((quiet < width) & (number < _MOST_SWEEPS * width), [turned, number + 1, quiet])

    start = concat([a / scale, identity(batch, width, width, FLOAT64)], last - 1)
    both, *_ = loop(as_value(width) > 1, [start, as_value(0), as_value(0)], turn)
    columns = narrow(both, last - 1, 0, height)
    values, order = Sort(last, descending=True).results(sqrt(_down("add", columns * columns)) * scale)
    both = Gather((last,), True)(both, order)
    return values, narrow(both, last - 1, 0, height), narrow(both, last - 1, height, width)
