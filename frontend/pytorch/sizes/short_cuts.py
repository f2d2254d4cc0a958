"""Decides whether a program traced at larger sizes is right at a size of 1 too."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from tcc.frontend.pytorch import trees
from tcc.frontend.pytorch.sizes.conditions import holds
from tcc.frontend.pytorch.sources import Source
from tcc.frontend.pytorch.tensors import to_array
from tcc.frontend.pytorch.tracing.run import Trace, named_arguments
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.ops.measures import defined_by
from tcc.relay_ir.program import Condition, Program
from tcc.relay_ir.symbolic import Symbol, substitute

_SMALL = 3
Capture = Callable[[Source], Program]


def harmless_at_one(
    trace: Trace, program: Program, conditions: list[Condition], doubtful: list[Condition], capture: Capture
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
            (harmless if broken == excusable and _agrees(trace, program, sizes, capture) else harmful).update(
                excusable - harmless
            )
    return harmless


def _agrees(trace: Trace, program: Program, sizes: dict[Symbol, int], capture: Capture) -> bool:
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
