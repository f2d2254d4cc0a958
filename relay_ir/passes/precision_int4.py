"""A layer in int4: a matmul or a table whose weights are in groups along the depth.

A model's largest activations meet its smallest weights, which rounding would harm the most. So each such row of a
matrix is *boosted*, and its input divided by as much. Matrices that share an input share their boosts, and so that
input's codes. A row that is nearly constant, as some of GPT-2's last layer are, has its mean multiplied apart.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tcc.relay_ir.formulas import Keys, blocks
from tcc.relay_ir.graph import Constant, Contents, Node, Value, constant
from tcc.relay_ir.ops.experts import unpick
from tcc.relay_ir.ops.grouped import PANEL, Grouped
from tcc.relay_ir.ops.linear import Conv, Matmul
from tcc.relay_ir.ops.movement import Gather
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.passes.precision_int8 import FEWEST_OUTPUTS, OFFSET_RATIO
from tcc.relay_ir.passes.rounding import Feedback, Rounded, plan_feedback, round_matrix

_FEWEST_ROWS = 8192  # of a table in 4 bits. Smaller ones, such as those of positions, weigh little and matter much
_LEAST_BOOST, _MOST_BOOST = 1.5, 64  # below the first, none is worth its multiplication
_MOST_GROWTH = 3  # of a boosted row beyond the usual, which coarsens the rest of its groups
_GUESSED_POWER, _MEASURED_POWER = 0.75, 0.4  # to which a boost follows the weights' smallness, or the input's size


class _Weights(NamedTuple):
    grouped: Grouped
    factors: np.ndarray | None  # for each column
    means: np.ndarray | None  # for each row
    shrinkage: Constant | None  # the boosts' reciprocals


def suits_int4(node: Node, group: int) -> bool:
    """A matrix that is smaller than a group or a panel would be mostly padding."""
    if isinstance(node.op, Conv):
        return False
    *batch, depth, columns = _matrix(node).shape
    return all(batch) and depth >= group and columns >= (_FEWEST_ROWS if isinstance(node.op, Gather) else PANEL)


def _matrix(node: Node) -> Contents:
    """[..., depth, columns]"""
    op = unpick(node.operands[1 if isinstance(node.op, Matmul) else 0])[0].op
    assert isinstance(op, Constant)
    return op.contents.transpose((1, 0)) if isinstance(node.op, Gather) else op.contents


class Rounder:
    """Rounds each matrix once, for all the layers and entries that use it."""

    def __init__(self, group: int) -> None:
        self.group, self._keys = group, Keys()
        self.moments: dict[Hashable, Sequence[np.ndarray]] = {}
        """By a matrix's key, the second moments of its input: a square for each run of the depth."""
        self._rounded: dict[Hashable, _Weights] = {}

    def key(self, node: Node) -> Hashable:
        return (matrix := _matrix(node)).shape, self._keys.key(matrix)

    def layer(self, node: Node, siblings: Iterable[Node]) -> Value:
        """`siblings` are the layers that read the same input, with this one."""
        if self.key(node) not in self._rounded:
            alike = (x for x in siblings if _has_telling_rows(_matrix(x)) == _has_telling_rows(_matrix(node)))
            self._round({key: _matrix(x) for x in alike if (key := self.key(x)) not in self._rounded})
        grouped, factors, means, shrinkage = self._rounded[self.key(node)]
        # Nodes of its own, since each graph orders its nodes by age.
        _, pick = unpick(node.operands[1])
        grouped = grouped._replace(codes=pick(grouped.codes.op()), grids=pick(grouped.grids.op()))
        if isinstance(node.op, Matmul):
            x = node.operands[0].widened()
            y = grouped.multiply(x * shrinkage() if shrinkage else x, rounds=True)
            y = y if factors is None else y * pick(constant(factors[..., None, :]))
            return y if means is None else y + fold("add", x * constant(means), [x.rank - 1])
        table, indices = node.operands
        y = grouped.look_up(indices)
        y = y if factors is None else y * Gather((0,))(constant(factors[:, None]), indices)
        y = y * shrinkage() if shrinkage else y
        return (y if means is None else y + constant(means)).cast(table.dtype)

    def _round(self, matrices: dict[Hashable, Contents]) -> None:
        rows = {key: _measure_rows(x) for key, x in matrices.items() if _has_telling_rows(x)}
        moments, *_ = (self.moments.pop(key, ()) for key in matrices)
        boosts = _boosts([sizes for _, sizes in rows.values()], moments)
        runs = np.cumsum([len(square) for square in moments[:-1]], dtype=int)
        if boosts is not None and moments:
            moments = [x / np.outer(run, run) for x, run in zip(moments, np.split(boosts, runs), strict=True)]
        feedback, shrinkage = list(map(plan_feedback, moments)), None if boosts is None else Constant(1 / boosts)
        for key, matrix in matrices.items():
            (*_, depth, columns), means = matrix.shape, rows[key][0] if key in rows else None
            codes, grids, factors = _round_stack(matrix, self.group, means, boosts, feedback)
            grouped = Grouped.of(codes, grids, self.group, depth, columns)
            self._rounded[key] = _Weights(grouped, factors if (factors != 1).any() else None, means, shrinkage)


def _has_telling_rows(matrix: Contents) -> bool:
    return len(matrix.shape) == 2 and matrix.shape[1] >= FEWEST_OUTPUTS


def _by_columns(matrix: Contents) -> Iterator[np.ndarray]:
    return (block.astype(np.float32, copy=False) for block in blocks(matrix.transpose((1, 0)), 0))


def _measure_rows(matrix: Contents) -> tuple[np.ndarray | None, np.ndarray]:
    """The means that are multiplied apart, if any, and the size of what remains of each row."""
    with np.errstate(all="ignore"):
        sums = [(x.sum(0), np.einsum("nk,nk->k", x, x)) for x in _by_columns(matrix)]
        means, squares = np.array(sums, np.float64).sum(0) / matrix.shape[1]
        means[~(means**2 > OFFSET_RATIO**2 * (squares - means**2))] = 0
        return means.astype(np.float32) if means.any() else None, np.sqrt(np.maximum(squares - means**2, 0))


def _boosts(sizes: Sequence[np.ndarray], moments: Sequence[np.ndarray]) -> np.ndarray | None:
    """From the size of each matrix's rows, and from that of the input where it is known."""
    if not sizes:
        return None
    with np.errstate(all="ignore"):
        usual = np.stack([x / np.median(x) for x in sizes])
        boosts = np.minimum(usual.min(0) ** -_GUESSED_POWER, _MOST_GROWTH / usual.max(0))
        if moments:
            inputs = np.sqrt(np.concatenate([square.diagonal() for square in moments]))
            boosts = (inputs / np.median(inputs) / np.exp(np.log(usual).mean(0))) ** _MEASURED_POWER
            boosts = np.minimum(boosts, _MOST_GROWTH / usual.max(0))
    boosts = np.where(np.isfinite(boosts), boosts, 1).clip(1, _MOST_BOOST).astype(np.float32)
    return boosts if boosts.max() >= _LEAST_BOOST else None


def _round_stack(
    matrix: Contents, group: int, means: np.ndarray | None, boosts: np.ndarray | None, feedback: Sequence[Feedback]
) -> Rounded:
    *batch, depth, columns = matrix.shape
    if batch:
        stack = (x for block in blocks(matrix, 0) for x in block.reshape(-1, depth, columns))
        parts = zip(*(_round_stack(x, group, means, boosts, feedback) for x in stack), strict=True)
        return Rounded(*(np.stack(x).reshape(*batch, *x[0].shape) for x in parts))
    rests = (x if means is None else x - means for x in _by_columns(matrix))
    return round_matrix((x if boosts is None else x * boosts for x in rests), columns, depth, group, feedback)
