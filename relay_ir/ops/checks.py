"""Operators that end a call with an error. Nothing reads their results, so a graph lists them among its `checks`."""

from __future__ import annotations

from dataclasses import dataclass

from tcc.relay_ir.dtypes import BOOL
from tcc.relay_ir.errors import Failure
from tcc.relay_ir.graph import Input, Op, Operand, TensorType, require
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.ops.control import FLAG
from tcc.relay_ir.symbolic import Dim
from tcc.relay_ir.terms import Term, guard, scalar


@dataclass(frozen=True)
class Check(Op):
    """An error unless its operand is true: one of the runtime's own, by its number, or one that the model raises."""

    failure: int | Failure

    def infer(self, condition: TensorType) -> TensorType:
        require(condition == FLAG, self, condition)
        return FLAG

    def element(self, index: Index, condition: Operand) -> Term:
        return guard(condition[()], scalar(True, BOOL), Term("fault", BOOL, self.failure))


@dataclass(frozen=True)
class Kept:
    """An updated input, and the views that lead from an operand to what a failed call leaves in it."""

    home: Input
    views: tuple[Op, ...]


@dataclass(frozen=True)
class Exit(Op):
    """A point at which a call may end early. Its last operands, one for each of `kept`, are then written home."""

    kept: tuple[Kept, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        return FLAG


@dataclass(frozen=True)
class Rescue(Exit):
    """Writes them if its first operand is false, in which case the next node fails."""


@dataclass(frozen=True)
class Demand(Exit):
    """An index error unless `dim` is zero ("=="), not zero ("!=") or at least zero (">="). Host code decides that."""

    dim: Dim
    relation: str


@dataclass(frozen=True)
class Written(Op):
    """Says that the model has by now made an input hold the operand. A front end turns these into `Exit`s."""

    home: Input

    def infer(self, x: TensorType) -> TensorType:
        return FLAG

    def element(self, index: Index, x: Operand) -> Term:
        return scalar(True, BOOL)
