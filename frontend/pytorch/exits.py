"""Makes a call fail where eager would, and leave in its state and inputs what eager would have left.

A trace lists among a graph's checks each node that may fail and each write to an input. Here the failures are tested
ahead of their nodes, and each test is told what the updated inputs hold by then.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcc.frontend.aten.checks import everywhere
from tcc.frontend.pytorch.sizes.conditions import demands_of
from tcc.relay_ir.dtypes import BOOL, INT64
from tcc.relay_ir.errors import DIVISION_FAULT, INDEX_FAULT
from tcc.relay_ir.graph import Elementwise, Graph, Input, Node, Op, Pointwise, Scalar, Value, as_value, located
from tcc.relay_ir.ops.checks import Check, Demand, Exit, Kept, Rescue, Written
from tcc.relay_ir.ops.control import If
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.ops.measures import Measure, symbols_of
from tcc.relay_ir.ops.movement import Concat, Gather, Scatter
from tcc.relay_ir.ops.reductions import Reduce
from tcc.relay_ir.ops.regions import stand_in
from tcc.relay_ir.ops.views import Bijection, Expand, View
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.program import Entry
from tcc.relay_ir.symbolic import Dim, at_most

_Contents = dict[Input, tuple[tuple[Op, ...], Value]]
"""What each updated input holds, as views of a value. Views are kept apart so that none has to be stored."""


def may_fail(node: Node) -> bool:
    """Whether some values of its operands are an error."""
    return bool(_suspects(node))


def stated_checks(graph: Graph) -> list[Value]:
    """Those that a trace lists and that no other node implies, except those that test only constant tensors."""
    found = [x for x in graph.checks if isinstance(x.op, Check | Demand) or any(map(stated_checks, x.op.regions))]
    varying = _varying(graph) if found else set()
    return [x for x in found if x.node in varying or isinstance(x.operands[0].op, Scalar)]


def place_exits(entry: Entry) -> Entry:
    graph = entry.graph
    contents: _Contents = {x.op: ((), x) for x in entry.updates if isinstance(x.op, Input)}
    if not (graph.checks or graph.measures or any(node.op.regions for node in graph.nodes)):
        return entry
    # With no write and no other error to come before or after, a node can as well fail whenever it is computed.
    in_order = bool(contents) or any(isinstance(node.op, Check) for node in _all_nodes(graph))
    placed = _Placer(graph, contents, in_order, []).graph
    return replace(entry, graph=placed if placed.checks else _without_checks(graph))


def _without_checks(graph: Graph) -> Graph:
    """With the same nodes as were traced, unless its regions too list some."""
    graph = replace(graph, checks=())
    is_listed = any(region.checks for node in _all_nodes(graph) for region in node.op.regions)
    return rewrite(graph, lambda old, new: None, _without_checks) if is_listed else graph


class _Placer:
    def __init__(self, graph: Graph, contents: _Contents, in_order: bool, around: Sequence[Op]) -> None:
        self.contents, self.in_order, self.around = contents, in_order, around
        self.in_branch = any(isinstance(op, If) for op in around)
        self.checks: list[Value] = []
        self.demanded: set[tuple[Dim, str]] = set()
        listed, varying = {x.node for x in graph.checks}, _varying(graph)
        computed = set() if in_order else _computed_whole(graph, varying)
        new: dict[Value, Value] = {}
        for node in graph.nodes:
            operands = tuple(new[x] for x in node.operands)
            with located(node.location):
                for condition in demands_of(node, bool(around), self.in_branch):
                    self._demand(condition.dim, condition.relation)
                suspects = _suspects(node) if node in listed and Value(node) not in computed else []
                if any(x.node in varying for x in suspects):
                    self._check(node, operands)
                new.update(zip(node.results, self._copy(node, operands), strict=True))
        outputs, measures = (tuple(new[x] for x in values) for values in (graph.outputs, graph.measures))
        self.graph = Graph(graph.inputs, outputs, measures, tuple(self.checks))

    def _copy(self, node: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        op = node.op
        if isinstance(op, Input):
            return node.results
        if op.regions:
            return self._enter(op, operands)
        if isinstance(op, Written) and op.home in self.contents:
            self.contents[op.home] = _as_views(*operands)
        elif isinstance(op, Demand):
            self._demand(op.dim, op.relation)
        elif isinstance(op, Measure) and self.contents:
            self._rescue(operands[0] >= 0)
        elif isinstance(op, Check):
            return [self._fail_unless(op, *operands)]
        return Node(op, operands, node.types).results

    def _enter(self, op: Op, operands: tuple[Value, ...]) -> list[Value]:
        """A branch or a loop. It also takes what its own exits need of the contents."""
        inner = {home: (views, stand_in("kept", x)) for home, (views, x) in self.contents.items()}
        regions = [_Placer(region, dict(inner), self.in_order, [*self.around, op]).graph for region in op.regions]
        used = {x: self.contents[home][1] for home, (_, x) in inner.items() if any(x in each.users for each in regions)}
        regions = [replace(region, inputs=(*region.inputs, *used)) for region in regions]
        results = op.with_regions(*regions).results(*operands, *used.values())
        self.checks += results[:1] * any(region.checks for region in regions)
        return results

    def _check(self, node: Node, operands: Sequence[Value]) -> None:
        op = node.op
        if isinstance(op, Gather | Scatter):
            fault, axes = INDEX_FAULT, op.axes if isinstance(op, Gather) else [op.axis]
            pairs = [(x.cast(INT64), operands[0].shape[axis]) for axis, x in zip(axes, operands[1:], strict=False)]
            conditions = [everywhere((at >= 0) & (at < size)) for at, size in pairs]
        else:
            fault, conditions = DIVISION_FAULT, [everywhere(operands[1].ne(0))]
        for condition in conditions:
            is_idle = as_value(work := _work(node)) < 1
            self._fail_unless(Check(fault), condition if at_most(1, work) else condition | is_idle)

    def _fail_unless(self, check: Check, condition: Value) -> Value:
        if self.contents:
            self._rescue(condition)
        self.checks.append(check(condition))
        return self.checks[-1]

    def _rescue(self, condition: Value) -> None:
        self._exit(Rescue(self._kept), condition)

    def _demand(self, dim: Dim, relation: str) -> None:
        if (dim, relation) not in self.demanded:
            self.demanded.add((dim, relation))
            self._exit(Demand(self._kept, dim, relation))

    def _exit(self, op: Exit, *operands: Value) -> None:
        self.checks.append(op(*operands, *(x for _, x in self.contents.values())))

    @property
    def _kept(self) -> tuple[Kept, ...]:
        return tuple(Kept(home, views) for home, (views, _) in self.contents.items())


def _suspects(node: Node) -> Sequence[Value]:
    """The operands that are indices that may be out of range, or divisors that may be zero."""
    op = node.op
    divides = isinstance(op, Elementwise) and op.primitive in ("div", "fmod") and node.types[0].dtype.is_integer
    if (divides or isinstance(op, Scatter) or (isinstance(op, Gather) and not op.trusted)) and _work(node) != 0:
        return node.operands[1 : 2 if isinstance(op, Scatter) else None]
    return ()


def _work(node: Node) -> Dim:
    """How many elements it gathers, scatters or divides. With none, it cannot fail."""
    return node.operands[2].numel if isinstance(node.op, Scatter) else Value(node).numel


def _as_views(value: Value) -> tuple[tuple[Op, ...], Value]:
    views = []
    while isinstance(value.op, View):
        views.append(value.op)
        (value,) = value.operands
    return tuple(views[::-1]), value


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for region in node.op.regions:
            yield from _all_nodes(region)


def _varying(graph: Graph) -> set[Node]:
    """The nodes whose results may differ from call to call."""
    found: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, Input) or any(x.node in found for x in node.operands) or symbols_of(node):
            found.add(node)
    return found


def _computed_whole(graph: Graph, varying: set[Node]) -> set[Value]:
    """The values of which every element is sure to be computed, however the graph is fused."""
    whole = {*graph.outputs, *graph.measures}
    for node in reversed(Graph((), graph.outputs, graph.measures).nodes):
        op = node.op
        if isinstance(op, Anchor) or not hasattr(op, "element"):
            whole.update(node.results, node.operands)
        elif isinstance(op, Pointwise | Bijection | Expand | Reduce | Concat | Measure) and Value(node) in whole:
            # A condition that is known drops the other operands.
            if all(x.node in varying for x in node.operands if x.dtype is BOOL):
                whole.update(node.operands)
        elif isinstance(op, Gather) and Value(node) in whole:
            whole.update(node.operands[1:])
    return whole
