"""Control flow. Regions are closed graphs whose inputs are the node's operands."""

from __future__ import annotations

from dataclasses import dataclass

from tcc.relay_ir.dtypes import BOOL
from tcc.relay_ir.graph import Graph, Op, TensorType, Value, require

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
