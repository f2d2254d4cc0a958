"""Pairs the values of a captured graph with the tensors that the model makes when it runs eagerly.

Both runs make the same Python calls to torch, however differently the dispatcher then carries them out.
"""

import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tcc.frontend.pytorch import trees
from tcc.frontend.pytorch.attributes import Snapshot
from tcc.frontend.pytorch.capture import capture
from tcc.frontend.pytorch.locations import LAYER, model_line, running_modules
from tcc.frontend.pytorch.sources import Source
from tcc.frontend.pytorch.tracing.control import ACTIVE
from tcc.relay_ir.graph import Value
from tcc.relay_ir.program import Program

END = "the end of the model"


class Point(NamedTuple):
    """One tensor of a run: the result of a call, or at `END` something that the caller or the next call sees."""

    layer: str
    call: str
    number: int
    among: int
    """How many such tensors the run makes. Two runs differ in that, and so have no point in common, inside a loop."""


def captured_points(source: Source) -> tuple[Program, dict[Point, Value]]:
    def value(tensor: torch.Tensor) -> Value | None:
        tracer = ACTIVE.get().tracer
        # The tracer calls torch too, to make the tensors that stand for a region's inputs.
        is_scaffold = (tensor.is_meta or isinstance(tensor, FakeTensor)) and id(tensor) not in tracer.handles
        return None if is_scaffold else tracer.handle(tensor).read()

    recorder = _Recorder(source, value)
    program = capture(replace(source, function=recorder.run_model, eager=recorder.run_model, dynamic_shapes=None))
    return program, recorder.points()


def eager_points(source: Source) -> dict[Point, torch.Tensor]:
    """Runs the model, which may change it and its inputs."""
    recorder = _Recorder(source, lambda tensor: tensor.detach().to("cpu", copy=True))
    with torch.no_grad():
        recorder.run_model(*source.args, **source.kwargs)
    return recorder.points()


class _Recorder(TorchFunctionMode):
    def __init__(self, source: Source, keep: Callable[[torch.Tensor], Any]) -> None:
        super().__init__()
        self.source, self.keep, self.names = source, keep, Snapshot()
        if source.module is not None:
            self.names.watch(source.module)
        self.made: dict[tuple[str, str], list[Any]] = {}

    def points(self) -> dict[Point, Any]:
        return {
            Point(*place, number, len(kept)): each
            for place, kept in self.made.items()
            for number, each in enumerate(kept)
            if each is not None
        }

    def run_model(self, *args: Any, **kwargs: Any) -> Any:
        self.made = {}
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
                self._note(self._layer(), getattr(func, "__name__", "").partition(".")[0].strip("_"), leaf)
        return result

    def _layer(self) -> str:
        layer = LAYER.get() or self.names.layers.get(id(next(running_modules(), None)))
        return layer or model_line(traceback.walk_stack(sys._getframe(1)))

    def _note(self, layer: str, call: str, leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            self.made.setdefault((layer, call), []).append(self.keep(leaf))
