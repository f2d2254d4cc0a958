"""Times a round of calls to one engine, and waits for its threads to fall asleep."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases import Runner

WARM_UP_SECONDS = 0.04
ROUND_SECONDS = 0.15
ROUND_CALLS = 3
IDLE_WINDOW_SECONDS = 0.02
IDLE_TIMEOUT_SECONDS = 2.0


def first_output(runner: Runner) -> np.ndarray:
    return np.array(np.asarray(runner.unwrap(runner.call())))


def time_round(call: Callable[[], Any]) -> float:
    # The other engines have evicted this one's weights, and its threads are asleep.
    _time_calls(call, 1, WARM_UP_SECONDS)
    return statistics.median(_time_calls(call, ROUND_CALLS, ROUND_SECONDS))


def _time_calls(call: Callable[[], Any], min_calls: int, min_seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while len(times) < min_calls or time.perf_counter() < deadline:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times


def wait_until_idle() -> None:
    """Wait for this process to stop using the CPU: a pool that still spins would slow the next engine."""
    deadline = time.perf_counter() + IDLE_TIMEOUT_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(IDLE_WINDOW_SECONDS)
        if time.process_time() - used < 0.05 * IDLE_WINDOW_SECONDS:
            return
    name = multiprocessing.current_process().name
    print(f"warning: {name} uses the CPU while idle, which slows the other engines", file=sys.stderr)
