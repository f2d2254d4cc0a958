"""Reads the tensors that a model keeps in other files. A model cannot name a file that is not its own."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx

from tcc.relay_ir.errors import TccError

_LONGEST_NUMBER = 20
_AGAIN = "Copy, download or export it again."


def read_external(tensors: Iterable[onnx.TensorProto], model: Path | None) -> None:
    """Puts each one's data in it. `model` is the file that they came from."""
    digest_of = functools.cache(_sha1)
    for tensor in tensors:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        subject = f"the data of '{tensor.name}' is in {location!r}"
        try:
            tensor.raw_data = _read(_find(location, model, subject), entries, subject, digest_of)
        except OSError as error:
            raise TccError(f"{subject}, which cannot be read: {error.strerror}.\nCheck that file.") from error
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _find(location: str, model: Path | None, subject: str) -> Path:
    if model is None:
        raise TccError(f"{subject}, which was not loaded with the model.\nPass the path of the model's file instead.")
    outside = "outside the model's folder.\nKeep the file itself beside the model."
    if "\0" in location:
        raise TccError(f"{subject}, which is {outside}")
    path = _real(model.parent / location)
    if not path.is_relative_to(_real(model.parent)):
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise TccError(f"{subject}, which is {outside}")
        if not _is_cached_with(path, model):
            raise TccError(f"{subject}, which leads by a link to {str(path)!r}, {outside}")
    if not path.is_file():
        raise TccError(f"{subject}, which is missing.\nCopy that file to '{model.parent / location}'.")
    return path


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not raise where links form a loop."""
    return Path(os.path.realpath(path))


def _is_cached_with(data: Path, model: Path) -> bool:
    """Whether the model is a link into a Hugging Face cache, and this file is a blob of the same repository.

    A blob is CACHE/REPOSITORY/blobs/HASH. It may be a link to CACHE/blobs/PREFIX/HASH, which repositories share.
    """
    while model.is_symlink():
        model = model.parent / model.readlink()
        if (blobs := _real(model.parent)).name == "blobs":
            is_shared = data.parent.parent == blobs.parent.parent / "blobs"
            return data.parent == blobs or (is_shared and data in map(_real, blobs.iterdir()))
    return False


def _read(path: Path, entries: dict[str, str], subject: str, digest_of: Callable[[Path], str]) -> bytes:
    offset, length, size = entries.get("offset", "0"), entries.get("length"), path.stat().st_size
    if not all(text.isdecimal() and len(text) <= _LONGEST_NUMBER for text in (offset, length or "0")):
        raise TccError(f"{subject}, but the model's record of its offset or length is damaged.\n{_AGAIN}")
    if int(offset) + int(length or 0) > size:
        raise TccError(f"{subject}, which is cut short: it has only {size} bytes.\n{_AGAIN}")
    with path.open("rb") as file:
        file.seek(int(offset))
        data = file.read(int(length) if length else -1)
    # The specification asks for the digest of the file. That of the tensor's own bytes proves as much.
    checksum = entries.get("checksum", "").lower()
    if checksum and checksum != digest_of(path) and checksum != hashlib.sha1(data).hexdigest():
        raise TccError(f"{subject}, which is damaged: its SHA-1 is not the checksum that the model records.\n{_AGAIN}")
    return data


def _sha1(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()
