"""Eager PyTorch as the reference: all that a caller sees of its calls, in results and in writes to inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_is_leaf, tree_leaves, tree_map, tree_map_only

from tcc import compiler
from tcc.frontend.pytorch.copies import borrowed, copy_inputs, fresh_source, owner_of, restoring
from tcc.frontend.pytorch.sources import Inputs, inspect_model, split_inputs
from tcc.frontend.pytorch.tensors import overlaps_itself, to_array
from tcc.frontend.pytorch.tracing.paths import unfused_transformers
from tcc.module import Module
from tcc.relay_ir.program import CACHE_SETTINGS, is_cache
from tcc.verify.comparison import Comparator, Seen
from tcc.verify.pytorch.diagnosis import diagnose
from tcc.verify.pytorch.quantizers import compile_probe, following
from tcc.verify.quantizers import Codes
from tcc.verify.reference import Change
from tcc.verify.trial import Trial


@dataclass
class Eager:
    model: Any
    """What is compiled."""
    eager: Callable[..., Any]
    """What that is held to."""
    example: Inputs
    made_up: Sequence[Any] = ()
    dynamic_shapes: Any = None
    name: str = "eager"
    drew_numbers: bool = False

    def compile(self, target: str) -> Module:
        examples = copy_inputs(as_example_inputs(self.model, self.example))
        with restoring(self.model):
            return compiler.compile(self.model, examples, target=target, dynamic_shapes=self.dynamic_shapes)

    def run(self, calls: Sequence[Inputs], exact: bool = False, codes: Codes | None = None) -> Iterator[Seen]:
        seed = torch.get_rng_state()
        with borrowed(self.eager) as model:
            if exact:
                calls = [_in_float64(inputs) for inputs in calls]
                if (owner := owner_of(model)) is not None:
                    owner.double()
            for number, inputs in enumerate(calls):
                yield _observe(following(model, codes, number) if codes else model, inputs)
        self.drew_numbers = not seed.equal(torch.get_rng_state())

    def run_coarsely(self, calls: Sequence[Inputs]) -> list[Seen]:
        return []

    def observe(self, module: Any, inputs: Inputs) -> Seen:
        is_for_cpu = isinstance(module, Module) and module.device_type == "cpu"
        return _observe(partial(_call_on_cpu, module) if is_for_cpu else module, inputs)

    def vary(self, inputs: Inputs, change: Change) -> Inputs:
        made: dict[int, torch.Tensor] = {}

        def varied(x: Any, spare: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return spare
            if id(x) not in made:
                (values,), _ = split_inputs(change(x, to_array(x)))
                values = torch.view_as_complex(values.contiguous()) if x.is_complex() else values
                if values.shape != x.shape:
                    spare = torch.empty_permuted(values.shape, x.dim_order(), dtype=x.dtype, device=x.device)
                made[id(x)] = spare if overlaps_itself(spare) else spare.copy_(values)
            return made[id(x)]

        return tree_map(varied, inputs, copy_inputs(inputs))

    def codes(self, module: Module, calls: Sequence[Inputs]) -> Codes | None:
        source = fresh_source(self.model, self.example)
        source = replace(source, dynamic_shapes=self.dynamic_shapes or source.dynamic_shapes)
        with restoring(self.model):
            probe = compile_probe(source, module.target)
        if probe is None:
            return None
        call = partial(_call_on_cpu, probe) if probe.device_type == "cpu" else probe
        given = (call(*args, **kwargs)[1] for args, kwargs in map(copy_inputs, calls))
        return Codes([list(map(to_array, each)) for each in given], Comparator(self.name))

    def diagnose(self, inputs: Inputs, target: str, comparator: Comparator) -> str:
        return diagnose(self.model, replace(self, example=inputs), target, comparator)


def assert_agrees(
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> float:
    """Call both on copies of the inputs. Returns the largest difference, or raises AssertionError at the worst one."""
    return Trial(Eager(eager, eager, (args, kwargs)), rtol, atol).judge_example(compiled)


def as_example_inputs(model: Any, inputs: Inputs) -> tuple[Any, ...] | dict[str, Any]:
    """`tcc.compile` takes them all by position or all by keyword. Only an export's own examples are mixed."""
    args, kwargs = inputs
    if args and kwargs:
        return dict(zip(inspect_model(model)[0].parameters, args, strict=False)) | kwargs
    return kwargs or args


def _in_float64(inputs: Inputs) -> Inputs:
    wider = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    return tree_map_only(torch.Tensor, lambda x: x.to(wider.get(x.dtype, x.dtype)), inputs)


def _call_on_cpu(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Lets a target that runs on the CPU take a GPU's tensors, and write to them."""
    moved = {x: x.cpu() for x in tree_leaves((args, kwargs)) if getattr(x, "is_cuda", False)}
    if moved:
        args, kwargs = tree_map_only(torch.Tensor, lambda x: moved.get(x, x), (args, kwargs))
    result = module(*args, **kwargs)
    for original, copy in moved.items():
        if copy._version:
            original.copy_(copy)
    return result


def _observe(model: Callable[..., Any], inputs: Inputs) -> Seen:
    args, kwargs = copy_inputs(inputs)
    with torch.no_grad(), unfused_transformers():
        seen = dict(_parts("output", model(*args, **kwargs)))
    for key, value in (*enumerate(args), *kwargs.items()):
        for name, part in _parts(f"input {key}", value):
            if isinstance(part, torch.Tensor):
                seen[f"{name} after the call"] = part
    return {name: to_array(part) if isinstance(part, torch.Tensor) else part for name, part in seen.items()}


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each leaf of a nested value, and for each container a description that stands for its kind."""
    if isinstance(value, Mapping):
        yield name, "a dict"
        children = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, tuple | list):
        yield name, "a list" if isinstance(value, list) else " ".join(["a tuple", *getattr(value, "_fields", ())])
        children = [(f"[{index}]", item) for index, item in enumerate(value)]
    elif is_cache(value):
        yield name, f"a {type(value).__name__}"
        children = [(f".{key}", item) for key, item in vars(value).items() if key not in CACHE_SETTINGS]
    elif tree_is_leaf(value):
        yield name, value
        return
    else:
        yield name, f"a {type(value).__name__}"
        children = [(keystr(path), item) for path, item in tree_flatten_with_path(value)[0]]
    for suffix, child in children:
        yield from _parts(name + suffix, child)
