"""Tells whether two traces of one model gave the same program."""

from typing import Any

from tcc.relay_ir.graph import Constant, Graph, Input, Node, Op, Value
from tcc.relay_ir.ops.measures import Measure
from tcc.relay_ir.program import Program
from tcc.relay_ir.symbolic import Dim, Symbol, substitute


def is_same_program(a: Program, b: Program) -> bool:
    numbering = _Numbering(_constants(a.graph) & _constants(b.graph))
    return numbering.program(a) == numbering.program(b)


def _constants(graph: Graph) -> set[Op]:
    inner = (op for node in graph.nodes for region in node.op.regions for op in _constants(region))
    return {*(node.op for node in graph.nodes if isinstance(node.op, Constant)), *inner}


class _Numbering:
    """Gives one number to the nodes that compute the same, and one symbol to the sizes that measure the same."""

    def __init__(self, weights: set[Op]) -> None:
        self._weights = weights  # constants that both programs hold, and whose data need not be read
        self._numbers: dict[Any, int] = {}
        self._first_measures: dict[Any, Symbol] = {}
        self._symbols: dict[Symbol, Dim] = {}

    def program(self, program: Program) -> Any:
        graph = self._graph(program.graph, 0)
        results = [self._fields(result, 0) for result in program.signature.results]
        # As text, in which a NaN equals itself and 1 differs from True.
        return graph, results, program.updates, repr(program.signature.returns)

    def _graph(self, graph: Graph, depth: int) -> Any:
        numbers: dict[Node, int] = {}

        def number(value: Value) -> tuple[int, int]:
            return numbers[value.node], value.number

        for node in graph.nodes:
            op, operands = node.op, tuple(map(number, node.operands))
            if isinstance(op, Measure):
                self._symbols[op.symbol] = self._first_measures.setdefault(operands, op.symbol)
            if isinstance(op, Input):
                attributes: Any = depth, graph.inputs.index(Value(node))
            elif isinstance(op, Constant):
                attributes = op if op in self._weights else op.array.tobytes()
            else:
                attributes = self._fields(op, depth)
            key = type(op), attributes, operands, self._attribute(node.types, depth)
            numbers[node] = self._numbers.setdefault(key, len(self._numbers))
        return tuple(map(number, graph.outputs)), frozenset(map(number, graph.measures))

    def _fields(self, record: Any, depth: int) -> Any:
        return self._attribute(tuple(vars(record).values()), depth)

    def _attribute(self, x: Any, depth: int) -> Any:
        if isinstance(x, tuple):
            return tuple(self._attribute(part, depth) for part in x)
        return self._graph(x, depth + 1) if isinstance(x, Graph) else substitute(x, self._symbols)
