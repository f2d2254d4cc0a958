"""Traces a wrong result to the stage of the compiler that is at fault, and to the first layer that departs from eager.

The interpreter runs the graph after each pass, which tells the stage. Then ever shorter beginnings of the model go
through the stages up to that one. To make every layer an output instead would stop the very folding or fusion that
may be wrong.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tcc import compiler
from tcc.frontend.pytorch import trees
from tcc.frontend.pytorch.copies import fresh_source, restoring
from tcc.frontend.pytorch.layers import END, Point, captured_points, eager_points
from tcc.frontend.pytorch.sources import Inputs
from tcc.frontend.pytorch.tensors import to_array
from tcc.inspection.stages import IMPORT, Stage, stages
from tcc.relay_ir.graph import Input, Value
from tcc.relay_ir.indexing import dense_strides
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.ops.measures import needed_measures
from tcc.relay_ir.program import Entry, Result, Role, Signature, Slot
from tcc.targets import find_target
from tcc.verify.comparison import Comparator
from tcc.verify.reference import Reference
from tcc.verify.trial import Trial

_CODE = "code generation"
_Check = Callable[[list[Point], int], bool]
"""Whether any of the points is wrong after the stage of that number."""


def diagnose(model: Any, reference: Reference, target: str, comparator: Comparator) -> str:
    """A sentence or two to follow the report that `model`, compiled for `target`, is wrong on the example."""
    inputs = reference.example
    try:
        with restoring(model):
            Trial(reference, comparator.rtol, comparator.atol).judge_example(fresh_source(model, inputs).function)
    except AssertionError:
        return (
            "The stage at fault is import: PyTorch itself gives other results for the model's recorded graph.\n"
            "A trace keeps only one way through the Python code. Compile the model itself, or its torch.jit.script."
        )
    with restoring(model):
        search = _Search(model, inputs, target)
    if search.entry.seeded:
        return "The model draws random numbers, and tcc draws other ones than PyTorch."
    # The coarse measure is blind to the rounding that builds up inside a model, so it is trusted where it can be.
    for is_coarse in (True, False):

        def is_wrong(points: list[Point], stage: int, is_coarse: bool = is_coarse) -> bool:
            pairs = zip(search.compute(points, stage), points, strict=True)
            return any(comparator.departs(x, to_array(search.expected[point]), is_coarse) for x, point in pairs)

        if is_wrong(search.ends, len(search.names) - 1):
            return search.explain(is_wrong)
    return (
        "A fresh build of the model's graph, with fixed sizes, gives the right values. Look at what else differs: "
        "the weights or precision of a saved module, dynamic sizes, the state that earlier calls left, or the way in "
        "which results are returned."
    )


@dataclass
class _Search:
    model: Any
    inputs: Inputs
    target: str

    def __post_init__(self) -> None:
        with restoring(self.model):
            self.expected = eager_points(fresh_source(self.model, self.inputs))
        self.entry, self.values = captured_points(source := fresh_source(self.model, self.inputs))
        self.ends = [point for point in self.values if point.layer == END and point in self.expected]
        self.whole = self.entry.graph.with_outputs([self.values[point] for point in self.ends])
        self.arrays: list[np.ndarray] = []
        trees.describe((source.args, source.kwargs), "", self._note_input)
        self.names = [*(stage.name for stage in self._stages(self._cut([]))), _CODE]

    def explain(self, is_wrong: _Check) -> str:
        stage = bisect_left(range(len(self.names) - 1), True, key=lambda stage: is_wrong(self.ends, stage))
        name = self.names[stage]
        blame = f"The stage at fault is {name if name in (IMPORT, _CODE) else f'the pass {name}'}."
        layers = self._layers()
        first = bisect_left(range(len(layers)), True, key=lambda n: is_wrong(self._alive(layers[: n + 1]), stage))
        if first == len(layers):
            return f"No layer is wrong until the results are gathered. {blame}"
        point = layers[first]
        return f"The first wrong layer is {point.layer or 'the model itself'}, in its call of {point.call}. {blame}"

    def compute(self, points: list[Point], stage: int) -> list[np.ndarray]:
        entry = self._cut([self.values[point] for point in points])
        if self.names[stage] == _CODE:
            results = self._run_compiled(entry)
        else:
            graph = next(islice(self._stages(entry), stage, None)).graph
            results = interpret(graph, [*self.arrays, *entry.state])
        return list(map(np.asarray, results))

    def _note_input(self, label: str, leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            self.arrays.append(to_array(leaf))

    def _layers(self) -> list[Point]:
        """For each value that the results need, the first point that has it, in the order in which they are made."""
        found: dict[Value, Point] = {}
        for point, value in self.values.items():
            is_paired = point.layer != END and point in self.expected and value in self.whole.users
            if is_paired and not isinstance(value.op, Input):
                found.setdefault(value, point)
        return [found[value] for value in sorted(found, key=lambda value: value.node.serial)]

    def _alive(self, points: list[Point]) -> list[Point]:
        """Those that the rest of the model reads. Once one layer is wrong, so is one of these at every later cut."""
        cut = self.values[points[-1]].node.serial
        return [p for p in points if any(not x or x.serial > cut for x in self.whole.users[self.values[p]])]

    def _cut(self, outputs: Sequence[Value]) -> Entry:
        """The part of the model that computes these values, with a flat signature and no effects."""
        graph = replace(self.entry.graph, outputs=tuple(outputs), measures=needed_measures(outputs), checks=())
        results = tuple(Result(str(n), y.dtype, y.shape, dense_strides(y.shape), 0, n) for n, y in enumerate(outputs))
        signature = Signature({}, (), {}, results, list(map(Slot, range(len(results)))))
        return Entry(graph, signature, self.entry.input_roles, (Role.BUFFER,) * len(outputs))

    def _stages(self, entry: Entry) -> Iterator[Stage]:
        return stages(entry.graph, find_target(self.target))

    def _run_compiled(self, entry: Entry) -> list[Any]:
        return tree_leaves(compiler.compile_program(entry, target=self.target).run(*self.arrays))
