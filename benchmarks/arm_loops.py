"""The cycles that llvm-mca expects of the inner loops on Arm's Neoverse cores, with every operand in L1.

CC=aarch64-linux-gnu-gcc python -m benchmarks.arm_loops llvm-mca-19
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import tcc
from tcc.codegen.c.machine import CPUS
from tcc.codegen.c.toolchain import FLAGS, find_compiler, runtime_files

CORES = {"aarch64-dotprod": ("n1", "n2", "v1", "v2"), "aarch64-i8mm": ("n2", "v1", "v2")}
_PRODUCT = re.compile(r"^\s+(fmla|sdot|bfdot|smmla|bfmmla)\s", re.MULTILINE)
_ROUNDS = 200


def assembly(cpu: str) -> str:
    """Of a matmul in bytes, one in bfloats and one in float32."""
    dtypes = torch.int8, torch.bfloat16, torch.float32
    weights, inputs = ([(50 * torch.randn(rows, 768)).to(dtype) for dtype in dtypes] for rows in (768, 96))

    def products(*rows: torch.Tensor) -> list[torch.Tensor]:
        return [x @ w if x.is_floating_point() else x.int() @ w.int() for x, w in zip(rows, weights, strict=True)]

    source = tcc.compile(products, tuple(inputs), cpu=cpu).source
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {**runtime_files(), "model.c": source.encode()}.items():
            Path(folder, name).write_bytes(text)
        return find_compiler().run(*FLAGS, *CPUS[cpu].flags, "-S", "-o", "-", "model.c", inside=Path(folder))


def inner_loops(text: str) -> Iterator[tuple[str, str]]:
    """For each tile, its name and the loop that has the most products."""
    for name, body in re.findall(r"^((?:tile_|square_of)\w*)[\w.]*:(.*?)\.cfi_endproc", text, re.MULTILINE | re.DOTALL):
        loops = re.finditer(r"^(\.L\w+):.*\n(?:(?!\.L).*\n)*?\s+(?:b\.?\w\w|cbn?z\s+\w+,)\s+\1\b", body, re.MULTILINE)
        yield name, max((loop[0] for loop in loops), key=lambda loop: len(_PRODUCT.findall(loop)))


def estimate(mca: str, loop: str, core: str) -> str:
    """The peak is what the products alone would take."""
    command = [mca, "-mtriple=aarch64", f"-mcpu=neoverse-{core}", f"-iterations={_ROUNDS}"]
    report, products = subprocess.check_output(command, input=loop, text=True), _PRODUCT.findall(loop)
    cycles = int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / _ROUNDS
    each = float(re.findall(rf"(\d+\.\d+)\s+{products[0]}", report)[0])
    return f"{core.upper()} {cycles:.1f} ({len(products) * each / cycles:.0%})"


def main(mca: str = "llvm-mca") -> None:
    for cpu, cores in CORES.items():
        for name, loop in inner_loops(assembly(cpu)):
            products = _PRODUCT.findall(loop)
            print(f"{cpu} {name}, {len(products)} {products[0]}:", ", ".join(estimate(mca, loop, x) for x in cores))


if __name__ == "__main__":
    main(*sys.argv[1:])
