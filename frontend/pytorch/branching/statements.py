"""Runs the statements of a rewritten function. On a thread that is not being traced, they run as Python's own do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tcc.frontend.pytorch.branching.builtins import counted, numeric
from tcc.frontend.pytorch.branching.forks import FORKS, Again, Forks, Unmerged, Variables, unshared
from tcc.frontend.pytorch.effects.heap import Place
from tcc.frontend.pytorch.tracing.control import ACTIVE, Detour
from tcc.frontend.pytorch.tracing.lists import Grows
from tcc.relay_ir.ops.regions import mark

__all__ = ["Block", "Statement", "call", "collect", "for_", "numeric", "run", "while_"]
End = tuple[str, Any] | None
"""How statements ended, if by "return", "break" or "continue", and the value."""


class Statement(NamedTuple):
    action: Callable[[], End]
    span: tuple[int, int, int]
    """Its first and last line, and its column."""
    live: tuple[str, ...]


class Block(NamedTuple):
    statements: Sequence[Statement]
    live: tuple[str, ...]
    private: tuple[str, ...]

    def variables(self, *more: Any) -> Variables:
        return _variables([*(each.action for each in self.statements), *more], self.live, self.private)


def _variables(actions: Sequence[Any], live: Sequence[str], private: Sequence[str] = ()) -> Variables:
    pairs = (zip(each.__code__.co_freevars, each.__closure__ or (), strict=True) for each in actions)
    return Variables({name: cell for each in pairs for name, cell in each}, live, private)


def call(block: Block) -> Any:
    return run(block, lambda end: end and end[1])


def run(block: Block, finish: Callable[[End], Any] = lambda end: end, is_watched: bool = False) -> Any:
    """`finish` makes the result, of which runs that ended in different ways can be merged more often than their ends.

    With `is_watched`, the questions that the first statement cannot merge are already being seen to.
    """
    forks = FORKS.get()
    for number, statement in enumerate(block.statements):
        file, (first, last, _) = statement.action.__code__.co_filename, statement.span
        if forks and any((file, line) in forks.lessons.lines for line in range(first, last + 1)):
            failures = forks.lessons.failures[key := (file, statement.span)]
            if failures == 1 and not (is_watched and number == 0):
                rest = block._replace(statements=block.statements[number:])
                return _forked(forks, key, functools.partial(run, rest, finish, True), rest.variables())
            variables = _variables([statement.action], statement.live, block.private)
            end = statement.action() if failures else _forked(forks, key, statement.action, variables)
        else:
            end = statement.action()
        if end:
            return finish(end)
    return finish(None)


def _forked(forks: Forks, key: Any, action: Callable[[], Any], variables: Variables) -> Any:
    try:
        return forks.fork(action, variables)
    except Unmerged:
        forks.lessons.failures[key] += 1
        raise Again from None


def _round(block: Block) -> End:
    return run(block, lambda end: None if end and end[0] == "continue" else end)


def for_(source: Any, assign: Callable[[Any], None], block: Block) -> End:
    if (forks := FORKS.get()) and (items := counted(source)):

        def advance(step: Any) -> Any:
            assign(items.at(step))
            return _goes_on(block, lambda: step + 1 < items.length)

        _repeat(forks, items.length > 0, advance, block.variables(assign), items.length)
        return None
    for item in source:
        assign(item)
        if end := _round(block):
            return end
    return None


def while_(test: Callable[[], Any], block: Block) -> End:
    forks = FORKS.get()

    def holds() -> Any:
        if not forks:
            return bool(test())
        return forks.fork(lambda: _truth(test()), _variables([test], test.__code__.co_freevars))

    while going := (condition := holds()) is True:
        if end := _round(block):
            return end
    if forks and condition is not going:
        _repeat(forks, condition, lambda _: _goes_on(block, holds), block.variables(test), None)
    return None


def _truth(x: Any) -> Any:
    control = ACTIVE.get()
    number = numeric(float)(x) if hasattr(x, "__torch_function__") else x
    return control.truth(number) if control.sizes.depends_on_data(number) else bool(number)


def collect(source: Any, items_for: Callable[[Any], list[Any]]) -> list[Any]:
    """A list comprehension."""
    found: list[Any] = []
    if not ((forks := FORKS.get()) and (items := counted(source))):
        for item in source:
            found += items_for(item)
        return found

    def advance(step: Any) -> Any:
        def add() -> None:
            found.extend(items_for(items.at(step)))

        forks.fork(add, variables)
        return step + 1 < items.length

    cells = {"found": _variables([lambda: found], ()).cells["found"]}
    variables = Variables(cells, ("found",), ("found",), [items_for])
    _repeat(forks, items.length > 0, advance, variables, items.length)
    return found


class _Changes(Detour):
    """A round changes more than its loop carries."""


def _goes_on(block: Block, otherwise: Callable[[], Any]) -> Any:
    def finish(end: End) -> bool:
        if end and end[0] == "return":
            raise ACTIVE.get().error("it returns from inside the loop, where `break` would do")
        return not end or end[0] == "continue"

    stays = run(block, finish)
    return otherwise() if stays is True else _Early(False if stays is False else stays & otherwise())


class _Early(NamedTuple):
    """Whether to go on, after a round that may have met `break`."""

    condition: Any


def _repeat(forks: Forks, condition: Any, advance: Callable[[Any], Any], variables: Variables, rounds: Any) -> None:
    """A loop in generated code. It is traced again for as long as it turns out to change more than was thought."""
    control, start, carried, failure = ACTIVE.get(), mark(), list[Place](), forks.watcher.run.failure

    def once(state: Any) -> tuple[Any, Any]:
        nonlocal rounds
        step, values = state
        snapshot.restore()
        snapshot.put(dict(zip(carried, unshared(values), strict=True)))
        again = advance(step)
        left = forks.left(snapshot, variables, None)[1]
        new = [place for place in forks.changed(snapshot, variables, left) if place not in carried]
        if new or (type(again) is _Early and rounds is not None):
            carried.extend(new)
            rounds = None if type(again) is _Early else rounds
            raise _Changes
        return again.condition if type(again) is _Early else again, (step + 1, [left[place] for place in carried])

    while True:
        snapshot = forks.snapshot(variables)
        before = forks.left(snapshot, variables, None)[1]
        if not before.keys() >= {*carried}:
            raise control.error("it sets a variable, or adds to a list or a dict, that is read afterwards")
        try:
            _, values = control.loop(condition, (0, [before[place] for place in carried]), once, rounds)
            break
        except _Changes:
            snapshot.restore()
        except Grows as grows:
            forks.let_grow(grows, variables, snapshot, start)
        forks.watcher.run.failure = failure
    snapshot.restore()
    snapshot.put(dict(zip(carried, unshared(values), strict=True)))
