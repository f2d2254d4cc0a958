"""Sequences and optionals. An empty optional is None. A sequence is a list, or if its length varies a `TensorList`."""

from typing import Any

from tcc.frontend.onnx.bodies import insist
from tcc.frontend.onnx.folding import UnknownValueError, from_dims, integers, number
from tcc.frontend.onnx.registry import axis_of, moves, rule
from tcc.frontend.onnx.rules.shapes import concat, pieces, sizes_of
from tcc.relay_ir.dtypes import BOOL, INT64
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops.lists import TensorList
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.regions import mark
from tcc.relay_ir.ops.views import move_axis, reshape, squeeze, unsqueeze

_Sequence = list[Value] | TensorList


@rule("SequenceEmpty")
def sequence_empty(*, dtype: int | None = None) -> list[Value]:
    return []


@rule("SequenceConstruct")
def sequence_construct(*parts: Value) -> list[Value]:
    return list(parts)


@rule("SequenceLength")
def sequence_length(sequence: _Sequence) -> Value:
    return from_dims([sequence.length if isinstance(sequence, TensorList) else len(sequence)], ())


@rule("SequenceAt")
def sequence_at(sequence: _Sequence, position: Value) -> Value:
    if isinstance(sequence, list):
        if isinstance(at := integers(position)[0], int):
            return sequence[at]
        sequence = TensorList.of(sequence, sequence[0], mark())
    return sequence.item(reshape(position, ()))


@rule("SequenceInsert")
def sequence_insert(sequence: _Sequence, x: Value, position: Value | None = None) -> _Sequence:
    if isinstance(sequence, TensorList):
        if position is not None and integers(position) != [sequence.length]:
            raise UnknownValueError
        return sequence.appended(x)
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
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> _Sequence:
    axis = axis_of(axis, x.rank)
    if split is not None and split.rank:
        if isinstance(split.numel, int):
            return pieces(x, axis, sizes_of(split))
        lengths = split.cast(INT64)
        fits = fold("add", lengths, [0]).eq(x.shape[axis]) & (fold("min", lengths, [0]) >= 0)
        insist(reshape(fits, ()), "the lengths of the pieces do not add up to that of the tensor.")
        return TensorList.split(x, axis, lengths)
    if not isinstance(x.shape[axis], int) and (split is None or number(split) == 1):
        return TensorList.split(x, axis, None, keeps_axis=bool(keepdims) or split is not None)
    length, each = number(as_value(x.shape[axis])), 1 if split is None else number(split)
    parts = pieces(x, axis, [min(each, length - start) for start in range(0, length, each)])
    return parts if keepdims or split is not None else [squeeze(part, [axis]) for part in parts]


@rule("ConcatFromSequence")
def concat_from_sequence(sequence: _Sequence, *, axis: int, new_axis: int) -> Value:
    if isinstance(sequence, TensorList):
        axis = axis_of(axis, len(sequence.sizes) + new_axis)
        insist(as_value(sequence.length) > 0, "an empty sequence cannot be joined.")
        sequence.require_alike(insist, None if new_axis else axis)
        return move_axis(sequence.stacked(), 0, axis) if new_axis else sequence.joined(axis)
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
