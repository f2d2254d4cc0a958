"""TorchScript's `if`, `for` and `while`. What is known is followed in Python; the rest is left to generated code."""

from __future__ import annotations

import builtins
import copy
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from tcc.frontend.assumptions import tentative
from tcc.frontend.pytorch.script.calls import as_tensors
from tcc.frontend.pytorch.tracing.control import ACTIVE, UNSET, ControlFlowError
from tcc.frontend.pytorch.tracing.lists import GrowingList, Grows, appended
from tcc.frontend.pytorch.tracing.raises import UNKNOWN
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.ops.regions import mark

if TYPE_CHECKING:
    from tcc.frontend.pytorch.script.walker import Block, Run

_MOST_UNROLLED = 16
_MOST_LATE_MERGES = 32
_NO_LIMIT = 2**63 - 1  # a `while` is a `for` of this many rounds


class Raised(TccError):
    """The trace has reached a `raise`. Unless data decides that, the model fails on its example."""

    node: Any
    location: str

    def __reduce__(self) -> tuple[Any, ...]:
        return TccError, self.args


def run_if(run: Run, blocks: Sequence[Block], condition: Any) -> Sequence[Any]:
    if isinstance(condition, torch.SymBool) and not isinstance(condition := ACTIVE.get().truth(condition), bool):
        control = ACTIVE.get()
        raising = [_raises(block) for block in blocks]
        if control.sizes.depends_on_data(condition):
            if all(raising) or not any(raising) or _has_effects(blocks[not raising[0]]):
                return _growing(run, functools.partial(_branch, run, blocks, condition, True))
            (step,) = (step for step in blocks[not raising[0]].steps if step.kind == "prim::RaiseException")
            message, kind = _raised(step.node)
            control.tracer.checks.assume(condition, message, kind, IndexError, holds=not raising[0])
            return run.block(blocks[raising[0]], [])
        # A question about dynamic sizes may instead be answered by the example, and checked at each call.
        if not any(raising) and all(x.type().kind() == "TensorType" for x in blocks[0].owner.outputs()):
            with _attempt(run):
                return _branch(run, blocks, condition)
    return run.block(blocks[0 if condition else 1], [])


def merge_later(run: Run, block: Block, number: int, error: ControlFlowError) -> tuple[Any, Sequence[Any], int]:
    """For an `if` whose results cannot be merged. Both sides go on through the steps that read those, and so on.

    Gives a step that stands for all of these, its results, and the number of the last one.
    """
    step, control, last = block.steps[number], ACTIVE.get(), number
    condition = control.truth(run.values[step.inputs[0]]) if step.kind == "prim::If" else None
    reads, live = [_reads(each) for each in block.steps], step.outputs
    while control.sizes.depends_on_data(condition) and run.late_merges < _MOST_LATE_MERGES:
        if last == (last := max([last, *(n for n, read in enumerate(reads) if not read.isdisjoint(live))])):
            break
        run.late_merges += 1
        wanted = set(block.outputs).union(*reads[last + 1 :])
        live = [x for each in block.steps[number : last + 1] for x in each.outputs if x in wanted]
        sides = []
        for side in step.blocks:
            rename = replace(step, kind="tcc::rename", inputs=side.outputs, blocks=[])
            sides.append(replace(side, steps=[*side.steps, rename, *block.steps[number + 1 : last + 1]], outputs=live))
        with suppress(ControlFlowError):
            results = _growing(run, functools.partial(_branch, run, sides, condition, True))
            run.late_merges -= 1
            return replace(step, outputs=live), results, last
    raise error


def _reads(step: Any) -> set[int]:
    inner = (each for block in step.blocks for each in (block.outputs, *map(_reads, block.steps)))
    return set(step.inputs).union(*inner)


def run_loop(run: Run, body: Block, limit: Any, keep_going: Any, carried: Sequence[Any]) -> Sequence[Any]:
    tried = False
    # A `while` whose condition is known is followed for a few rounds, in case it ends.
    count, patience = 0, _MOST_UNROLLED if isinstance(limit, int) and limit == _NO_LIMIT else 0
    while True:
        going = _both(keep_going, count < limit)
        is_long = isinstance(limit, int) and limit > _MOST_UNROLLED and count == patience
        if (control := ACTIVE.get(None)) and (going := control.truth(going)) is not False:
            if control.sizes.depends_on_data(going):
                return _growing(run, functools.partial(_loop, run, body, going, count, limit), *carried)
            if is_long or not (tried or isinstance(going, bool)):
                tried, rest = True, functools.partial(_loop, run, body, going, count, limit)
                with _attempt(run):
                    # With a count that is known, a loop that fills a list is better unrolled.
                    return rest(*carried) if is_long and limit != _NO_LIMIT else _growing(run, rest, *carried)
        if not going:
            return carried
        keep_going, *carried = run.block(body, [count, *carried])
        count += 1


def _both(a: Any, b: Any) -> Any:
    return a and b if isinstance(a, bool) else (a if b else False) if isinstance(b, bool) else a & b


def _growing(run: Run, region: Callable[..., Sequence[Any]], *carried: Any) -> Sequence[Any]:
    """Traces a region again for each list to which it appends, with a `GrowingList` in the place of that."""
    start = mark()
    while True:
        try:
            return region(*carried)
        except Grows as grows:
            plain = grows.items
            inner = [
                x
                for each in (*run.values.values(), *run.attributes.values())
                if each is not plain
                for x in _containers([each])
            ]
            if any(x is plain for x in (*inner, *run.attributes.values())):
                raise ACTIVE.get().error("it appends to a list that an attribute or another list holds") from None
            new = GrowingList(as_tensors(plain), grows.like, start)
            run.values = {number: new if x is plain else x for number, x in run.values.items()}
            carried = tuple(new if x is plain else x for x in carried)


def _branch(run: Run, blocks: Sequence[Block], condition: Any, may_raise: bool = False) -> Sequence[Any]:
    assigned = _Assigned(run, blocks)
    first = assigned.get()

    def side(block: Block) -> Callable[[], Any]:
        def results() -> Any:
            assigned.set(first)
            with _unchanged_containers(run):
                return as_tensors((_until_raised(run, block) if may_raise else run.block(block, []), assigned.get()))

        return results

    try:
        results, first = ACTIVE.get().branch(condition, side(blocks[0]), side(blocks[1]))
    finally:
        assigned.set(first)
    return results


def _loop(run: Run, body: Block, going: Any, count: int, limit: Any, *carried: Any) -> Sequence[Any]:
    assigned = _Assigned(run, [body])
    attributes = assigned.get()

    def advance(state: Any) -> tuple[Any, Any]:
        step, values, attributes = state
        assigned.set(attributes)
        with _unchanged_containers(run, values):
            again, *values = run.block(body, [step, *values])
        if not (isinstance(limit, int) and limit == _NO_LIMIT):
            again = _both(again, step + 1 < limit)
        return again, as_tensors((step + 1, values, assigned.get()))

    is_counted = next(body.owner.outputs()).toIValue() is True and not (isinstance(limit, int) and limit == _NO_LIMIT)
    rounds = torch.sym_max(limit - count, 0) if is_counted else None
    try:
        _, results, attributes = ACTIVE.get().loop(
            going, as_tensors((count, list(carried), attributes)), advance, rounds
        )
    finally:
        assigned.set(attributes)
    return results


def _raises(block: Block) -> bool:
    return any(step.kind == "prim::RaiseException" for step in block.steps)


def _has_effects(block: Block) -> bool:
    """Whether it may write to something, or raise in more than one way."""
    others = [step for step in block.steps if step.kind != "prim::RaiseException"]
    writes = any(step.blocks or step.kind == "prim::SetAttr" or re.search("[^_]_$", step.kind) for step in others)
    return writes or len(block.steps) - len(others) > 1


def _until_raised(run: Run, block: Block) -> list[Any]:
    """A branch's results. If it raises, so does the call that takes it, and they are never read."""
    try:
        return run.block(block, [])
    except Raised as error:
        message, kind = _raised(error.node)
        ACTIVE.get().tracer.checks.fail(message, error.location, kind, IndexError)
    except RuntimeError as error:
        # One of torch's rules rejects shapes that are known, as it would in eager.
        if type(error) is not RuntimeError or re.search(r"\b[su]\d+\b|[sS]ym|[fF]ake|meta", str(error)):
            raise
        ACTIVE.get().tracer.checks.fail(str(error), getattr(error, "layer", "") or "", RuntimeError)
    return [UNSET] * len(block.outputs)


def _raised(node: Any) -> tuple[str, type[Exception]]:
    """The message, with what is formatted into it left out, and the class that the source names."""
    text, name = node.inputs()
    kind = getattr(builtins, (name.toIValue() or "").removeprefix("builtins."), AssertionError)
    return _text(text).removeprefix("AssertionError: "), kind if issubclass(kind, Exception) else RuntimeError


def _text(value: Any) -> str:
    node = value.node()
    if node.kind() == "aten::add":
        return "".join(map(_text, node.inputs()))
    if node.kind() == "aten::format":
        return _text(node.inputsAt(0)).replace("{}", UNKNOWN)
    return str(value.toIValue()) if node.kind() == "prim::Constant" else UNKNOWN


class _Assigned:
    """The attributes that some blocks assign to. They pass through a region as its results do."""

    def __init__(self, run: Run, blocks: Sequence[Block]) -> None:
        self.run, self.places = run, list[tuple[Any, str]]()
        self._find(blocks, dict(run.values))

    def _find(self, blocks: Sequence[Block], values: dict[int, Any]) -> None:
        for step in (step for block in blocks for step in block.steps):
            self._find(step.blocks, values)
            if step.kind in ("prim::GetAttr", "prim::SetAttr") and step.inputs[0] in values:
                place = values[step.inputs[0]], step.node.s("name")
                # An attribute's first reading may make a tensor, which must outlive the region.
                values.update(dict.fromkeys(step.outputs, self.run.attributes.get(*place)))
                self.places += [place] * (step.kind == "prim::SetAttr" and place not in self.places)

    def get(self) -> list[Any]:
        return [self.run.attributes.get(*place) for place in self.places]

    def set(self, values: Sequence[Any]) -> None:
        for place, value in zip(self.places, values, strict=True):
            self.run.attributes.set(*place, value)


@contextmanager
def _unchanged_containers(run: Run, *more: Any) -> Iterator[None]:
    """A list that a region changed would hold the same items whichever way the model ran. It is put back."""
    saved = [(each, copy.copy(each)) for each in _containers([*run.values.values(), *run.attributes.values(), *more])]
    values = dict(run.values)
    try:
        yield
    finally:
        grown = [
            Grows(x, new) for n, x in values.items() if type(x) is list and type(new := run.values[n]) is GrowingList
        ]
        run.values = values
        changed = [(each, old) for each, old in saved if [*map(id, _items(each))] != [*map(id, _items(old))]]
        for each, old in changed:
            if isinstance(each, list) and (first := appended(old, each)) is not None:
                grown.append(Grows(each, first))
            each.clear()
            each.extend(old) if isinstance(each, list) else each.update(old)
    if grown:
        raise grown[0]
    if changed:
        raise ACTIVE.get().error("it changes a list or a dict")


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _containers(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | dict | tuple) and type(value) is not GrowingList:
            yield from [value] * (not isinstance(value, tuple))
            yield from _containers(_items(value))


@contextmanager
def _attempt(run: Run) -> Iterator[None]:
    """If the region inside cannot be made, it leaves no trace, and the caller goes on to follow the code in Python."""
    tracer = ACTIVE.get().tracer
    was_strict, tracer.is_strict = tracer.is_strict, True
    values = dict(run.values)
    with suppress(Exception, Grows), tentative():
        try:
            yield
            values = run.values
        finally:
            run.values = values
            tracer.is_strict = was_strict
