"""Traces a model from each phase that its Python state can reach, until no new one turns up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from tcc.frontend.pytorch.effects import holders
from tcc.frontend.pytorch.effects.state.states import Freezer, Leaf, State
from tcc.frontend.pytorch.effects.state.widening import Forgotten, Phase, Slot, Spot, Widening
from tcc.frontend.pytorch.effects.unknown import Unknown
from tcc.frontend.pytorch.effects.watcher import Run, text_error
from tcc.frontend.pytorch.sizes.symbols import SYMBOLIC
from tcc.frontend.pytorch.tracing.run import Outcome, Recording, Trace
from tcc.frontend.pytorch.tracing.storage import Cell, is_dense
from tcc.relay_ir.errors import TccError, UnsupportedOpError
from tcc.relay_ir.graph import Value, as_value, placeholder
from tcc.relay_ir.indexing import dense_strides
from tcc.relay_ir.ops.views import reshape

MOST_ROUTES = 32
_MOST_COMBINED = 4
_MOST_RUNS = 3 * MOST_ROUTES
KEEP_IN_A_BUFFER = "Keep state in a buffer of fixed shape and dtype, or pass it in and return it."


class Relearnt(Exception):
    """Something has been learnt that changes the phases."""


@dataclass
class Route:
    """One way through a call: from a phase, by some answers to the model's questions, to the state that it leaves."""

    trace: Trace
    run: Run
    state: State
    recording: Recording = field(init=False)
    overwritten: set[Spot] = field(default_factory=set)
    """Where it found the tensors that it writes to in place."""
    lenders: dict[Cell, Spot | None] = field(default_factory=dict)
    """The storage that it was given: a spot's, or with None the caller's or the model's own."""
    shared: set[Cell] = field(default_factory=set)
    """The storage of which it leaves several views."""


class Phases:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.tracer, self.watcher = trace, trace.tracer, trace.watcher
        self.methods = [trace if source is None else trace.sibling(source) for source in trace.source.methods]
        self.failures: dict[tuple[Trace, Phase], TccError] = {}
        """A method may fail until another has been called."""
        self.widening = Widening(self.watcher.heap, Freezer(self.watcher.heap, self.tracer, set()).node)
        self.inputs: dict[Slot, Value] = {}
        self._layouts: dict[Slot, torch.Tensor] = {}
        self._routes: dict[Phase, list[Route]] = {}
        self._runs = 0

    def explore(self) -> dict[Phase, list[Route]]:
        """The first call's phase comes first. It stops early once the trace has to begin again."""
        while True:
            try:
                return self._explore()
            except Relearnt:
                pass

    def _explore(self) -> dict[Phase, list[Route]]:
        found: dict[Phase, list[Route]] = {}
        waiting = [self.widening.phase({})]
        while waiting and not self.trace.unforeseen:
            if (phase := waiting.pop(0)) in found:
                continue
            count = len(self.methods)
            if sum(map(_count, found.values())) >= MOST_ROUTES * count or self._runs > _MOST_RUNS * count:
                raise self.error(self.suspects(phase), "it takes too many values, and the results may depend on them")
            if phase not in self._routes:
                self._routes[phase] = [route for each in self.methods for route in self._trace_routes(each, phase)]
                raise Relearnt
            found[phase] = self._routes[phase]
            waiting += [self.widening.phase(route.state) for route in found[phase]]
        return found

    def _trace_routes(self, trace: Trace, phase: Phase) -> list[Route]:
        routes, waiting = list[Route](), [list[bool]()]
        while waiting:
            if _count(routes) == MOST_ROUTES:
                self._blame(phase, routes[-1].run, TccError("it makes too many choices on it"))
            answers = waiting.pop()
            if not (route := self._trace_route(trace, phase, answers)):
                return []
            routes.append(route)
            given = [question.answer for question in route.run.questions]
            worth = [n for n in range(len(answers), len(given)) if _is_worth_trying(route.run, n, routes[0].run)]
            waiting += [[*given[:n], True] for n in worth]
        self._runs += _count(routes)
        for route in routes:
            self.widening.observe(route.state)
        for number in {number for route in routes for number in route.state}:
            is_generator = holders.is_a(self.watcher.heap.holders[number].thing, holders.GENERATORS)
            if is_generator and Spot((number,), object) in self.widening.needed:
                raise unknowable_error("draws a random number in Python")
        return routes

    def _trace_route(self, trace: Trace, phase: Phase, answers: Sequence[bool]) -> Route | None:
        try:
            trace.begin()
            outcome, route = self.call(trace, phase, answers)
            route.recording = trace.end(outcome)
        except TccError as error:
            self._runs += 1
            if trace.forks.learn_from(error.__cause__):
                raise Relearnt from None
            if len(self.methods) > 1 and _fails_whatever_the_data(self.watcher.run, error):
                self.failures[trace, phase] = error
                return None
            self._blame(phase, self.watcher.run, error)
            raise
        return route

    def call(
        self,
        trace: Trace,
        phase: Phase,
        answers: Sequence[bool],
        slots: Sequence[Slot] | None = None,
        counts: dict[Phase, dict[Value, Value]] | None = None,
    ) -> tuple[Outcome, Route]:
        """Runs the model once. A call that fails half way leaves in `slots`, by default all, what they hold by then.

        If it has by then reached one of the phases in `counts`, it also leaves the state that stands for that phase.
        """
        run = self.watcher.run = Run(answers)
        given = {leaf.cell: spot for spot, leaf in phase.kept if leaf.cell}

        def make(pattern: Slot | Forgotten) -> Any:
            if isinstance(pattern, Forgotten):
                return Unknown(self.watcher, pattern.origins, pattern.kind)
            made = self._stand_for(pattern, phase.slots[pattern], run)
            if pattern.spot.sort is torch.Tensor:
                given[self.tracer.handle(made).cell] = pattern.spot
            return made

        try:
            phase.install(self.watcher.heap, make)
        except (RuntimeError, TypeError) as error:  # TorchScript's objects take only plain values
            run.touched |= self.suspects(phase)
            raise TccError("TorchScript keeps it, inside a plain module; script all of the model or none") from error
        before = {cell: cell.value for cell in given}
        reached, numbers, seen = phase, dict[Any, Value](), list[Any]()

        def kept() -> dict[Value, Value]:
            nonlocal reached, seen
            if counts:
                now = [self.watcher.heap.holders[number].read().get(key) for number, key in self.widening.places]
                if [*map(id, now)] != [*map(id, seen)]:
                    found = self.widening.phase(Freezer(self.watcher.heap, self.tracer, set(run.numbers)).state())
                    reached, seen = found if found in counts else reached, now
            held = self._held([x for x in reached.slots if slots is None or x in slots], numbers)
            return held | (counts[reached] if counts else {})

        self.tracer.checks.kept = kept
        try:
            outcome = trace.call()
        finally:
            self.tracer.checks.kept = dict
        freezer = Freezer(self.watcher.heap, self.tracer, set(run.numbers))
        route = Route(trace, run, freezer.state())
        route.overwritten = {spot for cell, spot in given.items() if cell.value != before[cell]}
        route.lenders = dict.fromkeys(trace.outer_cells) | given
        route.shared = {cell for cell, n in Counter(x.cell for x in freezer.leaves if x.cell).items() if n > 1}
        return outcome, route

    def _held(self, slots: Sequence[Slot], numbers: dict[Any, Value]) -> dict[Value, Value]:
        held, entries = {}, cache(lambda number: self.watcher.heap.holders[number].read())
        for slot in slots:
            number, first, *rest = slot.spot.path
            thing: Any = entries(number).get(first)
            for key in rest:
                thing = holders.entries(thing).get(key)
            handle, kind = self.tracer.handles.get(id(thing)), type(thing)
            if handle and handle.value.type == slot.type:
                held[self.inputs[slot]] = handle.read()
            elif (thing.node.pytype if kind in SYMBOLIC else kind) is slot.spot.sort is not torch.Tensor:
                if (mark := thing.node.expr if kind in SYMBOLIC else repr(thing)) not in numbers:
                    value = self.tracer.sizes.value(thing) if kind in SYMBOLIC else as_value(thing, slot.type.dtype)
                    numbers[mark] = reshape(value, (1,))
                held[self.inputs[slot]] = numbers[mark]
        return held

    def _stand_for(self, slot: Slot, leaf: Leaf, run: Run) -> Any:
        if slot not in self.inputs:
            self.inputs[slot], self._layouts[slot] = placeholder(f"kept{len(self.inputs)}", *slot.type), leaf.thing
        value, like = self.inputs[slot], self._layouts[slot]
        if slot.spot.sort is torch.Tensor:
            strides = self.tracer.sizes.shape(like.stride())
            if not all(isinstance(each, int) for each in strides) or not is_dense(value.shape, strides):
                strides = dense_strides(value.shape)
            return self.tracer.store(self.tracer.fake(value.shape, strides, like.dtype, like.device), value).tensor
        number = self.tracer.sizes.datum(reshape(value, ()))
        run.numbers.update(dict.fromkeys(number.node.expr.free_symbols, slot.spot))
        return run.ask(value=self.tracer.sizes.value(number)) if slot.spot.sort is bool else number

    def _blame(self, phase: Phase, run: Run, error: TccError) -> None:
        """Takes back the widening that may have caused an error. It returns only if the state has no part in it."""
        self.tracer.missing = {}
        if run.needed or run.touched & {each for question in run.questions for each in question.origins}:
            self.need(run.needed or run.touched)
        if isinstance(error, UnsupportedOpError) and not run.numbers:
            return
        symbols: set[Any] = getattr(getattr(error.__cause__, "cond", None), "free_symbols", set()) & run.numbers.keys()
        numbers = {run.numbers[symbol] for symbol in symbols or run.numbers} - self.widening.fixed
        if run.touched and not symbols and ("Unknown" in str(error) or phase.changes):
            self.need(run.touched)
        if numbers:
            self.widening.fixed |= numbers
            raise Relearnt
        if phase.changes and not isinstance(error, UnsupportedOpError):
            raise self.error(self.suspects(phase), f"then {str(error).splitlines()[0].rstrip('.')}") from error

    def need(self, origins: Iterable[Any]) -> None:
        """Notes that the model cannot do without some unknown values."""
        if deeds := sorted(each for each in origins if isinstance(each, str)):
            raise unknowable_error(deeds[0])
        if set(origins) <= self.widening.needed:
            raise self.error(origins, "its shape is dynamic, or it is neither a tensor nor a small number")
        self.widening.needed.update(origins)
        raise Relearnt

    def check(self, routes: dict[Phase, list[Route]], is_stateful: bool) -> None:
        """Refuses what shows only once all routes are known."""
        borrowed: set[Spot] = set()
        heirs: dict[Spot, set[Spot]] = defaultdict(set)
        everything = [route for each in routes.values() for route in each]
        for route in everything:
            read = [fiction for name, fiction in route.run.stored.items() if name in self.watcher.loaded]
            for fiction in filter(None, [route.run.appended, *read]):
                if not fiction.origins:
                    raise text_error(fiction.where)
                self.need(fiction.origins)
            if is_stateful and route.run.bypassed:
                raise TccError(
                    f"the model keeps state, and calls the cached function {route.run.bypassed} with a value that is "
                    "not known until it runs, so the cache may hold an answer from another state.\nRemove that cache."
                )
            after = self.widening.phase(route.state)
            for spot, leaf in (*after.kept, *((slot.spot, leaf) for slot, leaf in after.slots.items())):
                lender = route.lenders.get(leaf.cell, spot) if leaf.cell else spot
                if lender is None or leaf.cell in route.shared:
                    borrowed.add(spot)
                    if lender is None and self.watcher.is_compared(self.widening.name([spot])):
                        raise self.error([spot], "it asks with `is` whether that is the caller's tensor")
                else:
                    heirs[lender].add(spot)
        while new := {heir for spot in borrowed for heir in heirs[spot]} - borrowed:
            borrowed |= new
        if is_stateful and (spoilt := borrowed & {spot for route in everything for spot in route.overwritten}):
            raise self.error(spoilt, "it writes in place to a tensor that shares memory", "Keep a clone() there.")

    def error(self, spots: Iterable[Spot], reason: str, remedy: str = KEEP_IN_A_BUFFER) -> TccError:
        return TccError(
            f"the model changes '{self.widening.name(spots)}' from call to call in a way that cannot be compiled: "
            f"{reason}.\n{remedy}"
        )

    def suspects(self, phase: Phase) -> set[Spot]:
        """Those most likely to be at fault."""
        changed = {Spot((number, key), object) for number, _, entries in phase.changes for key, _ in entries}
        whole = {Spot((number,), object) for number, order, _ in phase.changes if self.widening.is_restless(number)}
        suspects = self.widening.fixed or self.widening.needed or whole or changed
        return set(suspects) or {Spot((number,), object) for number, _, _ in phase.changes}


def _fails_whatever_the_data(run: Run, error: TccError) -> bool:
    is_plain = isinstance(error.__cause__, AttributeError | TypeError | AssertionError | ValueError | LookupError)
    is_plain |= type(error.__cause__) is RuntimeError
    return is_plain and not (run.touched or run.questions or (run.numbers and run.failure))


def _count(routes: Sequence[Route]) -> int:
    """Those that differ from the first only in one guess are as many as the model's layers, and leave no code."""
    return sum(sum(q.answer for q in route.run.questions if q.origins) != 1 for route in routes)


def _is_worth_trying(run: Run, number: int, first: Run) -> bool:
    """Many guesses, such as one in each layer on whether to log, are tried one at a time and not in combination."""
    question, guesses = run.questions[number], [each for each in first.questions if each.origins]
    is_combination = question.origins and any(each.origins and each.answer for each in run.questions)
    return not is_combination or len(guesses) <= _MOST_COMBINED or all(question.line != x.line for x in guesses)


def unknowable_error(deed: str) -> TccError:
    return TccError(
        f"the model {deed}, and its results may depend on that.\n"
        "Pass the value as a tensor input, or for a random number use torch.rand or its kin."
    )
