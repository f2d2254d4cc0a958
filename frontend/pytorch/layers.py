"""Pairs the values of a captured graph with the tensors that the model makes when it runs eagerly.

Both runs make the same Python calls to torch, however differently the dispatcher then carries them out.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tcc.frontend.pytorch import trees
from tcc.frontend.pytorch.capture import capture
from tcc.frontend.pytorch.locations import Layers
from tcc.frontend.pytorch.sources import Source
from tcc.frontend.pytorch.tracing.control import ACTIVE
from tcc.relay_ir.graph import Value
from tcc.relay_ir.program import Entry

END = "the end of the model"


class Point(NamedTuple):
    """One tensor of a run: the result of a call, or at `END` something that the caller or the next call sees."""

    layer: str
    call: str
    number: int
    among: int
    """How many such tensors the run makes. Two runs differ in that, and so have no point in common, inside a loop."""


def captured_points(source: Source) -> tuple[Entry, dict[Point, Value]]:
    def value(tensor: torch.Tensor) -> Value | None:
        tracer = ACTIVE.get().tracer
        # The tracer calls torch too, to make the tensors that stand for a region's inputs.
        is_scaffold = (tensor.is_meta or isinstance(tensor, FakeTensor)) and id(tensor) not in tracer.handles
        return None if is_scaffold else tracer.handle(tensor).read()

    recorder = _Recorder(source, value)
    entry = capture(replace(source, function=recorder.run_model, dynamic_shapes=None))
    # Capture may run the model several times, and only one of those runs became the entry.
    runs = [_points(made) for made in recorder.runs]
    return entry, max(runs, key=lambda points: sum(x in entry.graph.users for x in points.values()))


def eager_points(source: Source) -> dict[Point, torch.Tensor]:
    """Runs the model, which may change it and its inputs."""
    recorder = _Recorder(source, lambda tensor: tensor.detach().to("cpu", copy=True))
    with torch.no_grad():
        recorder.run_model(*source.args, **source.kwargs)
    return _points(recorder.runs[0])


def _points(made: dict[tuple[str, str], list[Any]]) -> dict[Point, Any]:
    return {
        Point(*place, number, len(kept)): each
        for place, kept in made.items()
        for number, each in enumerate(kept)
        if each is not None
    }


class _Recorder(TorchFunctionMode):
    def __init__(self, source: Source, keep: Callable[[torch.Tensor], Any]) -> None:
        super().__init__()
        self.source, self.keep, self.names = source, keep, Layers(source.module)
        self.runs: list[dict[tuple[str, str], list[Any]]] = []

    def run_model(self, *args: Any, **kwargs: Any) -> Any:
        self.runs.append({})
        with self:
            result = self.source.function(*args, **kwargs)
        trees.describe(result, "output", lambda label, leaf: self._note(END, label, leaf))
        trees.describe((args, kwargs), "input", lambda label, leaf: self._note(END, label, leaf))
        return result

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        made = args[0] if func is torch.Tensor.__setitem__ else result
        for leaf in tree_leaves(list(made) if isinstance(made, tuple) else made):
            if isinstance(leaf, torch.Tensor):
                self._note(self.names.locate(), getattr(func, "__name__", "").partition(".")[0].strip("_"), leaf)
        return result

    def _note(self, layer: str, call: str, leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            self.runs[-1].setdefault((layer, call), []).append(self.keep(leaf))
