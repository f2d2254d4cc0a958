"""Runs of a model under one tracer, from its arguments to an entry."""

import copy
import inspect
import traceback
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tcc.frontend.aten.table import Refusal
from tcc.frontend.pytorch import trees
from tcc.frontend.pytorch.branching import statements
from tcc.frontend.pytorch.branching.forks import Forks
from tcc.frontend.pytorch.effects.arguments import Containers
from tcc.frontend.pytorch.effects.unknown import Unknown
from tcc.frontend.pytorch.effects.watcher import Watcher
from tcc.frontend.pytorch.locations import Layers, model_line
from tcc.frontend.pytorch.quantized.codes import refuse_quantized
from tcc.frontend.pytorch.sizes.declaration import Declaration
from tcc.frontend.pytorch.sizes.symbols import SYMBOLIC, Sizes
from tcc.frontend.pytorch.sources import Source
from tcc.frontend.pytorch.tensors import check_plain, identity, overlap, overlaps_itself, part_dtype, to_array
from tcc.frontend.pytorch.tracing.calls import Escape
from tcc.frontend.pytorch.tracing.complex_numbers import pairs_of
from tcc.frontend.pytorch.tracing.control import Control
from tcc.frontend.pytorch.tracing.dispatch import Tracer
from tcc.frontend.pytorch.tracing.outside import Outside
from tcc.frontend.pytorch.tracing.paths import plain_paths
from tcc.frontend.pytorch.tracing.results import Returned, lay_out
from tcc.frontend.pytorch.tracing.storage import Cell, Handle, is_stale
from tcc.relay_ir.errors import TccError, UnsupportedOpError
from tcc.relay_ir.graph import Graph, Value, placeholder
from tcc.relay_ir.indexing import dense_strides, order_of
from tcc.relay_ir.ops.checks import Written
from tcc.relay_ir.ops.measures import measured, needed_measures
from tcc.relay_ir.ops.views import reshape
from tcc.relay_ir.program import Entry, Result, Role, Signature, Slot, State, Tree, Update, Write
from tcc.relay_ir.symbolic import Symbol, free, substitute

_CONSTANTS = (type(None), bool, int, float, str)


def named_arguments(source: Source) -> dict[str, Any]:
    """The example's arguments. Those that `*args` takes are named by their places."""
    names = [*source.parameters, *(f"input{n}" for n in range(len(source.parameters), len(source.args)))]
    return dict(zip(names, source.args, strict=False)) | source.kwargs


class Stopped(TccError):
    """The model's code raised an error while it was traced, which it may or may not do in PyTorch."""

    source: Source


class Outcome(NamedTuple):
    """What a call hands back. Each slot of the trees is a place in `leaves`, even that of a constant."""

    returns: Tree
    writes: tuple[Write, ...]
    labels: list[str]
    leaves: list[Any]

    @property
    def form(self) -> str:
        return repr((self.returns, self.writes))


@dataclass(frozen=True)
class Recording:
    """All that a run computed."""

    outputs: list[Value]
    results: list[Result]
    returns: Tree
    writes: tuple[Write, ...]
    updates: dict[Value, Value]
    """The new values of the inputs, and of the model's own tensors."""
    measures: list[Value]
    listed: list[Value]

    def checks(self, ignored: Collection[Value]) -> list[Value]:
        """Without the notes of writes to some inputs."""
        homes = {each.op for each in ignored}
        return [x for x in self.listed if not (isinstance(x.op, Written) and x.op.home in homes)]

    def roots(self, ignored: Collection[Value]) -> list[Value]:
        return [*self.outputs, *self.updates.values(), *self.measures, *self.checks(ignored)]


class Carried(NamedTuple):
    """State that the model keeps in Python."""

    input: Value
    first: np.ndarray
    new: Value
    key: Any = None


class Trace:
    """`written` identifies the model's own tensors that are state. A run adds those that it finds to `unforeseen`.

    A run is `begin`, then `call`, then `end`.
    """

    def __init__(self, source: Source, declaration: Declaration, written: Collection[Any]) -> None:
        self.sizes, self.outside = Sizes(), Outside(written)
        self.watcher = Watcher(self.sizes)
        self.tracer = Tracer(self.sizes, self.outside, Layers(source.module).locate)
        self.control = Control(self.tracer)
        self.unforeseen: set[Any] = set()
        self._take(source, declaration)

    def sibling(self, source: Source) -> "Trace":
        """Runs another method under the same tracer, at the sizes of its example."""
        other, declaration = copy.copy(self), Declaration(frozenset())
        declaration.read(named_arguments(source), None)
        other._take(source, declaration)
        return other

    def _take(self, source: Source, declaration: Declaration) -> None:
        self.source, self.declaration = source, declaration
        self.forks = Forks(self.tracer, self.watcher, source.lessons, statements)
        self.examples: dict[str, torch.Tensor] = {}
        self.inputs: dict[str, tuple[Value, Handle]] = {}
        self._twins: dict[str, str] = {}
        self._arguments = {name: trees.describe(x, name, self._declare) for name, x in named_arguments(source).items()}

    def _declare(self, label: str, leaf: Any) -> Tree:
        if not isinstance(leaf, torch.Tensor):
            return _constant(
                leaf, f"input '{label}'", "Pass tensors, numbers, strings and None, or containers of them."
            )
        try:
            check_plain(leaf)
        except Refusal as refusal:
            raise UnsupportedOpError({f"an input ({refusal})": [label]}) from None
        twins = [other for other, example in self.examples.items() if example is leaf and self.source.keeps_twins]
        self._twins[label] = first = twins[0] if twins else label
        if first == label:
            self.examples[label] = leaf
            self.inputs[label] = self._input(label, {})
        return Slot(list(self.inputs).index(first), is_complex=leaf.is_complex())

    def inputs_at(self, sizes: Mapping[Symbol, int]) -> dict[str, tuple[Value, Handle]]:
        """Other inputs, of fixed sizes."""
        return {label: self._input(label, sizes) for label in self.examples}

    def _input(self, label: str, sizes: Mapping[Symbol, int]) -> tuple[Value, Handle]:
        leaf, declared = self.examples[label], self.declaration.shapes[label]
        shape, strides, offset = [substitute(size, sizes) for size in declared], leaf.stride(), leaf.storage_offset()
        if free(*declared):
            strides, offset = dense_strides(shape, None if leaf.is_contiguous() else order_of(strides)), 0  # type: ignore[assignment]
        fake = self.tracer.fake(
            [*map(self.sizes.number, shape)], [*map(self.sizes.number, strides)], leaf.dtype, leaf.device, offset
        )
        if leaf.is_complex():
            shape, strides = [*shape, 2], (*(2 * step for step in strides), 1)
        value = placeholder(label, part_dtype(leaf), shape, strides)
        return value, self.tracer.bind(fake, value)

    @property
    def _storages(self) -> list[tuple[Value, Handle]]:
        return [*self.inputs.values(), *((lifted.initial, lifted.handle) for lifted in self.outside.state)]

    @property
    def outer_cells(self) -> list[Cell]:
        """The storage that outlives a call: the caller's, and the model's own."""
        return [*(x.cell for _, x in self.inputs.values()), *(x.handle.cell for x in self.outside.lifted.values())]

    def begin(self) -> None:
        for value, handle in self._storages:
            handle.cell.value = value
        self.tracer.key = reshape(self.tracer.seed, ())
        self.tracer.checks.clear()
        self.sizes.begin()

    def call(self) -> Outcome:
        labels: list[str] = []
        leaves: list[Any] = []

        def slot(label: str, leaf: Any) -> Slot:
            labels.append(label)
            leaves.append(leaf._read() if type(leaf) is Unknown else leaf)
            return Slot(len(leaves) - 1)

        def written(label: str, leaf: Any) -> Slot:
            known = [number for number, each in enumerate(leaves) if each is leaf]
            return Slot(known[0]) if known else slot(label, leaf)

        key = self.tracer.key
        result, containers = self.run_model()
        if self.tracer.key != key and (line := self.watcher.run.seeds_torch_at) is not None:
            raise TccError(
                f"the model seeds PyTorch's generator{line} and draws from it, and a compiled module has a stream "
                "of its own.\nSeed before the call, or draw the numbers once and keep them in a buffer."
            )
        self.tracer.rebinding.settle(self.watcher.heap)
        self.outside.check_arrays(self.watcher.heap.arrays)
        outcome = Outcome(trees.describe(result, "output", slot), containers.writes(written), labels, leaves)
        layouts, handles = self.tracer.layouts, self.tracer.handles
        seen = {*self.outer_cells, *(handles[id(leaf)].cell for leaf in leaves if id(leaf) in handles)}
        layouts.copies.settle(
            seen, layouts.may_matter or (self.watcher.compares_objects and not self.source.is_internal)
        )
        own = {lifted.handle.cell for lifted in self.outside.lifted.values()}
        layouts.settle(leaves, set(self.outer_cells) - own, own, lambda: any(self.watcher.heap.changes()))
        return outcome

    def end(self, outcome: Outcome) -> Recording:
        returned: list[Returned] = []
        final = [self._result(returned, *each) for each in zip(outcome.labels, outcome.leaves, strict=True)]
        outputs, results = lay_out(returned, [handle.cell for _, handle in self.inputs.values()], self.sizes)
        self._check_writes()
        windows = measured(*(size for each in results for size in (*each.shape, *each.strides, each.offset)))
        return Recording(
            outputs,
            results,
            trees.filled(outcome.returns, final),
            tuple(replace(write, new=trees.filled(write.new, final)) for write in outcome.writes),
            {value: handle.cell.value for value, handle in self._storages if handle.cell.value != value},
            [symbol.definition for symbol in windows],
            list(self.tracer.checks.listed),
        )

    def entry(self, recording: Recording, carried: Sequence[Carried] = (), unused: Collection[Value] = ()) -> Entry:
        """`unused` are the inputs for Python state that nothing reads."""
        inputs = [*(value for value, _ in self._storages), *(each.input for each in carried)]
        new = recording.updates | {each.input: each.new for each in carried}
        updates = [number for number, value in enumerate(inputs) if value in new]
        graph = Graph(tuple(inputs), (*recording.outputs, *(new[inputs[number]] for number in updates)))
        checks = tuple(recording.checks(unused))
        graph = replace(graph, measures=needed_measures([*graph.outputs, *checks, *recording.measures]), checks=checks)
        if any(map(is_stale, graph.users)):
            raise TccError(
                "the model writes in place to a result of a branch, a loop or conj(), or to a tensor that may be that "
                "result, and then uses the other.\nMake one of the two a clone()."
            )
        given, own = len(self.inputs), [State(to_array(x.real), identity(x.real)) for x in self.outside.state]
        roles: list[Role | State] = [*[Role.ARGUMENT] * given, *own, *(State(x.first, x.key) for x in carried)]
        if self.tracer.seed in graph.users:
            roles.insert(given, Role.SEED)
            graph = replace(graph, inputs=(*graph.inputs[:given], self.tracer.seed, *graph.inputs[given:]))
            updates = [number + (number >= given) for number in updates]
        names = list(self._arguments)[: len(self.source.args)]
        positional = (*names, *self.source.parameters[len(names) :])
        signature = Signature(
            self._arguments,
            positional,
            _defaults(self.source),
            tuple(recording.results),
            recording.returns,
            writes=recording.writes,
        )
        output_roles: tuple[Role | Update, ...] = (*[Role.BUFFER] * len(recording.outputs), *map(Update, updates))
        return Entry(graph, signature, tuple(roles), output_roles, tuple(self.declaration.examples))

    def run_model(self) -> tuple[Any, Containers]:
        given: dict[str, torch.Tensor] = {}

        def argument(label: str, leaf: Any) -> Any:
            if (label := self._twins.get(label, "")) and label not in given:
                # A view, so that a change to its shape leaves the input as it was declared.
                given[label] = torch.ops.aten.alias(self.inputs[label][1].tensor)
            return given.get(label, leaf)

        count = len(self.source.args)
        try:
            with self.tracer.running(), plain_paths(self.source.as_export):
                named = [(name, trees.rebuild(x, name, argument)) for name, x in named_arguments(self.source).items()]
                containers = Containers(dict(named))
                call = self.source.function, [x for _, x in named[:count]], dict(named[count:])
                result = self.watcher.call(self.forks.call, call, {})
        except UnsupportedOpError as error:
            raise UnsupportedOpError(self.tracer.missing | error.missing) from None
        except Exception as error:
            if self.tracer.missing:
                is_obstacle = isinstance(error, GuardOnDataDependentSymNode | Escape)
                other = str(_explained(error, self.source)) if is_obstacle else ""
                raise UnsupportedOpError(self.tracer.missing, other) from None
            if isinstance(error, TccError) and not isinstance(error, Escape):
                raise
            raise _explained(error, self.source) from error
        if self.tracer.missing:
            raise UnsupportedOpError(self.tracer.missing)
        for label, tensor in given.items():
            if self._layout(tensor) != self._layout(self.inputs[label][1].tensor):
                raise TccError(
                    f"the model changes the shape or strides of input '{label}' in place, which a compiled module "
                    "cannot do to its caller's tensor.\nTake a view instead, as in x = x.unsqueeze(0)."
                )
        return result, containers

    def _layout(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        shape, strides = self.sizes.shape(tensor.shape), self.sizes.shape(tensor.stride())
        steps = [stride for size, stride in zip(shape, strides, strict=True) if size != 1]
        return shape, steps, self.sizes.dim(tensor.storage_offset())

    def _result(self, returned: list[Returned], label: str, leaf: Any) -> Tree:
        try:
            if isinstance(leaf, torch.Tensor):
                refuse_quantized(leaf, "that leaves the model")
                returned.append((label, pairs_of(self.tracer, leaf) if leaf.is_complex() else self.tracer.handle(leaf)))
            elif isinstance(leaf, SYMBOLIC):
                returned.append((label, self.sizes.value(leaf)))
            else:
                remedy = "Return tensors, numbers and containers of them; for a cache, try use_cache=False."
                return _constant(leaf, f"the result '{label}'", remedy)
        except Refusal as refusal:
            raise UnsupportedOpError({f"a result ({refusal})": [label]}) from None
        return Slot(len(returned) - 1, isinstance(leaf, SYMBOLIC), isinstance(leaf, torch.Tensor) and leaf.is_complex())

    def _check_writes(self) -> None:
        everything = [(f"input '{label}'", self.examples[label], *self.inputs[label]) for label in self.inputs]
        for key, lifted in self.outside.lifted.items():
            everything.append(("one of its own tensors", lifted.real, lifted.initial, lifted.handle))
            if lifted.handle.cell.value != lifted.initial and key not in self.outside.written:
                self.unforeseen.add(key)
        for name, real, initial, handle in everything:
            if handle.cell.value != initial:
                others = [
                    other for other, tensor, _, each in everything if each is not handle and overlap(real, tensor)
                ]
                if others or overlaps_itself(real):
                    raise TccError(
                        f"the model writes to {name}, which shares memory with {others[0] if others else 'itself'}.\n"
                        "Give it memory of its own, for example with clone()."
                    )


def _constant(leaf: Any, what: str, remedy: str) -> Any:
    leaf = leaf.item() if isinstance(leaf, np.generic) else leaf
    if not isinstance(leaf, _CONSTANTS):
        raise TccError(f"{what} is a {type(leaf).__name__}, which a compiled module cannot pass.\n{remedy}")
    return leaf


def _defaults(source: Source) -> dict[str, Tree]:
    if hasattr(source.function, "arguments"):
        known = {each.name: each.default_value for each in source.function.arguments if each.has_default_value()}
    else:
        try:
            parameters = inspect.signature(getattr(source.eager, "forward", source.eager)).parameters
        except ValueError:
            return {}
        known = {name: parameter.default for name, parameter in parameters.items()}
    return {name: default for name, default in known.items() if isinstance(default, _CONSTANTS)}


def place_of(error: Exception) -> str:
    line = model_line(reversed(list(traceback.walk_tb(error.__traceback__)))) or getattr(error, "layer", "")
    return f" at {line}" if line else ""


def _explained(error: Exception, source: Source) -> TccError:
    where = place_of(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        return TccError(
            f"the model's Python code{where} depends on the values in a tensor, which are not known until it runs.\n"
            "Express the choice with torch.where, torch.cond or torch.while_loop, compile the model's "
            "torch.jit.script form, or pass the choice as a Python argument."
        )
    if isinstance(error, Escape):
        return TccError(f"the model {error}{where}, which cannot be compiled.\nUse PyTorch's operators there.")
    stopped = Stopped(
        f"tracing it stopped{where}: {type(error).__name__}: {error}\n"
        "Move that line out of the model, or write it with PyTorch's operators on tensors and their sizes."
    )
    stopped.source = source
    return stopped
