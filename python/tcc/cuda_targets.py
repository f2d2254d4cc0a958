"""How the targets "cuda" and "cuda-sim" generate and build, and whether they can run here."""

from collections.abc import Callable
from pathlib import Path

from tcc.cache import cached
from tcc.codegen.artifact import Artifact
from tcc.codegen.c.machine import Cpu
from tcc.codegen.cuda import toolchain
from tcc.codegen.cuda.machine import Gpu, devices
from tcc.codegen.options import Options
from tcc.codegen.tools import Tool
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Graph
from tcc.relay_ir.program import Program


def passes(gpu: Gpu, cpu: Cpu) -> list[Callable[[Graph], Graph]]:
    from tcc.codegen.cuda.generate import passes

    return passes(gpu, Options())


def generate(gpu: Gpu, program: Program, cpu: Cpu) -> Artifact:
    from tcc.codegen.cuda.generate import generate

    return generate(program, gpu, Options())


def build_for_gpu(gpu: Gpu, artifact: Artifact, cpu: Cpu) -> Path:
    return toolchain.build_for_gpu(artifact.source, gpu, cached)


def build_for_simulator(gpu: Gpu, artifact: Artifact, cpu: Cpu) -> Path:
    return toolchain.build_for_simulator(artifact.source, cpu, cached)


def gpu_can_run() -> bool:
    return bool(devices()) and not _missing(toolchain.find_nvcc)


def simulator_stands_in() -> bool:
    return not gpu_can_run() and not _missing(toolchain.find_cxx)


def describe_nvcc() -> str:
    return _describe_tool(toolchain.find_nvcc, 'so there is no target "cuda"')


def describe_cxx() -> str:
    return _describe_tool(toolchain.find_cxx, 'so there is no target "cuda-sim"')


def describe_gpus() -> str:
    found = ", ".join(f"{device.name} (--arch sm_{device.capability})" for device in devices())
    return found or "none, or no driver: CUDA can be built and simulated, but not run"


def _describe_tool(find: Callable[[], Tool], consequence: str) -> str:
    return f"not found, {consequence}" if _missing(find) else f"{' '.join(find().command)}: {find().version}"


def _missing(find: Callable[[], object]) -> bool:
    try:
        find()
    except TccError:
        return True
    return False
