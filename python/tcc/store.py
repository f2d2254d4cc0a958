"""The saved form of a module: a folder with a JSON manifest, the sources, the library and the weights."""

import contextlib
import hashlib
import json
import os
import stat
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

import tcc
from tcc.relay_ir.errors import TccError
from tcc.saved.folders import write_folder
from tcc.saved.weights import map_weights, pack_weights, piece_checksums

FORMAT, VERSION = "tcc-module", 2
MANIFEST, WEIGHTS, IR = "manifest.json", "weights.bin", "model.ir"
_CONVERT_AGAIN = "Copy the folder again, or move it away and convert the model again."
_BUILT_START = b"\x7fELF"

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Bundle:
    """All of a module, in memory: it can be saved or pickled whatever has become of the folder that it came from."""

    manifest: dict[str, Any]
    files: dict[str, bytes]
    weights: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        return _realign, (self.manifest, self.files, self.weights, self.checksum())

    def checksum(self) -> str:
        files = {name: _checksum(content) for name, content in self.files.items()}
        return _own_checksum({"module": self.manifest, "files": files, "weights": piece_checksums(self.weights)})


def _realign(
    manifest: dict[str, Any], files: dict[str, bytes], weights: np.ndarray, checksum: str | None = None
) -> Bundle:
    """Pickles of version 1 have no checksum."""
    bundle = Bundle(manifest, files, pack_weights([(0, weights)], weights.size))
    if checksum not in (None, bundle.checksum()):
        raise damaged_pickle()
    return bundle if checksum else replace(bundle, manifest=from_version_1(manifest))


def from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """A module's manifest with all that version 2 added, so that no other code need know of the difference.

    It has one entry, writes to no container, and demands nothing of its arguments but their types. The parts of its
    state were not recorded. Its library and weights stay as they are.
    """
    added: dict[str, Any] = {"name": "forward", "other_entries": [], "state": None, "arch": None, "precision": None}
    added |= {"writes": [], "demands": [], "compacted": [], "gives_arrays": False, "any_byte_is_true": False}
    return {
        **added,
        **manifest,
        "device_type": "cuda" if manifest["target"] == "cuda" else "cpu",
        "inputs": [each | {"role": "argument"} for each in manifest["inputs"]],
        "buffers": [each | {"role": "buffer"} for each in manifest["buffers"]],
        "kernels": [each | {"configuration": ""} for each in manifest["kernels"]],
    }


def damaged_pickle() -> TccError:
    return TccError("a pickled module is damaged: it does not match its checksum.\nCopy or pickle it again.")


def library_name(content: bytes) -> str:
    """It follows the content, because the system would serve a library that is already open under the same path."""
    return f"model-{_checksum(content)[:16]}.so"


def write_bundle(
    bundle: Bundle,
    path: StrPath,
    extras: Mapping[str, bytes] | None = None,
    products: Sequence[str] = (),
    origin: Path | None = None,
) -> None:
    """`extras` are files for the user, which loading ignores. `products` names the files that building there makes.

    `origin` is the model file that the module was converted from.
    """
    check_destination(path)
    contents: dict[str, Any] = {**bundle.files, WEIGHTS: bundle.weights}
    listing = {name: {"bytes": len(content), "sha256": _checksum(content)} for name, content in contents.items()}
    listing[WEIGHTS]["crc32"] = piece_checksums(bundle.weights)
    manifest: dict[str, Any] = {"format": FORMAT, "version": VERSION, "writer": f"tcc {tcc.__version__}"}
    manifest |= {"module": bundle.manifest, "files": listing, "products": list(products)}
    manifest["extras"] = {name: _checksum(content) for name, content in (extras or {}).items()}
    manifest["origin"] = origin and _origin_name(origin, Path(path))
    contents |= extras or {}
    contents[MANIFEST] = json.dumps(manifest | {"sha256": _own_checksum(manifest)}, indent=1).encode()
    try:
        write_folder(Path(path).resolve(), contents, origin)
    except OSError as error:
        raise TccError(
            f"cannot write '{path}': {error.strerror}.\nCheck its permissions and the free space."
        ) from error


def _origin_name(model: Path, folder: Path) -> str:
    """It tells the files beside the folder from all others, and gives away no path."""
    return model.name if model.parent.resolve() == folder.parent.resolve() else f".../{model.name}"


def recorded_origin(path: StrPath) -> str | None:
    """The name of the model file that a module was converted from, after ".../" unless it lay beside the module."""
    with _open_folder(path) as folder:
        return _read_manifest(path, folder).get("origin")


def check_destination(path: StrPath) -> None:
    """Raise unless saving there would replace nothing but files that are still as tcc wrote them."""
    while Path(path).exists():
        if not Path(path).is_dir():
            raise TccError(f"'{path}' is a file, and a module is saved as a folder.\nChoose another name.")
        with _open_folder(path) as folder:
            if (name := _users_file(path, folder)) is None:
                return
            # Otherwise another save has replaced the folder, and is emptying this one.
            if os.path.samestat(os.fstat(folder.handle), Path(path).stat()):
                raise TccError(
                    f"'{path}' holds '{name}', which tcc did not write or which has changed, so it is left as it is.\n"
                    "Choose another name, or move the folder away."
                )


def _users_file(path: StrPath, folder: "_Folder") -> str | None:
    """The first entry that the user has added or changed."""
    names = sorted(os.listdir(folder.handle))  # noqa: PTH208
    try:
        manifest = _read_manifest(path, folder)
        checksums = {name: entry["sha256"] for name, entry in manifest["files"].items()} | manifest["extras"]
        products = set(manifest["products"])
    except (TccError, LookupError, TypeError):
        return MANIFEST if MANIFEST in names else next(iter(names), None)

    def is_ours(name: str) -> bool:
        try:
            if not stat.S_ISREG((status := os.lstat(name, dir_fd=folder.handle)).st_mode):
                return False
            with folder.open(name) as file:
                if name in checksums:
                    return _checksum(map_weights(file, status.st_size)) == checksums[name]
                return name == MANIFEST or (name in products and file.read(len(_BUILT_START)) == _BUILT_START)
        except (OSError, TccError):
            return False

    return next((name for name in names if not is_ours(name)), None)


def read_bundle(path: StrPath, threads: int | None = None) -> Bundle:
    """Checks every file. The weights are mapped, and have a checksum of their own that is quick to take."""
    with _open_folder(path) as folder:
        manifest = _read_manifest(path, folder)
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
    with _open_folder(path) as folder:
        for name, entry in _read_manifest(path, folder)["files"].items():
            with folder.open(name) as file:
                _check_checksum(path, name, map_weights(file, os.fstat(file.fileno()).st_size), entry)


class _Folder(NamedTuple):
    handle: int
    open: Callable[[str], BinaryIO]


@contextlib.contextmanager
def _open_folder(path: StrPath) -> Iterator[_Folder]:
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
        yield _Folder(folder, open_file)
    finally:
        os.close(folder)


def _read_manifest(path: StrPath, folder: _Folder) -> dict[str, Any]:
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
        if manifest.pop("sha256", None) != _own_checksum(manifest):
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
