"""A module's weights as one block of bytes in memory, aligned as generated code needs."""

import contextlib
import mmap
import os
import tempfile
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tcc.calls.tensors import array_address
from tcc.relay_ir.pages import release

_HUGE_PAGE = 2 << 20
PIECE_BYTES = 16 << 20
_MOST_READERS = 8


def pack_weights(arrays: Iterable[tuple[int, np.ndarray]], size: int) -> np.ndarray:
    """Each array, row-major, at its offset."""
    block = _allocate(size)
    for offset, array in arrays:
        block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    block.flags.writeable = False
    return block


def spill_weights(arrays: Iterable[tuple[int, np.ndarray]], size: int, folder: Path) -> np.ndarray:
    """The same block, mapped from a nameless file in the folder. It takes no memory until it is read."""
    with tempfile.TemporaryFile(dir=folder) as file:
        for offset, array in arrays:
            file.seek(offset)
            file.write(array.ravel().view(np.uint8).data)
        file.truncate(size)
        return map_weights(file, size)


def read_once(weights: np.ndarray) -> Iterator[memoryview]:
    """Its pieces. If it is mapped from a file, each leaves memory again."""
    for start in range(0, weights.size, PIECE_BYTES):
        yield (piece := weights[start : start + PIECE_BYTES]).data
        release(piece)


def map_weights(file: BinaryIO, size: int) -> np.ndarray:
    """The mapping outlives the file's name, so a later save to the same folder does not disturb it."""
    if not size:
        return _allocate(0)
    mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    _advise_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8)


def piece_checksums(weights: np.ndarray, threads: int | None = None) -> list[int]:
    """The CRC-32 of each piece. zlib frees the interpreter's lock, so several threads share the pieces."""
    starts = range(0, weights.size, PIECE_BYTES)
    checksums = [0] * len(starts)
    count = max(1, min(threads or len(os.sched_getaffinity(0)), _MOST_READERS, len(starts)))

    def read(first: int) -> None:
        for start in starts[first::count]:
            checksums[start // PIECE_BYTES] = zlib.crc32(weights[start : start + PIECE_BYTES].data)

    readers = [threading.Thread(target=read, args=(first,)) for first in range(1, count)]
    for reader in readers:
        reader.start()
    read(0)
    for reader in readers:
        reader.join()
    return checksums


def _allocate(size: int) -> np.ndarray:
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 4 else mmap.PAGESIZE
    mapping = mmap.mmap(-1, size + 2 * alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if alignment == _HUGE_PAGE:
        _advise_huge_pages(mapping)
    start = -array_address(np.frombuffer(mapping, np.uint8)) % alignment
    return np.ndarray(size, np.uint8, mapping, start)


def _advise_huge_pages(mapping: mmap.mmap) -> None:
    # A kernel built without them refuses the advice.
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
