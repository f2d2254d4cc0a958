"""A CPU as the schedules see it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    name: str
    vector_bytes: int
    registers: int
    features: frozenset[str]
    """What generated code needs of the machine, in the compiler's spelling: "avx2", "fma", "f16c", "avx512f"."""
    flags: tuple[str, ...]
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
