"""What code generation hands to a toolchain and to the module that runs the result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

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


@dataclass(frozen=True)
class Artifact:
    source: str
    """One translation unit. With TCC_PART defined as 0 to `parts - 1`, it builds as that many objects instead."""
    parts: int
    weights: tuple[tuple[int, np.ndarray], ...]
    """Each array at its aligned byte offset in the weights file, in rising order. Each is written row-major."""
    weights_bytes: int
    kernels: tuple[Kernel, ...]
    arena_bytes: Dim
    scratch_bytes: Dim
    """For each thread."""
