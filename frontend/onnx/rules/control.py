"""Branches and loops. They run in generated code, except for short loops that change a shape, which are unrolled."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from tcc.frontend.assumptions import is_at_most, tentative
from tcc.frontend.onnx.bodies import checking, insist, listed, region
from tcc.frontend.onnx.folding import UnknownValueError, conform, dims, from_dims, integers, known, number_if_known
from tcc.frontend.onnx.registry import axis_of, rule
from tcc.frontend.onnx.rules.early import batched_scan
from tcc.relay_ir.dtypes import BOOL
from tcc.relay_ir.errors import InvalidGraphError, TccError
from tcc.relay_ir.graph import Graph, Value, as_value
from tcc.relay_ir.ops import regions
from tcc.relay_ir.ops.lists import TensorList, common_sizes
from tcc.relay_ir.ops.movement import stack
from tcc.relay_ir.ops.views import flip, move_axis, reshape
from tcc.relay_ir.symbolic import maximum

Body = Callable[..., list[Any]]
_SHORT, _MOST_UNROLLED = 32, 1024


def _holds(condition: Value) -> bool:
    (truth,) = known(condition).ravel().tolist()
    return is_at_most(1, truth)


def _tensors(values: Sequence[Any]) -> list[Value]:
    if not all(isinstance(x, Value) for x in values):
        raise InvalidGraphError("only plain tensors pass through a region")
    return list(values)


def _flattened(values: Sequence[Any]) -> list[Value]:
    parts = ([x.elements, x.table] if isinstance(x, TensorList) else x if isinstance(x, list) else [x] for x in values)
    return _tensors([*itertools.chain(*parts)])


def _rebuilt(forms: Sequence[Any], values: Sequence[Value]) -> list[Any]:
    rest = iter(values)

    def like(x: Any) -> Any:
        if isinstance(x, TensorList):
            return TensorList(next(rest), next(rest), x.sizes)
        return [next(rest) for _ in x] if isinstance(x, list) else next(rest)

    return [*map(like, forms)]


def _matched(x: Any, other: Any, start: Value) -> Any:
    """A sequence in a form that suits another too, which may have been made in a region after the mark."""
    if isinstance(x, list) and (isinstance(other, TensorList) or (isinstance(other, list) and len(other) != len(x))):
        x = TensorList.of(x, other if isinstance(other, TensorList) else [*other, *x][0], start)
    if not isinstance(x, TensorList):
        return x
    shapes = [other.sizes] if isinstance(other, TensorList) else [item.shape for item in other]
    return dataclasses.replace(x, sizes=common_sizes(start, x.sizes, *shapes))


@rule("If")
def if_(condition: Value, *, then_branch: Body, else_branch: Body) -> tuple:
    if number_if_known(condition) is None:
        try:
            return _either(reshape(condition, ()), then_branch, else_branch)
        except TccError as error:
            if isinstance(error, InvalidGraphError):
                integers(condition)  # has the back end compile for each value
            # The example decides a condition on dynamic sizes alone, and the other side is then refused at the call.
            if _depends_on_data(condition):
                raise
    return tuple(then_branch() if _holds(condition) else else_branch())


def _either(condition: Value, *branches: Body) -> tuple:
    start, sides, checks, misfits = regions.mark(), list[Any](), list[list[Value]](), list[TccError]()
    for body in branches:
        try:
            with region(is_branch=True) as made:
                sides.append(body())
        except TccError as error:
            if type(error) is not TccError or misfits or not _depends_on_data(condition):
                raise
            # A branch that does not fit the shapes is an error only for a call that takes it.
            with region() as made:
                insist(
                    as_value(False, BOOL), f"the call takes a branch that does not fit: {str(error).splitlines()[0]}"
                )
            sides.append(None)
            misfits.append(error)
        checks.append(made)
    a, b = sides
    if not misfits:
        a, b = ([_matched(*pair, start) for pair in zip(*both, strict=True)] for both in ((a, b), (b, a)))
    absent = [None] * len(_flattened(a or b))
    bodies = (regions.Body(_flattened(x) if x else absent, made) for x, made in zip((a, b), checks, strict=True))
    forms = [_matched(x, x, start) for x in a or b]
    return tuple(_rebuilt(forms, regions.choose(condition, start, next(bodies), next(bodies), listed())))


def _depends_on_data(value: Value) -> bool:
    try:
        known(value)
    except UnknownValueError:
        return True
    return False


@rule("Loop")
def loop(trips: Value | None = None, proceed: Value | None = None, *state: Any, body: Any) -> tuple:
    if trips is None and proceed is None:
        raise ValueError("the loop never ends")
    true = from_dims([True], () if proceed is None else proceed.shape, BOOL)  # type: ignore[arg-type]

    def once(step: Value, *values: Any) -> tuple[Value, list[Any], list[Value]]:
        again, *results = body(*map(_as_declared, (step, true), body.proto.input), *values)
        return reshape(true if proceed is None else again, ()), results[: len(state)], results[len(state) :]

    start, first, count = reshape(proceed or true, ()), regions.mark(), trips and number_if_known(trips)
    if any(isinstance(x, list) for x in state):
        integers(trips or ()), integers(start)  # has the back end compile for each value, so that it can return them
    ways = [
        functools.partial(_repeated, trips, start, list(state), once),
        functools.partial(_unrolled, trips, start, list(state), once, len(body.proto.output) - 1),
    ]
    # Unrolled, a loop whose shapes change has shapes that are known, and sequences that are lists.
    if count is not None and count <= _MOST_UNROLLED and any(isinstance(x, list) for x in state):
        ways.reverse()
    try:
        results, checks = _attempt(ways[0])
    except TccError as error:
        try:
            results, checks = _attempt(ways[1])
        except UnknownValueError as other:
            raise other if isinstance(error, UnknownValueError) else error from None
    if count is not None and count <= _SHORT and _measures(first, results):
        with contextlib.suppress(TccError):
            results, checks = _attempt(ways[1])
    listed().extend(checks)
    return results


def _attempt(way: Callable[[], tuple]) -> tuple[tuple, list[Value]]:
    with tentative(), checking() as checks:
        return way(), checks


def _measures(start: Value, results: Sequence[Any]) -> bool:
    nodes = Graph((), tuple(x for x in results if isinstance(x, Value))).nodes
    return any(body.measures for node in nodes if node.serial > start.node.serial for body in node.op.regions)


def _as_declared(x: Value, port: onnx.ValueInfoProto) -> Value:
    """A body may take its counter and its condition as tensors of one element, of any rank."""
    declared = port.type.tensor_type
    return reshape(x, [1] * len(declared.shape.dim)) if declared.HasField("shape") else x


class _Reformed(Exception):
    """A round gives sequences that the forms of those that it was given cannot hold."""


def _repeated(trips: Value | None, start: Value, state: list[Any], once: Callable[..., Any]) -> tuple:
    """The rows that the rounds give are carried as sequences, after the state."""
    first, carried = regions.mark(), len(state)

    def within(step: Value, flag: Value) -> Value:
        return flag if trips is None else flag & (step < reshape(trips, ()))

    def advance(step: Value, *values: Value) -> regions.Round:
        nonlocal state
        current = _rebuilt(state, values)
        with region() as checks:
            again, updated, rows = once(step, *current[:carried])
        if len(state) < carried + len(rows):
            state = [*state, *(TensorList.of([], row, first) for row in _tensors(rows))]
            raise _Reformed
        updated = [*updated, *(x.appended(row) for x, row in zip(current[carried:], rows, strict=True))]
        if (reformed := [_matched(*pair, first) for pair in zip(state, updated, strict=True)]) != state:
            state = reformed
            raise _Reformed
        is_counted = trips and not _depends_on_data(trips) and number_if_known(start) and number_if_known(again)
        rounds = maximum(dims(trips)[0], 0) if trips and is_counted else None
        new = _flattened([_matched(*pair, first) for pair in zip(updated, state, strict=True)])
        return regions.Round(within(step + 1, again), [step + 1, *new], checks, rounds)

    while True:
        with contextlib.suppress(_Reformed):
            _, *values = regions.loop(within(as_value(0), start), [as_value(0), *_flattened(state)], advance, listed())
            break
    results = _rebuilt(state, values)
    for rows in results[carried:]:
        rows.require_alike(insist)
    return *results[:carried], *(rows.stacked() for rows in results[carried:])


def _unrolled(trips: Value | None, proceed: Value, state: list[Any], once: Callable[..., Any], outputs: int) -> tuple:
    rows: list[list[Value]] = []
    while (trips is None or is_at_most(len(rows) + 1, known(trips).item())) and _holds(proceed):
        if len(rows) == _MOST_UNROLLED:
            raise ValueError(f"its shapes change from round to round, for more than {_MOST_UNROLLED} rounds")
        proceed, state, row = once(from_dims([len(rows)], ()), *state)
        rows.append(row)
    if not rows and outputs > len(state):
        raise InvalidGraphError("a loop of no rounds does not show the shape of its rows")
    return *state, *(stack(column, 0) for column in zip(*rows, strict=True))


@rule("Scan")
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    opset: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple:
    if opset < 9:
        return batched_scan(inputs[0], _tensors(inputs[1:]), body, num_scan_inputs, directions)
    state, sequences = _tensors(inputs[:-num_scan_inputs]), list[Value]()
    for x, axis, backwards in itertools.zip_longest(inputs[len(state) :], scan_input_axes, scan_input_directions):
        x = move_axis(x, axis_of(axis or 0, x.rank), 0)
        x = conform(x, 0, (sequences or [x])[0].shape[0])
        sequences.append(flip(x, 0) if backwards else x)

    checks: list[Value] = []

    def advance(step: Value, *values: Value) -> tuple[list[Value], list[Value]]:
        with region() as made:
            results = _tensors(body(*values, *(regions.at_step(x, 0, step) for x in sequences)))
        checks.extend(made)
        return results[: len(state)], results[len(state) :]

    results, stacks = regions.scan(sequences[0].shape[0], state, advance, checks=checks, listed=listed())
    for x, axis, backwards in itertools.zip_longest(stacks, scan_output_axes, scan_output_directions):
        results.append(move_axis(flip(x, 0) if backwards else x, 0, axis_of(axis or 0, x.rank)))
    return tuple(results)
