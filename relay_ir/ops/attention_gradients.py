"""The gradients of attention, as one operator, so that a target need not store a weight for each query and key."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tcc.relay_ir.graph import Graph, TensorType, Value, constant, require
from tcc.relay_ir.indexing import replaced
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.ops.linear import Anchor, Attention, matmul
from tcc.relay_ir.ops.movement import concat
from tcc.relay_ir.ops.pointwise import exp
from tcc.relay_ir.ops.views import iota, transpose
from tcc.relay_ir.symbolic import Dim, product


@dataclass(frozen=True)
class AttentionGradient(Anchor):
    """Those of the keys, values and queries, joined along axis 2. All are [batch, heads, positions, depth].

    It takes q, k, v, the result's gradient, two numbers for each query, and the biases. The numbers are the log of the
    softmax's denominator, and the dot product of the result with its gradient.
    """

    attention: Attention

    def infer(self, q: TensorType, k: TensorType, v: TensorType, gradient: TensorType, *rest: TensorType) -> TensorType:
        fits = len(q.shape) == 4 and k == v and q == gradient and replaced(q.shape, 2) == replaced(k.shape, 2)
        require(fits and rest[0].shape == rest[1].shape == replaced(q.shape, 3, 1), self, q, k, v, gradient, *rest)
        return TensorType(q.dtype, replaced(q.shape, 2, 2 * k.shape[2] + q.shape[2]))

    def products(self, q: TensorType, k: TensorType, *rest: TensorType) -> Dim:
        return 5 * product(q.shape) * k.shape[2]

    def as_matmul(self, q: Value, k: Value, v: Value, gradient: Value, log_total: Value, *rest: Value) -> Value:
        """Five of them, for a target that has no schedule for this."""
        agreement, *biases = rest
        logits = self.attention.biased(matmul(q, transpose(k)), biases)
        if self.attention.causal:
            logits = (iota(k.shape[2]) <= iota(q.shape[2], 0, 2)).where(logits, -math.inf)
        weights = exp(logits - log_total)
        by_logit = weights * (matmul(gradient, transpose(v)) - agreement) * self.attention.scale
        return concat([matmul(transpose(by_logit), q), matmul(transpose(weights), gradient), matmul(by_logit, k)], 2)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return interpret(Graph((), (self.as_matmul(*map(constant, arrays)),)), [])[0]
