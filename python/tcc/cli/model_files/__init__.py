"""What the commands ask of a model file, be it PyTorch's, ONNX's or a model of transformers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from tcc.input_shapes import InputShape
from tcc.module import Module

if TYPE_CHECKING:
    from tcc.cli.model_files.generator import GeneratorFile
    from tcc.relay_ir.program import Entry

Step = Callable[[str], None]


class Race(NamedTuple):
    ours: Callable[[], Any]
    rival: str
    theirs: Callable[[], Any]


class ModelFile(Protocol):
    """A model and its example inputs. Its reference is eager PyTorch, or for ONNX an engine that runs that."""

    def compile(self, **options: Any) -> Module: ...

    def capture(self) -> "Entry": ...

    def other_files(self) -> list[Path]:
        """Those that hold some of its weights."""

    def like(self, saved: Module, shapes: list[InputShape] | None) -> "ModelFile":
        """The same model, with example inputs that a module saved from it takes."""

    def compare(self, module: Module, rtol: float | None, atol: float | None, step: Step) -> tuple[str, float]:
        """The reference's name, and the largest difference from it. Raises AssertionError beyond the tolerance."""

    def race(self, module: Module) -> AbstractContextManager[Race]:
        """Calls of the module and of the reference, to be timed inside the block."""

    def sample(self, module: Module, real: bool) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """Made-up arguments, or if `real` any that the file holds, and what the reference returns for them."""


def generating(file: ModelFile) -> "GeneratorFile | None":
    """The same file if it compiles to a generator. This imports no transformers, as `isinstance` would need."""
    return cast("GeneratorFile", file) if hasattr(file, "max_length") else None
