"""Traces branches and loops whose conditions are not known until the model runs, into the IR's `If` and `While`.

Besides their results, regions pass on every storage that they write to, and the key of the random numbers.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tcc.frontend.pytorch.sizes.symbols import SYMBOLIC
from tcc.frontend.pytorch.tracing.storage import Cell, is_stale, stale
from tcc.relay_ir.dtypes import BOOL, FLOAT64, INT64
from tcc.relay_ir.errors import InvalidGraphError, TccError
from tcc.relay_ir.graph import Value, as_value, located
from tcc.relay_ir.ops import regions
from tcc.relay_ir.ops.views import reshape
from tcc.relay_ir.symbolic import Dim

if TYPE_CHECKING:
    from tcc.frontend.pytorch.tracing.dispatch import Tracer
    from tcc.frontend.pytorch.tracing.lists import GrowingList

ACTIVE: contextvars.ContextVar[Control] = contextvars.ContextVar("control")
UNSET = object()
"""What a branch gives for a result that is never read if that branch is taken."""

_NUMBERS = (bool, int, float, *SYMBOLIC)
_Contents = dict[Cell, Value]


class ControlFlowError(TccError):
    """A branch or a loop does something that cannot be left until the model runs."""


class Detour(BaseException):
    """Unwinds the model's code so that a part of it can be traced again. No `except Exception` of its own sees it."""


class _Retrace(Exception):
    """A loop's body changes something that its trace took to be constant."""


@dataclass(frozen=True, eq=False)
class Opaque:
    """A result that has to be the same object in every case, and is not taken apart."""

    thing: Any


@dataclass(frozen=True)
class _Side:
    """What one branch left behind."""

    result: Any
    values: dict[int, Value]  # of the result's leaves, by identity
    writes: _Contents
    key: Value
    checks: list[Value]

    def held(self, leaf: Any) -> Any:
        return UNSET if leaf is UNSET else self.values.get(id(leaf))


class Control:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.sizes = tracer, tracer.sizes
        self.depth = 0  # of the regions that are being traced
        self.lists: list[GrowingList] = []

    def truth(self, condition: Any) -> Any:
        """A tensor or a number as a bool, which is symbolic unless it is known."""
        condition = condition.item() if isinstance(condition, torch.Tensor) else condition
        condition = condition if isinstance(condition, bool | torch.SymBool) else condition != 0
        return bool(condition) if isinstance(condition, bool) or not condition.node.expr.free_symbols else condition

    def branch(
        self,
        condition: Any,
        then: Callable[[], Any],
        otherwise: Callable[[], Any],
        select: Callable[[Any, Any], tuple[Any, Any]] = lambda a, b: (a, b),
    ) -> Any:
        """The results of one of the two functions, which may be nested in tuples, lists and dicts.

        `select` picks those that are wanted, once both are known.
        """
        self.tracer.checks.note_writes()
        flag, before, key, start = self._value(condition), self._contents(), self.tracer.key, regions.mark()
        with self._reporting():
            a, b = sides = [self._side(function, before, key) for function in (then, otherwise)]
            *leaves, structure = self._aligned(*select(a.result, b.result))
            pairs = list(zip(*leaves, strict=True))
            if any(len({isinstance(x, torch.Tensor) for x in pair if x is not UNSET}) > 1 for pair in pairs):
                raise self.error("it chooses between a tensor and something else")
            columns = [self._agreeing(a.held(x), b.held(y)) for x, y in pairs if not self._same(x, y)]
            versions = {cell: [side.writes.get(cell, cell.value) for side in sides] for cell in a.writes | b.writes}
            cells = [cell for cell, values in versions.items() if not any(map(is_stale, values))]
            columns += [versions[cell] for cell in cells]
            columns += [[a.key, b.key]] * (a.key != key or b.key != key)
            first, second = (regions.Body([x[n] for x in columns], side.checks) for n, side in enumerate(sides))
            rest = iter(regions.choose(flag, start, first, second, self.tracer.checks.listed))
        merged = [x if self._same(x, y) else self._like(y if x is UNSET else x, next(rest)) for x, y in pairs]
        for cell in versions:
            cell.value = next(rest) if cell in cells else stale(cell.value)
        self.tracer.key = next(rest, key)
        self._entangle(merged, pairs)
        return tree_unflatten(merged, structure)

    def loop(self, condition: Any, state: Any, body: Callable[[Any], tuple[Any, Any]], rounds: Any = None) -> Any:
        """The state after repeating `condition, state = body(state)` for as long as the condition holds.

        `rounds` is how many that makes, if it is known.
        """
        self.tracer.checks.note_writes()
        trial = _Loop(self, state, None if rounds is None else self.sizes.dim(rounds))
        while True:
            try:
                with self._reporting():
                    return trial.run(self._value(condition), body)
            except _Retrace:
                pass

    @contextmanager
    def attempt(self, *checked: type[BaseException]) -> Iterator[None]:
        """An exception takes back the writes made inside, and unless it is of these kinds, the checks too."""
        before, key, listed = self._contents(), self.tracer.key, self.tracer.checks.listed
        try:
            with self.sizes.region(), self.tracer.checks.region(is_branch=False) as checks:
                yield
        except BaseException as error:
            self._take_back(before, key)
            listed += checks * isinstance(error, checked)
            raise
        listed += checks

    def error(self, problem: str) -> ControlFlowError:
        return ControlFlowError(
            f"a branch or a loop at {self.tracer.locate() or 'the top of the model'} is decided when the model runs, "
            f"but {problem}.\nGive each result one rank and dtype, and change a list only by appending tensors."
        )

    def _side(self, function: Callable[[], Any], before: _Contents, key: Value) -> _Side:
        earlier = set(self.tracer.handles)
        with self._region(before, key, is_branch=True) as checks:
            result = function()
            self.tracer.in_branches |= self.tracer.handles.keys() - earlier
            values = {id(leaf): self._value(leaf) for leaf in tree_leaves(result) if self._varies(leaf)}
            return _Side(result, values, self._changes(before), self.tracer.key, checks)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with located(self.tracer.locate()):
                yield
        except InvalidGraphError as error:
            raise self.error(str(error)) from error

    @contextmanager
    def _region(self, before: _Contents, key: Value, is_branch: bool = False) -> Iterator[list[Value]]:
        """Gives the checks that are made inside. Afterwards all storage is as it was."""
        handles = dict(self.tracer.handles)
        self.depth += 1
        try:
            with self.sizes.region(), self.tracer.checks.region(is_branch) as checks:
                yield checks
            if any(self.tracer.handles[number] is not handle for number, handle in handles.items()):
                raise self.error("it changes the shape of a tensor in place")
        finally:
            self.depth -= 1
            self._take_back(before, key)

    def _take_back(self, before: _Contents, key: Value) -> None:
        self.tracer.key = key
        for cell in self._changes(before):
            cell.value = before[cell]

    def _contents(self) -> _Contents:
        return {handle.cell: handle.cell.value for handle in self.tracer.handles.values()}

    def _changes(self, before: _Contents) -> _Contents:
        """The model's own tensors count as having been there, even if this is their first use."""
        for lifted in self.tracer.outside.lifted.values():
            before.setdefault(lifted.handle.cell, lifted.initial)
        return {cell: cell.value for cell, value in before.items() if cell.value != value}

    def _varies(self, leaf: Any) -> bool:
        return isinstance(leaf, (torch.Tensor, *_NUMBERS))

    def _value(self, leaf: Any) -> Value:
        if isinstance(leaf, torch.Tensor):
            return self.tracer.handle(leaf).read()
        if isinstance(leaf, (Value, *SYMBOLIC)):
            return leaf if isinstance(leaf, Value) else self.sizes.value(leaf)
        return as_value(leaf, BOOL if isinstance(leaf, bool) else INT64 if isinstance(leaf, int) else FLOAT64)

    def _like(self, example: Any, value: Value) -> Any:
        """A new tensor or a number that holds the value."""
        if not isinstance(example, torch.Tensor):
            return self.sizes.datum(reshape(value, ()))
        return self.tracer.fresh_like(example, value)

    def _same(self, a: Any, b: Any) -> bool:
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            return self.tracer.handle(a) is self.tracer.handle(b)
        if type(a) is type(b) is Opaque:
            return a.thing is b.thing
        if isinstance(a, SYMBOLIC) or isinstance(b, SYMBOLIC):
            return type(a) is type(b) and a.node.expr == b.node.expr
        return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b))

    def _aligned(self, a: Any, b: Any) -> tuple[list[Any], list[Any], Any]:
        """The leaves of two trees and their common structure. What is unset on one side takes the other's form."""
        (first, structure), (second, other) = tree_flatten(_filled(a, b)), tree_flatten(_filled(b, a))
        if structure != other:
            raise self.error("its results are lists or tuples of different lengths")
        return first, second, structure

    def _agreeing(self, a: Any, b: Any) -> list[Any]:
        """Two values, of which one may be unset and is then None."""
        known = [x for x in (a, b) if x is not UNSET]
        if not known or not all(isinstance(x, Value) for x in known):
            raise self.error("it chooses between things that are not both tensors or both numbers")
        return [None if x is UNSET else x for x in (a, b)]

    def _cells(self, leaves: Sequence[Any]) -> set[Cell]:
        return {self.tracer.handle(x).cell for x in leaves if isinstance(x, torch.Tensor)}

    def _entangle(self, results: Sequence[Any], origins: Sequence[Sequence[Any]]) -> None:
        """A result may be the very tensor that it came from, or may be another result."""
        for result, sources in zip(results, origins, strict=True):
            for cell in self._cells([result]):
                for source in self._cells(sources) - {cell}:
                    for other in {source, *source.rivals} - {cell}:
                        cell.rivals.add(other)
                        other.rivals.add(cell)


class _Loop:
    """What is known of a loop so far. Each trace of the body either confirms it or adds to it."""

    def __init__(self, control: Control, state: Any, rounds: Dim | None) -> None:
        self.control, self.state, self.before, self.key = control, state, control._contents(), control.tracer.key
        self.varying: set[int] = set()  # the leaves that are tensors and that the body replaces
        self.examples: dict[int, Any] = {}  # for the leaves that are unset at first
        self.written: dict[Cell, None] = {}
        self.spoilt: set[Cell] = set()  # storage that holds something unknown from the first round on
        self.is_random = self.hands_round = False
        self.start, self.rounds = regions.mark(), rounds

    def run(self, flag: Value, body: Callable[[Any], tuple[Any, Any]]) -> Any:
        control, tracer = self.control, self.control.tracer
        leaves, structure = tree_flatten(self.state)
        moving = [n for n, x in enumerate(leaves) if n in self.varying or isinstance(x, _NUMBERS)]
        examples = [self.examples.get(n, x) for n, x in enumerate(leaves)]
        start = [control._value(examples[n]) for n in moving]
        start = [regions.blank(x, self.start) if leaves[n] is UNSET else x for n, x in zip(moving, start, strict=True)]
        start += [*(self.before[cell] for cell in self.written), *[self.key] * self.is_random]
        last: list[Any] = []

        def placed(values: Sequence[Value]) -> list[Any]:
            remaining, current = iter(values), list(leaves)
            for n in moving:
                current[n] = control._like(examples[n], next(remaining))
            for cell in self.written:
                cell.value = next(remaining)
            for cell in self.spoilt:
                cell.value = stale(cell.value)
            tracer.key = next(remaining, self.key)
            return current

        def once(*values: Value) -> regions.Round:
            with control._region(self.before, self.key) as made:
                given = placed(values)
                expected, lists = control._contents(), [(each, each.sizes) for each in control.lists]
                again, state = body(tree_unflatten(given, structure))
                if any(each.sizes != sizes for each, sizes in lists):
                    raise _Retrace
                last[:] = self._compare(given, structure, state, moving, expected)
                new = [
                    control._agreeing(old, self._held(last[n]))[1] or old
                    for n, old in zip(moving, values, strict=False)
                ]
                new += [*(cell.value for cell in self.written), *[tracer.key] * self.is_random]
                return regions.Round(control._value(control.truth(again)), new, made, self.rounds)

        results = placed(regions.loop(flag, start, once, tracer.checks.listed))
        control._entangle([results[n] for n in moving], [(leaves[n], *self._sources(n, leaves, last)) for n in moving])
        return tree_unflatten(results, structure)

    def _held(self, leaf: Any) -> Any:
        return self.control._value(leaf) if self.control._varies(leaf) else leaf

    def _sources(self, number: int, first: Sequence[Any], last: Sequence[Any]) -> Sequence[Any]:
        """If the body hands tensors round unchanged, a result may be any of the first ones."""
        return [last[number], *first] if self.hands_round else [last[number]]

    def _compare(
        self, given: list[Any], structure: Any, state: Any, moving: list[int], expected: _Contents
    ) -> list[Any]:
        """The new leaves, if the body changed only what it was known to."""
        control = self.control
        _, new, filled = control._aligned(tree_unflatten(given, structure), state)
        if filled != structure:
            self.state, self.varying, self.examples = _filled(self.state, state), set(), {}
            raise _Retrace
        replaced = [n for n, pair in enumerate(zip(given, new, strict=True)) if n not in moving]
        if replaced := [n for n in replaced if new[n] is not UNSET and not control._same(given[n], new[n])]:
            if not all(control._varies(new[n]) and (given[n] is UNSET or control._varies(given[n])) for n in replaced):
                raise control.error("it replaces something that is neither a tensor nor a number")
            self.varying.update(replaced)
            self.examples |= {n: new[n] for n in replaced if given[n] is UNSET}
            self.written.clear()
            raise _Retrace
        control._changes(self.before)
        changes = control._changes(expected)
        own = {cell: n for n in moving for cell in control._cells([given[n]])}
        first = tree_leaves(self.state)
        spoilt = {cell for cell, value in changes.items() if is_stale(value) and cell in self.before}
        for cell in control._cells([first[n] for each, n in own.items() if each in changes]):
            spoilt |= {cell, *cell.rivals}
        written = [cell for cell in changes if cell in self.before and cell not in spoilt | self.spoilt]
        is_random = control.tracer.key != self.key
        if not (spoilt <= self.spoilt and self.written.keys() >= set(written) and is_random == self.is_random):
            self.spoilt |= spoilt
            self.written = {cell: None for cell in (*self.written, *written) if cell not in self.spoilt}
            self.is_random = is_random
            raise _Retrace
        sources = [cell for n in moving for cell in control._cells([new[n]])]
        self.hands_round = any(own.get(cell, n) != n for n in moving for cell in control._cells([new[n]]))
        shared = self.hands_round or len(set(sources)) < len(sources) or not self.before.keys().isdisjoint(sources)
        shared |= any(each.cells[0] in cell.rivals for each in control.lists for cell in sources)
        seen_twice = not self.written.keys().isdisjoint([*sources, *control._cells([first[n] for n in moving])])
        if seen_twice or (shared and not changes.keys().isdisjoint(own)):
            raise control.error("it writes in place to a tensor that has two names in some rounds only")
        return new


def _filled(tree: Any, other: Any) -> Any:
    """The tree, with each unset part in the form of the other tree's."""
    if tree is UNSET:
        leaves, structure = tree_flatten(other)
        return tree_unflatten([x if x is None or isinstance(x, str) else UNSET for x in leaves], structure)
    if type(tree) in (list, tuple) and type(other) is type(tree) and len(tree) == len(other):
        return type(tree)(map(_filled, tree, other))
    return tree
