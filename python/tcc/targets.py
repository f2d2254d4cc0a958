"""The targets that tcc builds for. Each turns an optimised program into source and a library with tcc.h's functions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tcc import cuda_targets
from tcc.cache import cached
from tcc.codegen.artifact import Artifact
from tcc.codegen.c import toolchain
from tcc.codegen.c.machine import Cpu
from tcc.codegen.cuda import toolchain as cuda_toolchain
from tcc.codegen.cuda.machine import find_gpu
from tcc.codegen.options import Options
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Graph
from tcc.relay_ir.program import Program


@dataclass(frozen=True)
class Target:
    name: str
    source_name: str
    check_tools: Callable[[], object]
    """Raises if a tool is missing, before any time is spent on the model."""
    passes: Callable[..., list[Callable[[Graph], Graph]]]
    """Its own, for a CPU. `generate` runs them."""
    generate: Callable[..., Artifact]
    build: Callable[..., Path]
    """These take a program or an artifact, and the CPU. `find_target` gives those of CUDA their GPU first."""
    runtime_files: Callable[[], dict[str, bytes]]
    can_run: Callable[[], bool] = lambda: True
    arch: str | None = None


def _passes_c(cpu: Cpu) -> list[Callable[[Graph], Graph]]:
    from tcc.codegen.c.generate import passes

    return passes(cpu, Options(cpu.winograd))


def _generate_c(program: Program, cpu: Cpu) -> Artifact:
    from tcc.codegen.c.generate import generate

    return generate(program, cpu, Options(cpu.winograd))


def _build_c(artifact: Artifact, cpu: Cpu) -> Path:
    return toolchain.build_library(artifact.source, artifact.parts, cpu, cached)


TARGETS = {
    "c": Target("c", "model.c", toolchain.find_compiler, _passes_c, _generate_c, _build_c, toolchain.runtime_files),
    **{
        name: Target(
            name,
            "model.cu",
            find,
            cuda_targets.passes,
            cuda_targets.generate,
            build,
            cuda_toolchain.runtime_files,
            can_run,
        )
        for name, find, build, can_run in (
            ("cuda", cuda_toolchain.find_nvcc, cuda_targets.build_for_gpu, cuda_targets.gpu_can_run),
            ("cuda-sim", cuda_toolchain.find_cxx, cuda_targets.build_for_simulator, cuda_targets.simulator_stands_in),
        )
    },
}
_ALIASES = {"cpu": "c", "llvm": "c"}


def find_target(name: str, arch: str | None = None) -> Target:
    if (target := TARGETS.get(_ALIASES.get(name, name))) is None:
        raise TccError(f"this version of tcc has no target {name!r}.\nChoose one of: {', '.join(TARGETS)}.")
    if target.name == "c":
        if arch is not None:
            raise TccError("arch names GPUs, but the target is 'c'.\nChoose the target 'cuda', or leave arch out.")
        return target
    gpu = find_gpu(arch)
    passes, generate, build = partial(target.passes, gpu), partial(target.generate, gpu), partial(target.build, gpu)
    return replace(target, passes=passes, generate=generate, build=build, arch=gpu.name)
