"""The compiler's passes one at a time, for the tools that look between them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tcc.codegen.target import Target
from tcc.relay_ir.graph import Graph
from tcc.relay_ir.passes import PASSES, Pass

IMPORT = "import"


class Stage(NamedTuple):
    name: str
    """The pass that made the graph, as in "simplify", or "simplify.2" for its second run."""
    graph: Graph


def stages(graph: Graph, target: Target, lowering: Sequence[Pass] = ()) -> Iterator[Stage]:
    """From the graph as it was imported to the one that is divided into kernels. Each is made when it is asked for."""
    yield Stage(IMPORT, graph)
    runs = Counter[str]()
    for run in (*PASSES, *lowering, *target.passes()):
        name = getattr(run, "func", run).__name__
        runs[name] += 1
        graph = run(graph)
        yield Stage(name if runs[name] == 1 else f"{name}.{runs[name]}", graph)
