"""Graph-to-graph passes. Those listed here suit every target; a target runs its own before it fuses."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from tcc.relay_ir.graph import Graph
from tcc.relay_ir.passes.fold_constants import fold_constants
from tcc.relay_ir.passes.fold_scales import fold_scales
from tcc.relay_ir.passes.recognize import recognize
from tcc.relay_ir.passes.recover_groups import recover_groups
from tcc.relay_ir.passes.recover_integers import recover_integers
from tcc.relay_ir.passes.simplify import simplify
from tcc.relay_ir.program import Entry

Pass = Callable[[Graph], Graph]

# Dead code needs no pass: a graph is only what its outputs reach.
PASSES: list[Pass] = [
    simplify,
    recover_integers,
    recover_groups,
    fold_constants,
    simplify,
    recognize,
    simplify,
    fold_scales,
    fold_constants,
]


def optimize(entry: Entry, passes: Iterable[Pass] = PASSES) -> Entry:
    graph = entry.graph
    for run in passes:
        graph = run(graph)
    return replace(entry, graph=graph)
