"""Replaces a folder or a file so that, wherever the process is killed, it is all old or all new."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tcc.relay_ir.errors import TccError
from tcc.saved.linux import exchange
from tcc.saved.permissions import inherit, inherit_folder, restrict


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the path once it is whole."""
    real = path.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".tcc-", dir=real.parent) as private:
            with (written := Path(private, "new")).open("wb") as file:
                yield file
            if real.is_file():
                inherit(written, real)
            written.replace(real)
    except OSError as error:
        raise TccError(f"cannot write '{path}': {error.strerror}.\nCheck its folder and the free space.") from error


def write_folder(destination: Path, contents: Mapping[str, Any], sources: Iterable[Path] = ()) -> None:
    """It keeps the permissions of the folder that it replaces, and is closed to those who cannot read `sources`.

    A file's content is bytes, or an iterator of its pieces.
    """
    prefix = f".tcc-{hashlib.sha256(os.fsencode(destination.name)).hexdigest()[:8]}-"
    destination.parent.mkdir(parents=True, exist_ok=True)
    # First, because what killed saves left may be the reason why the disk is full.
    if destination.exists():
        _remove_abandoned(destination.parent, prefix)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=destination.parent) as private:
        new = Path(private, "new")
        with Path(private, "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            new.mkdir()
            for name, content in contents.items():
                with (new / name).open("wb") as file:
                    file.writelines(content if isinstance(content, Iterator) else [content])
            if destination.exists():
                _flush(new)
            _inherit(new, destination)
            for source in filter(Path.exists, sources):
                restrict(new, source)
            _move(new, destination)
    _remove_abandoned(destination.parent, prefix)


def _flush(folder: Path) -> None:
    """Or else a power cut could keep the swap but not the new files, and so lose both modules."""
    for path in (*folder.iterdir(), folder):
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _inherit(new: Path, destination: Path) -> None:
    while destination.exists():
        # Another save may take the old folder away meanwhile.
        with contextlib.suppress(FileNotFoundError):
            return inherit_folder(new, destination)
    return None


def _move(new: Path, destination: Path) -> None:
    try:
        exchange(new, destination)
    except FileNotFoundError:
        try:
            new.rename(destination)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            _move(new, destination)  # another save has just made it
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        # Network file systems have no exchange. A kill between these two renames leaves the old folder as `old`.
        old = new.with_name("old")
        try:
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        finally:
            if not destination.exists() and old.exists():
                old.rename(destination)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """A save takes its lock before it makes anything else, and the system frees the lock of one that is killed."""
    for private in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if any(entry.name != "lock" for entry in private.iterdir()):
                # Making the lock anew would stop a save that is just clearing up from removing its folder.
                with contextlib.suppress(FileNotFoundError), (private / "lock").open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(private)
