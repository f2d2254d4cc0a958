"""One run of a model under the tracer, from its arguments to a program."""

import inspect
import sys
import traceback
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tcc.frontend.aten.table import Refusal
from tcc.frontend.pytorch import trees
from tcc.frontend.pytorch.attributes import Snapshot, state_error
from tcc.frontend.pytorch.equivalence import same_function
from tcc.frontend.pytorch.locations import LAYER, model_line, running_modules
from tcc.frontend.pytorch.sizes.declaration import Declaration
from tcc.frontend.pytorch.sizes.symbols import SYMBOLIC, Sizes
from tcc.frontend.pytorch.sources import Source
from tcc.frontend.pytorch.tensors import check_plain, identity, ir_dtype, overlap, overlaps_itself, to_array
from tcc.frontend.pytorch.tracing.calls import Escape
from tcc.frontend.pytorch.tracing.dispatch import Tracer
from tcc.frontend.pytorch.tracing.outside import Outside
from tcc.frontend.pytorch.tracing.results import Returned, lay_out
from tcc.frontend.pytorch.tracing.storage import Handle, is_stale
from tcc.relay_ir.errors import TccError, UnsupportedOpError
from tcc.relay_ir.graph import Graph, Value, placeholder
from tcc.relay_ir.indexing import dense_strides, order_of
from tcc.relay_ir.ops.measures import measured, needed_measures
from tcc.relay_ir.ops.views import reshape
from tcc.relay_ir.program import Program, Signature, Slot, Tree
from tcc.relay_ir.symbolic import Dim, Symbol, free, terms

_CONSTANTS = (type(None), bool, int, float, str)


def named_arguments(source: Source) -> dict[str, Any]:
    """The example's arguments. Those that `*args` takes are named by their places."""
    names = [*source.parameters, *(f"input{n}" for n in range(len(source.parameters), len(source.args)))]
    return dict(zip(names, source.args, strict=False)) | source.kwargs


class Trace:
    """`written` identifies the model's own tensors that are state. A run adds those that it finds to `unforeseen`."""

    def __init__(self, source: Source, declaration: Declaration, written: Collection[Any]) -> None:
        self.source, self.declaration = source, declaration
        self.sizes, self.outside, self.snapshot = Sizes(), Outside(written), Snapshot()
        self.tracer = Tracer(self.sizes, self.outside, self._locate)
        self.unforeseen: set[Any] = set()
        self.examples: dict[str, torch.Tensor] = {}
        self._inputs: dict[str, tuple[Value, Handle]] = {}
        self._arguments = {name: trees.describe(x, name, self._declare) for name, x in named_arguments(source).items()}

    def program(self) -> Program:
        if self.source.module is not None:
            self.snapshot.watch(self.source.module)
        try:
            program = self._run()
            changed = self.snapshot.changes()
            # What the model kept is harmless if it is a cache or a record, and then a second call does the same.
            if changed and not self.unforeseen and not same_function(program, self._run()):
                raise state_error(changed[0].name)
            return program
        finally:
            self.snapshot.restore()

    def _declare(self, label: str, leaf: Any) -> Tree:
        if not isinstance(leaf, torch.Tensor):
            return _constant(
                leaf, f"input '{label}'", "Pass tensors, numbers, strings and None, or containers of them."
            )
        try:
            check_plain(leaf)
        except Refusal as refusal:
            raise UnsupportedOpError({f"an input ({refusal})": [label]}) from None
        shape, strides, offset = self.declaration.shapes[label], leaf.stride(), leaf.storage_offset()
        if free(*shape):
            strides, offset = dense_strides(shape, None if leaf.is_contiguous() else order_of(strides)), 0  # type: ignore[assignment]
        value = placeholder(label, ir_dtype(leaf.dtype), shape, strides)
        fake = self.tracer.fake([*map(self._size, shape)], [*map(self._size, strides)], leaf.dtype, leaf.device, offset)
        self.examples[label], self._inputs[label] = leaf, (value, self.tracer.bind(fake, value))
        return Slot(len(self._inputs) - 1)

    def _size(self, dim: Dim) -> Any:
        size = 0
        for atoms, factor in terms(dim):
            for atom in atoms:
                assert isinstance(atom, Symbol)
                factor *= self.sizes.declare(atom)
            size += factor
        return size

    def _run(self) -> Program:
        inputs = [*self._inputs.values(), *((lifted.initial, lifted.handle) for lifted in self.outside.state)]
        for value, handle in inputs:
            handle.cell.value = value
        self.tracer.key = reshape(self.tracer.seed, ())
        self.tracer.checks.clear()
        returned: list[Returned] = []
        returns = trees.describe(self.run_model(), "output", lambda label, leaf: self._result(returned, label, leaf))
        cells = [handle.cell for _, handle in self._inputs.values()]
        outputs, results = lay_out(returned, cells, self.sizes)
        self._keep_assignments()
        self._check_writes()
        state = self.outside.state
        inputs = [*self._inputs.values(), *((lifted.initial, lifted.handle) for lifted in state)]
        updates = [number for number, (value, handle) in enumerate(inputs) if handle.cell.value != value]
        graph = Graph(tuple(value for value, _ in inputs), (*outputs, *(inputs[n][1].cell.value for n in updates)))
        windows = measured(*(size for each in results for size in (*each.shape, *each.strides, each.offset)))
        roots = [*graph.outputs, *self.tracer.checks.listed, *(symbol.definition for symbol in windows)]
        graph = replace(graph, measures=needed_measures(roots), checks=tuple(self.tracer.checks.listed))
        if any(map(is_stale, graph.users)):
            raise TccError(
                "the model writes in place to a result of a branch or a loop, or to a tensor that may be that result, "
                "and then uses the other.\nMake one of the two a clone()."
            )
        if seeded := self.tracer.seed in graph.users:
            given = len(self._inputs)
            graph = replace(graph, inputs=(*graph.inputs[:given], self.tracer.seed, *graph.inputs[given:]))
            updates = [number + (number >= given) for number in updates]
        names = list(self._arguments)[: len(self.source.args)]
        positional = (*names, *self.source.parameters[len(names) :])
        signature = Signature(self._arguments, positional, _defaults(self.source), tuple(results), returns)
        first_values = tuple(to_array(lifted.real) for lifted in state)
        return Program(graph, signature, tuple(self.declaration.examples), seeded, first_values, tuple(updates))

    def run_model(self) -> Any:
        given: dict[str, torch.Tensor] = {}

        def argument(label: str, leaf: Any) -> Any:
            if label in self._inputs:
                # A view, so that a change to its shape leaves the input as it was declared.
                leaf = given[label] = torch.ops.aten.alias(self._inputs[label][1].tensor)
            return leaf

        count = len(self.source.args)
        try:
            with self.tracer.running():
                named = [(name, trees.rebuild(x, name, argument)) for name, x in named_arguments(self.source).items()]
                result = self.source.function(*(x for _, x in named[:count]), **dict(named[count:]))
        except UnsupportedOpError as error:
            raise UnsupportedOpError(self.tracer.missing | error.missing) from None
        except Exception as error:
            if self.tracer.missing:
                raise UnsupportedOpError(self.tracer.missing) from None
            if isinstance(error, TccError) and not isinstance(error, Escape):
                raise
            raise _explained(error) from error
        if self.tracer.missing:
            raise UnsupportedOpError(self.tracer.missing)
        for label, tensor in given.items():
            if self._layout(tensor) != self._layout(self._inputs[label][1].tensor):
                raise TccError(
                    f"the model changes the shape or strides of input '{label}' in place, which a compiled module "
                    "cannot do to its caller's tensor.\nTake a view instead, as in x = x.unsqueeze(0)."
                )
        return result

    def _layout(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        shape, strides = self.sizes.shape(tensor.shape), self.sizes.shape(tensor.stride())
        steps = [stride for size, stride in zip(shape, strides, strict=True) if size != 1]
        return shape, steps, self.sizes.dim(tensor.storage_offset())

    def _locate(self) -> str:
        if layer := LAYER.get():
            return layer
        module = next(running_modules(), None)
        if module is not None and id(module) not in self.snapshot.layers:
            *_, top = running_modules()
            for each in (top, module):
                self.snapshot.watch(each)
        return self.snapshot.layers.get(id(module)) or model_line(traceback.walk_stack(sys._getframe(1)))

    def _result(self, returned: list[Returned], label: str, leaf: Any) -> Tree:
        try:
            if isinstance(leaf, torch.Tensor):
                returned.append((label, self.tracer.handle(leaf)))
            elif isinstance(leaf, SYMBOLIC):
                returned.append((label, self.sizes.value(leaf)))
            else:
                remedy = "Return tensors, numbers and containers of them; a transformers model needs use_cache=False."
                return _constant(leaf, f"the result '{label}'", remedy)
        except Refusal as refusal:
            raise UnsupportedOpError({f"a result ({refusal})": [label]}) from None
        return Slot(len(returned) - 1, isinstance(leaf, SYMBOLIC))

    def _keep_assignments(self) -> None:
        """Treats `self.state = new` as a write to the old tensor, if the model read that."""
        assigned = []
        for change in self.snapshot.changes():
            if type(change.old) in (torch.Tensor, nn.Parameter) and isinstance(change.new, torch.Tensor):
                lifted, new = self.outside.lifted.get(identity(change.old)), self.tracer.handle(change.new).read()
                if lifted and lifted.initial.type == new.type:
                    assigned.append((lifted.handle, new))
                    change.undo()
        for handle, new in assigned:
            handle.write(new)

    def _check_writes(self) -> None:
        everything = [(f"input '{label}'", self.examples[label], *self._inputs[label]) for label in self._inputs]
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


def _explained(error: Exception) -> TccError:
    line = model_line(reversed(list(traceback.walk_tb(error.__traceback__)))) or getattr(error, "layer", "")
    where = f" at {line}" if line else ""
    if isinstance(error, GuardOnDataDependentSymNode):
        return TccError(
            f"the model's Python code{where} depends on the values in a tensor, which are not known until it runs.\n"
            "Express the choice with torch.where, torch.cond or torch.while_loop, compile the model's "
            "torch.jit.script form, or pass the choice as a Python argument."
        )
    if isinstance(error, Escape):
        return TccError(f"the model {error}{where}, which cannot be compiled.\nUse PyTorch's operators there.")
    return TccError(
        f"the model fails on its example inputs{where}: {type(error).__name__}: {error}\n"
        "Check that it runs on them in PyTorch, and that it reads tensors only through PyTorch's operators."
    )
