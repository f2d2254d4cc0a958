"""Performs a TorchScript graph as ordinary torch calls, so that the tracer sees it like any other model.

Calling the ScriptModule itself would run in C++, where symbolic sizes are frozen to their examples.
"""

import re
from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from tcc.frontend.pytorch.locations import LAYER, inside
from tcc.frontend.pytorch.script.builtins import OF_GROWING_LISTS
from tcc.frontend.pytorch.script.calls import as_tensors, resolve
from tcc.frontend.pytorch.script.control import Raised, merge_later, run_if, run_loop
from tcc.frontend.pytorch.script.numbers import Number, current
from tcc.frontend.pytorch.script.state import Attributes
from tcc.frontend.pytorch.tracing.control import ControlFlowError
from tcc.frontend.pytorch.tracing.lists import GrowingList
from tcc.relay_ir.errors import TccError, UnsupportedOpError

_TORCH_FOLDER = str(Path(torch.__file__).parent)
_INSTANCE = re.compile(r"([^.()]+)\(([^()]*)\)")
_FRAME = re.compile(r'^(?:\s*File "(.+)", line (\d+)|(.+)\((\d+)\): )', re.MULTILINE)
_PYTHON_TYPES: dict[str, Any] = {
    "TensorType": (torch.Tensor, Number),
    "BoolType": (bool, torch.SymBool),
    "IntType": (int, torch.SymInt),
    "FloatType": (float, torch.SymFloat),
    "StringType": str,
    "NoneType": type(None),
    "DeviceObjType": torch.device,
    "ListType": list,
    "TupleType": tuple,
    "DictType": dict,
}


class ScriptWalker:
    """A traced, scripted or frozen module or function as a Python callable with the same signature."""

    def __init__(self, model: Any, name: str = "forward", attributes: Attributes | None = None) -> None:
        is_module = isinstance(model, torch.jit.ScriptModule)
        if is_module and not model._c._has_method(name):
            raise TccError("this TorchScript module has no forward method.\nTrace or script a module that has one.")
        method = model._c._get_method(name) if is_module else model
        self.graph = method.inlined_graph
        self.arguments = method.schema.arguments[is_module:]
        self._owner = [model._c] if is_module else []
        self._body = _prepare(self.graph)
        hooked = self._owner if name == "forward" else []
        self._before = [_prepare(hook.inlined_graph) for owner in hooked for hook in owner._get_forward_pre_hooks()]
        self._after = [_prepare(hook.inlined_graph) for owner in hooked for hook in owner._get_forward_hooks()]
        self.attributes = attributes or Attributes(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.bind(args, kwargs)
        run = Run(self.attributes)
        for hook in self._before:
            if (changed := run.function(hook, [*self._owner, inputs])) is not None:
                inputs = changed if isinstance(changed, tuple) else (changed,)
        result = run.function(self._body, [*self._owner, *inputs])
        for hook in self._after:
            if (changed := run.function(hook, [*self._owner, inputs, result])) is not None:
                result = changed
        return as_tensors(result)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """One value for each of the model's parameters, in order."""
        names = [argument.name for argument in self.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        values = {argument.name: argument.default_value for argument in self.arguments if argument.has_default_value()}
        values |= given
        if len(given) != len(args) + len(kwargs) or values.keys() != set(names):
            described = f"{len(args)} by position" + (f" and {', '.join(kwargs)} by name" if kwargs else "")
            raise TccError(
                f"the model takes ({', '.join(names)}), but the example inputs are {described}.\n"
                "Give one example for each of its inputs."
            )
        return tuple(
            float(value) if argument.type.kind() == "FloatType" and isinstance(value, int) else value
            for argument, value in zip(self.arguments, map(values.get, names), strict=True)
        )


@dataclass(frozen=True)
class _Step:
    """A node, with what can be worked out before any tensor is seen. Values are known by their numbers."""

    node: Any
    kind: str
    inputs: list[int]
    outputs: list[int]
    blocks: list["Block"]


@dataclass(frozen=True)
class Block:
    owner: Any
    """The graph or block itself. Its nodes are raw pointers, valid only while the graph is alive."""
    inputs: list[int]
    constants: dict[int, Any]
    steps: list[_Step]
    outputs: list[int]


def _prepare(block: Any) -> Block:
    constants, steps = {}, []
    for node in block.nodes():
        if node.kind() == "prim::Constant":
            constants[node.output().unique()] = _constant(node.output())
        else:
            inner = [_inlined(node.g("Subgraph"))] if node.kind() == "prim::fork" else node.blocks()
            blocks = [_prepare(each) for each in inner]
            steps.append(_Step(node, node.kind(), _numbers(node.inputs()), _numbers(node.outputs()), blocks))
    return Block(block, _numbers(block.inputs()), constants, steps, _numbers(block.outputs()))


def _inlined(graph: Any) -> Any:
    graph = graph.copy()
    torch._C._jit_pass_inline(graph)
    return graph


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _constant(value: Any) -> Any:
    constant = value.toIValue()
    if isinstance(constant, torch.Tensor) and constant.dim() == 0 and not _is_written(value):
        return Number(constant.item(), constant.dtype, constant=constant)
    return constant


def _is_written(value: Any) -> bool:
    return any(use.offset == 0 and re.search(r"[^_]_$", use.user.kind()) for use in value.uses())


class Run:
    """One call of the model."""

    def __init__(self, attributes: Attributes) -> None:
        self.attributes = attributes
        self.values: dict[int, Any] = {}
        self.late_merges = 0  # that have been tried

    def function(self, body: Block, args: Sequence[Any]) -> Any:
        # Each graph numbers its values from zero.
        results = Run(self.attributes).block(body, args)
        return results[0] if len(results) == 1 else tuple(results)

    def block(self, block: Block, args: Sequence[Any]) -> list[Any]:
        self.values |= block.constants
        self.values.update(zip(block.inputs, args, strict=True))
        done = 0
        while done < len(block.steps):
            step = block.steps[done]
            with inside(None if step.kind in _SILENT else _location(step.node)):
                args = [current(self.values[number]) for number in step.inputs]
                try:
                    results = self.step(step, args)
                except ControlFlowError as error:
                    step, results, done = merge_later(self, block, done, error)
            self.values.update(zip(step.outputs, results, strict=True))
            done += 1
        return [self.values[number] for number in block.outputs]

    def step(self, step: _Step, args: list[Any]) -> Sequence[Any]:
        node = step.node
        match step.kind:
            case "prim::If":
                return run_if(self, step.blocks, args[0])
            case "prim::Loop":
                return run_loop(self, step.blocks[0], args[0], args[1], args[2:])
            case "tcc::rename":
                return args
            case "prim::fork":
                return [self.function(step.blocks[0], args)]
            case "prim::CallMethod":
                return [self.function(_prepare(args[0]._get_method(node.s("name")).inlined_graph), args)]
            case "prim::GetAttr":
                return [self.attributes.get(args[0], node.s("name"))]
            case "prim::SetAttr":
                self.attributes.set(args[0], node.s("name"), as_tensors(args[1]))
                return []
            case "prim::ModuleContainerIndex":
                return [self.attributes.get(args[0], str(args[1]))]
            case "prim::CreateObject":
                return [SimpleNamespace()]
            case "prim::Enter" | "prim::Exit":
                # Gradient modes mean nothing to compiled inference. Other managers, like autocast, change results.
                manager = node.inputsAt(0).type().annotation_str.removeprefix("__torch__.")
                if not manager.startswith("torch.autograd."):
                    raise _unsupported(f"with {manager}")
                return [None]
            case "prim::TupleConstruct":
                return [_tuple(node.output().type(), args)]
            case "prim::TupleSlice":
                return [args[0][node.i("beg") : node.i("end")]]
            case "prim::TupleUnpack" | "prim::ListUnpack":
                if len(args[0]) != len(step.outputs):
                    raise _model_error(f"expected {len(step.outputs)} values to unpack, found {len(args[0])}")
                return args[0]
            case "prim::ConstantChunk":
                return args[0].chunk(node.i("chunks"), node.i("dim"))
            case "prim::isinstance":
                return [any(_has_type(args[0], candidate) for candidate in node.tys("types"))]
            case "prim::RaiseException":
                error = Raised(*_model_error(args[0]).args)
                error.node, error.location = node, LAYER.get() or ""
                raise error
            case "prim::PythonOp":
                return _results(step, _call_python(node, as_tensors(args)))
        if args and type(args[0]) is GrowingList and step.kind in OF_GROWING_LISTS:
            return _results(step, OF_GROWING_LISTS[step.kind](args[0], *as_tensors(args[1:])))
        call = resolve(step.kind, node.schema())
        if call is None:
            raise _unsupported(step.kind)
        return _results(step, call(*args))


# Nodes that call no operator and cannot fail, and so need no location.
_SILENT = frozenset({"prim::GetAttr", "prim::ListConstruct", "prim::TupleConstruct", "prim::NumToTensor"})


def _results(step: _Step, result: Any) -> Sequence[Any]:
    return result if len(step.outputs) > 1 else [result][: len(step.outputs)]


def _tuple(declared: Any, items: Sequence[Any]) -> tuple[Any, ...]:
    text = declared.str()
    return _named_tuple(declared.annotation_str, text)(*items) if text.startswith("NamedTuple(") else tuple(items)


@cache
def _named_tuple(name: str, text: str) -> Any:
    """The class for a type printed as `NamedTuple(a : Tensor, b : (int, int))`, which torch shows in no other way."""
    fields = [
        found[1]
        for found in re.finditer(r"(\w+) : ", text)
        if text.count("(", 0, found.start()) - text.count(")", 0, found.start()) == 1
    ]
    return namedtuple(name.rpartition(".")[2], fields)


def _has_type(value: Any, declared: Any) -> bool:
    kind, inner = declared.kind(), declared.containedTypes()
    if kind == "OptionalType":
        return value is None or _has_type(value, inner[0])
    if kind.startswith("Any"):
        return kind == "AnyType" or isinstance(value, _PYTHON_TYPES[kind.removeprefix("Any")])
    if kind not in _PYTHON_TYPES:
        raise _unsupported(f"isinstance(..., {declared})")
    if not isinstance(value, _PYTHON_TYPES[kind]) or (kind == "IntType" and isinstance(value, bool)):
        return False
    if kind == "TupleType":
        return len(value) == len(inner) and all(map(_has_type, value, inner))
    if kind == "DictType":
        return all(_has_type(key, inner[0]) and _has_type(item, inner[1]) for key, item in value.items())
    return kind != "ListType" or all(_has_type(item, inner[0]) for item in value)


def _call_python(node: Any, args: Sequence[Any]) -> Any:
    """Call an autograd function or an ignored function. Its convention marks each argument as constant or not."""
    constants, values = iter(node.scalar_args()), iter(args)
    return node.pyobj()(*(next(constants if code == "c" else values) for code in node.cconv()))


def _unsupported(name: str) -> UnsupportedOpError:
    return UnsupportedOpError({name: [LAYER.get() or ""]})


def _model_error(message: str) -> TccError:
    where = f" at {LAYER.get()}" if LAYER.get() else ""
    return TccError(f"the model rejects its example inputs{where}: {message}\nCheck their shapes and dtypes.")


def _location(node: Any) -> str | None:
    """The layer that a node came from, or for the top module's own code, the line."""
    layers = [found for found in _INSTANCE.findall(node.getModuleHierarchy()) if found[0] != "UNKNOWN_INSTANCE"]
    if path := ".".join(name for name, _ in layers if name != "SELF"):
        return f"{path} ({layers[-1][1]})"
    frames = [(found[0] or found[2], found[1] or found[3]) for found in _FRAME.findall(node.sourceRange())]
    own = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)]
    return next((f"{Path(file).name}:{line}" for file, line in own or frames), None)
