"""What a call leaves in Python objects, as a tree that no later call can change."""

import enum
import logging
import numbers
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor

from tcc.frontend.aten.table import Refusal
from tcc.frontend.pytorch.effects import holders
from tcc.frontend.pytorch.effects.heap import ABSENT, Heap, Namespace
from tcc.frontend.pytorch.effects.holders import is_a
from tcc.frontend.pytorch.effects.unknown import Unknown
from tcc.frontend.pytorch.sizes.symbols import SYMBOLIC
from tcc.frontend.pytorch.tensors import check_plain, ir_dtype
from tcc.frontend.pytorch.tracing.dispatch import Tracer
from tcc.frontend.pytorch.tracing.storage import Cell
from tcc.relay_ir.dtypes import BOOL, FLOAT64, INT64
from tcc.relay_ir.graph import Graph, Input, TensorType, Value
from tcc.relay_ir.ops.measures import measured, symbols_of
from tcc.relay_ir.symbolic import free

NUMBER_TYPES = {bool: TensorType(BOOL, (1,)), int: TensorType(INT64, (1,)), float: TensorType(FLOAT64, (1,))}
_BY_VALUE = (type(None), numbers.Number, str, bytes, np.generic, np.dtype, torch.dtype, torch.device, range, PurePath)
_UNCHANGING = (type, ModuleType, enum.Enum, re.Pattern, logging.Logger, np.ndarray, torch.memory_format)
_WRAPPERS = (FunctionType, BuiltinFunctionType, MethodType, partial, frozenset)
_SMALL = 2**31  # sums and products of two such integers fit in int64


@dataclass(eq=False)
class Leaf:
    thing: Any
    sort: type
    """Its class as the model sees it."""
    mark: Hashable
    """Equal for two leaves that no call can tell apart."""
    type: TensorType | None = None
    """Of the state that could hold it."""
    value: Value | None = None
    varies: bool = False
    """Whether it depends on the call's inputs."""
    is_sized: bool = False
    """Whether it depends on the call's dynamic sizes, and on nothing else."""
    cell: Cell | None = None
    content: Value | None = None  # of the cell


@dataclass(eq=False)
class Box:
    """A tuple, or an object that a call made."""

    thing: Any
    entries: "dict[Any, Leaf | Box]" = field(default_factory=dict)
    hidden: "list[Leaf | Box]" = field(default_factory=list)


Node = Leaf | Box


@dataclass(frozen=True)
class Edit:
    """How a holder differs from what it was. An entry that is gone is `ABSENT`."""

    changed: dict[Any, Node]
    order: tuple[Any, ...] | None = None


State = dict[int, Edit]


class Freezer:
    """Serves one moment. `counters` are the symbols that stand for integers kept in state."""

    def __init__(self, heap: Heap, tracer: Tracer, counters: set[Any]) -> None:
        self.heap, self.tracer, self.counters = heap, tracer, counters
        self._nodes: dict[int, Node] = {}

    def state(self) -> State:
        state = {}
        for holder, now in self.heap.changes():
            pairs = ((key, holder.before.get(key, ABSENT), now.get(key, ABSENT)) for key in holder.before | now)
            changed = {key: self.node(new) for key, old, new in pairs if not holders.is_same(old, new)}
            keeps_order = isinstance(holder, Namespace) or holders.same_keys(now, holder.before)
            state[id(holder.thing)] = Edit(changed, None if keeps_order else tuple(now))
        return state

    @property
    def leaves(self) -> list[Leaf]:
        return [node for node in self._nodes.values() if isinstance(node, Leaf)]

    def node(self, thing: Any) -> Node:
        if id(thing) not in self._nodes:
            is_new = id(thing) not in self.heap.seen and type(thing) is not Unknown and not is_a(thing, torch.Tensor)
            is_open = holders.is_holder(thing) or is_a(thing, _WRAPPERS) if is_new else False
            self._nodes[id(thing)] = self._box(thing) if is_open or is_a(thing, tuple) else self._leaf(thing)
        return self._nodes[id(thing)]

    def _box(self, thing: Any) -> Node:
        box = self._nodes[id(thing)] = Box(thing)
        entries = holders.entries(thing)
        box.entries = {key: self.node(value) for key, value in entries.items()}
        box.hidden = [part for each in holders.hidden(thing) for part in _unpacked(self.node(each))]
        is_stuck = any(isinstance(part, Leaf) and (part.varies or part.is_sized) for part in box.hidden)
        is_stuck |= any(is_a(key, FakeTensor) for key in entries)
        return Leaf(thing, object, id(thing), varies=True) if is_stuck else box

    def _leaf(self, thing: Any) -> Leaf:
        if type(thing) is Unknown:
            return Leaf(thing, object, id(thing), varies=True)
        if is_a(thing, FakeTensor):
            return self._traced_tensor(thing)
        if is_a(thing, torch.Tensor):
            leaf = Leaf(thing, torch.Tensor, id(thing))
            with suppress(Refusal, RuntimeError):  # a lazy weight has no shape
                check_plain(thing)
                leaf.type = TensorType(ir_dtype(thing.dtype), tuple(thing.shape))
            return leaf
        if is_a(thing, SYMBOLIC):
            return self._traced_number(thing)
        kind: Any = type(thing)
        if kind is holders.Content:
            return Leaf(thing, kind, thing)
        if is_a(thing, _BY_VALUE):
            fits = kind is float or (kind is int and abs(thing) < 2**62)
            return Leaf(thing, kind, (kind, repr(thing)), NUMBER_TYPES[kind] if fits else None)
        # Any other new object may hold a traced tensor, or change unseen.
        is_safe = thing is ABSENT or id(thing) in self.heap.seen or is_a(thing, _UNCHANGING)
        return Leaf(thing, object, id(thing), varies=not is_safe)

    def _traced_tensor(self, tensor: FakeTensor) -> Leaf:
        if (handle := self.tracer.handles.get(id(tensor))) is None:
            return Leaf(tensor, torch.Tensor, id(tensor), varies=True)
        value, cell = handle.read(), handle.cell
        leaf = Leaf(tensor, torch.Tensor, (id(tensor), cell.value), None if free(*value.shape) else value.type, value)
        leaf.varies, leaf.is_sized = _dependence(value, cell.value)
        leaf.cell, leaf.content, leaf.type = cell, cell.value, None if tensor.dtype.is_complex else leaf.type
        if any(cell is each.handle.cell for each in self.tracer.outside.state):
            # A view of a buffer follows the buffer, so that no copy can stand for it.
            place = self.tracer.sizes.shape((*tensor.shape, *tensor.stride(), tensor.storage_offset()))
            return Leaf(tensor, object, (id(cell), place), varies=not handle.is_window or bool(free(*place)))
        return leaf

    def _traced_number(self, number: Any) -> Leaf:
        kind, expr = number.node.pytype, number.node.expr
        leaf = Leaf(number, kind, (kind, expr), varies=True)
        with suppress(Refusal):
            leaf.value = self.tracer.sizes.value(number)
            leaf.varies, leaf.is_sized = _dependence(leaf.value)
            if kind is not int or _stays_small(expr, self.counters):
                leaf.type = NUMBER_TYPES[kind]
        return leaf


def _unpacked(node: Node) -> Iterator[Node]:
    if isinstance(node, Box) and is_a(node.thing, tuple):
        for part in node.entries.values():
            yield from _unpacked(part)
    else:
        yield node


def _dependence(*values: Value) -> tuple[bool, bool]:
    """On the data of inputs, and on sizes alone."""
    nodes = Graph((), values).nodes
    if any(isinstance(node.op, Input) for node in nodes):
        return True, False
    symbols = frozenset().union(*map(symbols_of, nodes))
    return (True, False) if measured(*symbols) else (False, bool(symbols))


def _stays_small(expr: Any, counters: set[Any]) -> bool:
    """Whether an integer that each call replaces by this stays within int64, as Python's need not."""
    if not expr.free_symbols & counters:
        return True
    if type(expr).__name__ in ("Mod", "PythonMod", "FloorDiv", "Max", "Min"):
        is_cut = "Mod" in type(expr).__name__ and expr.args[1].is_Integer and abs(expr.args[1]) <= _SMALL
        parts = [expr.args[0].as_coeff_Add()[1].as_coeff_Mul()] if is_cut else [(1, each) for each in expr.args]
        return all(abs(factor) <= _SMALL and _stays_small(part, counters) for factor, part in parts)
    moving = [term for term in sympy.Add.make_args(expr) if term.free_symbols & counters]
    if len(moving) > 1 or abs(expr.as_coeff_Add()[0]) > _SMALL:
        return False
    factor, rest = moving[0].as_coeff_Mul()
    return abs(factor) == 1 and (rest.is_Symbol or (rest != expr and _stays_small(rest, counters)))
