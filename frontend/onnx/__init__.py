"""Imports ONNX models onto the graph IR. Nothing here needs torch, and this file does not need onnx."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from tcc.relay_ir.errors import TccError

# In protobuf, each field opens with a tag: its number, and whether a number or a length comes next.
_NUMBER_TAGS = {field << 3 for field in (1, 5)}
_LENGTH_TAGS = {field << 3 | 2 for field in (2, 3, 4, 6, 8, 14, 20, 25, 26)}
_GRAPH_TAG = 7 << 3 | 2
_PYTORCH_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # a zip file, or a pickle


def is_onnx(model: Any) -> bool:
    """Whether this is a `ModelProto` or the path of an ONNX file.

    The content decides. Where that is of no known kind, the suffix only chooses which reader says what is wrong.
    """
    if not isinstance(model, str | os.PathLike):
        return type(model).__name__ == "ModelProto"
    path = Path(model)
    found = path.suffix.lower() == ".onnx"
    if os.access(path, os.R_OK) and path.is_file():
        with path.open("rb") as file:
            found = not file.peek().startswith(_PYTORCH_STARTS) and (found or _reaches_graph(file))
    if found and find_spec("onnx") is None:
        raise TccError(f"reading '{model}' needs the onnx package.\nInstall it with `pip install onnx`.")
    return found


def _reaches_graph(file: BinaryIO) -> bool:
    """Whether the file holds fields of a `ModelProto` as far as its graph, which may be cut short."""
    size = os.fstat(file.fileno()).st_size
    while (tag := _varint(file)) in _NUMBER_TAGS | _LENGTH_TAGS:
        number = _varint(file)
        if tag in _LENGTH_TAGS:
            file.seek(min(number, size), os.SEEK_CUR)
    return tag == _GRAPH_TAG


def _varint(file: BinaryIO) -> int:
    """Seven bits to a byte, the lowest first. The end of the file reads as 0."""
    number = 0
    for shift in range(0, 64, 7):
        byte = int.from_bytes(file.read(1), "little")
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number
