"""Builds `If` and `While` nodes from code that reads the enclosing graph's values freely.

A tensor whose sizes differ between the branches, or from round to round, passes in a box, and is measured anew.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tcc.relay_ir.dtypes import BOOL, INT64
from tcc.relay_ir.errors import InvalidGraphError
from tcc.relay_ir.graph import Graph, Input, Node, Value, as_value, placeholder
from tcc.relay_ir.ops.control import Box, If, Unbox, While
from tcc.relay_ir.ops.measures import defined_by, measure, measured, needed_measures
from tcc.relay_ir.ops.movement import Concat, Scatter, concat, pad_axis, take
from tcc.relay_ir.ops.views import full, narrow, reshape, unsqueeze
from tcc.relay_ir.symbolic import Dim, typical

Values = Sequence[Value]
_Open = dict[tuple[int, int], Hashable]
"""The axes whose sizes vary, by the number of the tensor and of the axis. Those with one key always agree."""
_FIRST_ROOM = 16  # rows


class Body(NamedTuple):
    outputs: Sequence[Value | None]
    """None is for one that is never read if this body runs."""
    checks: Values = ()


class Round(NamedTuple):
    proceed: Value
    state: Values
    checks: Values = ()
    rounds: Dim | None = None
    """How many there will be in all, if that is known."""


def stand_in(label: str, like: Value) -> Value:
    return placeholder(label, like.dtype, like.shape)


def mark() -> Value:
    """A value that is younger than all so far, and older than all to come."""
    return as_value(0)


def is_measured_after(start: Value, *sizes: Dim) -> bool:
    return any(symbol.definition.node.serial > start.node.serial for symbol in measured(*sizes))


def blank(like: Value, start: Value) -> Value:
    """Zeros in the place of a tensor, which need no size that was measured after the mark."""
    return full([0 if is_measured_after(start, size) else size for size in like.shape], 0, like.dtype)


def _close(first: Value, inputs: Values, *bodies: Body) -> tuple[list[Graph], list[Value]]:
    """A closed graph for each body, and the values made before `first` that become their last inputs.

    What depends on no input stays inside, where it can be folded and packed.
    """
    start, graphs = first.node.serial, []
    for body in bodies:
        outputs = tuple(filter(None, body.outputs))
        graphs.append(Graph((), outputs, needed_measures([*outputs, *body.checks], start), tuple(body.checks)))
    ends = [x for graph in graphs for x in (*graph.outputs, *graph.measures, *graph.checks)]
    found, outer, stack = set[Node](), set[Node](), [x.node for x in ends]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            if Value(node) not in inputs and (isinstance(node.op, Input) or (node.serial < start and _varies(node))):
                outer.add(node)
            else:
                stack += [x.node for x in node.operands]
    nodes = sorted(found, key=lambda node: node.serial)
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


def _varies(node: Node) -> bool:
    """Whether it depends on an input."""
    seen, stack = {node}, [node]
    while stack and not isinstance(stack[-1].op, Input):
        new = [x.node for x in reversed(stack.pop().operands) if x.node not in seen]
        seen.update(new)
        stack += new
    return bool(stack)


def _applied(op: If | While, operands: Values, listed: list[Value] | None) -> list[Value]:
    results = op.results(*operands)
    if listed is not None and any(region.checks for region in op.regions):
        listed.append(results[0])
    return results


def _require_alike(a: Value, b: Value) -> None:
    if (a.dtype, a.rank) != (b.dtype, b.rank):
        raise InvalidGraphError(f"one of its results is {a.type} in one case and {b.type} in the other")


def _packed(values: Values, axes: _Open) -> list[Value]:
    """The sizes that vary, and then the tensors."""
    sizes, boxed = {key: values[n].shape[axis] for (n, axis), key in axes.items()}, {n for n, _ in axes}
    return [*map(as_value, sizes.values()), *(Box()(x) if n in boxed else x for n, x in enumerate(values))]


def _unpacked(packed: Values, axes: _Open, *cases: Values) -> list[Value]:
    """`cases` are what may have been packed."""
    usual = {key: max(2, *(typical(case[n].shape[axis]) for case in cases)) for (n, axis), key in axes.items()}
    sizes = {key: measure(size, usual[key]) for key, size in zip(usual, packed, strict=False)}
    values = list(packed[len(sizes) :])
    for n in dict.fromkeys(n for n, _ in axes):
        shape = (sizes[axes[n, axis]] if (n, axis) in axes else size for axis, size in enumerate(cases[0][n].shape))
        values[n] = Unbox(tuple(shape))(values[n])
    return values


def choose(
    condition: Value, start: Value, then: Body, otherwise: Body, listed: list[Value] | None = None
) -> list[Value]:
    """The outputs of one of two bodies. Of what was made after the mark `start`, only what it needs is computed.

    The node is added to `listed` if it holds checks.
    """
    pairs = list(zip(then.outputs, otherwise.outputs, strict=True))
    cases = [[pair[n] or blank(pair[1 - n] or start, start) for pair in pairs] for n in range(2)]
    axes: _Open = {}
    for n, (a, b) in enumerate(zip(*cases, strict=True)):
        _require_alike(a, b)
        for axis, sizes in enumerate(zip(a.shape, b.shape, strict=True)):
            if sizes[0] != sizes[1] or is_measured_after(start, *sizes):
                axes[n, axis] = sizes
    # A node needs a result, even if it is there only for its checks.
    bodies = (
        x._replace(outputs=_packed(case, axes) or [start]) for x, case in zip((then, otherwise), cases, strict=True)
    )
    regions, captured = _close(start, (), *bodies)
    return _unpacked(_applied(If(*regions), [condition, *captured], listed), axes, *cases)[: len(pairs)]


def loop(proceed: Value, state: Values, body: Callable[..., Round], listed: list[Value] | None = None) -> list[Value]:
    """The state after repeating `body(*state)` for as long as it says to proceed.

    The body is traced until it is clear which sizes vary. The node is added to `listed` if it holds checks.
    """
    axes: _Open = {}
    latest = state
    while True:
        first = _packed(state, axes)
        flag, *ports = (stand_in(f"carried{n}", x) for n, x in enumerate((proceed, *first)))
        inner = _unpacked(ports, axes, state, latest)
        made = body(*inner)
        found: _Open = {}
        for n, (old, new) in enumerate(zip(inner, latest := made.state, strict=True)):
            _require_alike(old, new)
            for axis, sizes in enumerate(zip(state[n].shape, old.shape, new.shape, strict=True)):
                if (n, axis) in axes or sizes[1] != sizes[2]:
                    found[n, axis] = sizes
        if (len(found), len({*found.values()})) == (len(axes), len({*axes.values()})):
            break
        axes = found
    if only_grow := _only_growing(flag, inner, made, axes):
        return _collecting(proceed, state, body, listed, made.rounds, only_grow)
    outputs = made.proceed, *_packed(made.state, axes)
    (region,), captured = _close(flag, (flag, *ports), Body(outputs, made.checks))
    return _unpacked(_applied(While(region), [proceed, *first, *captured], listed)[1:], axes, state, latest)


def _only_growing(start: Value, inner: Values, made: Round, axes: _Open) -> dict[int, tuple[Value, Value]]:
    """The carried tensors that no round reads, and to which each adds as many rows. Each is given with those rows."""
    found = {
        n: (old, new.operands[1])
        for n, (old, new) in enumerate(zip(inner, made.state, strict=True))
        if (n, 0) in axes and new.op == Concat(0) and new.operands[:-1] == (old,)
        if not is_measured_after(start, *new.operands[1].shape)
    }
    while found:
        ends = [made.proceed, *made.checks, *(found[n][1] if n in found else x for n, x in enumerate(made.state))]
        used = defined_by(needed_measures(ends, start.node.serial))
        if not (read := [n for n, (old, _) in found.items() if old.shape[0] in used]):
            break
        del found[read[0]]
    return found


def _collecting(
    proceed: Value,
    state: Values,
    body: Callable[..., Round],
    listed: list[Value] | None,
    rounds: Dim | None,
    growing: dict[int, tuple[Value, Value]],
) -> list[Value]:
    """Writes each round's rows in place. Unless the rounds are known, an outer loop doubles the room as it fills."""

    def fill(going: Value, done: Value, *values: Value, listed: list[Value] | None) -> list[Value]:
        room = values[next(iter(growing))].shape[0]

        def once(_: Value, step: Value, *current: Value) -> Round:
            made = body(*(growing[n][0] if n in growing else x for n, x in enumerate(current)))
            new = list(made.state)
            for n in growing:
                new[n] = Scatter(0)(current[n], step, unsqueeze(new[n].operands[1], 0))
            return made._replace(proceed=made.proceed & (step + 1 < room), state=[made.proceed, step + 1, *new])

        return loop(going, [going, done, *values], once, listed)

    def widen(done: Value, *values: Value) -> Round:
        checks: list[Value] = []
        roomy = (pad_axis(x, 0, 0, x.shape[0] + _FIRST_ROOM) if n in growing else x for n, x in enumerate(values))
        going, *new = fill(as_value(True, BOOL), done, *roomy, listed=checks)
        return Round(going, new, checks)

    empty = {n: full((rounds or 0, *rows.shape), 0, rows.dtype) for n, (_, rows) in growing.items()}
    first = [as_value(0), *(empty.get(n, x) for n, x in enumerate(state))]
    if rounds is None:
        done, *results = loop(proceed, first, widen, listed)
        rounds = measure(done, _FIRST_ROOM)
    else:
        results = fill(proceed, *first, listed=listed)[2:]
    for n, (_, rows) in growing.items():
        added = reshape(narrow(results[n], 0, 0, rounds), (rounds * rows.shape[0], *rows.shape[1:]))
        results[n] = added if state[n].shape[0] == 0 else concat([state[n], added], 0)
    return results


def scan(
    count: Dim,
    state: Values,
    body: Callable[..., tuple[Values, Values]],
    reverse: bool = False,
    checks: Values = (),
    listed: list[Value] | None = None,
) -> tuple[list[Value], list[Value]]:
    """Runs `state, rows = body(step, *state)` for each step below `count`. Gives the last state, and all rows.

    `checks` is read once the body has run, so the body may add to it.
    """
    flag, done = placeholder("proceed", BOOL, ()), placeholder("step", INT64, ())
    inner = [stand_in(f"carried{n}", x) for n, x in enumerate(state)]
    step = as_value(count - 1) - done if reverse else done
    updated, rows = body(step, *inner)
    if is_measured_after(flag, *(size for row in rows for size in row.shape)):
        raise InvalidGraphError("a scan gives rows whose size depends on data that is computed inside it")
    empty = [full((count, *row.shape), 0, row.dtype) for row in rows]
    stacks = [stand_in(f"rows{n}", x) for n, x in enumerate(empty)]
    filled = [Scatter(0)(stack, step, unsqueeze(row, 0)) for stack, row in zip(stacks, rows, strict=True)]
    outputs = done + 1 < count, done + 1, *updated, *filled
    (region,), captured = _close(flag, (flag, done, *inner, *stacks), Body(outputs, checks))
    results = _applied(While(region), [as_value(count) > 0, as_value(0), *state, *empty, *captured], listed)[2:]
    return results[: len(state)], results[len(state) :]


def at_step(x: Value, axis: int, step: Value) -> Value:
    """One slice along an axis, for a step of `scan`."""
    if 0 in x.shape:
        return full((*x.shape[:axis], *x.shape[axis + 1 :]), 0, x.dtype)
    return take(x, axis, step, trusted=True)
