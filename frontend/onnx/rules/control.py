"""Branches and loops. They run in generated code, unless they change a shape: then they are followed at import."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from tcc.frontend.assumptions import is_at_most
from tcc.frontend.onnx.folding import UnknownValueError, conform, dims, from_dims, number_if_known
from tcc.frontend.onnx.registry import axis_of, rule
from tcc.frontend.onnx.rules.early import batched_scan
from tcc.relay_ir.dtypes import BOOL
from tcc.relay_ir.errors import InvalidGraphError, TccError
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import regions
from tcc.relay_ir.ops.movement import stack
from tcc.relay_ir.ops.views import flip, move_axis, reshape
from tcc.relay_ir.symbolic import maximum

Body = Callable[..., list[Any]]
_MOST_UNROLLED = 1024


def _holds(condition: Value) -> bool:
    (truth,) = dims(condition)
    return is_at_most(1, truth)


def _tensors(values: Sequence[Any]) -> list[Value]:
    if not all(isinstance(x, Value) for x in values):
        raise InvalidGraphError("only plain tensors pass through a region")
    return list(values)


@rule("If")
def if_(condition: Value, *, then_branch: Body, else_branch: Body) -> tuple:
    lengths: set[tuple[int | None, ...]] = set()

    def flattened(body: Body) -> list[Value]:
        results = body()
        lengths.add(tuple(len(x) if isinstance(x, list) else None for x in results))
        if len(lengths) > 1:
            raise InvalidGraphError("the branches give sequences of different lengths")
        return _tensors([part for x in results for part in (x if isinstance(x, list) else [x])])

    if number_if_known(condition) is None:
        try:
            sides = functools.partial(flattened, then_branch), functools.partial(flattened, else_branch)
            flat = iter(regions.branch(reshape(condition, ()), *sides))
            return tuple(next(flat) if n is None else list(itertools.islice(flat, n)) for n in lengths.pop())
        except TccError as error:
            # A branch that a dynamic size rules out need not even fit the shapes.
            if not isinstance(error, InvalidGraphError) and _depends_on_data(condition):
                raise
    return tuple(then_branch() if _holds(condition) else else_branch())


def _depends_on_data(value: Value) -> bool:
    try:
        dims(value)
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

    start = reshape(proceed or true, ())
    try:
        if len(body.proto.output) > 1 + len(state):
            return _counted_loop(trips, start, _tensors(state), once)
        return _open_loop(trips, start, _tensors(state), once)
    except (InvalidGraphError, UnknownValueError):
        return _unrolled(trips, start, list(state), once)


def _as_declared(x: Value, port: onnx.ValueInfoProto) -> Value:
    """A body may take its counter and its condition as tensors of one element, of any rank."""
    declared = port.type.tensor_type
    return reshape(x, [1] * len(declared.shape.dim)) if declared.HasField("shape") else x


def _open_loop(trips: Value | None, start: Value, state: list[Value], once: Callable[..., Any]) -> tuple:
    def within(step: Value, flag: Value) -> Value:
        return flag if trips is None else flag & (step < reshape(trips, ()))

    def advance(step: Value, *values: Value) -> tuple[Value, list[Value]]:
        again, updated, _ = once(step, *values)
        return within(step + 1, again), [step + 1, *_tensors(updated)]

    return tuple(regions.loop(within(as_value(0), start), [as_value(0), *state], advance)[1:])


def _counted_loop(trips: Value | None, start: Value, state: list[Value], once: Callable[..., Any]) -> tuple:
    """A loop that stacks a row for each round must know how many there will be."""

    def advance(step: Value, *values: Value) -> tuple[list[Value], list[Value]]:
        again, updated, rows = once(step, *values)
        if not _holds(again):
            raise UnknownValueError
        return _tensors(updated), _tensors(rows)

    if trips is None:
        raise UnknownValueError
    last, stacks = regions.scan(maximum(dims(trips)[0], 0) if _holds(start) else 0, state, advance)
    return *last, *stacks


def _unrolled(trips: Value | None, proceed: Value, state: list[Any], once: Callable[..., Any]) -> tuple:
    rows: list[list[Value]] = []
    while (trips is None or is_at_most(len(rows) + 1, dims(trips)[0])) and _holds(proceed):
        if len(rows) == _MOST_UNROLLED:
            raise ValueError(f"its shapes change from round to round, for more than {_MOST_UNROLLED} rounds")
        proceed, state, row = once(from_dims([len(rows)], ()), *state)
        rows.append(row)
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

    def advance(step: Value, *values: Value) -> tuple[list[Value], list[Value]]:
        results = _tensors(body(*values, *(regions.at_step(x, 0, step) for x in sequences)))
        return results[: len(state)], results[len(state) :]

    results, stacks = regions.scan(sequences[0].shape[0], state, advance)
    for x, axis, backwards in itertools.zip_longest(stacks, scan_output_axes, scan_output_directions):
        results.append(move_axis(flip(x, 0) if backwards else x, 0, axis_of(axis or 0, x.rank)))
    return tuple(results)
