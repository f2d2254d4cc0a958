"""Sorting."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Op, TensorType, require


@dataclass(frozen=True)
class Sort(Op):
    """The values in order along an axis, and where each came from. Equal values keep their order; NaN is largest."""

    axis: int
    descending: bool = False

    def infer(self, x: TensorType) -> list[TensorType]:
        require(0 <= self.axis < len(x.shape) and not x.dtype.is_half, self, x)
        return [x, TensorType(INT64, x.shape)]

    def evaluate(self, x: np.ndarray) -> list[np.ndarray]:
        if self.descending:
            order = x.shape[self.axis] - 1 - np.flip(np.argsort(np.flip(x, self.axis), self.axis, "stable"), self.axis)
        else:
            order = np.argsort(x, self.axis, "stable")
        return [np.take_along_axis(x, order, self.axis), order.astype(np.int64)]
