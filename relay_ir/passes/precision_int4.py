"""A layer in int4: a matmul or a table whose weights are in groups along the depth."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tcc.relay_ir.formulas import Keys, blocks
from tcc.relay_ir.graph import Constant, Contents, Node, Value, constant
from tcc.relay_ir.ops.grouped import PANEL, Grouped
from tcc.relay_ir.ops.linear import Matmul
from tcc.relay_ir.ops.movement import Gather, Lookup
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.passes.precision_int8 import Offsets, find_offsets
from tcc.relay_ir.passes.rounding import Rounded, plan_feedback, round_matrix

_FEWEST_ROWS = 8192  # of a table in 4 bits. Smaller ones, such as those of positions, weigh little and matter much
_VOCABULARY_RATIO = 8  # of columns to depth, beyond which a matrix may be a language model's last


class _Weights(NamedTuple):
    grouped: Grouped
    factors: np.ndarray | None
    offsets: Offsets | None


def suits_int4(node: Node, group: int) -> bool:
    """A matrix that is smaller than a group or a panel would be mostly padding."""
    if not isinstance(node.op, Matmul | Lookup | Gather):
        return False
    *_, depth, columns = _matrix(node).shape
    return depth >= group and columns >= (_FEWEST_ROWS if isinstance(node.op, Gather) else PANEL)


def _matrix(node: Node) -> Contents:
    """[..., depth, columns]"""
    op = node.operands[1 if isinstance(node.op, Matmul) else 0].op
    assert isinstance(op, Constant)
    return op.contents.transpose((1, 0)) if isinstance(node.op, Gather) else op.contents


class Rounder:
    """Rounds each matrix once, for all the layers and entries that use it."""

    def __init__(self, group: int) -> None:
        self.group, self._keys = group, Keys()
        self.moments: dict[Hashable, Sequence[np.ndarray]] = {}
        """By a matrix's key, the second moments of its input: a square for each run of the depth."""
        self._rounded: dict[Hashable, _Weights] = {}
        self._offsets: dict[Hashable, Offsets | None] = {}
        self._plan: tuple[object, list] = None, []  # the last, since layers that share an input come together

    def key(self, node: Node) -> Hashable:
        return (matrix := _matrix(node)).shape, self._keys.key(matrix)

    def layer(self, node: Node) -> Value:
        if (key := self.key(node)) not in self._rounded:
            self._rounded[key] = self._round(node)
        grouped, factors, offsets = self._rounded[key]
        # Nodes of its own, since each graph orders its nodes by age.
        grouped = grouped._replace(codes=grouped.codes.op(), grids=grouped.grids.op())
        if isinstance(node.op, Matmul):
            x, y = node.operands[0].widened(), grouped.multiply(self.input_of(node, node.operands[0]), rounds=True)
            y = y if factors is None else y * constant(factors[..., None, :])
            return y + fold("add", x * constant(offsets.means), [x.rank - 1]) if offsets else y
        table, indices = node.operands
        y = grouped.look_up(indices)
        y = y if factors is None else y * Gather((0,))(constant(factors[:, None]), indices)
        return (y * constant(offsets.spreads) + constant(offsets.means) if offsets else y).cast(table.dtype)

    def input_of(self, node: Node, x: Value) -> Value:
        """What a matmul's codes are multiplied by, if it is given `x`."""
        offsets = self._offsets_of(node)
        return x.widened() * constant(offsets.spreads) if offsets else x.widened()

    def _offsets_of(self, node: Node) -> Offsets | None:
        if (key := self.key(node)) not in self._offsets:
            *batch, depth, columns = (matrix := _matrix(node)).shape
            is_last = not batch and columns > _VOCABULARY_RATIO * depth
            self._offsets[key] = find_offsets(matrix) if is_last else None
        return self._offsets[key]

    def _round(self, node: Node) -> _Weights:
        matrix, offsets, moments = _matrix(node), self._offsets_of(node), self.moments.pop(self.key(node), ())
        *batch, depth, columns = matrix.shape
        if moments is not self._plan[0]:
            self._plan = moments, list(map(plan_feedback, moments))

        def by_columns(contents: Contents) -> Iterator[np.ndarray]:
            for block in blocks(contents.transpose((1, 0)), 0):
                floats = block.astype(np.float32, copy=False)
                yield (floats - offsets.means) / offsets.spreads if offsets else floats

        def rounded(contents: Contents) -> Rounded:
            return round_matrix(by_columns(contents), columns, depth, self.group, self._plan[1])

        if batch:
            parts = [rounded(x) for block in blocks(matrix, 0) for x in block.reshape(-1, depth, columns)]
            codes, grids, factors = (np.stack(x).reshape(*batch, *x[0].shape) for x in zip(*parts, strict=True))
        else:
            codes, grids, factors = rounded(matrix)
        grouped = Grouped(constant(codes), constant(grids), self.group, depth, columns)
        return _Weights(grouped, factors if (factors != 1).any() else None, offsets)
