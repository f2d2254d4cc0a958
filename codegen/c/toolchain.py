"""Finds the C compiler, and builds generated source and the runtime into a shared library."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tcc.codegen.c.machine import Cpu
from tcc.codegen.tools import INTERFACE, Cached, Tool, digest, find_host_compiler, write_source

RUNTIME = Path(__file__).with_name("runtime")
# Rounding, NaN and overflow must follow PyTorch, and the schedules have already vectorised what is worth it.
FLAGS = (
    "-O2",
    "-ffp-contract=off",
    "-fwrapv",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-tree-vectorize",
    "-fPIC",
    "-fvisibility=hidden",
    "-pthread",
)


def find_compiler() -> Tool:
    remedy = "Set CC to GCC 11, Clang 12 or later, and to a cross-compiler if the CPU is of another architecture."
    return find_host_compiler("C", "CC", ["cc", "gcc", "clang"], remedy)


def runtime_files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (*sorted(INTERFACE.iterdir()), *sorted(RUNTIME.glob("tcc*.[ch]")))}


def build_library(source: str, parts: int, cpu: Cpu, cached: Cached) -> Path:
    compiler, flags = find_compiler(), ("-pipe", *FLAGS, *cpu.flags)
    setting = digest(compiler, flags, sorted(cpu.features), runtime_files())

    def build_object(source: Path, options: Sequence[str], output: Path) -> Path:
        compiler.run(*flags, *options, "-I", RUNTIME, "-I", INTERFACE, "-c", source, "-o", output)
        return output

    def build_runtime(output: Path) -> None:
        build_object(RUNTIME / "tcc_runtime.c", [], output)

    def link(output: Path) -> None:
        model = write_source(output.with_name("model.c"), source)
        options = [[f"-DTCC_PART={part}"] for part in range(parts)] if parts > 1 else [[]]
        steps = [partial(build_object, model, each, model.with_name(f"{n}.o")) for n, each in enumerate(options)]
        objects = _in_parallel([*steps, partial(cached, f"{setting}.o", build_runtime)])
        compiler.run(*flags, "-shared", *objects, "-lm", "-o", output)

    return cached(f"{digest(setting, source)}.so", link)


def _in_parallel(steps: Sequence[Callable[[], Path]]) -> list[Path]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda step: step(), steps))
