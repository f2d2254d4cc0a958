"""Computes at import the tensors that decide shapes, and gives sizes that must agree one spelling.

Values come from the operators' own definitions in the IR. An element that depends on a dynamic size is a `Dim`.
One that depends on data is a 0-d tensor, which generated code measures if it is used as a size.
"""

import contextlib
import contextvars
import functools
import itertools
from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, cast

import numpy as np

from tcc.frontend.assumptions import is_at_most, is_equal, needing
from tcc.relay_ir.dtypes import BOOL, INT64, DType
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Graph, Input, Node, Operand, Value, as_value, constant, setting
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.interpreter import evaluate, interpret
from tcc.relay_ir.ops.measures import measure, measured, symbols_of
from tcc.relay_ir.ops.movement import Concat, stack
from tcc.relay_ir.ops.views import narrow, reshape, select
from tcc.relay_ir.primitives import PRIMITIVES
from tcc.relay_ir.symbolic import Dim, Expr, digest, free, maximum, minimum, substitute, typical, weight
from tcc.relay_ir.terms import Datum, Term, load

_LONGEST_SHAPE = 64
_USUAL_LENGTH, _USUAL_SIDE = 256, 16  # what kernels are tuned for, where one size depends on data and where several do
# A product of a size and a float is exact, as a fraction is, only while the float has few bits.
_FINEST_FRACTION = 256


class UnknownValueError(TccError):
    """A shape depends on something that is not known at import: the values of `inputs`, if there are any."""

    def __init__(self, inputs: Sequence[Value] = ()) -> None:
        super().__init__()
        self.inputs, self.place = tuple(inputs), "the model"

    @property
    def names(self) -> list[str]:
        return [value.op.label for value in self.inputs if isinstance(value.op, Input)]

    def __str__(self) -> str:
        if not self.inputs:
            return f"tcc cannot follow how a shape in {self.place} depends on a dynamic size.\nFix that size."
        return (
            f"a shape or an axis in {self.place} depends on the values of {', '.join(map(repr, self.names))}.\n"
            "Make them constants of the model, or run it with tcc.onnx_backend, which compiles for each such value."
        )


class _Ratio(NamedTuple):
    """A float that depends on a dynamic size."""

    top: Dim
    bottom: int = 1


_known: contextvars.ContextVar[ChainMap[Any, Any]] = contextvars.ContextVar("known")
"""The array of each value; and under pairs, what `_partly` and `as_size` have found."""
_to_specialise: contextvars.ContextVar[Collection[str]] = contextvars.ContextVar("to_specialise")


@contextlib.contextmanager
def folding(to_specialise: Collection[str] = ()) -> Iterator[None]:
    """The span of one import. A size that depends on one of the named inputs is an error, and is not measured."""
    with setting(_known, ChainMap()), setting(_to_specialise, to_specialise):
        yield


def scoped() -> contextlib.AbstractContextManager[None]:
    """What is found in a branch or a loop may rest on checks that run only there."""
    return setting(_known, _known.get().new_child())


def known(value: Value) -> np.ndarray:
    """The elements of a tensor. The array holds objects if any of them depends on a dynamic size."""
    arrays = _known.get()
    if value not in arrays:
        nodes = Graph((), (value,)).nodes
        if inputs := [Value(node) for node in nodes if isinstance(node.op, Input)]:
            raise UnknownValueError(inputs)
        for node in nodes:
            if Value(node) not in arrays:
                arrays.update(zip(node.results, _evaluate(node, [arrays[x] for x in node.operands]), strict=True))
    return arrays[value]


def integers(value: Value | Sequence[int]) -> list[Dim | Value]:
    """The elements of an integer tensor, or of the attribute that older opsets have in its place."""
    if not isinstance(value, Value):
        return list(value)
    if value.dtype.is_float:
        raise ValueError(f"it needs integers, not {value.dtype}")
    try:
        return known(value).ravel().tolist()
    except UnknownValueError as error:
        if not _is_shape(value) or any(name in _to_specialise.get() for name in error.names):
            raise
    return _partly(value).ravel().tolist()


def dims(value: Value | Sequence[int]) -> list[Dim]:
    """Like `integers`, for sizes. It is an index error at the call if one that depends on data is negative."""
    return as_sizes(integers(value))


def as_sizes(elements: Sequence[Dim | Value]) -> list[Dim]:
    usual = _USUAL_LENGTH if sum(isinstance(x, Value) for x in elements) == 1 else _USUAL_SIDE
    return [as_size(x, usual) for x in elements]


def as_size(x: Dim | Value, usual: int) -> Dim:
    if not isinstance(x, Value):
        return x
    if (key := ("size", x)) not in (found := _known.get()):
        graph = Graph((), (x,))
        if not any(isinstance(node.op, Input) or measured(*symbols_of(node)) for node in graph.nodes):
            example = {symbol: symbol.typical for node in graph.nodes for symbol in symbols_of(node)}
            usual = int(interpret(graph, [], example)[0])
        found[key] = measure(x, max(usual, 2))
    return found[key]


def _is_shape(value: Value) -> bool:
    is_small = not free(*value.shape) and value.typical_numel <= _LONGEST_SHAPE
    return is_small and not value.dtype.is_float


def _partly(value: Value) -> np.ndarray:
    """Like `known`, with a 0-d tensor for each element that is not. Where one is only moved, it stays the same."""
    if (key := ("partly", value)) not in (found := _known.get()):
        with contextlib.suppress(UnknownValueError):
            return known(value)
        flat, op, shape = reshape(value, (value.numel,)).cast(INT64), value.op, cast(tuple[int, ...], value.shape)
        found[key] = array = np.empty(shape, object)
        is_followed = hasattr(op, "element") and all(map(_is_shape, value.operands))
        arrays = [*map(_partly, value.operands)] if is_followed else []
        for number, index in enumerate(np.ndindex(*shape)):
            array[index] = select(flat, 0, number)
            if is_followed:
                with contextlib.suppress(UnknownValueError):
                    array[index] = _element(op.element(index, *_operands(value.node)), arrays)
    return found[key]


def numbers(value: Value | Sequence[Any]) -> list[Any]:
    """Like `dims`, for elements of any type that must not depend on a dynamic size."""
    if not isinstance(value, Value):
        return list(value)
    if (array := known(value.widened())).dtype == object:
        raise UnknownValueError
    return array.ravel().tolist()


def number(value: Value) -> Any:
    (only,) = numbers(value)
    return only


def number_if_known(value: Value) -> Any:
    try:
        return number(value) if value.numel == 1 else None
    except UnknownValueError:
        return None


def from_dims(elements: Sequence[Dim], shape: Sequence[int], dtype: DType = INT64) -> Value:
    array = _packed(elements, shape, dtype)
    symbolic = array.dtype == object
    value = reshape(stack([as_value(x, dtype) for x in elements], 0), shape) if symbolic else constant(array)
    _known.get()[value] = array
    return value


def fold_sizes(result: Value, operands: Sequence[Value]) -> Value:
    """The result of arithmetic on dynamic sizes in its simplest form, so that what is static becomes a constant."""
    arrays = _known.get()
    is_small = isinstance(result.numel, int) and result.numel <= _LONGEST_SHAPE
    if is_small and any(x in arrays and arrays[x].dtype == object for x in operands):
        with contextlib.suppress(TccError):
            array = known(result)
            if array.dtype != object or not result.dtype.is_float:
                return from_dims(array.ravel().tolist(), array.shape, result.dtype)
    return result


def assume_equal(a: Dim, b: Dim) -> None:
    if typical(a) != typical(b) and not measured(a - b):
        raise ValueError(f"the sizes {a} and {b} must be equal")
    with needing():
        is_equal(a, b)


def conform(x: Value, axis: int, size: Dim) -> Value:
    """The same tensor, with one axis's size spelled another way."""
    assume_equal(x.shape[axis], size)
    return narrow(x, axis % x.rank, 0, size)


def broadcastable(*values: Value, skip: int = 0) -> list[Value]:
    """The same tensors, with one spelling for the dynamic sizes that must agree. The last `skip` axes need not."""
    result = list(values)
    for axis in range(-max(x.rank for x in values), -skip):
        sizes = {x.shape[axis] for x in values if x.rank >= -axis} - {1}
        if len(sizes) > 1 and free(*sizes):
            size = min(sizes, key=lambda n: (typical(n) == 1, bool(measured(n)), weight(n), digest(n)))
            for n, x in enumerate(result):
                if x.rank >= -axis and (own := x.shape[axis]) != 1:
                    if measured(own) and not measured(size):  # it may turn out to be 1
                        assume_equal((own - 1) * (own - size), 0)
                        result[n] = narrow(x, axis % x.rank, 0, size, _is_less(1, own))
                    else:
                        result[n] = conform(x, axis, size if typical(own) == typical(size) or measured(own) else 1)
    return result


def _packed(elements: Sequence[Any], shape: Sequence[Dim], dtype: DType) -> np.ndarray:
    symbolic = any(isinstance(x, Expr | _Ratio) for x in elements)
    array = np.fromiter(elements, object, len(elements)) if symbolic else np.array(elements, dtype.numpy)
    return array.reshape(shape)  # type: ignore[arg-type]


def _evaluate(node: Node, arrays: list[np.ndarray]) -> list[np.ndarray]:
    op = node.op
    if op.regions or any(free(*result.shape) for result in node.types):
        raise UnknownValueError
    attributes = [x for value in vars(op).values() for x in (value if isinstance(value, tuple) else (value,))]
    if not free(*attributes) and all(array.dtype != object for array in arrays):
        return evaluate(node, arrays, {})
    dtype, shape = node.types[0]
    if isinstance(op, Concat):
        return [np.concatenate([array.astype(object) for array in arrays], op.axis)]
    if not hasattr(op, "element"):
        raise UnknownValueError
    elements = [_element(op.element(index, *_operands(node)), arrays) for index in np.ndindex(*shape)]  # type: ignore[arg-type]
    return [_packed(elements, shape, dtype)]


def _operands(node: Node) -> list[Operand]:
    return [Operand(x.dtype, x.shape, functools.partial(_load, n, x.dtype)) for n, x in enumerate(node.operands)]


def _load(operand: int, dtype: DType, index: Index) -> Term:
    return load(operand, dtype, *index)


def _element(term: Term, arrays: list[np.ndarray]) -> Any:
    operands = term.operands
    match term.op:
        case "const":
            return term.number
        case "index":
            return operands[0]
        case "nonnegative":
            return _is_less(-1, operands[0])
        case "checked":
            return _element(operands[0], arrays)
        case "load":
            array = arrays[operands[0]]
            index = [_element(i.term, arrays) if isinstance(i, Datum) else i for i in operands[1:]]
            if not all(isinstance(i, int) and 0 <= i < size for i, size in zip(index, array.shape, strict=True)):
                raise UnknownValueError
            return array.item(*index)
        case "reduce":
            combine, body, *over = operands
            steps = itertools.product(*(range(counter.extent) for counter in over))
            parts = [_element(substitute(body, dict(zip(over, step, strict=True))), arrays) for step in steps]
            return functools.reduce(lambda a, b: _apply(combine, term.dtype, term.dtype, a, b), parts)
        case "where" | "guard":
            condition = _element(operands[0], arrays)
            if not isinstance(condition, Expr | Value):
                return _element(operands[1 if condition else 2], arrays)
            sides = [_element(x, arrays) for x in operands[1:]]
            if term.dtype.is_float or any(isinstance(x, Value) for x in (condition, *sides)):
                raise UnknownValueError
            return condition * sides[0] + (1 - condition) * sides[1]
    return _apply(term.op, operands[0].dtype, term.dtype, *(_element(x, arrays) for x in operands))


def _is_less(a: Dim, b: Dim) -> Dim:
    """1 or 0, as an expression."""
    return minimum(maximum(b - a, 0), 1)


def _quotient(a: Dim, b: Dim) -> Dim:
    if not is_at_most(1, b):
        raise UnknownValueError
    return a // b if is_at_most(0, a) else -(-a // b)


_ON_SIZES: dict[str, Any] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": lambda a: maximum(a, -a),
    "div": _quotient,
    "fmod": lambda a, b: a % b if is_at_most(0, a) and is_at_most(1, b) else a - b * _quotient(a, b),
    "max": maximum,
    "min": minimum,
    "lt": _is_less,
    "le": lambda a, b: _is_less(a, b + 1),
    "eq": lambda a, b: 1 - _is_less(a, b) - _is_less(b, a),
    "ne": lambda a, b: _is_less(a, b) + _is_less(b, a),
}
_ON_FLAGS = _ON_SIZES | {"and": minimum, "or": maximum, "xor": _ON_SIZES["ne"], "not": lambda a: 1 - a}


def _apply(name: str, source: DType, dtype: DType, *operands: Any) -> Any:
    if any(isinstance(x, Value) for x in operands):
        raise UnknownValueError
    if not any(isinstance(x, Expr | _Ratio) for x in operands):
        arrays = [np.array(x, source.numpy) for x in operands]
        if name == "bitcast" or (name in ("div", "fmod") and dtype.is_integer and not operands[1]):
            raise UnknownValueError
        with np.errstate(all="ignore"):
            result = (arrays[0] if name == "cast" else PRIMITIVES[name].function(*arrays)).astype(dtype.numpy).item()
        return int(result) if dtype is BOOL else result
    if name == "cast":
        (x,) = operands
        if dtype.size >= 4:
            ratio = x if isinstance(x, _Ratio) else _Ratio(x)
            if not (source.is_float and dtype.is_float and ratio.bottom & (ratio.bottom - 1)):
                return ratio if dtype.is_float else _unwrapped(x, dtype) if isinstance(x, Expr) else _quotient(*ratio)
        elif dtype is BOOL and isinstance(x, Expr):
            return _ON_SIZES["ne"](x, 0)
    elif source.is_float:
        return _on_ratios(name, *map(_as_ratio, operands))
    elif name in (table := _ON_FLAGS if source is BOOL else _ON_SIZES):
        result = table[name](*(x if isinstance(x, Expr) else int(x) for x in operands))
        return result if dtype is BOOL or dtype.is_signed else _unwrapped(result, dtype)
    raise UnknownValueError


def _unwrapped(x: Dim, dtype: DType) -> Dim:
    """A size stands for an integer of a type only while it fits. One that wraps is left to generated code."""
    if not dtype.lowest <= typical(x) <= dtype.highest:
        raise UnknownValueError
    if not dtype.is_signed or dtype.size < 8:
        is_at_most(int(dtype.lowest), x)
    if dtype.size < 8:
        is_at_most(x, int(dtype.highest))
    return x


def _as_ratio(x: Any) -> _Ratio:
    if isinstance(x, _Ratio):
        return x
    if not np.isfinite(x) or Fraction(x).denominator > _FINEST_FRACTION:
        raise UnknownValueError
    return _Ratio(*x.as_integer_ratio())


def _on_ratios(name: str, a: _Ratio, b: _Ratio | None = None) -> _Ratio:
    if b is None:
        if name in ("floor", "ceil"):
            return _Ratio(a.top // a.bottom if name == "floor" else -(-a.top // a.bottom))
    elif not any(x.bottom & (x.bottom - 1) for x in (a, b)):  # any other quotient has been rounded
        if name in ("add", "sub", "max", "min"):
            return _Ratio(_ON_SIZES[name](a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)
        if name == "mul":
            return _Ratio(a.top * b.top, a.bottom * b.bottom)
        if name == "div" and isinstance(b.top, int) and b.top > 0:
            return _Ratio(a.top * b.bottom, a.bottom * b.top)
    raise UnknownValueError
