"""Captures a PyTorch model as a program: traces it until what a trace finds agrees with what it began by assuming."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tcc.frontend.aten.assumptions import Assumptions, collecting
from tcc.frontend.pytorch import trees
from tcc.frontend.pytorch.sizes.conditions import assume_valid, holds, is_frozen
from tcc.frontend.pytorch.sizes.declaration import Declaration
from tcc.frontend.pytorch.sources import Source
from tcc.frontend.pytorch.tensors import to_array
from tcc.frontend.pytorch.tracing.run import Trace, named_arguments
from tcc.relay_ir.errors import TccError, UnsupportedOpError
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.ops.measures import defined_by
from tcc.relay_ir.passes.demand import demand_conditions
from tcc.relay_ir.program import Condition, Program
from tcc.relay_ir.symbolic import Symbol, free, substitute

_SMALL = 3
_MOST_TRACES = 16


def capture(source: Source) -> Program:
    """Changes neither the model nor its example inputs."""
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
                program = trace.program()
            except TccError as error:
                static |= _blame_stand_ins(declaration, error)
                continue
            if trace.sizes.symbols or program.graph.measures:
                assume_valid(program.graph.with_outputs([*program.graph.outputs, *trace.tracer.views]).nodes)
        with collecting(asked):
            trace.sizes.assume_guards()
        conditions = list((asked | needed).values())
        frozen = {symbol for symbol in program.sizes if is_frozen(symbol, conditions)}
        if frozen - declaration.optional:
            raise _frozen_error(min(frozen - declaration.optional, key=str), conditions)
        if not frozen and not trace.unforeseen:
            break
        # Holding the tensors keeps their addresses from being reused.
        written |= {key: trace.outside.lifted[key].real for key in trace.unforeseen}
        static |= {symbol.name for symbol in frozen}
    else:
        raise TccError(
            "the model writes to a tensor from outside PyTorch's operators that is another one at each call.\n"
            "Clone that tensor before writing to it."
        )
    doubtful = [condition for key, condition in asked.items() if key not in needed]
    harmless = _harmless_at_one(trace, program, conditions, doubtful)
    kept = tuple(condition for condition in conditions if condition not in harmless)
    return demand_conditions(replace(program, signature=replace(program.signature, conditions=kept)))


def _blame_stand_ins(declaration: Declaration, error: TccError) -> set[str]:
    """The optional sizes that were traced at another value than the example's. With none, the error stands."""
    stand_ins = {symbol for symbol, size in declaration.examples.items() if size != symbol.typical}
    if stand_ins & declaration.optional:
        return {symbol.name for symbol in stand_ins & declaration.optional}
    if stand_ins and not isinstance(error, UnsupportedOpError):
        sizes = ", ".join(sorted(f"{symbol} = {symbol.typical}" for symbol in stand_ins))
        raise TccError(f"{error}\nIt was traced with {sizes}, as dynamic_shapes allows.") from error
    raise error


def _frozen_error(symbol: Symbol, conditions: list[Condition]) -> TccError:
    own = [condition for condition in conditions if free(condition.dim) == {symbol}]
    alone = [condition for condition in own if is_frozen(symbol, [condition])]
    reasons = " and ".join(condition.text for condition in alone[:1] or own)
    return TccError(
        f"dynamic_shapes declares {symbol} dynamic, but the model works only where {reasons}.\n"
        "Leave that axis out of dynamic_shapes, or remove what fixes it: a size written as a constant, "
        "a conversion with int() or len(), or a loop over the axis."
    )


def _harmless_at_one(
    trace: Trace, program: Program, conditions: list[Condition], doubtful: list[Condition]
) -> set[Condition]:
    """The conditions that only exclude a size of 1, where the model's other branch computes the same.

    Models and torch itself often ask whether a size is 1, to take a short cut. Tracing again at that size tells.
    """
    harmless: set[Condition] = set()
    harmful: set[Condition] = set()
    candidates = [symbol for symbol in program.sizes if symbol.lo <= 1]
    small = {symbol: max(min(symbol.typical, _SMALL), int(symbol.lo)) for symbol in program.sizes}
    if not all(holds(condition, small) for condition in conditions):
        small = {symbol: symbol.typical for symbol in program.sizes}
    for ones in dict.fromkeys([*((symbol,) for symbol in candidates), tuple(candidates)]):
        sizes = small | dict.fromkeys(ones, 1)
        broken = {condition for condition in conditions if not holds(condition, sizes)}
        twos = small | dict.fromkeys(ones, 2)
        excusable = {each for each in broken if each in doubtful and each.relation != "==" and holds(each, twos)}
        if excusable - harmless - harmful:
            (harmless if broken == excusable and _agrees(trace, program, sizes) else harmful).update(
                excusable - harmless
            )
    return harmless


def _agrees(trace: Trace, program: Program, sizes: dict[Symbol, int]) -> bool:
    """Whether the program gives what a trace at these fixed sizes gives, on the example cut to fit."""
    examples = {
        label: _resized(example, [substitute(size, sizes) for size in trace.declaration.shapes[label]])
        for label, example in trace.examples.items()
    }
    named = [
        (name, trees.rebuild(argument, name, lambda label, leaf: examples.get(label, leaf)))
        for name, argument in named_arguments(trace.source).items()
    ]
    count = len(trace.source.args)
    args, kwargs = tuple(argument for _, argument in named[:count]), dict(named[count:])
    try:
        other = capture(replace(trace.source, args=args, kwargs=kwargs, dynamic_shapes=None))
        ours, theirs = (_outcome(each, [*map(to_array, examples.values())], sizes) for each in (program, other))
    except TccError:
        return False
    return (program.signature.returns, len(ours)) == (other.signature.returns, len(theirs)) and all(
        (a.dtype, a.shape) == (b.dtype, b.shape) and np.allclose(a.astype(float), b.astype(float), 1e-4, 1e-5, True)
        for a, b in zip(ours, theirs, strict=True)
    )


def _resized(example: torch.Tensor, shape: list[int]) -> torch.Tensor:
    if not example.numel():
        return example.new_ones(shape)
    for axis, size in enumerate(shape):
        example = example.index_select(axis, torch.arange(size, device=example.device) % example.shape[axis])
    return example


def _outcome(program: Program, inputs: list[np.ndarray], sizes: dict[Symbol, int]) -> list[np.ndarray]:
    """Each result that is not a view of an input, then each update."""
    measures = program.graph.measures
    graph = program.graph.with_outputs([*measures, *program.graph.outputs])
    outputs = interpret(graph, [*inputs, *[np.zeros(1, np.int64)] * program.seeded, *program.state], sizes)
    sizes = sizes | {symbol: int(outputs.pop(0)) for symbol in defined_by(measures)}
    found = []
    for result in program.signature.results:
        shape, strides = ([substitute(size, sizes) for size in each] for each in (result.shape, result.strides))
        positions = np.asarray(substitute(result.offset, sizes) + np.tensordot(strides, np.indices(shape), 1), int)
        found.append(
            positions if result.of_input else outputs[result.source].ravel().view(result.dtype.numpy)[positions]
        )
    return found + outputs[len(outputs) - len(program.updates) :]
