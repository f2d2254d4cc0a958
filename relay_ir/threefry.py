"""Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (SC 2011).

It needs only 32-bit additions, rotations and exclusive or, so it fills whole vectors on every target.
"""

from __future__ import annotations

from typing import Any

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(key0: Any, key1: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Two random words for a key and a counter. All are uint32, as arrays or as terms."""
    keys = (key0, key1, key0 ^ key1 ^ _PARITY)
    a, b = a + key0, b + key1
    for step in range(1, 6):
        for places in _ROTATIONS[(step - 1) % 2]:
            a = a + b
            b = ((b << places) | (b >> 32 - places)) ^ a
        a, b = a + keys[step % 3], b + (keys[(step + 1) % 3] + step)
    return a, b
