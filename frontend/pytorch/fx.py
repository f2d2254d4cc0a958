"""Runs FX graphs and exported programs, naming each node's layer, and reads the input sizes that an export declares."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx._pytree import tree_flatten_spec
from torch.utils._pytree import tree_unflatten

from tcc.frontend.pytorch.examples import Recorded, make_up
from tcc.frontend.pytorch.locations import LAYER, inside
from tcc.relay_ir.errors import TccError

_FRAME = re.compile(r'File "(.+)", line (\d+)')


def with_locations(module: GraphModule) -> Callable[..., Any]:
    """A function that does what `module` does, on the same weights, and sets `LAYER` as it goes."""
    graph = copy.deepcopy(module.graph)
    for node in list(graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.op.startswith("call_"):
            with graph.inserting_before(node):
                graph.call_function(_enter, (_location(node),))
    forward = GraphModule(module, graph).forward

    def run(*args: Any, **kwargs: Any) -> Any:
        with inside(None):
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
        lows = {symbol: max(2, program.range_constraints[symbol].lower) for symbol in size.node.expr.free_symbols}
        return int(size.node.expr.subs(lows))

    leaves = [
        Recorded([*map(example, value.shape)], [*map(example, value.stride())], value.dtype, value.device)
        if isinstance(value, torch.Tensor)
        else value
        for _, value in _declared_inputs(program)
    ]
    return tree_unflatten(make_up(leaves), program.call_spec.in_spec)


def check_exported_inputs(program: ExportedProgram, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """An export is specialised to its fixed sizes and constants, and would run on others with wrong results."""
    remedy = "Give inputs like those it was exported with, or export it again with dynamic_shapes."
    declared = _declared_inputs(program)
    spec = program.call_spec.in_spec
    expected_args, expected_kwargs = tree_unflatten([None] * len(declared), spec)
    if (len(args), kwargs.keys()) != (len(expected_args), expected_kwargs.keys()):
        by_name = f" and {', '.join(expected_kwargs)} by name" if expected_kwargs else ""
        raise TccError(f"the exported program takes {len(expected_args)} inputs by position{by_name}.\n{remedy}")
    for (name, wanted), given in zip(declared, tree_flatten_spec((args, kwargs), spec), strict=True):
        if not _fits(given, wanted):
            raise TccError(f"input '{name}' is {_describe(given)}, but was exported as {_describe(wanted)}.\n{remedy}")


def _fits(given: Any, wanted: Any) -> bool:
    if not isinstance(wanted, torch.Tensor):
        return isinstance(wanted, torch.SymInt) or (not isinstance(given, torch.Tensor) and given == wanted)
    if not isinstance(given, torch.Tensor) or (given.dtype, given.dim()) != (wanted.dtype, wanted.dim()):
        return False
    return all(
        not isinstance(fixed, int) or size == fixed for size, fixed in zip(given.shape, wanted.shape, strict=True)
    )


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    return repr(value)


def exported_dynamic_shapes(program: ExportedProgram, parameters: tuple[str, ...]) -> dict[str, Any] | None:
    """The program's symbolic input sizes in the format that torch.export takes, or None if all are fixed."""
    dims: dict[Any, Any] = {}

    def dim(size: Any, name: str) -> Any:
        expression = size.node.expr
        if len(expression.free_symbols) != 1:
            return Dim.DYNAMIC
        (symbol,) = expression.free_symbols
        offset = expression.subs(symbol, 0)
        scale = (expression - offset) / symbol
        if not (scale.is_Integer and scale > 0 and offset.is_Integer):
            return Dim.DYNAMIC
        if symbol not in dims:
            bounds = program.range_constraints[symbol]
            # Export reports 2 as the least size of an unbounded dimension, yet accepts 0 and 1 for it.
            low = int(bounds.lower) if bounds.lower > 2 or offset < 0 else None
            dims[symbol] = Dim(name, min=low, max=int(bounds.upper) if bounds.upper.is_Integer else None)
        scaled = dims[symbol] if scale == 1 else int(scale) * dims[symbol]
        return scaled + int(offset) if offset else scaled

    leaves = [
        {
            axis: dim(size, f"{name}_{axis}")
            for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ())
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        }
        or None
        for name, value in _declared_inputs(program)
    ]
    if not any(leaves):
        return None
    args, kwargs = tree_unflatten(leaves, program.call_spec.in_spec)
    return dict(zip(parameters, args, strict=False)) | kwargs


def _declared_inputs(program: ExportedProgram) -> list[tuple[str, Any]]:
    """The name and the fake tensor or constant of each input that the caller gives."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return [
        (node.name, getattr(spec.arg, "value", node.meta.get("val")))
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind is torch.export.graph_signature.InputKind.USER_INPUT
    ]
