"""The saved form of a module: a folder with a JSON manifest, the sources, the library and the weights."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

import tcc
from tcc.folders import write_folder
from tcc.relay_ir.errors import TccError
from tcc.weights import map_weights, pack_weights

FORMAT, VERSION = "tcc-module", 1
MANIFEST, WEIGHTS, IR = "manifest.json", "weights.bin", "model.ir"
_CONVERT_AGAIN = "Copy the folder again, or convert the model again."

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Bundle:
    """All of a module, in memory: it can be saved or pickled whatever has become of the folder that it came from."""

    manifest: dict[str, Any]
    files: dict[str, bytes]
    weights: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        return _realign, (self.manifest, self.files, self.weights)


def _realign(manifest: dict[str, Any], files: dict[str, bytes], weights: np.ndarray) -> Bundle:
    return Bundle(manifest, files, pack_weights([(0, weights)], weights.size))


def library_name(content: bytes) -> str:
    """It follows the content, because the system would serve a library that is already open under the same path."""
    return f"model-{_checksum(content)[:16]}.so"


def write_bundle(
    bundle: Bundle, path: StrPath, extras: Mapping[str, bytes] | None = None, products: Sequence[str] = ()
) -> None:
    """`extras` are files for the user, which loading ignores. `products` names the files that building there makes."""
    check_destination(path)
    contents: dict[str, Any] = {**bundle.files, WEIGHTS: bundle.weights}
    listing = {name: {"bytes": len(content), "sha256": _checksum(content)} for name, content in contents.items()}
    manifest: dict[str, Any] = {"format": FORMAT, "version": VERSION, "writer": f"tcc {tcc.__version__}"}
    manifest |= {"module": bundle.manifest, "files": listing, "products": list(products)}
    manifest["extras"] = {name: _checksum(content) for name, content in (extras or {}).items()}
    contents |= extras or {}
    contents[MANIFEST] = json.dumps(manifest | {"sha256": _own_checksum(manifest)}, indent=1).encode()
    try:
        write_folder(Path(path).resolve(), contents)
    except OSError as error:
        raise TccError(
            f"cannot write '{path}': {error.strerror}.\nCheck its permissions and the free space."
        ) from error


def check_destination(path: StrPath) -> None:
    """Raise unless saving there would replace nothing but files that tcc wrote."""
    folder = Path(path)
    if not folder.exists():
        return
    if not folder.is_dir():
        raise TccError(f"'{path}' is a file, and a module is saved as a folder.\nChoose another name.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        unchanged = [name for name, checksum in manifest["extras"].items() if _still_has(folder / name, checksum)]
        ours = {MANIFEST, *manifest["files"], *manifest["products"], *unchanged}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        ours = set()
    if others := sorted(entry.name for entry in folder.iterdir() if entry.name not in ours):
        raise TccError(
            f"'{path}' holds '{others[0]}', which tcc did not write or which has changed, so it is left as it is.\n"
            "Choose another name, or move the folder away."
        )


def _still_has(file: Path, checksum: str) -> bool:
    return file.is_file() and _checksum(file.read_bytes()) == checksum


def read_bundle(path: StrPath) -> Bundle:
    """Checks every file but the weights in full. Those are only mapped, so only their size is checked."""
    with _open_folder(path) as open_file:
        manifest = _read_manifest(path, open_file)
        files = {}
        for name, entry in manifest["files"].items():
            with open_file(name) as file:
                if (size := os.fstat(file.fileno()).st_size) != entry["bytes"]:
                    raise _damaged(path, f"{name} has {size} bytes where it should have {entry['bytes']}")
                if name == WEIGHTS:
                    weights = map_weights(file, size)
                else:
                    files[name] = file.read()
                    _check_checksum(path, name, files[name], entry)
    return Bundle(manifest["module"], files, weights)


def check_checksums(path: StrPath) -> None:
    """Raise if any file of a saved module has changed."""
    with _open_folder(path) as open_file:
        for name, entry in _read_manifest(path, open_file)["files"].items():
            with open_file(name) as file:
                _check_checksum(path, name, map_weights(file, os.fstat(file.fileno()).st_size), entry)


@contextlib.contextmanager
def _open_folder(path: StrPath) -> Iterator[Callable[[str], BinaryIO]]:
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
        yield open_file
    finally:
        os.close(folder)


def _read_manifest(path: StrPath, open_file: Callable[[str], BinaryIO]) -> dict[str, Any]:
    try:
        with open_file(MANIFEST) as file:
            manifest = json.load(file)
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise _not_a_module(path)
        if isinstance(version := manifest.get("version"), int) and version > VERSION:
            raise TccError(
                f"'{path}' is in version {version} of the format, and this tcc reads up to version {VERSION}.\n"
                "Upgrade tcc, or convert the model again."
            )
        # A changed shape would make generated code write out of bounds, so nothing in here is used unchecked.
        if manifest.pop("sha256", None) != _own_checksum(manifest):
            raise _damaged(path, f"{MANIFEST} has been changed")
        if version != VERSION or not _lists_its_files(manifest):
            raise malformed(path)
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


def malformed(path: StrPath) -> TccError:
    return _damaged(path, f"{MANIFEST} does not describe a module")


def _checksum(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def _own_checksum(manifest: dict[str, Any]) -> str:
    return _checksum(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def _check_checksum(path: StrPath, name: str, content: Any, entry: dict[str, Any]) -> None:
    if _checksum(content) != entry["sha256"]:
        raise _damaged(path, f"{name} does not match its checksum")


def _damaged(path: StrPath, fault: str) -> TccError:
    return TccError(f"the module '{path}' is damaged: {fault}.\n{_CONVERT_AGAIN}")


def _not_a_module(path: StrPath) -> TccError:
    return TccError(f"'{path}' is not a saved module: it has no manifest of tcc's.\nName a folder that tcc wrote.")
