"""Turns a fused graph into steps over memory: where each stored value lives, and what runs in which order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tcc.codegen.artifact import ALIGNMENT
from tcc.relay_ir.graph import Constant, Graph, Input, Node, Value, located
from tcc.relay_ir.indexing import Index, Shape, counters, dense_strides, position, replaced
from tcc.relay_ir.ops.control import If, While
from tcc.relay_ir.ops.movement import Concat, Copy
from tcc.relay_ir.ops.views import Bijection
from tcc.relay_ir.passes.fuse import Group, fuse
from tcc.relay_ir.passes.isolate import isolate, written_in_place
from tcc.relay_ir.passes.layout import Layouts
from tcc.relay_ir.program import Program
from tcc.relay_ir.symbolic import Dim, Symbol, ceil_div, recombine, substitute


@dataclass(eq=False)
class Allocation:
    region: str  # inputs, outputs, weights, state or arena
    position: Dim  # which input or output it is, or else its offset in bytes
    bytes: Dim


@dataclass(frozen=True)
class Place:
    """Where the elements of a value are, as an offset into an allocation for each index."""

    allocation: Allocation
    shape: Shape
    offset: Dim  # in elements, over `counters("p", shape)`

    @staticmethod
    def strided(allocation: Allocation, shape: Shape, strides: Shape) -> Place:
        return Place(allocation, shape, position(counters("p", shape), strides))

    def at(self, index: Index) -> Dim:
        pairs = zip(counters("p", self.shape), index, strict=True)
        return recombine(substitute(self.offset, {p: i for p, i in pairs if isinstance(p, Symbol)}))


@dataclass(frozen=True)
class Launch:
    group: Group
    reads: dict[Value, Place]
    writes: dict[Value, Place]


@dataclass(frozen=True)
class Branch:
    condition: Place
    then: list[Step]
    otherwise: list[Step]


@dataclass(frozen=True)
class Repeat:
    condition: Place
    body: list[Step]


Step = Launch | Branch | Repeat


@dataclass
class Plan:
    """The arena's allocations have no position yet: `tcc.codegen.arena` gives them one."""

    steps: list[Step] = field(default_factory=list)
    weights: list[tuple[int, np.ndarray]] = field(default_factory=list)
    weights_bytes: int = 0
    state_bytes: int = 0

    def add_weights(self, array: np.ndarray, region: str = "weights") -> Allocation:
        allocation = Allocation(region, self.weights_bytes, array.nbytes)
        self.weights.append((self.weights_bytes, array))
        self.weights_bytes += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        return allocation


def aligned(size: Dim) -> Dim:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def make_plan(program: Program) -> Plan:
    plan, graph = Plan(), isolate(program.graph)
    given = graph.inputs[: len(graph.inputs) - len(program.state)]
    homes = [Allocation("inputs", number, _bytes(x)) for number, x in enumerate(given)]
    homes += [plan.add_weights(array, "state") for array in program.state]
    plan.state_bytes = plan.weights_bytes
    inputs = []
    for home, x in zip(homes, graph.inputs, strict=True):
        assert isinstance(x.op, Input)
        inputs.append(Place.strided(home, x.shape, x.op.strides))
    outputs = [
        Place.strided(Allocation("outputs", number, _bytes(y)), y.shape, dense_strides(y.shape))
        for number, y in enumerate(graph.outputs[: len(graph.outputs) - len(program.updates)])
    ]
    plan.steps = _Region(plan, graph, inputs).steps(outputs, [inputs[number] for number in program.updates])
    return plan


def _bytes(value: Value) -> Dim:
    return value.numel * value.dtype.size


class _Region:
    def __init__(self, plan: Plan, graph: Graph, inputs: Sequence[Place]) -> None:
        self.plan, self.graph, self.layouts = plan, graph, Layouts(graph)
        self.places = dict(zip(graph.inputs, inputs, strict=True))

    def steps(self, outputs: Sequence[Place], updates: Sequence[Place] = ()) -> list[Step]:
        """The first outputs go straight to their places. The rest are copied to `updates` when all else is done."""
        self.places.update(zip(self.graph.outputs, outputs, strict=False))
        groups = [group for group in reversed(fuse(self.graph)) if self._settle(group)][::-1]
        for value, place in zip(self.graph.outputs[len(outputs) :], updates, strict=True):
            with located(value.node.location):
                copy = Copy()(value)
            self.places[copy] = place
            groups.append(Group([copy], None, "it updates an input", [copy.node]))
        return [self._step(group) for group in groups if any(0 not in root.shape for root in group.roots)]

    def _settle(self, group: Group) -> bool:
        """Places the group's results, and those operands that must lie inside them. Says whether it has work left."""
        root = group.roots[0]
        if root in self.places and self._forward(group):
            return False
        for value in group.roots:
            if value not in self.places:
                home = Allocation("arena", 0, aligned(_bytes(value)))
                self.places[value] = Place.strided(home, value.shape, self._strides(value))
        if group.anchor and isinstance(op := group.anchor.op, Concat):
            start: Dim = 0
            for part in root.operands:
                index = counters("p", part.shape)
                self._place_inside(part, root, replaced(index, op.axis, start + index[op.axis]))
                start += part.shape[op.axis]
            return False
        if group.anchor:
            for first, result in zip(written_in_place(group.anchor), group.roots, strict=False):
                self.places[first] = self.places[result]
        return True

    def _forward(self, group: Group) -> bool:
        """A kernel that only rearranges a value that nothing else reads is spared: the value is made in its place."""
        moves = all(isinstance(node.op, Bijection) or node.op == Copy() for node in group.nodes)
        if not moves or len(group.roots) > 1:
            return False
        (source,) = group.nodes[0].operands
        alone = all(len(self.graph.users[node.operands[0]]) == 1 for node in group.nodes)
        if not (alone and source.operands):
            return False
        self._place_inside(source, group.roots[0], moved_index(group.nodes, counters("p", source.shape)))
        return True

    def _place_inside(self, value: Value, whole: Value, index: Index) -> None:
        place = self.places[whole]
        self.places[value] = Place(place.allocation, value.shape, place.at(index))

    def _strides(self, value: Value) -> Shape:
        return dense_strides(value.shape, self.layouts.order(value))

    def _place(self, value: Value) -> Place:
        if value not in self.places:
            assert isinstance(value.op, Constant)
            home = self.plan.add_weights(value.op.array.transpose(self.layouts.order(value)))
            self.places[value] = Place.strided(home, value.shape, self._strides(value))
        return self.places[value]

    def _step(self, group: Group) -> Step:
        if group.anchor and isinstance(op := group.anchor.op, If | While):
            operands, results = [*map(self._place, group.anchor.operands)], [*map(self._place, group.roots)]
            if isinstance(op, While):
                return Repeat(operands[0], _Region(self.plan, op.body, operands).steps([], results))
            return Branch(operands[0], *(_Region(self.plan, side, operands[1:]).steps(results) for side in op.regions))
        inside = set(group.nodes)
        reads = {x: self._place(x) for node in group.nodes for x in node.operands if x.node not in inside}
        return Launch(group, reads, {root: self.places[root] for root in group.roots})


def moved_index(chain: Sequence[Node], index: Index) -> Index:
    """Where an element ends up after a chain of nodes that are pointwise or one-to-one views."""
    for node in chain:
        if isinstance(node.op, Bijection):
            index = node.op.inverse(node.operands[0].shape).source(index, node.types[0].shape)
    return index
