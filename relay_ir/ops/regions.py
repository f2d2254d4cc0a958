"""Builds `If` and `While` nodes from code that reads the enclosing graph's values freely."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tcc.relay_ir.dtypes import BOOL, INT64
from tcc.relay_ir.errors import InvalidGraphError
from tcc.relay_ir.graph import Graph, Input, Node, Value, as_value, placeholder
from tcc.relay_ir.ops.control import If, While
from tcc.relay_ir.ops.measures import measured, needed_measures
from tcc.relay_ir.ops.movement import Scatter, take
from tcc.relay_ir.ops.views import full, unsqueeze
from tcc.relay_ir.symbolic import Dim

Values = Sequence[Value]


class Body(NamedTuple):
    outputs: Values
    checks: Values = ()


def stand_in(label: str, like: Value) -> Value:
    return placeholder(label, like.dtype, like.shape)


def _close(first: Value, inputs: Values, *bodies: Body) -> tuple[list[Graph], list[Value]]:
    """A closed graph for each body, and the values made before `first` that become their last inputs.

    What depends on no input stays inside, where it can be folded and packed.
    """
    start = first.node.serial
    graphs = [Graph((), tuple(ys), needed_measures([*ys, *checks], start), tuple(checks)) for ys, checks in bodies]
    ends = [x for graph in graphs for x in (*graph.outputs, *graph.measures)]
    if any(symbol.definition.node.serial > start for x in ends for symbol in measured(*x.shape)):
        raise InvalidGraphError("a branch or a loop gives a tensor whose size depends on data computed inside it")
    ends += [x for graph in graphs for x in graph.checks]
    nodes = Graph((), tuple(ends)).nodes
    outer = {node for node in nodes if isinstance(node.op, Input)} - {x.node for x in inputs}
    for node in nodes:
        if node.serial < start and any(x.node in outer for x in node.operands):
            outer.add(node)
    read = [*(x for node in nodes if node not in outer for x in node.operands), *ends]
    new = {x: stand_in(f"outer{n}", x) for n, x in enumerate(dict.fromkeys(x for x in read if x.node in outer))}
    captured, arguments = list(new), (*inputs, *new.values())
    new |= {x: x for x in inputs}
    for node in nodes:
        if Value(node) not in new and node not in outer:
            copy = Node(node.op, tuple(new[x] for x in node.operands), node.types, node.location)
            new.update(zip(node.results, copy.results, strict=True))
    closed = [
        Graph(arguments, *(tuple(new[x] for x in xs) for xs in (g.outputs, g.measures, g.checks))) for g in graphs
    ]
    return closed, captured


def branch(condition: Value, then: Callable[[], Values], otherwise: Callable[[], Values]) -> list[Value]:
    return choose(condition, mark(), Body(then()), Body(otherwise()))


def mark() -> Value:
    """A value that is younger than all so far, and older than all to come."""
    return as_value(0)


def choose(condition: Value, start: Value, then: Body, otherwise: Body) -> list[Value]:
    """The outputs of one of two bodies. Of what was made after the mark `start`, only what it needs is computed."""
    regions, captured = _close(start, (), then, otherwise)
    return If(*regions).results(condition, *captured)


def loop(proceed: Value, state: Values, body: Callable[..., tuple[Value, Values]], checks: Values = ()) -> list[Value]:
    """The state after repeating `proceed, state = body(*state)` for as long as `proceed` holds.

    `checks` is read once the body has run, so the body may add to it.
    """
    flag, *inner = (stand_in(f"carried{n}", x) for n, x in enumerate((proceed, *state)))
    again, updated = body(*inner)
    (region,), captured = _close(flag, (flag, *inner), Body((again, *updated), checks))
    return While(region).results(proceed, *state, *captured)[1:]


def scan(
    count: Dim, state: Values, body: Callable[..., tuple[Values, Values]], reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """Runs `state, rows = body(step, *state)` for each step below `count`. Gives the last state, and all rows."""
    flag, done = placeholder("proceed", BOOL, ()), placeholder("step", INT64, ())
    inner = [stand_in(f"carried{n}", x) for n, x in enumerate(state)]
    step = as_value(count - 1) - done if reverse else done
    updated, rows = body(step, *inner)
    empty = [full((count, *row.shape), 0, row.dtype) for row in rows]
    stacks = [stand_in(f"rows{n}", x) for n, x in enumerate(empty)]
    filled = [Scatter(0)(stack, step, unsqueeze(row, 0)) for stack, row in zip(stacks, rows, strict=True)]
    outputs = done + 1 < count, done + 1, *updated, *filled
    (region,), captured = _close(flag, (flag, done, *inner, *stacks), Body(outputs))
    results = While(region).results(as_value(count) > 0, as_value(0), *state, *empty, *captured)[2:]
    return results[: len(state)], results[len(state) :]


def at_step(x: Value, axis: int, step: Value) -> Value:
    """One slice along an axis, for a step of `scan`."""
    if 0 in x.shape:
        return full((*x.shape[:axis], *x.shape[axis + 1 :]), 0, x.dtype)
    return take(x, axis, step, trusted=True)
