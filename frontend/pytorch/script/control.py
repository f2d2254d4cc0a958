"""TorchScript's `if`, `for` and `while`. What is known is followed in Python; the rest is left to generated code."""

from __future__ import annotations

import builtins
import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch

from tcc.frontend.assumptions import tentative
from tcc.frontend.pytorch.script.calls import as_tensors
from tcc.frontend.pytorch.tracing.control import ACTIVE, UNSET
from tcc.frontend.pytorch.tracing.raises import UNKNOWN
from tcc.relay_ir.errors import TccError

if TYPE_CHECKING:
    from tcc.frontend.pytorch.script.walker import Block, Run

_MOST_UNROLLED = 16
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
                return _branch(run, blocks, condition, may_raise=True)
            (step,) = (step for step in blocks[not raising[0]].steps if step.kind == "prim::RaiseException")
            message, kind = _raised(step.node)
            control.tracer.checks.assume(condition, message, kind, IndexError, holds=not raising[0])
            return run.block(blocks[raising[0]], [])
        # A question about dynamic sizes may instead be answered by the example, and checked at each call.
        if not any(raising) and all(x.type().kind() == "TensorType" for x in blocks[0].owner.outputs()):
            with _attempt():
                return _branch(run, blocks, condition)
    return run.block(blocks[0 if condition else 1], [])


def run_loop(run: Run, body: Block, limit: Any, keep_going: Any, carried: Sequence[Any]) -> Sequence[Any]:
    tried = False
    # A `while` whose condition is known is followed for a few rounds, in case it ends.
    count, patience = 0, _MOST_UNROLLED if isinstance(limit, int) and limit == _NO_LIMIT else 0
    while True:
        going = _both(keep_going, count < limit)
        is_long = isinstance(limit, int) and limit > _MOST_UNROLLED and count == patience
        if (control := ACTIVE.get(None)) and (going := control.truth(going)) is not False:
            if control.sizes.depends_on_data(going):
                return _loop(run, body, going, count, limit, carried)
            if is_long or not (tried or isinstance(going, bool)):
                tried = True
                with _attempt():
                    return _loop(run, body, going, count, limit, carried)
        if not going:
            return carried
        keep_going, *carried = run.block(body, [count, *carried])
        count += 1


def _both(a: Any, b: Any) -> Any:
    return a and b if isinstance(a, bool) else (a if b else False) if isinstance(b, bool) else a & b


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
        results, first = ACTIVE.get().branch(condition, *map(side, blocks))
    finally:
        assigned.set(first)
    return results


def _loop(run: Run, body: Block, going: Any, count: int, limit: Any, carried: Sequence[Any]) -> Sequence[Any]:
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

    try:
        _, results, attributes = ACTIVE.get().loop(going, as_tensors((count, list(carried), attributes)), advance)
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
        run.values = values
        changed = [(each, old) for each, old in saved if [*map(id, _items(each))] != [*map(id, _items(old))]]
        for each, old in changed:
            each.clear()
            each.extend(old) if isinstance(each, list) else each.update(old)
    if changed:
        raise ACTIVE.get().error("it changes a list or a dict")


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _containers(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | dict | tuple):
            yield from [value] * (not isinstance(value, tuple))
            yield from _containers(_items(value))


@contextmanager
def _attempt() -> Iterator[None]:
    """If the region inside cannot be made, it leaves no trace, and the caller goes on to follow the code in Python."""
    tracer = ACTIVE.get().tracer
    was_strict, tracer.is_strict = tracer.is_strict, True
    with suppress(Exception), tentative():
        try:
            yield
        finally:
            tracer.is_strict = was_strict
