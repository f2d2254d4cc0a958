"""Bound, on paper, what many cores can gain over one. No more than one thread ever runs.

Each model is divided into tasks just as it would be for that many threads, and the threads' shares are timed one after
another. So the bound pays for the work that a finer split repeats, and 1.5 µs for each barrier. It knows nothing of
memory's bandwidth, of data that moves between cores, or of lower clocks, so real cores will gain less.
"""

import argparse
import ctypes
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.models import MODELS, Example, relative_error
from tcc.cache import cached
from tcc.compiler import build_module, capture_model
from tcc.relay_ir.passes import optimize
from tcc.relay_ir.program import Program
from tcc.targets import find_target

BARRIER_SECONDS = 1.5e-6
DEFAULT_MODELS = ("resnet18", "resnet50", "mobilenet_v3_large", "minilm", "vit_small")
_LAUNCHES_OF_A_KERNEL = 4  # at the most, with its stages and sequels
_TOLERANCE = 1e-4


class Launch(NamedTuple):
    kernel: str
    tasks: int
    shares: np.ndarray
    """The seconds of each call and thread."""

    @property
    def work(self) -> float:
        return float(np.median(self.shares.sum(axis=1)))

    @property
    def barrier(self) -> float:
        return BARRIER_SECONDS * (min(self.tasks, self.shares.shape[1]) > 1)

    @property
    def by_tasks(self) -> float:
        """Its seconds if all its tasks are alike."""
        return self.work * -(-self.tasks // self.shares.shape[1]) / self.tasks + self.barrier

    @property
    def by_shares(self) -> float:
        """Its seconds if it waits for the slowest share, which nobody helps. That is often the first."""
        return float(np.median(self.shares, axis=0).max()) + self.barrier


def rehearse(example: Example, cores: Sequence[int], calls: int) -> dict[int, list[Launch]]:
    """The launches on each number of cores, from interleaved calls."""
    model, inputs = example
    program, target = Program((optimize(capture_model(model, inputs, None)[0]),)), find_target()
    artifact = target.generate(program)
    artifact = replace(artifact, source=Path(__file__).with_suffix(".c").read_text() + artifact.source)
    module, log = build_module(program, artifact, target), ctypes.CDLL(str(target.build(artifact, cached))).paper_log
    log.restype, log.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    contexts, kernels = {count: module.context(threads=count) for count in cores}, module.kernels
    tables: dict[int, list[np.ndarray]] = {count: [] for count in cores}
    expected = model(*inputs)
    for _ in range(calls):
        for count, context in contexts.items():
            for _ in range(2):  # the first warms the context's memory
                rows = np.zeros((len(kernels) * _LAUNCHES_OF_A_KERNEL, 2 + count))
                log(rows.ctypes.data)
                result = context(*inputs)
            tables[count].append(rows[: (log(None) - rows.ctypes.data) // rows[0].nbytes])
            if not relative_error(result, expected) <= _TOLERANCE:
                raise AssertionError(f"the split for {count} cores does not match eager")
    return {
        count: [Launch(kernels[int(rows[0, 0])].name, int(rows[0, 1]), rows[:, 2:]) for rows in np.stack(each, axis=1)]
        for count, each in tables.items()
    }


def _show_launches(launches: Sequence[Launch]) -> None:
    print("| kernel | tasks | work, µs | by tasks, µs | by shares, µs |", "|---|--:|--:|--:|--:|", sep="\n")
    for x in launches:
        times = " | ".join(f"{seconds * 1e6:.1f}" for seconds in (x.work, x.by_tasks, x.by_shares))
        print(f"| {x.kernel} | {x.tasks} | {times} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=DEFAULT_MODELS)
    parser.add_argument("--cores", nargs="+", type=int, default=[8, 32, 64])
    parser.add_argument("--calls", type=int, default=9)
    parser.add_argument("--launches", action="store_true", help="also list each launch on the last number of cores")
    options = parser.parse_args()
    found = {name: rehearse(MODELS[name](), [1, *options.cores], options.calls) for name in options.models}
    print("Upper bounds on the gain over one core, by tasks and, in brackets, by the slowest share.\n")
    print("| model | one core, ms |", *(f"{count} cores |" for count in options.cores))
    print("|---|--:|" + "--:|" * len(options.cores))
    for name, launches in found.items():
        alone = sum(x.by_tasks for x in launches[1])
        sums = (np.sum([(x.by_tasks, x.by_shares) for x in launches[count]], axis=0) for count in options.cores)
        print(f"| {name} | {alone * 1e3:.2f} |", *(f"{alone / a:.1f} ({alone / b:.1f}) |" for a, b in sums))
    for name, launches in found.items() if options.launches else ():
        print(f"\n{name}\n")
        _show_launches(launches[options.cores[-1]])


if __name__ == "__main__":
    main()
