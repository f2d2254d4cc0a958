"""Reads a saved module: a folder with a JSON manifest, the sources, the library and the weights."""

import contextlib
import json
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from tcc.relay_ir.errors import TccError
from tcc.store import IR, Bundle, checksum_of, from_version_1, json_checksum
from tcc.weights import map_weights, piece_checksums

FORMAT, VERSION = "tcc-module", 2
MANIFEST, WEIGHTS = "manifest.json", "weights.bin"
_CONVERT_AGAIN = "Copy the folder again, or move it away and convert the model again."

StrPath = str | os.PathLike[str]


def read_bundle(path: StrPath, threads: int | None = None) -> Bundle:
    """Checks every file. The weights are mapped, and have a checksum of their own that is quick to take."""
    with open_folder(path) as folder:
        manifest = read_manifest(path, folder)
        files = {}
        for name, entry in manifest["files"].items():
            with folder.open(name) as file:
                if (size := os.fstat(file.fileno()).st_size) != entry["bytes"]:
                    raise _damaged(path, f"{name} has {size} bytes where it should have {entry['bytes']}")
                if name == WEIGHTS:
                    weights = map_weights(file, size)
                else:
                    files[name] = file.read()
                    _check_checksum(path, name, files[name], entry)
    if manifest["version"] == 1:
        _check_checksum(path, WEIGHTS, weights, manifest["files"][WEIGHTS])
        with reading_manifest(path):
            return Bundle(from_version_1(manifest["module"]), files, weights)
    if piece_checksums(weights, threads) != manifest["files"][WEIGHTS].get("crc32"):
        raise _damaged(path, f"{WEIGHTS} does not match its checksum")
    return Bundle(manifest["module"], files, weights)


def check_checksums(path: StrPath) -> None:
    """Raise if any file of a saved module has changed."""
    with open_folder(path) as folder:
        for name, entry in read_manifest(path, folder)["files"].items():
            with folder.open(name) as file:
                _check_checksum(path, name, map_weights(file, os.fstat(file.fileno()).st_size), entry)


def recorded_origin(path: StrPath) -> str | None:
    """The name of the model file that a module was converted from, after ".../" unless it lay beside the module."""
    with open_folder(path) as folder:
        return read_manifest(path, folder).get("origin")


class Folder(NamedTuple):
    handle: int
    open: Callable[[str], BinaryIO]


@contextlib.contextmanager
def open_folder(path: StrPath) -> Iterator[Folder]:
    """Files are opened through one handle, so that a save in between cannot mix those of two modules."""
    try:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except NotADirectoryError as error:
        raise TccError(
            f"'{path}' is a file, but a saved module is a folder.\nFor a model file, use `tcc convert` or tcc.compile."
        ) from error
    except OSError as error:
        raise TccError(f"cannot read '{path}': {error.strerror}.\nCheck the path and its permissions.") from error

    def open_file(name: str) -> BinaryIO:
        try:
            return open(name, "rb", opener=lambda name, flags: os.open(name, flags, dir_fd=folder))
        except OSError as error:
            if name == MANIFEST and isinstance(error, FileNotFoundError):
                raise _not_a_module(path) from error
            raise _damaged(path, f"cannot read {name}: {error.strerror}") from error

    try:
        yield Folder(folder, open_file)
    finally:
        os.close(folder)


def read_manifest(path: StrPath, folder: Folder) -> dict[str, Any]:
    try:
        with folder.open(MANIFEST) as file:
            manifest = json.load(file)
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise _not_a_module(path)
        if isinstance(version := manifest.get("version"), int) and version > VERSION:
            raise TccError(
                f"'{path}' is in version {version} of the format, and this tcc reads up to version {VERSION}.\n"
                "Upgrade tcc, or convert the model again."
            )
        # A changed shape would make generated code write out of bounds, so nothing in here is used unchecked.
        if manifest.pop("sha256", None) != json_checksum(manifest):
            raise _damaged(path, f"{MANIFEST} has been changed")
        if version not in range(1, VERSION + 1) or not _lists_its_files(manifest):
            raise _malformed(path)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"{MANIFEST} is not valid JSON") from error
    return manifest


def _lists_its_files(manifest: dict[str, Any]) -> bool:
    """Whether they are all there, and inside the folder, so that saving the module again writes nowhere else."""
    try:
        files, module = manifest["files"], manifest["module"]
        return (
            files.keys() >= {WEIGHTS, IR, module["library"], module["source"]}
            and all("/" not in name and name.isprintable() for name in files)
            and all(entry.keys() >= {"bytes", "sha256"} for entry in files.values())
        )
    except (LookupError, TypeError, AttributeError):
        return False


@contextlib.contextmanager
def reading_manifest(path: StrPath) -> Iterator[None]:
    """Around code that would trip over a manifest that matches its checksum but describes no module."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        raise _malformed(path) from error


def _malformed(path: StrPath) -> TccError:
    return _damaged(path, f"{MANIFEST} does not describe a module")


def _check_checksum(path: StrPath, name: str, content: Any, entry: dict[str, Any]) -> None:
    if checksum_of(content) != entry["sha256"]:
        raise _damaged(path, f"{name} does not match its checksum")


def _damaged(path: StrPath, fault: str) -> TccError:
    return TccError(f"the module '{path}' is damaged: {fault}.\n{_CONVERT_AGAIN}")


def _not_a_module(path: StrPath) -> TccError:
    return TccError(f"'{path}' is not a saved module: it has no manifest of tcc's.\nName a folder that tcc wrote.")
