"""Times one case in tcc and in eager PyTorch, and finds the memory that each needs."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.autograd.profiler import profile
from torch.utils._pytree import tree_leaves

import tcc
from benchmarks.operators.cases import Case, build

_ROUNDS = 3
_BURST_SECONDS = 0.008
_LONG_SECONDS = 0.1
_MOST_CALLS = 40
# Long enough for the other engine's threads to stop spinning.
_PAUSE_SECONDS = 0.008


@dataclass(frozen=True)
class Measurement:
    workload: str
    operator: str
    detail: str
    direction: str
    is_view: bool
    traffic: int
    """The bytes of the inputs and the results."""
    tcc_ms: float
    eager_ms: float
    tcc_bytes: int
    eager_bytes: int

    @property
    def speedup(self) -> float:
        return self.eager_ms / self.tcc_ms

    @property
    def name(self) -> str:
        return f"{self.workload} {self.operator} {self.detail}, {self.direction}"


def keep_freed_memory() -> None:
    """Whether glibc hands a freed block back to the system depends on the heap's history, and faulting it in again
    costs more than most operators do. With this, both engines reuse every block below glibc's limit of 32 MiB.
    """
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(*calls: Callable[[], Any], rounds: int = _ROUNDS) -> list[float]:
    """The milliseconds of each: the best of its rounds' medians. The calls take turns, in bursts."""
    medians: list[list[float]] = [[] for _ in calls]
    for number in range(rounds):
        for call, found in zip(calls, medians, strict=True):
            if number >= 2 and min(found) > _LONG_SECONDS:
                continue
            time.sleep(_PAUSE_SECONDS)
            times = [_seconds(call)]
            while times[0] < _LONG_SECONDS / 5 and len(times) < _MOST_CALLS:
                times.append(_seconds(call))
                if len(times) >= 4 and sum(times) > _BURST_SECONDS:
                    break
            found.append(statistics.median(times[1:] or times))
    return [min(found) * 1e3 for found in medians]


def _peak_bytes(call: Callable[[], Any]) -> tuple[int, Any]:
    """The most that one call holds of torch's allocator at once, and its results."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    with profile(profile_memory=True) as recorded:
        results = call()
    events = sorted((x.start_ns(), x.nbytes()) for x in recorded.kineto_results.events() if x.name() == "[memory]")
    return max(accumulate(change for _, change in events), default=0), results


def measure(case: Case, threads: int) -> Measurement:
    module, row = build(case, target="c", threads=threads), case.row

    def compiled() -> Any:
        return module(*case.inputs)

    with torch.no_grad():
        eager_bytes = _peak_bytes(case.eager)[0]
        tcc_bytes, results = _peak_bytes(compiled)
        traffic = sum(x.nbytes for x in (*case.inputs, *tree_leaves(results)))
        del results
        tcc_ms, eager_ms = race(compiled, case.eager)
    memory = tcc_bytes + module.arena_bytes, eager_bytes
    is_view = not module.kernels
    return Measurement(
        row.workload, row.operator, row.detail, case.direction, is_view, traffic, tcc_ms, eager_ms, *memory
    )


def quantize_figures(cases: list[Case], threads: int) -> dict[str, float]:
    """For the longest vector and the one that is an element shorter. They share memory, so only the length differs.

    Reading once is the faster of tcc's and eager's sum of the same input.
    """
    vectors = sorted((case for case in cases if case.inputs[0].dim() == 1), key=lambda case: len(case.inputs[0]))
    (odd, even), (x,) = (tcc.compile(case.model, threads=threads) for case in vectors[-2:]), vectors[-1].inputs
    shorter, total = x[: len(vectors[-2].inputs[0])], tcc.compile(lambda x: x.sum(), x, threads=threads)
    odd_ms, even_ms, *reads = race(lambda: odd(shorter), lambda: even(x), lambda: total(x), x.sum, rounds=15)
    return {"odd_length": len(shorter), "odd_ms": odd_ms, "even_ms": even_ms, "read_ms": min(reads)}
