"""The back end for `torch.compile(model, backend="tcc")`, for inference and for training.

AOTAutograd hands over functional graphs that take the parameters as inputs, so every call sees their present values.
"""

import copy
import logging
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.export import Dim
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_leaves

from tcc import compiler
from tcc.frontend.pytorch import training
from tcc.frontend.pytorch.fx import with_locations
from tcc.frontend.pytorch.partition import handed_over, is_row_major, partition
from tcc.module import Module
from tcc.relay_ir.errors import TccError, UnsupportedOpError
from tcc.relay_ir.passes.hand_over import hand_over
from tcc.relay_ir.program import Entry, Slot

_OPTIONS = ("target", "threads", "cpu", "winograd", "tune", "fallback")
_log = logging.getLogger("tcc")


def backend(graph: GraphModule, example_inputs: Sequence[Any], options: Any = None, mode: Any = None) -> Any:
    """`options` may give the target, threads, cpu and winograd of `tcc.compile`. With `fallback` false, an operator
    that tcc lacks is an error; by default PyTorch runs it."""
    options = dict(options or {})
    if unknown := [*(f"option {name!r}" for name in options if name not in _OPTIONS), *[f"mode {mode!r}"] * bool(mode)]:
        raise TccError(f"the tcc back end has no {unknown[0]}.\nIts options are {', '.join(_OPTIONS)}.")
    return aot_autograd(
        fw_compiler=lambda graph, _: CompiledGraph(graph, options),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )(graph, example_inputs)


def _around(graph: GraphModule, missing: Collection[str], options: dict[str, Any]) -> Callable[..., Any]:
    """The graph with the missing operators left to PyTorch, and each stretch between them compiled."""
    names = {name.partition(" ")[0] for name in missing}
    numbers: dict[Node, int] = {}  # odd for PyTorch's
    number, found, placed = 0, False, _placed(graph)
    for node in graph.graph.nodes:
        op: Any = node.args[1] if str(node.target) == "with_effects" else node.target
        name = op._schema.name if isinstance(op, torch._ops.OpOverload) else f"higher_order::{op}"
        found |= name in names
        is_left = name in names or name == "aten::copy_" or not all(map(_is_plain, (node, *node.all_input_nodes)))
        if node.op == "call_function" and node.target is not operator.getitem:
            number += number % 2 != (is_left or node in placed)
        numbers[node] = numbers[node.all_input_nodes[0]] if node.target is operator.getitem else number
    if not found:
        return graph
    split: Any = split_module(graph, graph, numbers.__getitem__, keep_original_order=True)
    for name, part in split.named_children():
        if name.startswith("submod_") and int(name.removeprefix("submod_")) % 2 == 0:
            part.forward = partial(
                lambda compiled, *args: compiled(list(args)), CompiledGraph(copy.copy(part), options)
            )
    return split


def _placed(graph: GraphModule) -> set[Node]:
    """The operators that address a tensor's storage, and the views before them, which a stretch might compact."""
    found: set[Node] = set()
    for node in reversed(graph.graph.nodes):
        is_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
        if str(node.target).startswith("aten.as_strided") or (is_view and found & node.users.keys()):
            found.add(node)
    return found


def _is_plain(node: Node) -> bool:
    return all(x.layout is torch.strided for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))


class CompiledGraph:
    """Compiles at the first call, when the strides are known.

    One module serves all sizes if the graph's symbols are whole dimensions of its inputs. For any other graph, and
    for sizes that such a module turns down, there is a module for each set of sizes.
    """

    def __init__(self, graph: GraphModule, options: dict[str, Any]) -> None:
        self._boxed_call = True  # tells AOTAutograd to pass a list, and not to hold on to the tensors in it
        self._graph, self._function, self._options = graph, with_locations(graph), options
        self._split: Callable[..., Any] | None = None
        self._declared = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        self._is_static = not any(map(_symbolic, self._declared))
        self._row_major = {n for n, x in enumerate(self._declared) if is_row_major(x)}
        self._general: Module | None = None
        self._modules: dict[Hashable, Module] = {}

    def __call__(self, inputs: list[Any]) -> Any:
        args = list(inputs)
        inputs.clear()
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        key = () if self._is_static else tuple(x.shape if isinstance(x, torch.Tensor) else x for x in args)
        if key not in self._modules and not self._split:
            try:
                self._modules[key] = self._general_for(args, tensors) or self._compile(args, {}, None)
            except UnsupportedOpError as error:
                if not self._options.get("fallback", True):
                    raise
                _log.warning("tcc leaves to PyTorch: %s", ", ".join(error.missing))
                self._split = _around(self._graph, error.missing, self._options)
        if self._split:
            for number in self._relaid(args):
                args[number] = args[number].contiguous()
            return self._split(*args)
        return self._modules[key](*tensors)

    def _relaid(self, args: list[Any]) -> list[int]:
        """The arguments that the graph takes to be row-major, and that the forward pass has left otherwise."""
        return [n for n in self._row_major if isinstance(args[n], torch.Tensor) and not args[n].is_contiguous()]

    def _general_for(self, args: list[Any], tensors: list[torch.Tensor]) -> Module | None:
        if not self._modules and not self._is_static:
            self._general = self._compile_general(args)
        return self._general if self._general and self._general.accepts(*tensors) else None

    def _compile_general(self, args: list[Any]) -> Module | None:
        tensors: list[Any] = [x for x in self._declared if isinstance(x, torch.Tensor)]
        axes = [{axis: size.node.expr for axis, size in enumerate(x.shape) if _symbolic(size)} for x in tensors]
        homes = {size: (number, axis) for number, each in enumerate(axes) for axis, size in each.items()}
        numbers = {n: x.node.expr for n, x in enumerate(self._declared) if not torch.is_tensor(x) and _symbolic(x)}
        if all(size.is_Symbol for size in homes) and homes.keys() >= set(numbers.values()):
            shapes = [{axis: Dim(str(size)) for axis, size in each.items()} for each in axes]
            try:
                return self._compile(args, {n: homes[size] for n, size in numbers.items()}, shapes)
            except TccError:
                pass  # A graph that cannot be dynamic may yet compile for fixed sizes, and else fails there too.
        return None

    def _compile(self, args: list[Any], sizes: dict[int, tuple[int, int]], dynamic_shapes: Any) -> Module:
        """`sizes` says, for the numbers that are not fixed, which tensor and axis has each."""

        def run(*tensors: torch.Tensor) -> Any:
            remaining = iter(tensors)
            given = [next(remaining) if isinstance(x, torch.Tensor) else x for x in args]
            for number in relaid:
                given[number] = given[number].clone(memory_format=torch.contiguous_format)
            for number, (tensor, axis) in sizes.items():
                given[number] = tensors[tensor].shape[axis]
            return list(result) if isinstance(result := self._function(*given), tuple | list) else result

        def capture() -> tuple[list[Entry], str]:
            entry, device = compiler.capture_model(run, examples, dynamic_shapes)
            slots = [entry.signature.returns[place] for place in handed_over(self._graph)]
            numbers = [slot.index for slot in slots if isinstance(slot, Slot) and not slot.is_complex]
            return [hand_over(entry, numbers) if numbers else entry], device

        # In a trace, a clone only gives the strides that the graph assumes: it costs no copy.
        relaid = self._relaid(args)
        examples = tuple(x.detach() for x in args if isinstance(x, torch.Tensor))
        with training.noticing():  # training is intended here, so this keeps the warning away
            options = {name: value for name, value in self._options.items() if name != "fallback"}
            return compiler.compile_captured(capture, compiler.Options.of(options))


def _symbolic(x: Any) -> bool:
    if isinstance(x, torch.Tensor):
        return any(map(_symbolic, x.shape))
    return isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) and bool(x.node.expr.free_symbols)
