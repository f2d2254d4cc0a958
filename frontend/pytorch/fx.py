"""Runs FX graphs and exported programs, naming each node's layer, and reads the input sizes that an export declares."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, UnflattenedModule
from torch.fx import GraphModule, Node
from torch.fx._pytree import tree_flatten_spec
from torch.utils._pytree import tree_unflatten

from tcc.frontend.pytorch.files.examples import Recorded, make_up
from tcc.frontend.pytorch.locations import LAYER, inside
from tcc.frontend.pytorch.sizes.contracts import REMEDY, Contract, declared_inputs, is_symbolic, linear, of_graph
from tcc.relay_ir.errors import TccError

_FRAME = re.compile(r'File "(.+)", line (\d+)')


def with_locations(module: GraphModule, contract: Contract | None = None) -> Callable[..., Any]:
    """A function that does what the module's `forward` does, on the same weights, and sets `LAYER` as it goes."""
    graph = copy.deepcopy(module.graph)
    for node in list(graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.op.startswith("call_"):
            with graph.inserting_before(node):
                graph.call_function(_enter, (_location(node),))
    if contract and (inputs := graph.find_nodes(op="placeholder")):

        def check_inputs(*given: Any) -> None:
            contract.check(*given)

        with graph.inserting_after(inputs[-1]):
            graph.call_function(check_inputs, tuple(inputs))
    forward = GraphModule(module, graph).forward

    def run(*args: Any, **kwargs: Any) -> Any:
        with inside(None):
            return forward(*args, **kwargs)

    return run


def stand_ins(root: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """A `forward` for the root if it is a graph, and for each exported module in it, which checks its inputs.

    An exported module's own hook passes any size that is dynamic.
    """
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in root.modules():
        if isinstance(module, UnflattenedModule):
            forwards[module] = _checked_unflattened(module)
        elif (module is root or hasattr(module, "range_constraints")) and _runs_its_graph(module):
            assert isinstance(module, GraphModule)
            placeholders = module.graph.find_nodes(op="placeholder")
            forwards[module] = with_locations(module, of_graph(module, placeholders) if is_recorded(module) else None)
    return forwards


def is_recorded(module: Any) -> bool:
    """Whether its graph holds the operators that ran on one example, and not the model's calls on any."""
    if not isinstance(module, GraphModule | UnflattenedModule):
        return False
    calls_aten = any(isinstance(node.target, torch._ops.OpOverload) for node in module.graph.nodes)
    return calls_aten or hasattr(module, "range_constraints")


def _runs_its_graph(module: nn.Module) -> bool:
    """Not if its `forward` was replaced, or its graph was edited and not compiled again."""
    is_graph = isinstance(module, GraphModule) and "forward" not in vars(module)
    return is_graph and module.code == module.graph.python_code("self").src  # type: ignore[union-attr, operator]


def _checked_unflattened(module: UnflattenedModule) -> Callable[..., Any]:
    contract, forward = of_graph(module, module.input_placeholders), module.forward

    def run(*args: Any, **kwargs: Any) -> Any:
        contract.check(*module.process_forward_inputs(*args, **kwargs))
        return forward(*args, **kwargs)

    return run


def _enter(layer: str) -> None:
    LAYER.set(layer)


def _location(node: Node) -> str:
    layers = [(path, kind) for path, kind in (node.meta.get("nn_module_stack") or {}).values() if path]
    if layers:
        path, kind = layers[-1]
        return f"{path} ({getattr(kind, '__name__', kind).rpartition('.')[2]})"
    if frames := _FRAME.findall(node.meta.get("stack_trace") or ""):
        file, line = frames[-1]
        return f"{Path(file).name}:{line}"
    return node.name


def exported_inputs(program: ExportedProgram) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The examples that the program was exported with, or failing those, made-up ones of the same sizes."""
    if program.example_inputs is not None:
        return program.example_inputs

    def example(size: Any) -> int:
        if isinstance(size, int):
            return size
        if size.node.hint is not None:
            return int(size.node.hint)
        lows = {symbol: max(2, program.range_constraints[symbol].lower) for symbol in size.node.expr.free_symbols}
        return int(size.node.expr.subs(lows))

    leaves = [
        Recorded([*map(example, value.shape)], [*map(example, value.stride())], value.dtype, value.device)
        if isinstance(value, torch.Tensor)
        else value
        for _, value in declared_inputs(program)
    ]
    return tree_unflatten(make_up(leaves), program.call_spec.in_spec)


def check_exported_inputs(program: ExportedProgram, contract: Contract, args: Any, kwargs: dict[str, Any]) -> None:
    spec = program.call_spec.in_spec
    expected_args, expected_kwargs = tree_unflatten([None] * len(contract.inputs), spec)
    if (len(args), kwargs.keys()) != (len(expected_args), expected_kwargs.keys()):
        by_name = f" and {', '.join(expected_kwargs)} by name" if expected_kwargs else ""
        raise TccError(f"the exported program takes {len(expected_args)} inputs by position{by_name}.\n{REMEDY}")
    contract.check(*tree_flatten_spec((args, kwargs), spec))


def _given_name(env: Any, symbol: Any) -> str | None:
    """That of the `Dim` which it was exported with. A saved program no longer has it."""
    sources = (source.name() if callable(source.name) else source.name for source in env.var_to_sources.get(symbol, ()))
    return next(filter(str.isidentifier, (env.source_name_to_debug_name.get(source, "") for source in sources)), None)


def exported_dynamic_shapes(program: ExportedProgram, parameters: tuple[str, ...]) -> dict[str, Any] | None:
    """The program's symbolic input sizes in the format that torch.export takes, or None if all are fixed."""
    dims: dict[Any, Any] = {}

    def dim(size: Any, name: str) -> Any:
        if not (line := linear(size.node.expr)):
            return Dim.DYNAMIC
        symbol, scale, offset = line
        if symbol not in dims:
            bounds = program.range_constraints[symbol]
            # The root of a derived size is said to start at 2, whatever was declared. The contract has its true start.
            low = int(bounds.lower) if size.node.expr is symbol or bounds.lower > 2 or offset < 0 else None
            name = _given_name(size.node.shape_env, symbol) or name
            dims[symbol] = Dim(name, min=low, max=int(bounds.upper) if bounds.upper.is_Integer else None)
        scaled = dims[symbol] if scale == 1 else scale * dims[symbol]
        return scaled + offset if offset else scaled

    leaves = [
        {
            axis: dim(size, f"{name}_{axis}")
            for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ())
            if is_symbolic(size)
        }
        or None
        for name, value in declared_inputs(program)
    ]
    if not any(leaves):
        return None
    args, kwargs = tree_unflatten(leaves, program.call_spec.in_spec)
    return dict(zip(parameters, args, strict=False)) | kwargs
