"""Gives back the memory of mapped files once they have been read, so that a large model is never resident whole."""

import contextlib
import ctypes
import mmap
import os
from pathlib import Path

import numpy as np

# The bits of an entry in Linux's table of a process's pages.
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


def release(array: np.ndarray) -> None:
    """Unmaps the array's pages if a file holds all that is in them. It reads the same afterwards."""
    reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = array.__array_interface__["data"][0] + sum(min(step, 0) for step in reach)
    high = low + sum(map(abs, reach)) + array.itemsize
    first, end = -(-low // mmap.PAGESIZE), high // mmap.PAGESIZE
    if array.size and first < end and _are_of_a_file(first, end - first):
        start, length = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t((end - first) * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)


def _are_of_a_file(first: int, count: int) -> bool:
    """A page of a private mapping that has been written to is not, and neither is one of plain memory."""
    with contextlib.suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        pages = np.frombuffer(os.pread(table.fileno(), 8 * count, 8 * first), np.uint64)
        # With no page in use there is nothing to gain, and a system that only mimics the table gives just that.
        used = pages[pages & (_PRESENT | _SWAPPED) != 0]
        return pages.size == count and used.size > 0 and bool((used & _OF_A_FILE).all())
    return False
