"""Builds the twelve models with nvcc, and reads the result: warnings, spills and tensor-core instructions.

It needs no GPU. Exit status 1 means a warning, a spill in a matmul, convolution or attention, or a 16-bit tile
that does not use the tensor cores.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu_race import example
from benchmarks.models import MODELS
from tcc.codegen.cuda.generate import generate
from tcc.codegen.cuda.machine import Gpu, find_gpu
from tcc.codegen.cuda.toolchain import find_nvcc, gpu_flags
from tcc.codegen.options import Options
from tcc.frontend.pytorch.capture import capture
from tcc.frontend.pytorch.sources import open_source
from tcc.relay_ir.passes import optimize
from tcc.relay_ir.program import Program

_ANCHOR = re.compile(r"_Z\d+(matmul|conv|attention)_")


class Findings(NamedTuple):
    kernels: int
    warnings: list[str]
    most_registers: int
    spilling: set[str]
    """Kernels that spill, or keep an array in local memory."""
    tiled: int
    """Kernels whose source multiplies tiles of 16-bit floats."""
    on_tensor_cores: int
    """Kernels with HMMA instructions for every architecture."""

    @property
    def is_clean(self) -> bool:
        return not self.warnings and not any(map(_ANCHOR.match, self.spilling)) and self.tiled == self.on_tensor_cores


def find_cuobjdump() -> str | None:
    """The toolkit's, or else the one that comes with Triton."""
    folders = [Path(find_nvcc().command[0]).parent]
    if (triton := find_spec("triton")) and triton.origin:
        folders.append(Path(triton.origin).parent / "backends" / "nvidia" / "bin")
    return next(filter(None, (shutil.which(folder / "cuobjdump") for folder in folders)), None)


def examine(source: str, gpu: Gpu) -> Findings:
    cuobjdump = find_cuobjdump()
    assert cuobjdump
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, "model.cu")).write_text(source, encoding="utf-8")
        log = find_nvcc().run(*gpu_flags(gpu), "-Xptxas", "-v", "-c", model, "-o", model.with_suffix(".o"))
        path = {"PATH": str(Path(cuobjdump).parent)}  # where it finds nvdisasm
        dump = [cuobjdump, "-sass", str(model.with_suffix(".o"))]
        code = subprocess.check_output(dump, text=True, env=path) if "tcc_mma_" in source else ""
    usage = re.findall(r"Function properties for (\w+)\n(.*)", log)
    functions = [(text.split()[0], "HMMA" in text) for text in code.split("Function : ")[1:]]
    return Findings(
        kernels=source.count("TCC_KERNEL("),
        warnings=re.findall(r".*warning[ :].*\n?.*", log),
        most_registers=max(map(int, re.findall(r"Used (\d+) registers", log))),
        spilling={name for name, line in usage if set(re.findall(r"\d+", line)) != {"0"}},
        tiled=sum("tcc_mma_" in kernel for kernel in source.split("TCC_KERNEL(")[1:]),
        on_tensor_cores=len({name for name, _ in functions} - {name for name, has in functions if not has}),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16"])
    parser.add_argument("--arch", default="sm_80,sm_90")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    if not find_cuobjdump():
        parser.error("cuobjdump was found neither beside nvcc nor in Triton")
    gpu, is_clean = find_gpu(options.arch), True
    print(f"nvcc {find_nvcc().version}, for {gpu.name}\n")
    print("| model | dtype | launches | kernels | warnings | most registers | spilling | on tensor cores |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in options.models:
        built = MODELS[name]()
        for dtype in options.dtypes:
            entry = optimize(capture(open_source(*example(built, getattr(torch, dtype)), None)))
            artifact = generate(Program((entry,)), gpu, Options())
            found = examine(artifact.source, gpu)
            cells = name, dtype, len(artifact.kernels), found.kernels, len(found.warnings), found.most_registers
            print("|", " | ".join(map(str, (*cells, len(found.spilling), found.on_tensor_cores))), "|", flush=True)
            for line in (*found.warnings, *sorted(found.spilling)):
                print(f"{name} {dtype}: {line}", file=sys.stderr)
            is_clean &= found.is_clean
    return int(not is_clean)


if __name__ == "__main__":
    sys.exit(main())
