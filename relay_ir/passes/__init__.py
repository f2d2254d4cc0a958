"""Graph-to-graph passes. Those listed here suit every target; a target runs its own before it fuses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tcc.relay_ir.graph import Graph
from tcc.relay_ir.passes.fold_constants import fold_constants
from tcc.relay_ir.passes.fold_scales import fold_scales
from tcc.relay_ir.passes.recognize import recognize
from tcc.relay_ir.passes.simplify import simplify
from tcc.relay_ir.program import Program

# Dead code needs no pass: a graph is only what its outputs reach.
PASSES: list[Callable[[Graph], Graph]] = [
    simplify,
    fold_constants,
    simplify,
    recognize,
    simplify,
    fold_scales,
    fold_constants,
]


def optimize(program: Program) -> Program:
    graph = program.graph
    for run in PASSES:
        graph = run(graph)
    return replace(program, graph=graph)
