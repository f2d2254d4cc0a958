"""Widens an entry traced at larger sizes to sizes of 1, at which models and torch itself often take a short cut.

The model is traced again with those sizes fixed at 1 and the others still dynamic. Each such trace answers for its own
region of sizes, under its own conditions, once it is proved that the entry computes the same there.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tcc.frontend.pytorch import trees
from tcc.frontend.pytorch.effects.state.footprints import Footprint, covers
from tcc.frontend.pytorch.equivalence import same_function
from tcc.frontend.pytorch.sizes.declaration import Narrowed
from tcc.frontend.pytorch.sources import Source
from tcc.frontend.pytorch.tensors import identity
from tcc.frontend.pytorch.tracing.run import Trace, named_arguments
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.indexing import dense_strides, order_of
from tcc.relay_ir.ops.measures import measured
from tcc.relay_ir.passes.demand import demand_conditions
from tcc.relay_ir.program import Condition, Entry
from tcc.relay_ir.symbolic import Dim, Symbol, at_most, free, holds, maximum, slack, substitute

_MOST_RETRACES = 15
_MOST_SPLIT_SYMBOLS = 4


@dataclass(frozen=True)
class Settled:
    """A finished trace. Its entry has all of its conditions, of which the graph itself has `needed` some."""

    trace: Trace
    entry: Entry
    needed: tuple[Condition, ...]
    footprint: Footprint

    @property
    def state(self) -> list[Any]:
        return [identity(lifted.real) for lifted in self.trace.outside.state]


@dataclass(frozen=True)
class _Case:
    """What a trace assumed, for the region where all of `ones` are 1 and none of `others` is."""

    conditions: tuple[Condition, ...]
    ones: tuple[Symbol, ...] = ()
    others: tuple[Symbol, ...] = ()

    def ensures(self, condition: Condition) -> bool:
        dim = substitute(condition.dim, dict.fromkeys(self.ones, 1))
        return any((each.dim, each.relation) == (dim, condition.relation) for each in self.conditions)

    def makes_true(self, condition: Condition) -> bool:
        """Whether the region's bounds alone prove it. A size that is not 1 is either 0 or at least 2."""
        split = [symbol for symbol in self.others if symbol in free(condition.dim)][:_MOST_SPLIT_SYMBOLS]
        choices = [[*[0] * (symbol.lo == 0), *[_from_two(symbol)] * (symbol.hi > 1)] for symbol in split]
        for sizes in itertools.product(*choices):
            bindings: dict[Symbol, Any] = dict(zip(split, sizes, strict=True)) | dict.fromkeys(self.ones, 1)
            if not at_most(0, slack(substitute(condition.dim, bindings), condition.relation)):
                return False
        return True

    def confine(self, condition: Condition) -> Condition:
        """The condition, made to hold of all sizes outside the region."""
        room = slack(condition.dim, condition.relation)
        for symbol in (*self.ones, *self.others):
            room = maximum(room, slack(symbol - 1, "!=" if symbol in self.ones else "=="))
        escapes = [*(f"{symbol} != 1" for symbol in self.ones), *(f"{symbol} == 1" for symbol in self.others)]
        return Condition(room, ">=", " or ".join([condition.text, *escapes]))


def widened(general: Settled, settle: Callable[[Source], Settled]) -> Entry:
    entry, conditions = general.entry, general.entry.signature.conditions
    fixed = [each for each in conditions if each in general.needed or measured(each.dim)]
    search = _Search(general, fixed, settle)
    cases = list(search.cases(_Case(conditions), [symbol for symbol in entry.sizes if symbol.lo <= 1]))
    everywhere = [
        each
        for each in conditions
        if each in fixed or all(case.ensures(each) or case.makes_true(each) for case in cases)
    ]
    kept = list(everywhere)
    for case in cases:
        known = {(substitute(each.dim, dict.fromkeys(case.ones, 1)), each.relation) for each in everywhere}
        rest = [each for each in case.conditions if (each.dim, each.relation) not in known]
        kept += [case.confine(each) for each in rest if not case.makes_true(each)]
    return replace(entry, signature=replace(entry.signature, conditions=tuple(kept)))


class _Search:
    def __init__(self, general: Settled, fixed: Sequence[Condition], settle: Callable[[Source], Settled]) -> None:
        self._general, self._fixed, self._settle = general, fixed, settle
        self._retraces = 0

    def cases(self, case: _Case, symbols: Sequence[Symbol]) -> Iterator[_Case]:
        """Splits the case's region, by whether each of the symbols is 1."""
        for symbol in symbols:
            rest = [each for each in symbols if each not in (symbol, *case.ones, *case.others)]
            asked = [each for each in case.conditions if each not in self._fixed]  # no trace lifts the others
            if symbol in case.ones or not _may_exclude(asked, symbol, rest):
                continue
            ones = _with_equals((*case.ones, symbol), case.conditions)
            if set(ones).isdisjoint(case.others) and (conditions := self._conditions_at(ones)) is not None:
                # A size that only had to equal `symbol` stays a condition, so that the regions leave no gap.
                ties = tuple(Condition(each - 1, "==", f"{each} == 1") for each in ones[len(case.ones) + 1 :])
                own = replace(case, conditions=conditions, ones=ones)
                yield from [replace(case, conditions=ties, ones=(*case.ones, symbol))] * bool(ties)
                yield from self.cases(own, rest)
                case = replace(case, others=(*case.others, symbol))
        yield case

    def _conditions_at(self, ones: Sequence[Symbol]) -> tuple[Condition, ...] | None:
        """Those of a trace with these sizes at 1, if the entry is proved to compute the same."""
        sizes = dict.fromkeys(ones, 1)
        if self._retraces == _MOST_RETRACES or any(_is_false(each, sizes) for each in self._fixed):
            return None
        self._retraces += 1
        try:
            other = self._settle(_narrowed(self._general.trace, sizes))
        except TccError:
            return None
        ours, theirs = demand_conditions(self._general.entry), demand_conditions(other.entry)
        conditions = theirs.signature.conditions
        is_same = other.state == self._general.state and covers(self._general.footprint, other.footprint)
        is_same = (
            is_same and _kept(self._general) == _kept(other) and same_function(ours, theirs, _tied(conditions) | sizes)
        )
        return conditions if is_same else None


def _tied(conditions: Sequence[Condition]) -> dict[Symbol, Dim]:
    """One size for each group that the conditions make equal. Two traces may name different ones."""
    ties: dict[Symbol, Dim] = {}
    for each in conditions:
        dim = substitute(each.dim, ties)
        for a, b in itertools.permutations(free(dim), 2):
            if each.relation == "==" and dim == a - b:
                ties = {symbol: substitute(size, {a: b}) for symbol, size in ties.items()} | {a: b}
    return ties


def _kept(settled: Settled) -> list[bytes]:
    """The first values of the state that the model keeps in Python."""
    return [first.tobytes() for first in settled.entry.state[len(settled.state) :]]


def _may_exclude(conditions: Sequence[Condition], symbol: Symbol, rest: Sequence[Symbol]) -> bool:
    """Whether a trace at 1 is worth making. A wrong guess costs only time, or a refusal at the call."""
    points = [{symbol: 1}, dict.fromkeys([symbol, *rest], 1)]
    own = [each for each in conditions if symbol in free(each.dim) and each.relation != "=="]
    return any(not holds(each.dim, each.relation, sizes) for each in own for sizes in points)


def _with_equals(ones: tuple[Symbol, ...], conditions: Sequence[Condition]) -> tuple[Symbol, ...]:
    """These sizes, then those that the conditions make 1 along with them."""
    for each in conditions:
        dim = substitute(each.dim, dict.fromkeys(ones, 1))
        for symbol in free(dim):
            if each.relation == "==" and dim in (symbol - 1, 1 - symbol) and not measured(symbol):
                return _with_equals((*ones, symbol), conditions)
    return ones


def _is_false(condition: Condition, sizes: Mapping[Symbol, int]) -> bool:
    return at_most(slack(substitute(condition.dim, sizes), condition.relation), -1)


def _from_two(symbol: Symbol) -> Symbol:
    return Symbol(symbol.name, max(symbol.lo, 2), symbol.last, symbol.typical)


def _narrowed(trace: Trace, sizes: Mapping[Symbol, int]) -> Source:
    """The source with some sizes fixed, and with examples of those sizes."""
    declared, resized = trace.declaration, {}

    def example(label: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or free(*declared.shapes[label]).isdisjoint(sizes):
            return leaf
        if id(leaf) not in resized:
            shape: Any = [substitute(size, declared.examples | dict(sizes)) for size in declared.shapes[label]]
            strides: Any = dense_strides(shape, None if leaf.is_contiguous() else order_of(leaf.stride()))
            resized[id(leaf)] = leaf.new_empty_strided(shape, strides).zero_()
        return resized[id(leaf)]

    named = [(name, trees.rebuild(x, name, example)) for name, x in named_arguments(trace.source).items()]
    count = len(trace.source.args)
    args, kwargs = tuple(x for _, x in named[:count]), dict(named[count:])
    return replace(trace.source, args=args, kwargs=kwargs, dynamic_shapes=Narrowed(declared, sizes))
