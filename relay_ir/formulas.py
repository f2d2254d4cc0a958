"""Large constants that are not computed until they are needed, and then a piece at a time.

A weight goes through views, casts and padding on its way to the layout that a kernel reads. A formula composes those
into one term over the model's own arrays, so that no step needs a copy of the model.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcc.relay_ir.graph import Constant, Contents, Node, Op, Operand, Pointwise, TensorType, constant
from tcc.relay_ir.indexing import Index, counters, unflatten_index
from tcc.relay_ir.interpreter import evaluate, evaluate_term
from tcc.relay_ir.ops.movement import Overlay
from tcc.relay_ir.ops.reductions import Reduce
from tcc.relay_ir.ops.views import View
from tcc.relay_ir.pages import release
from tcc.relay_ir.spaces import aligning_splits, indices_in
from tcc.relay_ir.symbolic import Dim, Symbol, counter, substitute
from tcc.relay_ir.terms import Term, load, walk

SMALL_ELEMENTS = 1 << 16
_PIECE_ELEMENTS = 1 << 20
_LARGEST_TERM = 32
_GLIMPSE = 16

_Box = tuple[range, ...]


@dataclass(frozen=True, eq=False)
class Formula:
    shape: tuple[int, ...]
    term: Term
    """The element at `counters("i", shape)`. Each load names one of the sources by its number."""
    sources: tuple[np.ndarray, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.term.dtype.numpy

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def transpose(self, axes: Sequence[int], /) -> Formula:
        shape = tuple(self.shape[axis] for axis in axes)
        index = counters("i", shape)
        moved = tuple(index[list(axes).index(axis)] for axis in range(len(shape)))
        return Formula(shape, _element(self.shape, self.term, moved), self.sources)

    def part(self, box: _Box) -> np.ndarray:
        """It may be a read-only view of a source."""
        term, loops = _over_box(self.shape, self.term, box)
        return evaluate_term(term, loops, self.sources).reshape([len(span) for span in box])

    def boxes(self) -> Iterator[_Box]:
        """Runs of the row-major order, which cover it."""
        guarded = frozenset().union(*(x.operands[0].free for x in walk([self.term]) if x.op == "guard"))
        padded = [i in guarded for i in counters("i", self.shape)]
        return _boxes((), self.shape, padded)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.term.op == "load":
            whole = self.part(tuple(map(range, self.shape)))
        else:
            whole = np.empty(self.shape, self.dtype)
            for box in self.boxes():
                whole[_slices(box)] = self.part(box)
        return np.array(whole, dtype) if copy else np.asarray(whole, dtype)


def evaluate_lazily(node: Node, operands: Sequence[Contents], sizes: Any) -> Sequence[Contents]:
    """As the interpreter's `evaluate`, except that what is made of a large matrix element by element is a formula."""
    if isinstance(node.op, Constant):
        return [node.op.contents]
    formulas = [x for x in operands if isinstance(x, Formula)]
    is_large = formulas or any(x.size > SMALL_ELEMENTS and len(x.shape) in (2, 3) for x in operands)
    if is_large and isinstance(node.op, View | Pointwise | Overlay):
        shape: Any = node.types[0].shape
        sources = list(shared := formulas[0].sources if formulas else ())
        terms = []
        for x, value in zip(operands, node.operands, strict=True):
            if isinstance(x, Formula) and x.sources is shared:
                terms.append(x.term)
            else:
                terms.append(load(len(sources), value.dtype, *counters("i", x.shape)))
                sources.append(np.asarray(x))
        types = tuple(x.type for x in node.operands)
        if math.prod(shape) > SMALL_ELEMENTS and (term := _composed(node.op, shape, types, tuple(terms))):
            return [Formula(shape, term, shared if len(sources) == len(shared) else tuple(sources))]
    if formulas and isinstance(op := node.op, Reduce) and (kept := set(range(len(formulas[0].shape))) - set(op.axes)):
        axis = max(kept, key=formulas[0].shape.__getitem__)
        parts = (evaluate(op(constant(block)).node, [block], sizes)[0] for block in blocks(formulas[0], axis))
        return [np.concatenate(list(parts), axis)]
    return evaluate(node, [np.asarray(x) for x in operands], sizes)


def pieces(contents: Contents) -> Iterator[np.ndarray]:
    """Arrays that are the elements in row-major order, one after the other. Mapped files are then released."""
    if isinstance(contents, Formula):
        yield from map(contents.part, contents.boxes())
    else:
        array, shape = np.asarray(contents), contents.shape
        for box in _boxes((), shape, [False] * len(shape)):
            yield np.asarray(array[_slices(box)])
    _release(contents)


def blocks(contents: Contents, axis: int) -> Iterator[np.ndarray]:
    """Slices along an axis, in order, each with all of the other axes. Mapped files are then released."""
    extent = contents.shape[axis]
    step = max(1, _PIECE_ELEMENTS * extent // max(1, contents.size))
    for start in range(0, max(1, extent), step):
        box = list(map(range, contents.shape))
        box[axis] = range(start, min(start + step, extent))
        if isinstance(contents, Formula):
            yield contents.part(tuple(box))
        else:
            yield np.asarray(contents)[_slices(box)]
    _release(contents)


class Keys:
    """Gives one key to constants whose elements, in row-major order, are known to have the same bits.

    Nothing is hashed, and arrays in the same memory are not even read.
    """

    def __init__(self) -> None:
        self._alike: dict[Hashable, list[np.ndarray]] = {}
        self._keys: dict[int, tuple[Hashable, Contents]] = {}  # holding each keeps its id from being reused

    def key(self, contents: Contents) -> Hashable:
        if id(contents) not in self._keys:
            found = (
                self._of_formula(contents) if isinstance(contents, Formula) else self._of_array(np.asarray(contents))
            )
            self._keys[id(contents)] = found, contents
        return self._keys[id(contents)][0]

    def _of_formula(self, formula: Formula) -> Hashable:
        return _flattened(formula.shape, formula.term), *((x.shape, self.key(x)) for x in formula.sources)

    def _of_array(self, array: np.ndarray) -> Hashable:
        bits = array.view(f"u{array.itemsize}")
        glimpse = array.dtype, array.size, bits.flat[:: max(1, array.size // _GLIMPSE) | 1].tobytes()
        _release(array)
        alike = self._alike.setdefault(glimpse, [])
        number = next((n for n, other in enumerate(alike) if _is_same(bits, other)), len(alike))
        alike += [bits] * (number == len(alike))
        return glimpse, number


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(a.reshape(-1), b.reshape(-1))


def _release(contents: Contents) -> None:
    for source in contents.sources if isinstance(contents, Formula) else [np.asarray(contents)]:
        if source.size > SMALL_ELEMENTS:
            release(source)


def _slices(box: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def _boxes(outer: _Box, shape: Sequence[int], padded: Sequence[bool]) -> Iterator[_Box]:
    """Along a padded axis the last step is a box of its own, so that the others need no guard and are plain views."""
    size = math.prod(shape)
    if size <= _PIECE_ELEMENTS and not (any(padded) and (padded[0] or shape[0] == 1)):
        yield (*outer, *map(range, shape))
        return
    extent, step = shape[0], max(1, _PIECE_ELEMENTS * shape[0] // size)
    starts = sorted({*range(0, extent, step), *[extent - 1] * padded[0]})
    for span in map(range, starts, [*starts[1:], extent]):
        if len(span) == 1 and (extent == 1 or size > _PIECE_ELEMENTS * extent):
            yield from _boxes((*outer, span), shape[1:], padded[1:])
        else:
            yield (*outer, span, *map(range, shape[1:]))


def _element(shape: Sequence[Dim], term: Term, index: Index) -> Term:
    axes = zip(counters("i", shape), index, strict=True)
    return substitute(term, {i: at for i, at in axes if isinstance(i, Symbol) and i is not at})


# Terms are interned and know their sources only by number, so layers of one shape share all that follows.


@functools.lru_cache(maxsize=256)
def _composed(op: Op, shape: tuple[int, ...], types: tuple[TensorType, ...], terms: tuple[Term, ...]) -> Term | None:
    operands = [Operand(*x, functools.partial(_element, x.shape, term)) for x, term in zip(types, terms, strict=True)]
    term = op.element(counters("i", shape), *operands)
    return term if len(walk([term])) <= _LARGEST_TERM else None


@functools.lru_cache(maxsize=256)
def _over_box(shape: tuple[int, ...], term: Term, box: _Box) -> tuple[Term, list[Symbol]]:
    """The term over loops that run through the box in row-major order, split so that loads are strided views."""
    index = counters("j", [len(span) for span in box])
    term = _element(shape, term, tuple(span.start + j for span, j in zip(box, index, strict=True)))
    loops, splits = aligning_splits([j for j in index if isinstance(j, Symbol)], indices_in([term]))
    return substitute(term, splits), loops


@functools.lru_cache(maxsize=256)
def _flattened(shape: tuple[int, ...], term: Term) -> Hashable:
    return (size := math.prod(shape)), _element(shape, term, unflatten_index(counter("flat", size), shape))
