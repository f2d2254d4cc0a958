"""Makes one entry of a model's phases. Its state holds what a later call reads, and if need be the phase."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tcc.frontend.aten.checks import check
from tcc.frontend.pytorch.effects.state.footprints import Footprint, footprint
from tcc.frontend.pytorch.effects.state.phases import Phases, Relearnt, Route
from tcc.frontend.pytorch.effects.state.sized_caches import is_cache_at_any_size
from tcc.frontend.pytorch.effects.state.states import Leaf
from tcc.frontend.pytorch.effects.state.widening import Phase, Slot, Spot
from tcc.frontend.pytorch.equivalence import same_function
from tcc.frontend.pytorch.hooks import global_hooks
from tcc.frontend.pytorch.tensors import to_array
from tcc.frontend.pytorch.tracing.control import ControlFlowError
from tcc.frontend.pytorch.tracing.run import Carried, Outcome, Trace
from tcc.frontend.pytorch.tracing.storage import Handle
from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Graph, Value, as_value, placeholder
from tcc.relay_ir.indexing import dense_strides
from tcc.relay_ir.ops.measures import needed_measures
from tcc.relay_ir.ops.views import reshape
from tcc.relay_ir.program import Entry
from tcc.relay_ir.symbolic import typical


def traced_entry(trace: Trace) -> tuple[Entry, Footprint] | None:
    """None if the trace found tensors of the model's own that it writes to, and so has to begin again."""
    source = trace.source
    if source.variables is not None and source.module is not None:
        # They stand for what the TorchScript objects hold.
        trace.watcher.heap.seen |= {id(layer._c): layer._c for layer in source.module.modules()}
    methods = [each or source for each in source.methods]
    roots = [root for each in methods for root in (each.variables, each.module, each.eager, each.function)]
    with trace.watcher.watching(*roots, *global_hooks()):
        phases = Phases(trace)
        while True:
            routes = phases.explore()
            try:
                return None if trace.unforeseen else (_Machine(phases, routes).entry(), footprint(routes))
            except Relearnt:
                pass


class _Machine:
    def __init__(self, phases: Phases, routes: dict[Phase, list[Route]]) -> None:
        self.phases, self.trace, self.routes = phases, phases.trace, routes
        self.all = [route for each in routes.values() for route in each]
        self.first, self.after = next(iter(routes)), {id(each): phases.widening.phase(each.state) for each in self.all}
        self.live: list[Slot] = []

    def entry(self) -> Entry:
        for method in self.phases.methods:
            if not _of(method, self.all):
                raise self.phases.failures[method, self.first]
        self._check_sized_caches()
        self._check_own_examples()
        self._find_live(with_questions=False)
        entries = {method: self._entry_of(_of(method, self.all)[0]) for method in self.phases.methods}
        later = [route for method in entries for route in _of(method, self.all)[1:]]
        is_uniform = all(_of(method, routes) for method in entries for routes in self.routes.values())
        is_uniform = is_uniform and all(same_function(entries[route.trace], self._entry_of(route)) for route in later)
        self.phases.check(self.routes, bool(self.live) or not is_uniform)
        if is_uniform:
            return entries[self.trace]
        self._find_live(with_questions=True)
        for method, routes in itertools.product(entries, self.routes.values()):
            self._check_guesses(_of(method, routes), 0)
        return self._switched()

    def _check_own_examples(self) -> None:
        watcher = self.phases.watcher
        for label, example in self.trace.examples.items():
            if (own := watcher.heap.holders.get(id(example))) and watcher.is_compared(own.name):
                raise TccError(
                    f"the example for '{label}' is the model's own '{own.name}', and the model asks with `is`.\n"
                    "Pass that choice as a Python argument."
                )

    def _check_sized_caches(self) -> None:
        sized = {spot for phase in self.routes for spot, leaf in phase.kept if leaf.is_sized}
        if sized and not is_cache_at_any_size(self.trace):
            self.phases.widening.varied |= sized
            raise Relearnt

    def _find_live(self, with_questions: bool) -> None:
        """The slots that a result may depend on."""
        slots = {value.node: slot for slot, value in self.phases.inputs.items()}
        while slots:
            roots = [value for route in self.all for value in route.recording.roots(self._unused)]
            roots += [self._new_value(slot, self.after[id(route)]) for route in self.all for slot in self.live]
            roots += [q.value for route in self.all for q in route.run.questions if q.value and with_questions]
            found = [slots[node] for node in Graph((), (*roots, *needed_measures(roots))).nodes if node in slots]
            if set(found) <= set(self.live):
                return
            self.live = list(dict.fromkeys([*self.live, *found]))

    @property
    def _unused(self) -> list[Value]:
        return [value for slot, value in self.phases.inputs.items() if slot not in self.live]

    def _new_value(self, slot: Slot, after: Phase) -> Value:
        if slot not in after.slots:
            return self.phases.inputs[slot]
        leaf = after.slots[slot]
        if leaf.value is None and leaf.sort is torch.Tensor:
            return self.trace.tracer.outside.constant(leaf.thing)
        return reshape(as_value(leaf.value or leaf.thing, slot.type.dtype), slot.type.shape)

    def _carried(self, slot: Slot, new: Value) -> Carried:
        return Carried(self.phases.inputs[slot], _first_value(slot, self.first.slots.get(slot)), new, slot)

    def _entry_of(self, route: Route, *more: Carried) -> Entry:
        carried = [self._carried(slot, self._new_value(slot, self.after[id(route)])) for slot in self.live]
        return route.trace.entry(route.recording, [*carried, *more], self._unused)

    def _check_guesses(self, routes: list[Route], depth: int) -> None:
        """A choice on an unknown value must make no difference."""
        if len(routes) > 1:
            yes, no = _split(routes, depth)
            self._check_guesses(yes, depth + 1)
            self._check_guesses(no, depth + 1)
            if yes and (origins := routes[0].run.questions[depth].origins):
                a, b = (_decided(side) for side in (yes, no))
                if len(a) != len(b) or not all(map(self._are_alike, a, b)):
                    self.phases.need(origins)

    def _are_alike(self, a: Route, b: Route) -> bool:
        def asked(route: Route) -> Entry:
            values = [question.value for question in route.run.questions if question.value]
            return self._entry_of(route, *(Carried(placeholder("asked", *x.type), np.zeros(()), x) for x in values))

        return self.after[id(a)] == self.after[id(b)] and same_function(asked(a), asked(b))

    def _switched(self) -> Entry:
        """Traces each route again, inside the branches that choose it."""
        trace, order = self.trace, list(self.routes)
        counter = placeholder("phase", INT64, (1,))
        trace.begin()
        stores = [self._tensor(value) for value in (*map(self.phases.inputs.__getitem__, self.live), counter)]
        outcomes: list[Outcome] = []
        counts = {each: {counter: reshape(as_value(n), (1,))} for n, each in enumerate(order) if len(order) > 1}

        def follow(phase: Phase, route: Route) -> list[Any]:
            answers = [question.answer for question in route.run.questions]
            outcome, again = self.phases.call(trace, phase, answers, self.live, counts)
            after, known = self.phases.widening.phase(again.state), self.after[id(route)]
            # A cache that this run has filled is a new object, and its phase was found with another.
            values = [self._new_value(slot, after if slot in known.slots else known) for slot in self.live]
            for store, value in zip(stores, [*values, reshape(as_value(order.index(known)), (1,))], strict=True):
                store.write(value)
            outcomes.append(outcome)
            return outcome.leaves

        def within(phase: Phase, routes: list[Route], depth: int = 0) -> Any:
            if len(routes) == 1:
                return follow(phase, routes[0])
            yes, no = (partial(within, phase, side, depth + 1) for side in _split(routes, depth))
            condition = routes[0].run.questions[depth].value
            return no() if condition is None else self._branch(condition, yes, no)

        def from_phase(phase: Phase, *rest: Phase) -> Any:
            here = partial(within, phase, _of(trace, self.routes[phase]))
            if not rest:
                return here()
            return self._branch(reshape(counter, ()).eq(order.index(phase)), here, partial(from_phase, *rest))

        with trace.tracer.checks.collecting():
            for number, phase in enumerate(order):
                if error := self.phases.failures.get((trace, phase)):
                    kind, cause = type(error.__cause__ or error), str(error.__cause__).partition("\n")[0]
                    message = f"this method fails in the model's present state ({cause}); call another one first"
                    check(~reshape(counter, ()).eq(number), message, kind)
        try:
            leaves = from_phase(*(phase for phase in order if _of(trace, self.routes[phase])))
            if len({outcome.form for outcome in outcomes}) > 1:
                raise ControlFlowError
        except ControlFlowError:
            raise self.phases.error(self._spots(), "its results then differ in shape, dtype or structure") from None
        carried = [self._carried(slot, store.read()) for slot, store in zip(self.live, stores, strict=False)]
        carried += [Carried(counter, np.zeros(1, np.int64), stores[-1].read(), ("phase", len(order)))] * (
            len(order) > 1
        )
        return trace.entry(trace.end(outcomes[0]._replace(leaves=leaves)), carried)

    def _branch(self, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return self.trace.control.branch(self._tensor(condition).tensor, then, otherwise)

    def _tensor(self, value: Value) -> Handle:
        tracer = self.trace.tracer
        dtype = getattr(torch, value.dtype.value)
        return tracer.store(tracer.fake(value.shape, dense_strides(value.shape), dtype, torch.device("cpu")), value)

    def _spots(self) -> set[Spot]:
        return {spot for phase in self.routes for spot in self.phases.suspects(phase)}


def _of(method: Trace, routes: Sequence[Route]) -> list[Route]:
    return [route for route in routes if route.trace is method]


def _split(routes: Sequence[Route], depth: int) -> list[list[Route]]:
    if any(len(route.run.questions) <= depth for route in routes):
        raise TccError("the model asks other questions each time that it is traced.\nRemove what is random in Python.")
    return [[route for route in routes if route.run.questions[depth].answer is answer] for answer in (True, False)]


def _decided(routes: list[Route]) -> list[Route]:
    """One route for each way to answer the questions on state, in order."""
    return [x for _, x in sorted({tuple(q.answer for q in x.run.questions if q.value): x for x in routes}.items())]


def _first_value(slot: Slot, leaf: Leaf | None) -> np.ndarray:
    if leaf is None:
        return np.zeros(tuple(map(typical, slot.type.shape)), slot.type.dtype.numpy)
    return to_array(leaf.thing) if leaf.sort is torch.Tensor else np.full(1, leaf.thing, slot.type.dtype.numpy)
