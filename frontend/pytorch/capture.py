"""Captures a PyTorch model as an entry: traces it until what a trace finds agrees with what it began by assuming."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from tcc.frontend.assumptions import Assumptions, collecting
from tcc.frontend.pytorch.copies import borrowed, copy_inputs
from tcc.frontend.pytorch.effects.probes import with_demands
from tcc.frontend.pytorch.effects.state.machine import traced_entry
from tcc.frontend.pytorch.exits import place_exits
from tcc.frontend.pytorch.sizes.conditions import assume_valid, is_frozen
from tcc.frontend.pytorch.sizes.declaration import Declaration
from tcc.frontend.pytorch.sizes.short_cuts import Settled, widened
from tcc.frontend.pytorch.sources import Source
from tcc.frontend.pytorch.tracing.run import Stopped, Trace, named_arguments, place_of
from tcc.relay_ir.errors import TccError, UnsupportedOpError
from tcc.relay_ir.ops.measures import needed_measures
from tcc.relay_ir.passes.demand import demand_conditions
from tcc.relay_ir.program import Condition, Entry, State
from tcc.relay_ir.symbolic import Symbol, free

_MOST_TRACES = 16


@contextmanager
def _blaming() -> Iterator[None]:
    """Says whether an error in the model's code is its own, by running a copy in PyTorch."""
    try:
        yield
    except Stopped as stopped:
        args, kwargs = copy_inputs((stopped.source.args, stopped.source.kwargs))
        with ExitStack() as stack:
            try:
                model = stack.enter_context(borrowed(stopped.source.eager))
            except Exception:
                raise stopped from stopped.__cause__
            try:
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    model(*args, **kwargs)
            except Exception as error:
                raise TccError(
                    f"the model fails on its example inputs{place_of(error)}: {type(error).__name__}: {error}\n"
                    "It does so in PyTorch too. Give it inputs that it takes."
                ) from error
        raise TccError(f"the model runs in PyTorch, but {stopped}") from stopped.__cause__


@_blaming()
def capture(source: Source) -> Entry:
    """Changes neither the model nor its example inputs."""
    try:
        return _finish(_settle(source))
    except TccError:
        if not source.is_exported and source.variables is None:
            with suppress(TccError):
                return _finish(_settle(replace(source, as_export=True)))
        raise


def capture_internal(source: Source) -> Entry:
    """For an entry that tcc itself calls, and only ever with distinct, contiguous tensors."""
    return _finish(_settle(replace(source, is_internal=True)))


@_blaming()
def capture_methods(sources: Mapping[str, Source]) -> list[Entry]:
    """Entries that share their state. If any method changes something, each is traced among all the others."""
    with suppress(TccError):
        alone = [_settle(source) for source in sources.values()]
        if not any(each.footprint or each.entry.state for each in alone):
            return [replace(_finish(each), name=name) for name, each in zip(sources, alone, strict=True)]
    together = [
        _settle(replace(source, methods=tuple(None if each is source else each for each in sources.values())))
        for source in sources.values()
    ]
    entries = [replace(_finish(each), name=name) for name, each in zip(sources, together, strict=True)]
    states = [{role.key: role for role in entry.input_roles if isinstance(role, State)} for entry in entries]
    is_kept_in_python = any(each.keys() - settled.state for each, settled in zip(states, together, strict=True))
    if any(each.keys() != states[0].keys() for each in states) or (
        is_kept_in_python and any(each.footprint != together[0].footprint for each in together)
    ):
        raise TccError(
            "one method leaves for another something that follows its dynamic sizes.\n"
            "Keep that in a buffer of fixed shape, or leave those axes out of dynamic_shapes."
        )
    return [
        replace(entry, input_roles=tuple(states[0][x.key] if isinstance(x, State) else x for x in entry.input_roles))
        for entry in entries
    ]


def _finish(settled: Settled) -> Entry:
    settled = settled if settled.trace.source.is_internal else with_demands(settled, _settle)
    return place_exits(demand_conditions(widened(settled, _settle)))


def _settle(source: Source) -> Settled:
    written: dict[Any, Any] = {}
    static: frozenset[str] = frozenset()
    for _ in range(_MOST_TRACES):
        declaration = Declaration(static)
        declaration.read(named_arguments(source), source.dynamic_shapes)
        needed: Assumptions = {}
        asked: Assumptions = {}
        with collecting(needed):
            trace = Trace(source, declaration, written)
            try:
                traced = traced_entry(trace)
            except TccError as error:
                static |= _blame_stand_ins(declaration, error)
                continue
            if traced is None:
                # Holding the tensors keeps their addresses from being reused.
                written |= {key: trace.outside.lifted[key].real for key in trace.unforeseen}
                continue
            entry, footprint = traced
            if trace.sizes.symbols or entry.graph.measures:
                assume_valid(entry.graph.with_outputs([*entry.graph.outputs, *trace.tracer.views]).nodes)
        with collecting(asked):
            if more := trace.sizes.assume_guards():
                entry = replace(
                    entry, graph=replace(entry.graph, measures=needed_measures([*entry.graph.measures, *more]))
                )
        conditions = list((asked | needed).values())
        frozen = {symbol for symbol in entry.sizes if is_frozen(symbol, conditions)}
        if frozen - declaration.optional:
            raise _frozen_error(min(frozen - declaration.optional, key=str), conditions, source.is_exported)
        if not frozen:
            break
        static |= {symbol.name for symbol in frozen}
    else:
        raise TccError(
            "the model writes to a tensor from outside PyTorch's operators that is another one at each call.\n"
            "Clone that tensor before writing to it."
        )
    signature = replace(entry.signature, conditions=tuple(conditions))
    return Settled(trace, replace(entry, signature=signature), tuple(needed.values()), footprint)


def _blame_stand_ins(declaration: Declaration, error: TccError) -> set[str]:
    """The optional sizes that were traced at another value than the example's. With none, the error stands."""
    stand_ins = {symbol for symbol, size in declaration.examples.items() if size != symbol.typical}
    if stand_ins & declaration.optional:
        return {symbol.name for symbol in stand_ins & declaration.optional}
    if stand_ins and not isinstance(error, UnsupportedOpError):
        sizes = ", ".join(sorted(f"{symbol} = {symbol.typical}" for symbol in stand_ins))
        raise TccError(f"{error}\nIt was traced with {sizes}, as dynamic_shapes allows.") from error
    raise error


class FrozenSizeError(TccError):
    """A size was declared dynamic, but the model works at one value alone."""


def _frozen_error(symbol: Symbol, conditions: list[Condition], is_exported: bool) -> TccError:
    own = [condition for condition in conditions if free(condition.dim) == {symbol}]
    alone = [condition for condition in own if is_frozen(symbol, [condition])]
    reasons = " and ".join(condition.text for condition in alone[:1] or own)
    remedy = (
        "export the model again with that axis in its dynamic_shapes: this graph holds for one size alone"
        if is_exported
        else "remove what fixes it: a size written as a constant, a conversion with int() or len(), "
        "or a loop over the axis"
    )
    return FrozenSizeError(
        f"dynamic_shapes declares {symbol} dynamic, but the model works only where {reasons}.\n"
        f"Leave that axis out of dynamic_shapes, or {remedy}."
    )
