"""The checks on dynamic sizes that a call must pass: what the graph needs, and what tracing assumed."""

from collections.abc import Iterable

from tcc.frontend.assumptions import collecting, demanding, is_at_least, is_equal, needing
from tcc.relay_ir.graph import Node
from tcc.relay_ir.indexing import position
from tcc.relay_ir.ops.control import While
from tcc.relay_ir.ops.measures import measured, symbols_of
from tcc.relay_ir.ops.movement import Gather
from tcc.relay_ir.ops.views import Reshape, Slice, Strided, Windows
from tcc.relay_ir.program import Condition
from tcc.relay_ir.symbolic import Dim, Symbol, free, holds, maximum, minimum, product, typical

_NEIGHBOURS = 256


def assume_valid(nodes: Iterable[Node], in_region: bool = False) -> None:
    """Assumes what the type rules could check only at the example's sizes, so that no view leaves its operand.

    That leaves out what `demands_of` gives, which is checked where the node runs.
    """
    for node in nodes:
        if isinstance(node.op, While):
            assume_valid(node.op.body.nodes, in_region=True)
        with demanding(lambda condition: None):
            _assume_node(node, in_region)


def demands_of(node: Node, in_region: bool, in_branch: bool) -> list[Condition]:
    """What a node needs of sizes that depend on data, and in a branch, of all other sizes too."""
    found: list[Condition] = []
    if in_branch or measured(*symbols_of(node), *(size for x in node.operands[:1] for size in x.shape)):
        with collecting({}), demanding(found.append, in_branch), needing():
            _assume_node(node, in_region)
    return found


def _assume_node(node: Node, in_region: bool) -> None:
    op, shape = node.op, node.types[0].shape
    source = node.operands[0].shape if node.operands else ()
    if not free(*source) and not symbols_of(node):
        return
    for size in shape:
        is_at_least(size, 0)
    if isinstance(op, Reshape):
        is_equal(product(source), product(shape))
    elif isinstance(op, Slice):
        _assume_inside(op.size, op.start, op.start + (op.size - 1) * op.step, source[op.axis])
    elif isinstance(op, Windows):
        reach = (op.count - 1) * op.step + (op.size - 1) * op.dilation
        _assume_inside(op.count * op.size, 0, reach, source[op.axis])
    elif isinstance(op, Strided):
        last = op.offset + position([size - 1 for size in shape], op.strides)
        _assume_inside(product(shape), op.offset, last, product(source))
    elif isinstance(op, Gather) and not (op.trusted and (in_region or measured(*source))):
        for axis in op.axes:
            is_at_least(source[axis], minimum(product(shape), 1) if measured(*shape) else 1)


def _assume_inside(count: Dim, first: Dim, last: Dim, size: Dim) -> None:
    if measured(count):
        is_at_least(minimum(count, 1) * minimum(minimum(first, last), size - 1 - maximum(first, last)), 0)
    elif typical(count) == 0:
        is_equal(count, 0)
    else:
        low, high = (first, last) if typical(first) <= typical(last) else (last, first)
        is_at_least(low, 0)
        is_at_least(size, high + 1)


def is_frozen(symbol: Symbol, conditions: Iterable[Condition]) -> bool:
    """Whether the conditions on this size alone leave it only the example's value."""
    own = [condition for condition in conditions if free(condition.dim) == {symbol}]
    nearby = (symbol.typical + sign * distance for distance in range(1, _NEIGHBOURS) for sign in (1, -1))
    others = [size for size in (2 * symbol.typical, *nearby) if max(symbol.lo, 1) <= size <= symbol.hi]
    return bool(others) and not any(all(holds(x.dim, x.relation, {symbol: size}) for x in own) for size in others)
