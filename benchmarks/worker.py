"""A process that holds one engine, times it on request, and answers only once its threads are asleep."""

import gc
import multiprocessing
import os
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.engines import Runner

WARM_UP_SECONDS = 0.04
ROUND_SECONDS = 0.15
ROUND_CALLS = 3
IDLE_WINDOW_SECONDS = 0.02
IDLE_TIMEOUT_SECONDS = 2.0


class EngineError(Exception):
    """An engine raised an exception, or its process died."""


@dataclass(frozen=True)
class Loaded:
    output: np.ndarray
    compile_seconds: float
    arena_bytes: int | None


class Worker:
    """The race's handle on one process. A process that has died is replaced at the next request."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._start()

    def _start(self) -> None:
        # A forked process would inherit the libraries that the race itself has imported.
        context = multiprocessing.get_context("spawn")
        self._connection, remote = context.Pipe()
        self._process = context.Process(target=_serve, args=(remote,), name=self.name)
        self._process.start()
        remote.close()

    def begin_load(self, load: Callable[[], Runner]) -> None:
        if not self._process.is_alive():
            self._start()
        self._connection.send(load)

    def finish_load(self) -> Loaded:
        return self._receive()

    def time_round(self) -> float:
        """Return the median seconds a call over one round."""
        self._connection.send(None)
        return self._receive()

    def _receive(self) -> Any:
        try:
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise EngineError(f"the process died with status {self._process.exitcode}") from None
        if isinstance(reply, EngineError):
            raise reply
        return reply

    def close(self) -> None:
        self._connection.close()
        self._process.join(timeout=5)
        self._process.kill()


def _serve(connection: Connection) -> None:
    """Answer requests until the race hangs up. A function loads a model; None times a round of it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Standard output is for the report alone.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    runner: Runner | None = None
    while True:
        try:
            load = connection.recv()
        except (EOFError, ConnectionError):
            return
        reply: Loaded | float | EngineError
        try:
            if load is not None:
                runner = None  # The last model and its thread pool go before the next is built.
                runner = load()
                reply = _first_call(runner)
                gc.collect()
            else:
                assert runner is not None
                reply = _time_round(runner.call)
        except Exception as error:
            traceback.print_exc()
            reply = EngineError(f"{type(error).__name__}: {error}")
        _wait_until_idle()
        connection.send(reply)


def _first_call(runner: Runner) -> Loaded:
    """Compile time runs to the first result, because some engines put work off until then."""
    output = runner.call()
    seconds = time.perf_counter() - runner.compile_started
    return Loaded(np.array(np.asarray(runner.unwrap(output))), seconds, runner.arena_bytes)


def _time_round(call: Callable[[], Any]) -> float:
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


def _wait_until_idle() -> None:
    """Wait for this process to stop using the CPU: a pool that still spins would slow the next engine."""
    deadline = time.perf_counter() + IDLE_TIMEOUT_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(IDLE_WINDOW_SECONDS)
        if time.process_time() - used < 0.05 * IDLE_WINDOW_SECONDS:
            return
    name = multiprocessing.current_process().name
    print(f"warning: {name} uses the CPU while idle, which slows the other engines", file=sys.stderr)
