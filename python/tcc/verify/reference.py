"""What a module is held to: eager PyTorch, or an engine that runs ONNX."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from tcc.module import Module
from tcc.verify.comparison import Comparator, Seen
from tcc.verify.quantizers import Codes

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Change = Callable[[Any, np.ndarray], np.ndarray]
"""Takes an input tensor and its values, and gives other values, perhaps of another shape."""


class Reference(Protocol):
    name: str
    example: Inputs
    made_up: Sequence[Any]
    """The example's tensors whose values the user did not choose."""
    drew_numbers: bool
    """Whether the last run used the framework's random generator."""

    def compile(self, target: str) -> Module: ...

    def run(self, calls: Sequence[Inputs], exact: bool = False, codes: Codes | None = None) -> Iterator[Seen]:
        """Calls in a row, from the model's first state. They may be in float64, and may go on from tcc's codes."""

    def run_coarsely(self, calls: Sequence[Inputs]) -> list[Seen]:
        """With the lower precision that the model allows an engine, if it allows any."""

    def observe(self, module: Any, inputs: Inputs) -> Seen:
        """One call of a module, under the names that `run` gives."""

    def vary(self, inputs: Inputs, change: Change) -> Inputs:
        """The same arguments around other tensors."""

    def codes(self, module: Module, calls: Sequence[Inputs]) -> Codes | None:
        """From a build like the module's that also returns what each quantiser gives. None if there is none."""

    def diagnose(self, inputs: Inputs, target: str, comparator: Comparator) -> str:
        """A sentence or two on where a wrong result for these inputs arises."""
