"""Times a round of calls to one engine, and waits for its threads to fall asleep."""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Runner

WARM_UP_SECONDS = 0.04
ROUND_SECONDS = 0.15
ROUND_CALLS = 3
BUSY_SHARE = 0.1  # of the busiest thread's time
IDLE_WINDOW_SECONDS = 0.02
IDLE_TIMEOUT_SECONDS = 2.0


def first_output(runner: Runner) -> np.ndarray:
    return np.array(np.asarray(runner.unwrap(runner.call())))


def time_round(call: Callable[[], Any]) -> float:
    """Return the median seconds a call."""
    # The other engines have evicted this one's weights, and its threads are asleep.
    before = _thread_times()
    _time_calls(call, 1, WARM_UP_SECONDS)
    used = {thread: now - before.get(thread, 0) for thread, now in _thread_times().items()}
    with _kept_apart([thread for thread in used if used[thread] > BUSY_SHARE * max(used.values())]):
        return statistics.median(_time_calls(call, ROUND_CALLS, ROUND_SECONDS))


def _thread_times() -> dict[int, int]:
    """The nanoseconds that each thread of this process has run or waited to run, where Linux tells."""
    times = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            times[int(path.parent.name)] = sum(map(int, path.read_text().split()[:2]))
    return times


@contextmanager
def _kept_apart(threads: list[int]) -> Iterator[None]:
    """Give each thread its own share of the cores, unless the engine has placed them itself.

    Some virtual machines' schedulers leave a woken thread on its waker's core for longer than a round lasts.
    """
    masks = [os.sched_getaffinity(thread) for thread in threads]
    if not (len(threads) > 1 and all(mask == masks[0] for mask in masks) and len(threads) <= len(masks[0])):
        yield
        return
    for index, thread in enumerate(threads):
        os.sched_setaffinity(thread, sorted(masks[0])[index :: len(threads)])
    try:
        yield
    finally:
        # Threads that began meanwhile have inherited a share.
        for thread in _thread_times():
            with suppress(OSError):
                os.sched_setaffinity(thread, masks[0])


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
