"""Brings every form of PyTorch model to one: a Python function that calls torch, and examples of its inputs."""

import inspect
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tcc.frontend.pytorch import fx, hooks, trees
from tcc.frontend.pytorch.files.archives import Archive, read_archive
from tcc.frontend.pytorch.script.inputs import inputs_from_file, inputs_from_graph
from tcc.frontend.pytorch.script.state import Attributes
from tcc.frontend.pytorch.script.walker import ScriptWalker
from tcc.frontend.pytorch.sizes import contracts
from tcc.frontend.pytorch.tensors import from_array
from tcc.relay_ir.errors import TccError

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Lessons:
    """What traces have found of Python code that asks about data. Later traces of the model start from there."""

    lines: set[tuple[str, int]] = field(default_factory=set)
    """Those that lead to a question."""
    functions: dict[Any, Any] = field(default_factory=dict)
    """The rewritten code of the functions that hold them."""
    failures: Counter[Any] = field(default_factory=Counter)
    """For each statement, how often its runs could not be merged: at its own end, and then at that of its block."""


@dataclass(frozen=True)
class Source:
    """A model ready to be traced."""

    function: Callable[..., Any]
    """Performs the model through ordinary torch calls, on whatever tensors it is given."""
    eager: Callable[..., Any]
    """The original model, which results are verified against."""
    module: nn.Module | None
    """The module whose attributes `function` may touch."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parameters: tuple[str, ...]
    """The names of the model's positional parameters, as far as they are known."""
    dynamic_shapes: Any
    is_exported: bool = False
    """Whether it was recorded at some sizes, so that only another export can make others dynamic."""
    variables: Any = None
    """For TorchScript, the attributes that `function` may change, which it keeps apart from the module's."""
    is_internal: bool = False
    """Whether only tcc calls it, with distinct, contiguous tensors, so that which tensor is which does not matter."""
    keeps_twins: bool = False
    """Whether a tensor that the example holds twice is one input."""
    as_export: bool = False
    """Whether the model is told that it is being exported, for which libraries have other paths."""
    methods: "tuple[Source | None, ...]" = (None,)
    """All that may be called on the same state, in any order. None is this one."""
    lessons: Lessons = field(default_factory=Lessons)


def open_source(model: Any, example_inputs: Any = None, dynamic_shapes: Any = None) -> Source:
    """Open a model of any PyTorch form. Without `example_inputs`, they follow what the model recorded."""
    source, has_inputs = inspect_model(model, example_inputs)
    if not has_inputs:
        raise TccError(
            f"the model does not record the shapes of its inputs ({', '.join(source.parameters) or '...'}).\n"
            "Pass example_inputs, or on the command line --input-shapes. "
            "Only an exported program, a fresh trace and the file first saved from a traced module record them."
        )
    is_said = dynamic_shapes is None or (dynamic_shapes is True and source.dynamic_shapes)
    return source if is_said else replace(source, dynamic_shapes=dynamic_shapes)


def inspect_model(model: Any, example_inputs: Any = None) -> tuple[Source, bool]:
    """Open a model whose inputs may be unknown. Says too whether the source's `args` and `kwargs` are real."""
    if isinstance(model, str | os.PathLike):
        model = read_archive(model)
    archive = model if isinstance(model, Archive) else None
    model = archive.model if archive else model
    inputs = None if example_inputs is None else split_inputs(example_inputs)
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        source, inputs = _open_script(model, inputs, archive.traced_inputs if archive else None)
    elif isinstance(model, torch.export.ExportedProgram):
        source, inputs = _open_exported(model, inputs)
    else:
        source, inputs = _open_python(model, inputs)
    return (source, False) if inputs is None else (replace(source, args=inputs[0], kwargs=inputs[1]), True)


def open_methods(model: Any, examples: Mapping[str, Any], dynamic_shapes: Mapping[str, Any]) -> dict[str, Source]:
    """`forward` is the model's own call, with its hooks."""
    if isinstance(model, str | os.PathLike):
        model = read_archive(model).model
    sources: dict[str, Source] = {}
    attributes = Attributes(model) if isinstance(model, torch.jit.ScriptModule) else None
    for name, example in examples.items():
        is_call = name == "forward" and isinstance(model, nn.Module | torch.export.ExportedProgram)
        if not is_call and not callable(getattr(model, name, None)):
            raise TccError(
                f"the {type(model).__name__} has no method '{name}'.\n"
                "Name the model's own methods. TorchScript keeps only those that are exported or traced."
            )
        inputs = () if example is None else example
        if attributes and model._c._has_method(name):
            source, (args, kwargs) = _open_script(model, split_inputs(inputs), None, name, attributes)  # type: ignore[misc]
            source = replace(source, args=args, kwargs=kwargs)
        else:
            source = open_source(model if is_call else getattr(model, name), inputs)
        sources[name] = replace(source, dynamic_shapes=dynamic_shapes.get(name, source.dynamic_shapes))
    return sources


def split_inputs(example_inputs: Any) -> Inputs:
    """The positional and keyword arguments meant by a tensor, a tuple or list of arguments, or a dict of keywords."""
    if isinstance(example_inputs, Mapping):
        inputs: Inputs = (), dict(example_inputs)
    else:
        inputs = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), {}
    for argument in (*inputs[0], *inputs[1].values()):
        trees.describe(argument, "", lambda label, leaf: None)  # refuses deep nesting, which torch would recurse into
    return tree_map_only(np.ndarray, from_array, inputs)


def _open_script(
    model: Any,
    inputs: Inputs | None,
    traced: tuple[Any, ...] | None,
    name: str = "forward",
    attributes: Attributes | None = None,
) -> tuple[Source, Inputs | None]:
    walker = ScriptWalker(model, name, attributes)
    if inputs is not None:
        walker.bind(*inputs)
    elif (args := inputs_from_file(model, traced) if traced else inputs_from_graph(model, walker)) is not None:
        inputs = args, {}
    module = model if isinstance(model, nn.Module) else None
    parameters = tuple(argument.name for argument in walker.arguments if not argument.kwarg_only)
    function = walker if module is None or name != "forward" else _with_hooks(walker, module)
    eager = model if name == "forward" else getattr(model, name)
    return Source(function, eager, module, (), {}, parameters, None, variables=walker.attributes.variables), inputs


def _with_hooks(walker: ScriptWalker, module: nn.Module) -> Callable[..., Any]:
    """The walker runs the hooks that were scripted. If there are others too, only torch knows their order."""
    own = hooks.own_hooks(module)
    scripted = [hook for hook in own if isinstance(hook, torch.jit.ScriptFunction)]
    if len(scripted) == len(own) and not hooks.global_hooks():
        return walker
    function = hooks.with_forwards(module, {} if scripted else {module: walker})
    function.arguments = walker.arguments  # type: ignore[attr-defined]
    return function


def _open_exported(program: torch.export.ExportedProgram, inputs: Inputs | None) -> tuple[Source, Inputs]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # With `check_guards`, torch would run the guards' text as Python.
        module = program.module(check_guards=False)
        parameters = _positional(_signature(module))
        contract = contracts.of_program(program, parameters)
        function = fx.with_locations(module, contract)
    if hooks.global_hooks():
        function = hooks.with_forwards(module, {module: function})
    args, kwargs = fx.exported_inputs(program)
    if inputs is None:
        inputs = args, kwargs
    else:
        # The graph takes each argument in the way that it was exported, by position or by name.
        named = dict(zip(parameters, inputs[0], strict=False)) | inputs[1]
        if len(named) == len(inputs[0]) + len(inputs[1]) and named.keys() == {*parameters[: len(args)], *kwargs}:
            inputs = tuple(named[name] for name in parameters[: len(args)]), {name: named[name] for name in kwargs}
        fx.check_exported_inputs(program, contract, *inputs)
    dynamic_shapes = fx.exported_dynamic_shapes(program, parameters)
    return Source(function, module, module, (), {}, parameters, dynamic_shapes, is_exported=True), inputs


def _open_python(model: Any, inputs: Inputs | None) -> tuple[Source, Inputs | None]:
    if not callable(model) or isinstance(model, type):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TccError(
            f"cannot compile {given}.\n"
            "Pass an nn.Module, a function, a TorchScript or exported model, or the path of a model file."
        )
    signature = _signature(model)
    if inputs is not None:
        try:
            signature.bind(*inputs[0], **inputs[1])
        except TypeError as error:
            raise TccError(
                f"the example inputs do not fit the model's parameters ({', '.join(signature.parameters)}): {error}.\n"
                "Pass a tensor, a tuple of arguments or a dict of keyword arguments."
            ) from error
    elif all(each.default is not None and each.default is not each.empty for each in signature.parameters.values()):
        inputs = (), {}
    owner = getattr(model, "__self__", model)
    module = owner if isinstance(owner, nn.Module) else None
    function, recorded = model if module is None else _with_stand_ins(model, module), fx.is_recorded(module)
    return Source(function, model, module, (), {}, _positional(signature), None, is_exported=recorded), inputs


def _with_stand_ins(model: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """`model` is the module or one of its methods."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        forwards = fx.stand_ins(module)
    if module in forwards:
        has_hooks = hooks.own_hooks(module) or hooks.global_hooks()
        if model == module.forward or (model is module and not has_hooks):
            model = forwards.pop(module)
    return hooks.with_forwards(model, forwards) if forwards else model


def _signature(model: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except ValueError:
        # Functions written in C, such as torch.tanh, have none.
        return inspect.signature(lambda *args, **kwargs: None)


def _positional(signature: inspect.Signature) -> tuple[str, ...]:
    return tuple(name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD)
