"""Proves that two entries are the same function, by bringing each value to a normal form. No numbers are sampled.

A value's form is the term for one of its elements. Views, copies and arithmetic on indices vanish into their readers'
terms. Anything else gets a number, which it shares with all that has the same term, and is then a load of that number.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

from tcc.frontend.pytorch.exits import stated_checks
from tcc.relay_ir.dtypes import DType
from tcc.relay_ir.formulas import Keys
from tcc.relay_ir.graph import Constant, Graph, Input, Node, Op, Operand, TensorType, Value
from tcc.relay_ir.identities import simplified
from tcc.relay_ir.indexing import Index, Shape, counters, flatten_index, position, unflatten_index
from tcc.relay_ir.ops.measures import Measure
from tcc.relay_ir.ops.random import Sample
from tcc.relay_ir.ops.reductions import Scan
from tcc.relay_ir.program import Entry, Result, Update
from tcc.relay_ir.symbolic import Dim, Symbol, free, product, substitute
from tcc.relay_ir.terms import Term, load, scalar, walk

_MOST_OPERANDS = 16
_LARGEST_FORMULA = 32


def same_function(a: Entry, b: Entry, sizes: Mapping[Symbol, Dim] | None = None) -> bool:
    """Whether both give the same results and updates, up to rounding, wherever the conditions of both hold.

    False means only that no proof was found. Inputs and state are matched by position, and dynamic sizes by name.
    `sizes` narrows the claim to those values.
    """
    fixed = {symbol.name: size for symbol, size in (sizes or {}).items()}
    known: dict[str, Dim] = {symbol.name: fixed.get(symbol.name, symbol) for symbol in a.sizes}
    bindings = {each: known[each.name] for each in (*a.sizes, *b.sizes) if known.get(each.name, each) is not each}
    arrays = Keys()
    for by_element in (True,) if sizes else (False, True):
        forms = _Forms(bindings, arrays, by_element)
        if forms.entry(a) == forms.entry(b):
            return True
    return False


@dataclass(frozen=True)
class _Form:
    shape: Shape
    term: Term
    """The element at `counters("i", shape)`."""

    def read(self, index: Index) -> Term:
        axes = zip(counters("i", self.shape), index, strict=True)
        return substitute(self.term, {i: at for i, at in axes if isinstance(i, Symbol) and i is not at})

    @property
    def operand(self) -> Operand:
        return Operand(self.term.dtype, self.shape, self.read)


class _Forms:
    """Without `by_element`, no operator is looked into, which is quick and is enough for graphs that are alike."""

    def __init__(self, bindings: Mapping[Symbol, Dim], arrays: Keys, by_element: bool) -> None:
        self._bindings, self._arrays, self._by_element = dict(bindings), arrays, by_element
        self._numbers: dict[Hashable, int] = {}
        self._first_measures: dict[Hashable, Symbol] = {}
        self._made: dict[Hashable, list[_Form]] = {}

    def entry(self, entry: Entry) -> Any:
        graph, results = entry.graph, entry.signature.results
        outputs, checks = self._graph(graph, 0)
        inputs = [self._attribute(value.type, 0) for value in graph.inputs]
        storages = [(result.of_input, result.source) for result in results]
        sharing = [storages.index(storage) for storage in storages]
        windows = [self._result(result, graph, outputs) for result in results]
        updates = [each for each in zip(entry.output_roles, outputs, strict=True) if isinstance(each[0], Update)]
        # As text, in which a NaN equals itself and 1 differs from True.
        return (
            inputs,
            entry.seeded,
            windows,
            sharing,
            updates,
            checks,
            repr((entry.signature.returns, entry.signature.writes)),
        )

    def _result(self, result: Result, graph: Graph, outputs: Sequence[_Form]) -> Any:
        shape, strides, offset = self._attribute((result.shape, result.strides, result.offset), 0)
        at = offset + position(counters("i", shape), strides)
        if 0 in shape:
            return result.dtype, shape
        if result.of_input:
            whole = graph.inputs[result.source].op
            assert isinstance(whole, Input)
            extents, steps = self._attribute((whole.type.shape, whole.strides), 0)
            return result.dtype, shape, at, result.source, position(counters("i", extents), steps)
        output = outputs[result.source]
        if not self._by_element or output.term.dtype is not result.dtype:
            return result.dtype, shape, at, output
        index = counters("i", shape)
        if at != flatten_index(index, shape) or shape != output.shape:
            index = unflatten_index(at, output.shape)
        return self._form(shape, output.read(index))

    def _graph(self, graph: Graph, depth: int) -> tuple[tuple[_Form, ...], frozenset[_Form]]:
        forms: dict[Value, _Form] = {}
        places = {value.node: (depth, number) for number, value in enumerate(graph.inputs)}
        for node in graph.nodes:
            operands = tuple(forms[operand] for operand in node.operands)
            forms.update(zip(node.results, self._node(node, operands, places, depth), strict=True))
        return tuple(forms[x] for x in graph.outputs), frozenset(
            forms[x] for x in (*graph.measures, *stated_checks(graph))
        )

    def _node(self, node: Node, operands: tuple[_Form, ...], places: Mapping[Node, Any], depth: int) -> list[_Form]:
        op = node.op
        if isinstance(op, Measure):
            self._bindings[op.symbol] = self._first_measures.setdefault(operands, op.symbol)
        types = tuple(TensorType(dtype, self._attribute(shape, depth)) for dtype, shape in node.types)
        if isinstance(op, Input):
            return self._opaque(places.get(node, node), types)
        if isinstance(op, Constant):
            if self._by_element and op.contents.size == 1:
                return [_Form(types[0].shape, scalar(op.array.item(), types[0].dtype))]
            return self._opaque(self._arrays.key(op.contents), types)
        if isinstance(op, Measure):
            demands = {simplified(demand) for demand in self._attribute(op.demands, depth)}
            return self._opaque((Measure, operands, frozenset(demands - {scalar(True, DType.BOOL)})), types)
        attributes = {each.name: self._attribute(getattr(op, each.name), depth) for each in fields(op)}  # type: ignore[arg-type]
        key: Any = (type(op), *attributes.values(), operands, types)
        if isinstance(op, Scan) and types[0].shape[op.axis] == 1:
            return list(operands)
        if key not in self._made:
            if self._by_element and _has_small_term(op, operands):
                self._made[key] = [self._element(replace(op, **attributes), operands, types[0])]  # type: ignore[type-var]
            else:
                self._made[key] = self._opaque(key, types)
        return self._made[key]

    def _opaque(self, key: Hashable, types: Sequence[TensorType]) -> list[_Form]:
        forms = []
        for number, (dtype, shape) in enumerate(types):
            index = [flatten_index(counters("i", shape), shape)] if self._by_element else []
            forms.append(_Form(shape, load(self._number((key, number)), dtype, *index)))
        return forms

    def _element(self, op: Op, operands: Sequence[_Form], result: TensorType) -> _Form:
        dtype, shape = result
        if 0 in shape:
            return _Form(shape, scalar(0, dtype))
        return self._form(shape, op.element(counters("i", shape), *(form.operand for form in operands)))

    def _form(self, shape: Shape, term: Term) -> _Form:
        parts = walk([term := simplified(term)])
        is_formula = len(parts) <= _LARGEST_FORMULA and all(part.op not in ("load", "reduce") for part in parts)
        if is_formula or len(parts) == 1:
            return _Form(shape, term)
        # Counted along one axis, over those that matter, so that neither a reshape nor a broadcast changes the number.
        moving = tuple(i for i in counters("i", shape) if isinstance(i, Symbol) and i in free(term))
        flat, index, at = _flattening(moving)
        return _Form(shape, load(self._number((flat, simplified(substitute(term, index)))), term.dtype, at))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _attribute(self, x: Any, depth: int) -> Any:
        if isinstance(x, tuple):
            return tuple(self._attribute(part, depth) for part in x)
        return self._graph(x, depth + 1) if isinstance(x, Graph) else substitute(x, self._bindings)


@lru_cache(maxsize=256)
def _flattening(axes: tuple[Symbol, ...]) -> tuple[Dim, dict[Symbol, Dim], Dim]:
    """One counter for all of these, each of them in terms of it, and it in terms of them."""
    extents = [i.extent for i in axes]
    (flat,) = counters("flat", [product(extents)])
    return flat, dict(zip(axes, unflatten_index(flat, extents), strict=True)), flatten_index(axes, extents)


def _has_small_term(op: Op, operands: Sequence[_Form]) -> bool:

    return hasattr(op, "element") and not isinstance(op, Sample) and len(operands) <= _MOST_OPERANDS
