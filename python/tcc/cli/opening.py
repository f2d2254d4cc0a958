"""Opens what a command's MODEL names: a saved module, or a model file of either kind."""

from pathlib import Path
from typing import Any

import typer

from tcc.cli.model_files import ModelFile
from tcc.cli.terminal import progress
from tcc.frontend.onnx import is_onnx
from tcc.input_shapes import InputShape
from tcc.module import Module, open_saved
from tcc.relay_ir.errors import TccError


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
        from tcc.cli.model_files.onnx import OnnxFile

        return OnnxFile(path, shapes)

    from tcc.cli.model_files.pytorch import TorchFile

    return TorchFile.open(path, shapes)
