"""Factorisations, solvers and functions of matrices."""

import math
from typing import Any

import numpy as np

from tcc.frontend.assumptions import assume_equal, is_at_least, is_equal, needing
from tcc.frontend.aten.checks import check
from tcc.frontend.aten.table import Refusal, kept
from tcc.relay_ir.dtypes import FLOAT64, INT32, INT64
from tcc.relay_ir.graph import TensorType, Value, as_value
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.ops import factors
from tcc.relay_ir.ops.factors import diagonal, identity, solve_factored, solve_triangular
from tcc.relay_ir.ops.linear import matmul
from tcc.relay_ir.ops.movement import Gather, triangle
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.pointwise import absolute, ceil, exp, log, maximum, sign, sqrt
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.regions import Round, loop
from tcc.relay_ir.ops.views import full, iota, narrow, reshape, transpose, unsqueeze
from tcc.relay_ir.symbolic import minimum, typical

Types = list[TensorType]
FAILED = "the matrix is singular, or is not positive-definite."
_TAYLOR_TERMS = 18  # the last is below 1e-15 for a norm of 1


def _turned(a: Value, is_turned: bool) -> Value:
    return transpose(a) if is_turned else a


def _across(combine: str, row: Value) -> Value:
    return reshape(fold(combine, row, [row.rank - 1]), row.shape[:-2])


def _identity_like(a: Value) -> Value:
    return identity(a.shape[:-2], a.shape[-2], a.shape[-1], a.dtype)


def _is_same(shape: Shape, other: Shape) -> bool:
    """One pair that differs is enough to assume."""
    pairs = sorted(zip(shape, other, strict=True), key=lambda pair: typical(pair[0]) == typical(pair[1]))
    return all(is_equal(*pair) for pair in pairs)


def _square(a: Value) -> Value:
    assume_equal(a.shape[-2:-1], a.shape[-1:])
    return a


def _unused(wanted: TensorType) -> Value:
    return full(wanted.shape, 0, wanted.dtype)


def _checked(info: Value, check_errors: bool) -> Value:
    if check_errors:
        check(info.eq(0), FAILED)
    return info


def _check_finite(a: Value) -> None:
    check(absolute(a) < math.inf, "the matrix has values that are not finite.")


@kept("linalg_cholesky_ex")
def cholesky(a: Value, upper: bool = False, check_errors: bool = False) -> list[Value]:
    lower, info = factors.cholesky(_turned(a, upper))
    return [_turned(lower, upper), _checked(info, check_errors)]


kept("cholesky")(lambda a, upper=False: cholesky(a, upper, True)[0])


@kept("cholesky_solve")
def cholesky_solve(b: Value, factor: Value, upper: bool = False) -> Value:
    lower = _turned(_square(factor), upper)
    return solve_triangular(transpose(lower), solve_triangular(lower, b, False), True)


@kept("cholesky_inverse")
def cholesky_inverse(factor: Value, upper: bool = False) -> Value:
    check(diagonal(factor).ne(0), FAILED)
    return cholesky_solve(_identity_like(factor), factor, upper)


@kept("linalg_solve_triangular")
def triangular(a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False) -> Value:
    a = _turned(_square(a), not left)
    return _turned(solve_triangular(a, _turned(b, not left), upper == left, unitriangular), not left)


@kept("triangular_solve")
def triangular_and_matrix(
    b: Value, a: Value, upper: bool = True, turned: bool = False, unit: bool = False, *, outs: Types
) -> list[Value]:
    return [solve_triangular(_turned(_square(a), turned), b, upper != turned, unit), full(outs[1].shape, a, a.dtype)]


@kept("linalg_lu_factor_ex")
def lu_factor(a: Value, pivot: bool = True, check_errors: bool = False) -> list[Value]:
    if not pivot:
        raise Refusal("no pivoting")
    packed, pivots = factors.lu(a)
    count = pivots.shape[-1]
    first_zero = _across("min", diagonal(packed).eq(0).where(iota(count) + 1, count + 1))
    return [packed, (pivots + 1).cast(INT32), _checked((first_zero > count).where(0, first_zero), check_errors)]


@kept("lu_unpack")
def lu_unpack(packed: Value, pivots: Value, data: bool = True, swaps: bool = True, *, outs: Types) -> list[Value]:
    *batch, rows, columns = packed.shape
    last, count = packed.rank - 1, minimum(rows, columns)
    lower, upper = narrow(packed, last, 0, count), narrow(packed, last - 1, 0, count)
    assume_equal(pivots.shape[-1:] if swaps else [count], [count])
    order = (
        factors.swap_rows(identity(batch, rows, rows, packed.dtype), pivots.cast(INT64) - 1, True) if swaps else None
    )
    both = [triangle(False, lower, -1) + _identity_like(lower), triangle(True, upper)]
    return [order or _unused(outs[0]), *(both if data else map(_unused, outs[1:]))]


@kept("linalg_lu")
def lu(a: Value, pivot: bool = True, *, outs: Types) -> list[Value]:
    packed, pivots, _ = lu_factor(a, pivot)
    return lu_unpack(packed, pivots, outs=outs)


@kept("linalg_lu_solve")
def lu_solve(packed: Value, pivots: Value, b: Value, left: bool = True, adjoint: bool = False) -> Value:
    assume_equal(packed.shape[-2:], pivots.shape[-1:] * 2)
    return _turned(solve_factored(packed, pivots.cast(INT64) - 1, _turned(b, not left), adjoint == left), not left)


@kept("_linalg_solve_ex")
def solve(a: Value, b: Value, left: bool = True, check_errors: bool = False, *, outs: Types) -> list[Value]:
    packed, pivots, info = lu_factor(a, True, check_errors)
    is_vector = b.rank == 1 or (b.rank == a.rank - 1 and _is_same(b.shape, a.shape[:-1]))
    return [lu_solve(packed, pivots, unsqueeze(b, b.rank) if is_vector else b, left), packed, pivots, info]


@kept("linalg_inv_ex")
def inverse(a: Value, check_errors: bool = False) -> list[Value]:
    packed, pivots, info = lu_factor(a, True, check_errors)
    return [lu_solve(packed, pivots, _identity_like(a)), info]


def _determinant_factors(a: Value) -> list[Value]:
    packed, pivots, _ = lu_factor(a)
    is_swapped = unsqueeze(pivots.cast(INT64).ne(iota(a.shape[-1]) + 1), a.rank - 2)
    return [is_swapped.where(-diagonal(packed), diagonal(packed)), packed, pivots]


@kept("_linalg_det")
def determinant(a: Value) -> list[Value]:
    row, *rest = _determinant_factors(a)
    return [_across("mul", row), *rest]


@kept("_linalg_slogdet")
def log_determinant(a: Value) -> list[Value]:
    row, *rest = _determinant_factors(a)
    return [_across("mul", sign(row)), _across("add", log(absolute(row))), *rest]


kept("geqrf")(factors.householder)


@kept("ormqr")
def times_q(vectors: Value, weights: Value, c: Value, left: bool = True, turned: bool = False) -> Value:
    assume_equal(weights.shape[-1:], [minimum(*vectors.shape[-2:])])
    return _turned(factors.reflect(vectors, weights, _turned(c, not left), turned == left), not left)


@kept("linalg_householder_product")
def householder_product(a: Value, weights: Value) -> Value:
    with needing():
        is_at_least(a.shape[-2], a.shape[-1])
        is_at_least(a.shape[-1], weights.shape[-1])
    return factors.reflect(a, weights, _identity_like(a))


@kept("linalg_qr")
def qr(a: Value, mode: str = "reduced", *, outs: Types) -> list[Value]:
    packed, weights = factors.householder(a)
    count = outs[1].shape[-2]
    q = None if mode == "r" else factors.reflect(packed, weights, identity(a.shape[:-2], a.shape[-2], count, a.dtype))
    return [q or _unused(outs[0]), triangle(True, narrow(packed, a.rank - 2, 0, count))]


def _singular(a: Value, is_full: bool = False) -> tuple[Value, Value, Value]:
    """U, the values as a row, and V. Reflections complete U where the rank falls short."""
    _check_finite(a)
    is_wide = not is_at_least(a.shape[-2], a.shape[-1])
    values, columns, v = factors.singular(_turned(a, is_wide))
    packed, weights = factors.householder(columns)
    height, width = columns.shape[-2:]
    u = identity(a.shape[:-2], height, height if is_full else width, FLOAT64)
    u = factors.reflect(packed, weights, u)
    v = (diagonal(packed) < 0).where(-v, v)
    return (v, values, u) if is_wide else (u, values, v)


@kept("_linalg_svd")
def svd(a: Value, is_full: bool = False, vectors: bool = True, driver: Any = None, *, outs: Types) -> list[Value]:
    u, values, v = _singular(a, is_full)
    return [u, values, transpose(v)] if vectors else [_unused(outs[0]), values, _unused(outs[2])]


def _symmetric(a: Value, upper: bool = False) -> Value:
    lower = _turned(a, upper)
    return (iota(a.shape[-1], 0, 2) >= iota(a.shape[-1])).where(lower, transpose(lower))


@kept("_linalg_eigh")
def eigh(a: Value, side: str = "L", vectors: bool = True, *, outs: Types) -> list[Value]:
    """Shifted until none is negative, the eigenvalues are the singular values."""
    _check_finite(a := _symmetric(a, side.upper() == "U").cast(FLOAT64))
    last = a.rank - 1
    shift = maximum(fold("max", fold("add", absolute(a), [last]), [last - 1]), 0)
    v = factors.singular(a + _identity_like(a) * shift)[2]
    values, order = Sort(last).results(fold("add", v * matmul(a, v), [last - 1]))
    return [values, (v if 0 in v.shape else Gather((last,), True)(v, order)) if vectors else _unused(outs[1])]


@kept("linalg_pinv.atol_rtol_tensor")
def pseudo_inverse(a: Value, atol: Value | None = None, rtol: Value | None = None, hermitian: bool = False) -> Value:
    u, values, v = _singular(_symmetric(a) if hermitian else a)
    absolute_limit, relative = (reshape(x.cast(FLOAT64), (*x.shape, 1, 1)) if x else None for x in (atol, rtol))
    absolute_limit = absolute_limit or as_value(0, FLOAT64)
    usual = maximum(*(as_value(size, FLOAT64) for size in a.shape[-2:])) * float(np.finfo(a.dtype.numpy).eps)
    relative = relative or (absolute_limit > 0).where(0, usual)
    limit = maximum(absolute_limit, relative * fold("max", values, [a.rank - 1]))
    return matmul(v * (values > limit).where(1 / values, 0), transpose(u))


@kept("linalg_polar")
def polar(a: Value) -> list[Value]:
    u, values, v = _singular(a)
    return [matmul(u, transpose(v)), matmul(v * values, transpose(v))]


@kept("linalg_matrix_exp")
def matrix_exp(a: Value) -> Value:
    """Taylor's series of the matrix halved until its norm is at most 1, then squared as often."""
    if 0 in a.shape:
        return a
    a = a.cast(FLOAT64)
    norm = sqrt(fold("add", a * a, [a.rank - 2, a.rank - 1]))
    halvings = ((norm > 1) & (norm < math.inf)).where(ceil(log(norm) / math.log(2)), 0)
    a, one = a * exp(halvings * -math.log(2)), _identity_like(a)

    def term(y: Value, k: Value) -> Round:
        return Round(k > 1, [one + matmul(a, y) / k, k - 1])

    def square(y: Value, done: Value) -> Round:
        return Round(done + 1 < most, [(done < halvings).where(matmul(y, y), y), done + 1])

    most, terms = reshape(fold("max", halvings, range(a.rank)), ()), as_value(_TAYLOR_TERMS, FLOAT64)
    return loop(most > 0, [loop(terms > 0, [one, terms], term)[0], as_value(0, FLOAT64)], square)[0]
