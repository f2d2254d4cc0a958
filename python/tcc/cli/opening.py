"""Opens what a command's MODEL names: a saved module, or a model file of either kind."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import typer

from tcc.cli.terminal import progress
from tcc.frontend.onnx import is_onnx
from tcc.input_shapes import InputShape
from tcc.module import Module, open_saved
from tcc.relay_ir.errors import TccError

if TYPE_CHECKING:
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

    def like(self, saved: Module, shapes: list[InputShape] | None) -> "ModelFile":
        """The same model, with example inputs that a module saved from it takes."""

    def compare(self, module: Module, rtol: float | None, atol: float | None, step: Step) -> tuple[str, float]:
        """The reference's name, and the largest difference from it. Raises AssertionError beyond the tolerance."""

    def race(self, module: Module) -> AbstractContextManager[Race]:
        """Calls of the module and of the reference, to be timed inside the block."""

    def sample(self, module: Module, real: bool) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """Made-up arguments, or if `real` any that the file holds, and what the reference returns for them."""


def is_saved(path: Path) -> bool:
    if not path.exists():
        raise TccError(f"'{path}' does not exist.\nCheck the path.")
    return path.is_dir()


def refuse_build_options(**options: Any) -> None:
    """For a saved module. They are named as in `tcc.compile`."""
    for name, value in options.items():
        if value is not None and (name, value) != ("winograd", True):
            flag = "--no-winograd" if name == "winograd" else f"--{name.replace('_', '-')}"
            raise typer.BadParameter("a saved module is already built: name only its model file", param_hint=flag)


def open_or_compile(
    path: Path, shapes: list[InputShape] | None, threads: int | None = None, **options: Any
) -> tuple[Module, ModelFile | None]:
    """A saved module, or else one compiled from a model file, and that file."""
    if is_saved(path):
        refuse_build_options(**options)
        return open_saved(path, threads), None
    with progress("loading the model") as step:
        file = open_file(path, shapes)
        return file.compile(threads=threads, progress=step, **options), file


def open_file(path: Path, shapes: list[InputShape] | None) -> ModelFile:
    if is_onnx(path):
        from tcc.cli.onnx_files import OnnxFile

        return OnnxFile(path, shapes)

    from tcc.cli.torch_files import TorchFile

    return TorchFile.open(path, shapes)
