"""The parts of `tcc inspect` that look between the compiler's passes, and so need the model and not a saved module."""

import shutil
import subprocess
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tcc import fusion
from tcc.cli.terminal import say
from tcc.codegen.c.cpu import find_cpu
from tcc.folders import replacing
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.program import Program
from tcc.relay_ir.text import format_graph
from tcc.stages import stages
from tcc.targets import find_target


class Insides:
    def __init__(self, program: Program, target: str | None, cpu: str | None, arch: str | None) -> None:
        chosen = find_target(target or ("cuda" if arch else "c"), arch)
        self._program, self._graphs = program, dict(stages(program.graph, chosen, find_cpu(cpu)))

    def show(
        self, passes: bool, after: str | None, reasons: bool, why: tuple[str, str] | None, picture: Path | None
    ) -> None:
        if passes:
            say("\n".join(["  nodes  after", *(f"{len(x.nodes):7}  {name}" for name, x in self._graphs.items())]))
        if after is not None:
            if after not in self._graphs:
                raise TccError(f"there is no pass named '{after}'.\nChoose one of: {', '.join(self._graphs)}.")
            say(format_graph(self._graphs[after]))
        if reasons:
            say("\n".join(fusion.explain_all(self._kernels)))
        if why:
            say("\n".join(fusion.explain_pair(self._kernels, *why)))
        if picture:
            self._write_picture(picture)

    def _write_picture(self, path: Path) -> None:
        picture = fusion.draw(self._kernels).encode()
        if (kind := path.suffix.lower()[1:]) != "dot":
            if shutil.which("dot") is None:
                raise TccError("Graphviz's program `dot` was not found.\nInstall graphviz, or name a .dot file.")
            result = subprocess.run(["dot", f"-T{kind}"], input=picture, capture_output=True)
            if result.returncode:
                raise TccError(f"Graphviz failed: {result.stderr.decode(errors='replace').strip()}\nName a .dot file.")
            picture = result.stdout
        with replacing(path) as file:
            file.write(picture)
        say(f"wrote {path}")

    @cached_property
    def _kernels(self) -> list[fusion.Fused]:
        *_, last = self._graphs.values()
        return fusion.find_kernels(replace(self._program, graph=last))
