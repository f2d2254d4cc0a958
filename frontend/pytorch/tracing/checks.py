"""Lists, as a model runs, all that may end a call with an error, and the writes to inputs and state in between."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from tcc.frontend.assumptions import demanding
from tcc.frontend.aten.checks import check, keeping_checks
from tcc.frontend.pytorch.exits import may_fail
from tcc.frontend.pytorch.sizes.conditions import demands_of
from tcc.frontend.pytorch.sizes.symbols import Sizes
from tcc.frontend.pytorch.tracing import raises
from tcc.frontend.pytorch.tracing.storage import Cell, is_stale
from tcc.relay_ir.dtypes import BOOL
from tcc.relay_ir.graph import Input, Node, Value, as_value, located
from tcc.relay_ir.ops.checks import Demand, Written
from tcc.relay_ir.ops.views import View
from tcc.relay_ir.program import Condition


class Checks:
    """`listed` becomes the graph's checks, which `place_exits` then puts in their final form."""

    def __init__(self, sizes: Sizes, locate: Callable[[], str]) -> None:
        self.sizes, self.locate = sizes, locate
        self.listed: list[Value] = []
        self.kept: Callable[[], Mapping[Value, Value]] = dict
        """Gives what Python now keeps for each input that stands for its state."""
        self.answer: Callable[[Any], bool | None] | None = None
        """May answer a question about data that is no check."""
        self._homes: dict[Cell, Value] = {}  # the input that each is the storage of
        self._noted: dict[Value, Value] = {}
        self._in_operator = self._in_branch = self.is_in_region = False
        sizes.env.on_question, sizes.env.on_claim = self._question, self._claim

    def clear(self) -> None:
        self.listed, self._noted, self.kept = [], {}, dict

    def is_home(self, cell: Cell) -> bool:
        return cell in self._homes

    def watch(self, cell: Cell) -> None:
        if isinstance(cell.value.op, Input):
            self._homes[cell] = cell.value

    @contextmanager
    def collecting(self) -> Iterator[None]:
        with keeping_checks(lambda value: self.listed.append(value)), demanding(self._demand):
            yield

    @contextmanager
    def operator(self) -> Iterator[None]:
        """Around each operator that the model itself calls."""
        self.note_writes()
        self._in_operator = True
        try:
            yield
        finally:
            self._in_operator = False

    @contextmanager
    def region(self, is_branch: bool) -> Iterator[list[Value]]:
        """Gives the list for a branch or a loop's body."""
        outer, self.listed, self._noted = (self.listed, self._noted), [], dict(self._noted)
        was_in_branch, self._in_branch = self._in_branch, self._in_branch or is_branch
        was_in_region, self.is_in_region = self.is_in_region, True
        try:
            with demanding(self._demand, self._in_branch):
                yield self.listed
        finally:
            (self.listed, self._noted), self._in_branch, self.is_in_region = outer, was_in_branch, was_in_region

    def note_writes(self) -> None:
        for home, value in {**{home: cell.value for cell, home in self._homes.items()}, **self.kept()}.items():
            if value != self._noted.get(home, home) and not is_stale(value) and isinstance(home.op, Input):
                self._noted[home] = value
                self.listed.append(Written(home.op)(value))

    def note_failures(self, values: Sequence[Value], start: Value) -> None:
        """Of the nodes made for these values since the mark `start`, lists those that may fail even if unread."""
        seen: set[Node] = set()
        stack = list(values)
        while stack:
            node = stack.pop().node
            if node.serial > start.node.serial and node not in seen:
                seen.add(node)
                stack += node.operands
                is_view = self.sizes.symbols and isinstance(node.op, View)
                if may_fail(node) or (is_view and demands_of(node, False, self._in_branch)):
                    self.listed.append(Value(node))

    def assume(self, number: Any, message: str, *kinds: type[BaseException], holds: bool = True) -> None:
        """Checks that a symbolic number is true, or that it is false. Torch may then count on that."""
        self._assume((number if isinstance(number, torch.SymBool) else number != 0).node._expr, holds, message, *kinds)

    def fail(self, message: str, location: str, *kinds: type[BaseException]) -> None:
        """An error in every call that gets here."""
        self.note_writes()
        with located(location):
            check(as_value(False, BOOL), message, *kinds)

    def _assume(self, expr: Any, holds: bool, message: str, *kinds: type[BaseException]) -> None:
        self.note_writes()
        with located(self.locate()):
            check(self.sizes.truth(expr) if holds else ~self.sizes.truth(expr), message, *kinds)
        self.sizes.env.learn(expr if holds else sympy.Not(expr))

    def _demand(self, condition: Condition) -> None:
        self.listed.append(Demand((), condition.dim, condition.relation)())

    def _question(self, expr: Any) -> bool | None:
        if raised := raises.on_either_side():
            self._assume(expr, not raised.when, raised.message, raised.kind)
            return not raised.when
        return self.answer and self.answer(expr)

    def _claim(self, expr: Any) -> None:
        """What an operator's shape rule claims is left to the conditions of the nodes that it makes."""
        if not self._in_operator and (raised := raises.in_torch_check()):
            self._assume(expr, True, raised.message, raised.kind)
