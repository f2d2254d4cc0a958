"""What a valid graph is."""

from __future__ import annotations

from tcc.relay_ir.errors import InvalidGraphError
from tcc.relay_ir.graph import Graph, Input, TensorType, Value
from tcc.relay_ir.ops.measures import Measure, measured, symbols_of
from tcc.relay_ir.symbolic import Symbol, free, typical


def verify(graph: Graph, sizes: frozenset[Symbol] = frozenset()) -> None:
    """Raises `InvalidGraphError` unless the graph is closed and every node obeys its type rule.

    `sizes` are the symbols that an enclosing graph defines.
    """
    inputs = set(graph.inputs)
    if len(inputs) != len(graph.inputs) or not all(isinstance(value.op, Input) for value in inputs):
        raise InvalidGraphError("a graph's inputs must be distinct input nodes")
    sizes |= free(*(size for value in inputs for size in value.shape))
    for node in graph.nodes:
        if isinstance(node.op, Input) and Value(node) not in inputs:
            raise InvalidGraphError(f"{node.op.label!r} is read, but is not an input of this graph")
        if any(operand.node.serial >= node.serial for operand in node.operands):
            raise InvalidGraphError(f"{node.op.name} comes before one of its operands")
        inferred = node.op.infer(*(operand.type for operand in node.operands))
        if ([inferred] if isinstance(inferred, TensorType) else inferred) != list(node.types):
            raise InvalidGraphError(f"{node.op.name} is marked {', '.join(map(str, node.types))}, against its rule")
        for size in (size for result in node.types for size in result.shape):
            if not free(size) <= sizes or (typical(size) < 0 and not measured(size)):
                raise InvalidGraphError(f"{node.op.name} has the size {size}, which is negative or undefined")
        if isinstance(node.op, Measure):
            sizes |= {node.op.symbol}
        if undefined := measured(*symbols_of(node) - sizes):
            raise InvalidGraphError(f"{node.op.name} uses the size {undefined[0]} before it is measured")
        for region in node.op.regions:
            verify(region, sizes)
