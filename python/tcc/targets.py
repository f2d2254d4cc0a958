"""The targets that tcc builds for. Each turns an optimised program into source and a library with tcc.h's functions."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tcc.cache import cached
from tcc.codegen.artifact import Artifact
from tcc.codegen.c import toolchain
from tcc.codegen.c.cpu import Cpu
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.program import Program


@dataclass(frozen=True)
class Target:
    name: str
    source_name: str
    check_tools: Callable[[], object]
    """Raises if a tool is missing, before any time is spent on the model."""
    generate: Callable[[Program, Cpu], Artifact]
    build: Callable[[Artifact, Cpu], Path]
    runtime_files: Callable[[], dict[str, bytes]]
    can_run: Callable[[], bool] = lambda: True


def _generate_c(program: Program, cpu: Cpu) -> Artifact:
    from tcc.codegen.c.generate import generate

    return generate(program, cpu)


def _build_c(artifact: Artifact, cpu: Cpu) -> Path:
    return toolchain.build_library(artifact.source, artifact.parts, cpu, cached)


TARGETS = {"c": Target("c", "model.c", toolchain.find_compiler, _generate_c, _build_c, toolchain.runtime_files)}
_ALIASES = {"cpu": "c", "llvm": "c"}


def find_target(name: str) -> Target:
    if (target := TARGETS.get(_ALIASES.get(name, name))) is None:
        raise TccError(f"this version of tcc has no target {name!r}.\nChoose one of: {', '.join(TARGETS)}.")
    return target
