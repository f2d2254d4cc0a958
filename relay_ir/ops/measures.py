"""Sizes that depend on data. A `Measure` gives a symbol its value, and all later nodes may use the symbol."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Graph, Node, Op, Operand, TensorType, Value, require
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.symbolic import Symbol, free, substitute
from tcc.relay_ir.terms import Term, all_of, as_index

_numbers = itertools.count()


class Measured(Symbol):
    """A size that is known only once generated code has computed it."""

    definition: Value  # as it was first made; passes make their own copies


@dataclass(frozen=True)
class Measure(Op):
    """Its operand, which becomes the symbol's value. It is an index error if that is negative or breaks a demand.

    Nothing reads the result, so the graph lists it among its `measures`.
    """

    symbol: Measured
    demands: tuple[Term, ...] = ()

    def infer(self, x: TensorType) -> TensorType:
        require(x == TensorType(INT64, ()), self, x)
        return x

    def element(self, index: Index, x: Operand) -> Term:
        size = x[()]
        holds = (size >= 0) & all_of(substitute(demand, {self.symbol: as_index(size)}) for demand in self.demands)
        return size + Term("checked", INT64, (~holds).cast(INT64), 1)


def measure(size: Value, typical: int) -> Measured:
    """A symbol for the value of a 0-d tensor. Type rules check their operands at `typical`, which must not be 0."""
    symbol = Measured(f"found{next(_numbers)}", 0, None, typical)
    symbol.definition = Measure(symbol)(size.cast(INT64))
    return symbol


def measured(*trees: object) -> list[Measured]:
    """The symbols in some expressions or terms that depend on data, in the order in which they were made."""
    found = [symbol for symbol in free(*trees) if isinstance(symbol, Measured)]
    return sorted(found, key=lambda symbol: symbol.definition.node.serial)


def symbols_of(node: Node) -> frozenset[Symbol]:
    """The symbols that must have values when the node runs."""
    attributes = [part for x in vars(node.op).values() for part in (x if isinstance(x, tuple) else [x])]
    used = free(*attributes, *(size for result in node.types for size in result.shape))
    for region in node.op.regions:
        used |= frozenset().union(*map(symbols_of, region.nodes)) - set(defined_by(region.measures))
    return used


def defined_by(measures: Iterable[Value]) -> list[Measured]:
    return [value.op.symbol for value in measures if isinstance(value.op, Measure)]


def defined_in(graph: Graph) -> list[Measured]:
    """Every symbol that the graph or one of its regions measures."""
    inner = [symbol for node in graph.nodes for region in node.op.regions for symbol in defined_in(region)]
    return measured(*defined_by(graph.measures), *inner)


def needed_measures(values: Sequence[Value], after: int = -1) -> tuple[Value, ...]:
    """The definitions of the sizes that some values need, except those made before the serial number `after`."""
    seen, found, stack = set[Node](), set[Measured](), [x.node for x in values]
    while stack:
        # No node uses a size that is younger than itself.
        if (node := stack.pop()).serial > after and node not in seen:
            seen.add(node)
            new = {symbol for symbol in measured(*symbols_of(node)) if symbol.definition.node.serial > after}
            found |= new
            stack += [x.node for x in (*node.operands, *(symbol.definition for symbol in new))]
    return tuple(symbol.definition for symbol in measured(*found))
