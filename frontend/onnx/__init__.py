"""Imports ONNX models onto the graph IR. Nothing here needs torch, and this file does not need onnx."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tcc.relay_ir.errors import TccError


def is_onnx(model: Any) -> bool:
    """Whether this is a `ModelProto` or the path of an `.onnx` file."""
    if not isinstance(model, str | os.PathLike):
        return type(model).__name__ == "ModelProto"
    if Path(model).suffix.lower() != ".onnx":
        return False
    if find_spec("onnx") is None:
        raise TccError(f"reading '{model}' needs the onnx package.\nInstall it with `pip install onnx`.")
    return True
