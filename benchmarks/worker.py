"""A process that holds one engine, times it on request, and answers only once its threads are asleep."""

import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.cases import Runner
from benchmarks.timing import first_output, time_round, wait_until_idle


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

    def begin_load(self, load: Callable[[], Runner | None]) -> None:
        if not self._process.is_alive():
            self._start()
        self._connection.send(load)

    def finish_load(self) -> Loaded:
        return self._receive()

    def run(self, job: Callable[[], None]) -> None:
        """Run a function that loads nothing, and wait for it."""
        self.begin_load(job)
        self._receive()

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
        reply: Loaded | float | EngineError | None
        try:
            if load is not None:
                runner = None  # The last model and its thread pool go before the next is built.
                runner = load()
                reply = runner and _first_call(runner)
                gc.collect()
            else:
                assert runner is not None
                reply = time_round(runner.call)
        except Exception as error:
            traceback.print_exc()
            reply = EngineError(f"{type(error).__name__}: {error}")
        wait_until_idle()
        connection.send(reply)


def _first_call(runner: Runner) -> Loaded:
    """Compile time runs to the first result, because some engines put work off until then."""
    return Loaded(first_output(runner), time.perf_counter() - runner.compile_started, runner.arena_bytes)
