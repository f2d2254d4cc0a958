"""Holds the rows of the workloads to eager PyTorch."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import tcc
from benchmarks.operators import aten_calls, opperf, quantize, tensor_ops
from benchmarks.operators.cases import Case, Function, Row, build, directions
from tcc.frontend.pytorch.copies import copy_inputs
from tcc.verify.pytorch.reference import assert_agrees

WORKLOADS = {"aten": aten_calls.rows, "opperf": opperf.rows, "quantize": quantize.rows, "tensor": tensor_ops.rows}
PER_BUILD = 24
"""How many passes share a module, at small sizes."""
_MOST_AT_ONCE = 1 << 22


def select(pattern: str = "", small: bool = False) -> list[Row]:
    """The rows in whose "workload operator detail" the pattern occurs."""
    every = (row for rows in WORKLOADS.values() for row in rows(small))
    return [row for row in every if re.search(pattern, f"{row.workload} {row.operator} {row.detail}")]


def check(case: Case, module: Any) -> None:
    """Raises AssertionError unless the module gives eager's results. Float16 is held to eager's float32, rounded."""
    torch.manual_seed(0)
    if case.row.compare and case.direction == "forward":
        case.row.compare(module(*case.inputs), case.reference(*case.inputs), case.inputs)
    elif case.row.workload == "aten":
        (x,) = case.inputs
        expected = case.reference(x.float() if x.dtype is torch.float16 else x)
        for got, wanted in zip(tree_leaves(module(x)), tree_leaves(expected), strict=True):
            _assert_close_in_parts(got, wanted.to(x.dtype))
    else:
        assert_agrees(lambda *inputs: _plain(module(*inputs)), lambda *x: _plain(case.reference(*x)), case.inputs, {})


def _plain(results: Any) -> list[Tensor]:
    return tree_leaves(tree_map_only(Tensor, Tensor.detach, results))


def _assert_close_in_parts(actual: Tensor, expected: Tensor) -> None:
    """The largest results would take gigabytes to compare whole."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), "the types differ"
    for ours, theirs in zip(
        actual.flatten().split(_MOST_AT_ONCE), expected.flatten().split(_MOST_AT_ONCE), strict=True
    ):
        if not ours.equal(theirs):
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


def _built_together(cases: Sequence[Case], target: str) -> list[Function]:
    """Runs the cases as one module, which builds much faster. Each function repeats one case's results and writes."""
    inputs = [copy_inputs(case.inputs) for case in cases]

    def model(every: list[tuple[Tensor, ...]]) -> list[Any]:
        return [case.model(*own) for case, own in zip(cases, every, strict=True)]

    def repeat(results: Any, written: Sequence[Tensor], *given: Tensor) -> Any:
        for x, after in zip(given, written, strict=True):
            if not torch.allclose(x, after, 0, 0, equal_nan=True):
                x.copy_(after)
        return results

    torch.manual_seed(1)
    results = build(replace(cases[0], model=model, inputs=(inputs,)), target=target)(inputs)
    return [partial(repeat, *each) for each in zip(results, inputs, strict=True)]


def failures(rows: Sequence[Row], target: str, per_build: int = 1) -> Iterator[str]:
    """A line for each pass that is refused or wrong."""
    passes = [partial(make, row) for row in rows for make in directions(row)]
    for first in range(0, len(passes), per_build):
        cases = [make() for make in passes[first : first + per_build]]
        shared, modules = [case for case in cases if per_build > 1 and not case.row.model], dict[int, Function]()
        with suppress(tcc.TccError):  # each is then built alone, and the guilty one is named
            modules.update(zip(map(id, shared), _built_together(shared, target) if shared else (), strict=True))
        for case in cases:
            try:
                check(case, modules.get(id(case)) or build(case, target=target))
            except (AssertionError, tcc.TccError) as error:
                yield f"{case.row.workload} {case.row.operator} {case.row.detail}, {case.direction}: {error}"
