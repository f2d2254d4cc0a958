"""Matrix products, determinants and convolutions."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tcc.frontend.onnx import integers
from tcc.frontend.onnx.folding import broadcastable, conform
from tcc.frontend.onnx.registry import computes
from tcc.frontend.onnx.rules.windows import ends, halves, per_axis, slide
from tcc.relay_ir.graph import Value, broadcast_shapes
from tcc.relay_ir.indexing import dense_strides
from tcc.relay_ir.ops import linear
from tcc.relay_ir.ops.movement import Gather, pad, take
from tcc.relay_ir.ops.pointwise import absolute, scaled
from tcc.relay_ir.ops.reductions import extreme, fold
from tcc.relay_ir.ops.regions import scan
from tcc.relay_ir.ops.views import Strided, along, expand, full, iota, permute, reshape, squeeze, transpose
from tcc.relay_ir.symbolic import Dim, free, product, total, weight


@computes("MatMul", widen=False)
def matmul(a: Value, b: Value) -> Value:
    a, b = broadcastable(a, b, skip=2)
    inner = min(a.shape[-1], b.shape[axis := max(b.rank - 2, 0)], key=weight)
    return linear.matmul(conform(a, -1, inner), conform(b, axis, inner))


@computes("Gemm", widen=False)
def gemm(a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, transA: int, transB: int) -> Value:
    if b.rank != 2:
        raise ValueError("its second input must be a matrix")
    a, b = transpose(a) if transA and a.rank > 1 else a, transpose(b) if transB else b
    added = [] if c is None or beta == 0 else [c.widened()]

    def combine(y: Value, c: Value | None = None) -> Value:
        return scaled(y, alpha) if c is None else scaled(y, alpha) + scaled(c, beta)

    if a.dtype.is_float or (alpha.is_integer() and (beta.is_integer() or not added)):
        return combine(*broadcastable(matmul(a, b), *added))
    terms = broadcastable(matmul(integers.widest(a), integers.widest(b)), *added)
    return integers.weighted(combine, a.dtype, *terms, towards_zero=True)


def with_bias(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + along(bias.widened(), 1, y.rank)


def _check_kernel(w: Value, kernel_shape: Sequence[int] | None) -> None:
    if kernel_shape is not None and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"the weights do not have the kernel_shape {kernel_shape}")


@computes("Conv", widen=False)
def conv(
    x: Value, w: Value, bias: Value | None = None, *, group: int, kernel_shape: Any = None, **sliding: Any
) -> Value:
    _check_kernel(w, kernel_shape)
    windows = slide(x.shape[2:], w.shape[2:], **sliding)
    padding: Any = [(window.before, window.after) for window in windows]
    if free(*(amount for pair in padding for amount in pair)):
        x, padding = pad(x, padding), [(0, 0)] * len(windows)
    strides, dilations = (per_axis(sliding.get(name), len(windows)) for name in ("strides", "dilations"))
    return with_bias(linear.conv(conform(x, 1, w.shape[1] * group), w, strides, padding, dilations, group), bias)


@computes("ConvTranspose", widen=False)
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> Value:
    _check_kernel(w, kernel_shape)
    rank = x.rank - 2
    strides, dilations = per_axis(strides, rank), per_axis(dilations, rank)
    crop: list[tuple[Dim, Dim]] = []
    for axis, extra in zip(range(rank), output_padding or [0] * rank, strict=True):
        length = x.shape[2 + axis]
        whole = (length - 1) * strides[axis] + (w.shape[2 + axis] - 1) * dilations[axis] + 1 + extra
        padding: tuple[Dim, Dim] = ends(pads, rank)[axis]
        if output_shape is not None or auto_pad.startswith("SAME"):
            excess = whole - (length * strides[axis] if output_shape is None else output_shape[axis - rank])
            padding = (0, excess) if isinstance(excess, int) and excess < 0 else halves(excess, auto_pad)
        crop.append((padding[0], padding[1] - extra))
    return with_bias(linear.conv_transpose(x, w, strides, crop, dilations, group), bias)


@computes("Det")
def determinant(x: Value) -> Value:
    """By Gaussian elimination with partial pivoting, as a loop over the columns."""
    x, rows = conform(x, -1, x.shape[-2]), x.rank - 2
    row = iota(x.shape[-1], rows, x.rank)

    def eliminate(step: Value, matrix: Value, result: Value) -> tuple[list[Value], list[Value]]:
        _, best = extreme("max", (row >= step).where(absolute(take(matrix, rows + 1, along(step, 0, 1))), -1), [rows])
        matrix = Gather((rows,))(matrix, row.eq(step).where(best, row.eq(best).where(step, row)))
        column = take(matrix, rows + 1, along(step, 0, 1))
        pivot, pivot_row = (take(part, rows, along(step, 0, 1)) for part in (column, matrix))
        matrix = ((row > step) & pivot.ne(0)).where(matrix - column / pivot * pivot_row, matrix)
        return [matrix, result * best.eq(step).where(pivot, -pivot)], []

    (_, result), _ = scan(x.shape[-1], [x, full((*x.shape[:-2], 1, 1), 1, x.dtype)], eliminate)
    return reshape(result, x.shape[:-2])


Labelled = tuple[Value, list[str]]


def _labels(subscript: str, rank: int) -> list[str]:
    """One label for each axis. Those under an ellipsis are numbered from the right, so that they broadcast."""
    before, dots, after = subscript.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not dots):
        raise ValueError(f"'{subscript}' does not describe {rank} axes")
    return [*before, *(f".{n}" for n in range(hidden, 0, -1)), *after]


def _diagonal(x: Value, labels: list[str]) -> Labelled:
    distinct, strides = list(dict.fromkeys(labels)), dense_strides(x.shape)
    if distinct == labels:
        return x, labels
    for axis, label in enumerate(labels):
        x = conform(x, axis, x.shape[labels.index(label)])
    steps = tuple(total(s for s, other in zip(strides, labels, strict=True) if other == label) for label in distinct)
    return Strided(tuple(x.shape[labels.index(label)] for label in distinct), steps, 0)(x), distinct


def _arranged(operand: Labelled, order: Sequence[str]) -> Value:
    """With one axis for each label of `order`. The operand's other axes are summed."""
    x, labels = operand
    summed = [axis for axis, label in enumerate(labels) if label not in order]
    x, labels = squeeze(fold("add", x, summed), summed), [label for label in labels if label in order]
    shape = [x.shape[labels.index(label)] if label in labels else 1 for label in order]
    return reshape(permute(x, [labels.index(label) for label in order if label in labels]), shape)


def _contract(left: Labelled, right: Labelled, needed: set[str]) -> Labelled:
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = [n for n in shared if n in needed], [n for n in shared if n not in needed]
    rows, columns = ([n for n in side[1] if n in needed and n not in shared] for side in (left, right))
    order = [*batch, *rows, *inner, *columns]
    a, b = broadcastable(_arranged(left, order), _arranged(right, order))
    if not inner:
        return a * b, order
    sizes = dict(zip(order, broadcast_shapes(a.shape, b.shape), strict=True))

    def matrices(x: Value, first: list[str], second: list[str]) -> Value:
        x = expand(x, [sizes[n] if n in inner else size for n, size in zip(order, x.shape, strict=True)])
        return reshape(x, (*x.shape[: len(batch)], *(product(sizes[n] for n in side) for side in (first, second))))

    kept = [*batch, *rows, *columns]
    return reshape(linear.matmul(matrices(a, rows, inner), matrices(b, inner, columns)), [sizes[n] for n in kept]), kept


@computes("Einsum")
def einsum(*inputs: Value, equation: str) -> Value:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", part) for part in (*given.split(","), wanted)):
        raise ValueError(f"cannot read the equation '{equation}'")
    labels = [_labels(subscript, x.rank) for subscript, x in zip(given.split(","), inputs, strict=True)]
    uses = Counter(label for each in labels for label in each)
    hidden = sum(label[0] == "." for label in uses)
    if not arrow:
        wanted = "..." + "".join(sorted(label for label, count in uses.items() if count == 1 and label[0] != "."))
    result = _labels(wanted, len(wanted) - 3 + hidden if "..." in wanted else len(wanted))
    if len(set(result) & set(uses)) != len(result):
        raise ValueError(f"the result of '{equation}' has a label that is repeated, or that no input has")

    def step(done: Labelled, n: int) -> Labelled:
        return _contract(done, _diagonal(inputs[n], labels[n]), set(result).union(*labels[n + 1 :]))

    return _arranged(functools.reduce(step, range(1, len(inputs)), _diagonal(inputs[0], labels[0])), result)
