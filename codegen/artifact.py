"""What code generation hands to a toolchain and to the module that runs the result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # loading a module needs `Kernel`, and none of the compiler
    from tcc.codegen.memory.storage import Storage
    from tcc.relay_ir.symbolic import Dim

ALIGNMENT = 64


@dataclass(frozen=True)
class Kernel:
    """One launch. The work is counted at the example's sizes."""

    name: str
    layers: tuple[str, ...]
    flops: int = 0
    bytes: int = 0
    configuration: str = ""
    """What was chosen for its schedule, such as the size of a tile."""


class Memory(NamedTuple):
    """What a call of one entry works in."""

    arena_bytes: Dim
    scratch_bytes: Dim = 0
    """For each thread."""


@dataclass(frozen=True)
class Artifact:
    source: str
    """One translation unit. With TCC_PART defined as 0 to `parts - 1`, it builds as that many objects instead."""
    parts: int
    storage: Storage
    kernels: tuple[Kernel, ...]
    memory: tuple[Memory, ...]
    """For each entry."""
