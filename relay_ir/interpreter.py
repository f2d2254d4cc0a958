"""The reference interpreter: evaluates each operator's term with numpy, over all indices at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tcc.relay_ir import symbolic
from tcc.relay_ir.errors import FAULTS, DivisionByZeroError, Failure, IndexOutOfRangeError
from tcc.relay_ir.graph import Graph, Input, Node, Operand, Value
from tcc.relay_ir.indexing import counters, dense_strides, position
from tcc.relay_ir.ops.checks import Demand, Exit
from tcc.relay_ir.ops.control import If, While
from tcc.relay_ir.ops.measures import Measure
from tcc.relay_ir.primitives import PRIMITIVES, identity
from tcc.relay_ir.symbolic import Binary, Dim, Symbol, counter, stride_of, subexpressions, substitute, terms, typical
from tcc.relay_ir.terms import Datum, Term, load, walk

Sizes = Mapping[Symbol, int]
_INDEX_OPS = {"//": np.floor_divide, "%": np.mod, "min": np.minimum, "max": np.maximum}


def interpret(
    graph: Graph, inputs: Sequence[np.ndarray], sizes: Sizes | None = None, step: Callable[..., Any] | None = None
) -> list[np.ndarray]:
    """The graph's outputs. Symbols that are whole dimensions of an input need not be given in `sizes`.

    `step` takes the place of `evaluate`.
    """
    values = dict(zip(graph.inputs, inputs, strict=True))
    known = dict(sizes or {})
    for value, array in values.items():
        known |= {dim: size for dim, size in zip(value.shape, array.shape, strict=False) if isinstance(dim, Symbol)}
    remaining = {value: len(users) for value, users in graph.users.items()}
    for node in graph.nodes:
        if not isinstance(node.op, Input):
            results = (step or evaluate)(node, [values[x] for x in node.operands], known)
            values.update(zip(node.results, results, strict=True))
        if isinstance(node.op, Measure):
            known[node.op.symbol] = int(values[Value(node)])
        for operand in node.operands:
            remaining[operand] -= 1
            if not remaining[operand]:
                del values[operand]
    return [values[value] for value in graph.outputs]


def evaluate(node: Node, arrays: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
    """One node's results. They may be read-only views of the operands."""
    op = node.op
    if isinstance(op, If):
        return interpret(op.then if arrays[0] else op.otherwise, arrays[1:], sizes)
    if isinstance(op, While):
        state, carried = list(arrays), len(node.types)
        while state[0]:
            state[:carried] = interpret(op.body, state, sizes)
        return state[:carried]
    if isinstance(op, Demand) and not symbolic.holds(op.dim, op.relation, sizes):
        raise IndexOutOfRangeError
    if isinstance(op, Exit):
        return [np.array(True)]
    with np.errstate(all="ignore"):
        if hasattr(op, "evaluate"):
            results = op.evaluate(*arrays)
            return list(results) if isinstance(results, list | tuple) else [results]
        ((dtype, shape),) = node.types
        concrete = tuple(substitute(size, sizes) for size in shape)
        if 0 in concrete:
            return [np.empty(concrete, dtype.numpy)]
        operands = [
            Operand(x.dtype, x.shape, functools.partial(lambda n, x, index: load(n, x.dtype, *index), n, x))
            for n, x in enumerate(node.operands)
        ]
        term = substitute(op.element(counters("i", shape), *operands), sizes)
        axes = [counter(f"i{axis}", size) for axis, size in enumerate(concrete)]
        return [evaluate_term(term, axes, arrays)]


def evaluate_term(term: Term, axes: Sequence[Symbol], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The term at each value of the counters. A load names one of the arrays by its number."""
    reduced = dict.fromkeys(c for part in walk([term]) if part.op == "reduce" for c in part.operands[2:])
    with np.errstate(all="ignore"):
        result = _Grid([*axes, *reduced], list(arrays)).term(term)
    return np.broadcast_to(result.reshape(result.shape[: len(axes)]), [typical(axis.extent) for axis in axes])


class _Grid:
    """Evaluates terms as arrays with one axis for each counter."""

    def __init__(self, axes: list[Symbol], arrays: list[np.ndarray], live: Any = True) -> None:
        self.axes, self.arrays = axes, arrays
        self.live = live  # where the enclosing guards hold: errors elsewhere do not count
        self.memo: dict[Term, np.ndarray] = {}

    def index(self, dim: Dim) -> Any:
        if isinstance(dim, Symbol):
            return np.arange(typical(dim.extent)).reshape([-1 if axis is dim else 1 for axis in self.axes])
        if isinstance(dim, Binary):
            return _INDEX_OPS[dim.op](self.index(dim.a), self.index(dim.b))
        if isinstance(dim, Datum):
            return self.term(dim.term)
        return sum(functools.reduce(np.multiply, map(self.index, atoms), factor) for atoms, factor in terms(dim))

    def term(self, term: Term) -> np.ndarray:
        if term not in self.memo:
            result = np.asarray(self._compute(term)).astype(term.dtype.numpy, copy=False)
            self.memo[term] = result.reshape(result.shape or (1,) * len(self.axes))
        return self.memo[term]

    def _compute(self, term: Term) -> Any:
        operands = term.operands
        match term.op:
            case "const":
                return np.array(term.number, term.dtype.numpy)
            case "index":
                return self.index(operands[0])
            case "nonnegative":
                return self.index(operands[0]) >= 0
            case "load":
                return self._load(operands[0], operands[1:])
            case "cast":
                return self.term(operands[0])
            case "bitcast":
                return self.term(operands[0]).view(term.dtype.numpy)
            case "where":
                return np.where(*map(self.term, operands))
            case "guard":
                holds = self.term(operands[0])
                sides = zip((holds, ~holds), operands[1:], strict=True)
                return np.where(holds, *(_Grid(self.axes, self.arrays, self.live & on).term(x) for on, x in sides))
            case "checked":
                index = self.term(operands[0])
                if (self.live & ((index < 0) | (index >= self.index(operands[1])))).any():
                    raise IndexOutOfRangeError
                return index
            case "fault":
                if np.any(self.live):
                    raise operands[0].error() if isinstance(operands[0], Failure) else FAULTS[operands[0]]()
                return 0
            case "reduce":
                return self._reduce(*operands)
        arrays = [self.term(operand) for operand in operands]
        if term.op in ("div", "fmod") and term.dtype.is_integer and (self.live & (arrays[1] == 0)).any():
            raise DivisionByZeroError
        return PRIMITIVES[term.op].function(*arrays)

    def _reduce(self, combine: str, body: Term, *over: Symbol) -> Any:
        def spread(term: Term) -> np.ndarray:
            array = self.term(term)
            return np.broadcast_to(
                array, [typical(a.extent) if a in over else n for a, n in zip(self.axes, array.shape, strict=True)]
            )

        reduced = tuple(self.axes.index(axis) for axis in over)
        if combine == "add" and body.op == "mul":  # a contraction, which need not be held whole
            labels = list(range(len(self.axes)))
            a, b = map(spread, body.operands)
            kept = [n for n in labels if n not in reduced]
            return np.expand_dims(np.einsum(a, labels, b, labels, kept, optimize=True), reduced)
        function: Any = PRIMITIVES[combine].function
        return function.reduce(spread(body), reduced, keepdims=True, initial=identity(combine, body.dtype))

    def _load(self, number: int, index: Sequence[Dim]) -> Any:
        array = self.arrays[number]
        if not array.size:
            return 0
        if self.live is True and not any(isinstance(atom, Datum) for i in index for atom in subexpressions(i)):
            for dense in (False, True):
                offset = position(index, dense_strides(array.shape) if dense else array.strides)
                steps: list[Any] = [stride_of(offset, axis) for axis in self.axes]
                start = substitute(offset, dict.fromkeys(self.axes, 0))
                if isinstance(start, int) and all(isinstance(step, int) for step in steps):
                    shape: Any = [axis.extent if step else 1 for axis, step in zip(self.axes, steps, strict=True)]
                    if dense:
                        first, steps = np.ascontiguousarray(array).ravel()[start:], [n * array.itemsize for n in steps]
                    else:
                        corner: Any = (*(slice(substitute(i, dict.fromkeys(self.axes, 0)), None) for i in index), ...)
                        first = array[corner]
                    bits = first.view(f"u{array.itemsize}")  # as_strided does not know bfloat16
                    return np.lib.stride_tricks.as_strided(bits, shape, steps, writeable=False).view(array.dtype)
        return array[tuple(np.clip(self.index(i), 0, size - 1) for i, size in zip(index, array.shape, strict=True))]
