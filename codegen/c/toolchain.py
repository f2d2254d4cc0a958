"""Finds the C compiler, and builds generated source and the runtime into a shared library."""

from __future__ import annotations

import errno
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from tcc.codegen.c.cpu import Cpu
from tcc.relay_ir.errors import TccError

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
_LINES_SHOWN = 12

Cached = Callable[[str, Callable[[Path], None]], Path]
"""Gives the file of a name. If there is none yet, the function writes it at a path in an empty folder."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str

    def run(self, *arguments: str | Path) -> None:
        result = subprocess.run([*self.command, "-pipe", *arguments], capture_output=True, text=True, errors="replace")
        if result.returncode and os.strerror(errno.ENOSPC) in result.stderr:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if result.returncode:
            lines = result.stderr.splitlines()
            start = next((number for number, line in enumerate(lines) if "error" in line), 0)
            shown = "".join(f"  {line[:200]}\n" for line in lines[start : start + _LINES_SHOWN])
            raise TccError(
                f"the C compiler ({self.version}) failed with status {result.returncode}:\n{shown}"
                "Set CC to GCC 11, Clang 12 or later, and to a cross-compiler if the CPU is of another architecture."
            )


def find_compiler() -> Compiler:
    """The command in CC, which may have options, or else the first of the usual names."""
    try:
        words = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise TccError(f"cannot read CC: {error}.\nSet it to a command such as gcc or clang.") from error
    program = next(filter(None, map(shutil.which, words[:1] or ["cc", "gcc", "clang"])), None)
    if program is None:
        subject = f"the C compiler '{words[0]}' that CC names was not" if words else "no C compiler was"
        raise TccError(f"{subject} found.\nInstall gcc or clang, or set CC to the path of one.")
    return _identify((program, *words[1:]))


@cache
def _identify(command: tuple[str, ...]) -> Compiler:
    result = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace")
    return Compiler(command, result.stdout.partition("\n")[0] or command[0])


def runtime_files() -> dict[str, bytes]:
    """All that generated source needs beside it in order to build."""
    return {path.name: path.read_bytes() for path in sorted(RUNTIME.glob("tcc*.[ch]"))}


def build_library(source: str, parts: int, cpu: Cpu, cached: Cached) -> Path:
    compiler, flags = find_compiler(), (*FLAGS, *cpu.flags)
    setting = hashlib.sha256(repr((compiler, flags, sorted(cpu.features), runtime_files())).encode()).hexdigest()

    def build_object(source: Path, options: Sequence[str], output: Path) -> Path:
        compiler.run(*flags, *options, "-I", RUNTIME, "-c", source, "-o", output)
        return output

    def build_runtime(output: Path) -> None:
        build_object(RUNTIME / "tcc_runtime.c", [], output)

    def link(output: Path) -> None:
        model = output.with_name("model.c")
        model.write_text(source, encoding="utf-8")
        options = [[f"-DTCC_PART={part}"] for part in range(parts)] if parts > 1 else [[]]
        steps = [partial(build_object, model, each, model.with_name(f"{n}.o")) for n, each in enumerate(options)]
        objects = _in_parallel([*steps, partial(cached, f"{setting[:32]}.o", build_runtime)])
        compiler.run(*flags, "-shared", *objects, "-lm", "-o", output)

    return cached(f"{hashlib.sha256((setting + source).encode()).hexdigest()[:32]}.so", link)


def _in_parallel(steps: Sequence[Callable[[], Path]]) -> list[Path]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda step: step(), steps))
