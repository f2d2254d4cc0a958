"""Tests a cache whose shape follows the dynamic sizes, such as a table of positions that is rebuilt when too short.

One trace shows only a call that follows another of the same sizes. Here calls follow ones of other sizes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tcc.frontend.pytorch.effects.watcher import Run
from tcc.frontend.pytorch.equivalence import same_function
from tcc.frontend.pytorch.tracing.run import Trace
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Constant, Graph, Input, Node, Value, constant
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.ops.measures import symbols_of
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.program import Entry
from tcc.relay_ir.symbolic import Symbol

_LARGE = 2048  # a mask of this side is still quick to compute


def is_cache_at_any_size(trace: Trace) -> bool:
    usual = {symbol: symbol.typical for symbol in trace.declaration.examples}
    others = [usual | {s: size} for s in usual for size in _other_sizes(s)]
    declared = trace.inputs
    try:
        first = _after(trace, [usual])
        later = [entry for sizes in others if sizes != usual and (entry := _after(trace, [sizes, usual]))]
    finally:
        trace.inputs = declared
    return first is not None and bool(later) and all(_is_closed(x.graph) and same_function(first, x) for x in later)


def _other_sizes(symbol: Symbol) -> set[int]:
    """A size that the model cannot take fails, so there are several large ones."""
    sizes = (1, 2 * symbol.typical, min(8 * symbol.typical, _LARGE), _LARGE)
    return {int(max(symbol.lo, min(symbol.hi, size))) for size in sizes}


def _after(trace: Trace, calls: Sequence[Mapping[Symbol, int]]) -> Entry | None:
    """The entry of the last of some calls. None if one of them fails, as it would in PyTorch."""
    trace.watcher.heap.reset()
    try:
        for sizes in calls:
            trace.inputs, trace.watcher.run = trace.inputs_at(sizes), Run()
            trace.begin()
            recording = trace.end(trace.call())
    except TccError:
        trace.tracer.missing = {}
        return None
    entry = trace.entry(recording)
    return replace(entry, graph=_evaluated(entry.graph))


def _is_closed(graph: Graph) -> bool:
    return all(Value(node) in graph.inputs for node in graph.nodes if isinstance(node.op, Input))


def _evaluated(graph: Graph) -> Graph:
    """With a constant for each value that depends on no input."""
    fixed: set[Node] = set()
    for node in graph.nodes:
        if not isinstance(node.op, Input) and not symbols_of(node) and all(x.node in fixed for x in node.operands):
            fixed.add(node)
    edge = [x for x, users in graph.users.items() if x.node in fixed and not fixed.issuperset(users)]
    edge = [x for x in edge if len(x.node.types) == 1 and not isinstance(x.op, Constant)]
    arrays = dict(zip((x.node for x in edge), interpret(Graph((), tuple(edge)), []), strict=True))
    return rewrite(graph, lambda old, _: constant(arrays[old].copy()) if old in arrays else None, lambda same: same)
