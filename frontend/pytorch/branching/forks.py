"""Answers Python's questions about data by running the statement that asks once for each answer, inside a branch.

The two runs meet again at the end of that statement, so the number of runs grows with the number of questions and not
with that of their combinations. Where they leave things that no branch can merge, such as tensors of different ranks,
they meet later: at the end of the block, then of the statement around it, and so on up to the end of the call.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_map

from tcc.frontend.pytorch.branching.rewriting import rewritten
from tcc.frontend.pytorch.branching.snapshots import Snapshot
from tcc.frontend.pytorch.effects import holders
from tcc.frontend.pytorch.effects.heap import ABSENT, Place
from tcc.frontend.pytorch.effects.ownership import is_model_frame
from tcc.frontend.pytorch.effects.watcher import Watcher
from tcc.frontend.pytorch.locations import model_frames
from tcc.frontend.pytorch.sources import Lessons
from tcc.frontend.pytorch.tracing.control import ACTIVE, ControlFlowError, Detour, Opaque
from tcc.frontend.pytorch.tracing.dispatch import Tracer
from tcc.frontend.pytorch.tracing.lists import GrowingList, Grows, appended
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Value, setting
from tcc.relay_ir.ops.regions import mark

FORKS: ContextVar[Forks | None] = ContextVar("forks", default=None)
_MOST_WAYS = 32


class Again(Detour):
    """Something has been learnt, and what has been traced of the statements that are running is of no use."""


class Unmerged(Detour):
    """The runs of a statement cannot meet at its end."""

    def __init__(self, error: TccError) -> None:
        self.error = error


class _Question(Detour):
    def __init__(self, condition: Value) -> None:
        self.condition = condition


@dataclass(frozen=True)
class Variables:
    """Those that some statements use."""

    cells: dict[str, CellType]
    live: Collection[str]
    """The ones that may be read afterwards."""
    private: Collection[str] = ()
    """The ones that hold the only reference to a list."""
    others: Sequence[Any] = ()
    """What else the statements can reach."""

    @property
    def dead(self) -> set[int]:
        return {id(cell) for name, cell in self.cells.items() if name not in self.live}


@dataclass
class _Run:
    answers: Sequence[bool]
    depth: int  # of the regions around it
    asked: int = 0
    decided: dict[Any, bool] = field(default_factory=dict)


class Forks:
    def __init__(self, tracer: Tracer, watcher: Watcher, lessons: Lessons, statements: ModuleType) -> None:
        """`statements` is what the rewritten functions call to run their statements."""
        self.tracer, self.watcher, self.lessons, self.statements = tracer, watcher, lessons, statements
        self._runs: list[_Run] = []
        self._ways = 0
        self._undo = ExitStack()

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the model. That costs nothing more until `learn_from` has met a question that it takes."""
        if not self.lessons.lines:
            return function(*args, **kwargs)
        with self._undo, setting(FORKS, self):
            self.tracer.checks.answer = self._answer
            self._undo.callback(setattr, self.tracer.checks, "answer", None)
            for each, code in self.lessons.functions.items():
                self._install(each, code)
            try:
                result = self.fork(lambda: function(*args, **kwargs), Variables({}, (), (), [args, kwargs]))
            except Unmerged as unmerged:
                raise unmerged.error from None
            except Again:
                raise ACTIVE.get().error("what leads up to it cannot be run again") from None
        if isinstance(self.watcher.run.failure, Detour):
            raise TccError(
                "the model asks about a size that is not known until the model runs, under a bare `except`.\n"
                "Name the errors that it is meant to catch."
            )
        return result

    def learn_from(self, error: BaseException | None) -> bool:
        """Whether a call that ended in this error may get further the next time."""
        if not isinstance(error, GuardOnDataDependentSymNode):
            return False
        may_fork = self.tracer.sizes.is_size(error.cond) or error.cond.free_symbols & self.tracer.flags
        inner, outer = (
            traceback.walk_tb(error.__traceback__),
            traceback.walk_stack(sys._getframe()) if self._runs else (),
        )
        return bool(may_fork or self.lessons.lines) and self._learn([*reversed(list(inner)), *outer])

    def _learn(self, frames: Iterable[tuple[FrameType, int]]) -> bool:
        """Has the functions on the way to a question rewritten, and the statements on that way watched."""
        lessons, count = self.lessons, len(self.lessons.lines)
        for frame, line in model_frames(frames):
            if (place := (frame.f_code.co_filename, line)) not in lessons.lines and is_model_frame(frame):
                lessons.lines.add(place)
                for each in list(self.watcher.heap.seen.values()):
                    is_running = type(each) is FunctionType and each.__code__ is frame.f_code
                    if is_running and (code := rewritten(frame.f_code, frame.f_globals, self.statements)):
                        lessons.functions[each] = code
                        if self._runs:
                            self._install(each, code)
        return len(lessons.lines) > count

    def _install(self, function: FunctionType, code: Any) -> None:
        self._undo.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = code

    def _answer(self, expr: Any) -> bool | None:
        for run in self._runs:
            for known, flips in ((expr, False), (sympy.Not(expr), True)):
                if known in run.decided:
                    return run.decided[known] != flips
        with self.watcher.paused():
            if self._learn(traceback.walk_stack(sys._getframe())):
                raise Again
        if (run := self._runs[-1]).depth != ACTIVE.get().depth:
            return None
        if run.asked == len(run.answers):
            raise _Question(self.tracer.sizes.truth(expr))
        run.decided[expr] = run.answers[run.asked]
        run.asked += 1
        return run.decided[expr]

    def fork(self, action: Callable[[], Any], variables: Variables) -> Any:
        """Its result, with the variables as it leaves them, whichever way its questions are answered."""
        ways, start = self._ways, mark()
        try:
            while True:
                self._ways, snapshot = 0, self.snapshot(variables)
                try:
                    return self._follow(action, variables, snapshot, ())
                except Grows as grows:
                    self.let_grow(grows, variables, snapshot, start)
                except Again:
                    # The answers of a statement around this one may by now belong to other questions.
                    if any(run.answers for run in self._runs) or not snapshot.can_restore:
                        raise
                    snapshot.restore()
        finally:
            self._ways = ways

    def snapshot(self, variables: Variables) -> Snapshot:
        return Snapshot(self.watcher, [*variables.cells.values(), *variables.others])

    def _follow(
        self, action: Callable[[], Any], variables: Variables, snapshot: Snapshot, answers: tuple[bool, ...]
    ) -> Any:
        control = ACTIVE.get()
        try:
            with self._attempt(_Run(answers, control.depth)):
                return action()
        except _Question as question:
            condition = question.condition
        self._ways += 1
        if self._ways > _MOST_WAYS:
            raise control.error(f"more than {_MOST_WAYS} ways lead from it to where its results can be merged")

        def side(answer: bool) -> Callable[[], Any]:
            def results() -> Any:
                snapshot.restore()
                result = self._follow(action, variables, snapshot, (*answers, answer))
                return self.left(snapshot, variables, result)

            return results

        def differing(a: Any, b: Any) -> tuple[Any, Any]:
            places = self.changed(snapshot, variables, a[1], b[1])
            return (a[0], {x: a[1][x] for x in places}), (b[0], {x: b[1][x] for x in places})

        try:
            if not snapshot.can_restore:
                raise control.error("what leads up to it cannot be run again")
            result, values = control.branch(condition, side(True), side(False), differing)
        except ControlFlowError as error:
            if self._ways > _MOST_WAYS:
                raise
            raise Unmerged(error) from None
        snapshot.restore()
        snapshot.put(unshared(values))
        return unshared(result)

    @contextmanager
    def _attempt(self, run: _Run) -> Iterator[None]:
        """What ends in a question leaves its checks, which guard the condition, but not its writes."""
        tracer, failure, missing = self.tracer, self.watcher.run.failure, dict(self.tracer.missing)
        self._runs.append(run)
        try:
            with ACTIVE.get().attempt(_Question):
                try:
                    yield
                except GuardOnDataDependentSymNode as error:
                    with self.watcher.paused():
                        if not self.learn_from(error):
                            raise
                    raise Again from None
        except Detour:
            self.watcher.run.failure, tracer.missing = failure, missing
            raise
        finally:
            self._runs.pop()

    def left(self, snapshot: Snapshot, variables: Variables, result: Any) -> tuple[Any, dict[Place, Any]]:
        """What a run inside a region has left behind."""
        if snapshot.has_outer_changes() or not snapshot.can_restore:
            raise ACTIVE.get().error("it changes an object that outlives the call")
        dead, made = variables.dead, set[int]()
        now = {place: x for place, x in snapshot.now().items() if place[0] not in dead}
        for name in variables.cells.keys() & variables.private:
            place = id(variables.cells[name]), holders.CONTENT
            if type(items := snapshot.own[place[0]][1].get(place[1])) is list:
                before = list(snapshot.own[id(items)][1].values())
                like = new if type(new := now.get(place)) is GrowingList else appended(before, items)
                if like is not None and name in variables.live:
                    raise Grows(items, like)

        def is_old(x: Any) -> bool:
            return id(x) in snapshot.own or (type(x) in (list, dict) and id(x) in self.watcher.heap.holders)

        def is_whole(x: Any) -> bool:
            if isinstance(x, list | dict) and type(x) is not GrowingList and not is_old(x):
                if id(x) in made:
                    raise ACTIVE.get().error("it gives a new list or dict two names")
                made.add(id(x))
            return is_old(x)

        return tree_map(lambda x: Opaque(x) if is_old(x) else x, (result, now), is_leaf=is_whole)

    def changed(self, snapshot: Snapshot, variables: Variables, *runs: dict[Place, Any]) -> list[Place]:
        """The places at which some run has left something new that may be read."""
        before, dead, places = snapshot.before(), variables.dead, []
        for place in dict.fromkeys([*before, *(each for run in runs for each in run)]):
            values = [run.get(place, ABSENT) for run in runs]
            if place[0] not in dead and not all(_is_same(x, before.get(place, ABSENT)) for x in values):
                if any(x is ABSENT for x in values):
                    raise ACTIVE.get().error("it sets a variable, or changes a list or a dict, in only some cases")
                places.append(place)
        return places

    def let_grow(self, grows: Grows, variables: Variables, snapshot: Snapshot, start: Value) -> None:
        snapshot.restore()
        cells = [cell for cell in variables.cells.values() if holders.read(cell).get(holders.CONTENT) is grows.items]
        if not cells:
            raise grows
        cells[0].cell_contents = GrowingList(grows.items, grows.like, start)


def unshared(tree: Any) -> Any:
    return tree_map(lambda x: x.thing if type(x) is Opaque else x, tree)


def _is_same(new: Any, old: Any) -> bool:
    if type(new) is tuple and type(old) is tuple:
        return len(new) == len(old) and all(map(_is_same, new, old))
    return holders.is_same(new.thing if type(new) is Opaque else new, old)
