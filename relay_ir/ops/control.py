"""Control flow. Regions are closed graphs whose inputs are the node's operands."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tcc.relay_ir.dtypes import BOOL
from tcc.relay_ir.graph import Graph, Op, TensorType, Value, require
from tcc.relay_ir.indexing import Shape

FLAG = TensorType(BOOL, ())


def _types(values: tuple[Value, ...]) -> tuple[TensorType, ...]:
    return tuple(value.type for value in values)


@dataclass(frozen=True)
class If(Op):
    """Runs one region on the operands that follow the condition."""

    then: Graph
    otherwise: Graph

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def with_regions(self, *regions: Graph) -> Op:
        return If(*regions)

    def infer(self, condition: TensorType, *operands: TensorType) -> list[TensorType]:
        fits = _types(self.then.inputs) == _types(self.otherwise.inputs) == operands
        agree = _types(self.then.outputs) == _types(self.otherwise.outputs)
        require(condition == FLAG and fits and agree, self, condition, *operands)
        return list(_types(self.then.outputs))


@dataclass(frozen=True)
class While(Op):
    """Repeats the body while the first operand is true.

    The body's outputs replace the leading operands, the condition first; the rest stay the same in every round.
    """

    body: Graph

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_regions(self, *regions: Graph) -> Op:
        return While(*regions)

    def infer(self, *operands: TensorType) -> list[TensorType]:
        carried = _types(self.body.outputs)
        fits = _types(self.body.inputs) == operands and carried == operands[: len(carried)]
        require(fits and carried[:1] == (FLAG,), self, *operands)
        return list(carried)


@dataclass(frozen=True)
class Box(Op):
    """Hides a tensor's shape, which may then differ between branches or rounds. Its sizes travel beside it.

    A box is an output of a region or an operand of a `While`, and one `Unbox` at most opens it at the other end.
    """

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, ())

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x


@dataclass(frozen=True)
class Unbox(Op):
    shape: Shape

    def infer(self, box: TensorType) -> TensorType:
        return TensorType(box.dtype, self.shape)

    def evaluate(self, box: np.ndarray) -> np.ndarray:
        return box


def is_box(x: Value) -> bool:
    return isinstance((x.op.regions[0].outputs[x.number] if x.op.regions else x).op, Box)
