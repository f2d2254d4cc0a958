"""Sequences and optionals. Their structure is settled at import: a sequence is a list, an empty optional is None."""

from typing import Any

from tcc.frontend.onnx.folding import from_dims, number
from tcc.frontend.onnx.registry import axis_of, moves, rule
from tcc.frontend.onnx.rules.shapes import concat, pieces, sizes_of
from tcc.relay_ir.dtypes import BOOL
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops.views import squeeze, unsqueeze


@rule("SequenceEmpty")
def sequence_empty(*, dtype: int | None = None) -> list[Value]:
    return []


@rule("SequenceConstruct")
def sequence_construct(*parts: Value) -> list[Value]:
    return list(parts)


@rule("SequenceLength")
def sequence_length(sequence: list[Value]) -> Value:
    return from_dims([len(sequence)], ())


@rule("SequenceAt")
def sequence_at(sequence: list[Value], position: Value) -> Value:
    return sequence[number(position)]


@rule("SequenceInsert")
def sequence_insert(sequence: list[Value], x: Value, position: Value | None = None) -> list[Value]:
    at = len(sequence) if position is None else number(position)
    if abs(at) > len(sequence):
        raise ValueError(f"the sequence has no position {at}")
    return [*sequence[:at], x, *sequence[at:]]


@rule("SequenceErase")
def sequence_erase(sequence: list[Value], position: Value | None = None) -> list[Value]:
    rest = list(sequence)
    del rest[-1 if position is None else number(position)]
    return rest


@rule("SequenceMap")
def sequence_map(first: list[Value], *others: Value | list[Value], body: Any, outputs: list[bool]) -> tuple:
    columns = [x if isinstance(x, list) else [x] * len(first) for x in (first, *others)]
    rows = [body(*row) for row in zip(*columns, strict=True)]
    return tuple([row[n] for row in rows] for n in range(len(outputs)))


@moves("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> list[Value]:
    axis = axis_of(axis, x.rank)
    if split is not None and split.rank:
        return pieces(x, axis, sizes_of(split))
    length, each = number(as_value(x.shape[axis])), 1 if split is None else number(split)
    parts = pieces(x, axis, [min(each, length - start) for start in range(0, length, each)])
    return parts if keepdims or split is not None else [squeeze(part, [axis]) for part in parts]


@rule("ConcatFromSequence")
def concat_from_sequence(sequence: list[Value], *, axis: int, new_axis: int) -> Value:
    axis = axis_of(axis, sequence[0].rank + new_axis)
    return concat(*(unsqueeze(x, axis) if new_axis else x for x in sequence), axis=axis)


@rule("Optional")
def optional(x: Any = None, *, type: Any = None) -> Any:
    return x


@rule("OptionalHasElement")
def optional_has_element(x: Any = None) -> Value:
    return from_dims([x is not None], (), BOOL)


@rule("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x
