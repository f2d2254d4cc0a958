"""What is replayed: a row of a workload, and the forward or backward call that is made from it."""

import json
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import tcc

WORKLOADS = Path(__file__).parents[1] / "workloads"
_POOL = 1_048_583  # a prime, so that the repeats never line up with an axis

Function = Callable[..., Any]


@dataclass(frozen=True)
class Row:
    workload: str
    operator: str
    detail: str
    function: Function
    inputs: Callable[[], tuple[Tensor, ...]]
    differentiated: int = 0
    """How many of the first inputs the backward pass is for. A row with none has no backward pass."""
    compare: Callable[[Tensor, Tensor, Sequence[Tensor]], None] | None = None
    """For random results: takes tcc's, eager's and the inputs."""
    model: Callable[[], Any] | None = None
    """What tcc compiles, if not `function`."""


@dataclass(frozen=True)
class Case:
    row: Row
    direction: str
    model: Any
    inputs: tuple[Tensor, ...]
    reference: Function
    """Gives the expected results, for these inputs or for wider copies of them."""
    eager: Callable[[], Any]
    """The call that is timed."""


def read_rows(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (WORKLOADS / name).read_text().splitlines()]


@cache
def _pool() -> Tensor:
    return torch.randn(_POOL + 1000, generator=torch.Generator().manual_seed(0))


def noise(shape: Sequence[int], dtype: torch.dtype = torch.float32, strides: Any = None, seed: int = 0) -> Tensor:
    """Normal numbers, repeated from a pool: drawing the largest inputs would take longer than the benchmark."""
    span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) if strides else math.prod(shape)
    pool = _pool()[seed * 101 :][: min(span, _POOL)]
    flat = (pool if dtype.is_floating_point else pool * 1000).to(dtype).repeat(-(-span // _POOL))
    return flat.as_strided(shape, strides) if strides else flat[:span].view(shape)


def forward(row: Row) -> Case:
    inputs = row.inputs()
    model = row.model() if row.model else row.function
    return Case(row, "forward", model, inputs, row.function, lambda: row.function(*inputs))


def backward(row: Row) -> Case:
    """Autograd's own backward calls, as a graph over the gradient and the tensors that eager's forward pass saved."""
    primals = row.inputs()

    def record(inputs: Sequence[Tensor]) -> Callable[[Tensor], tuple[Tensor, ...]]:
        leaves = [x.detach().requires_grad_() for x in inputs[: row.differentiated]]
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            result = row.function(*leaves, *(x.clone() for x in inputs[row.differentiated :]))
        shapes.append(result.shape)
        return lambda gradient: torch.autograd.grad(result, leaves, gradient, retain_graph=True)

    def reference(gradient: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        return record([x.to(gradient.dtype) for x in primals])(gradient)

    shapes: list[torch.Size] = []
    run = record(primals)
    gradient = noise(shapes[0], seed=7)
    traced = make_fx(run)(gradient)
    saved = _lift_tensors(traced)
    return Case(row, "backward", traced, (gradient, *saved), reference, lambda: run(gradient))


def _lift_tensors(module: torch.fx.GraphModule) -> list[Tensor]:
    """Makes inputs of the tensors that a graph holds, so that no work on them is done at compile time."""
    graph, inputs = module.graph, dict[str, torch.fx.Node]()
    (last,) = graph.find_nodes(op="placeholder")
    for node in graph.find_nodes(op="get_attr"):
        if node.target not in inputs:
            with graph.inserting_after(last):
                last = inputs[node.target] = graph.placeholder(f"saved{len(inputs)}")
        node.replace_all_uses_with(inputs[node.target])
        graph.erase_node(node)
    module.recompile()
    return [getattr(module, name).detach() for name in inputs]


def build(case: Case, **options: Any) -> tcc.Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*training mode")  # which is what those rows measure
        return tcc.compile(case.model, case.inputs, **options)


def directions(row: Row) -> list[Callable[[Row], Case]]:
    return [forward, backward] if row.differentiated else [forward]
