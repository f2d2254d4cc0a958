"""Times each engine at the same three jobs. Every figure is tokens a second."""

import json
import statistics
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tcc

PROMPT, NEW, CONTEXT = 256, 64, 2000


class Rates(NamedTuple):
    prompt: float
    decode: float


class _Clock:
    """A streamer that notes when the prompt and each token came."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Tcc:
    def __init__(self, path: Path, threads: int) -> None:
        self.generator = tcc.load(path, threads=threads)
        self.ids = np.random.default_rng(0).integers(self.generator.vocabulary, size=(1, CONTEXT))
        self._generate(PROMPT, 2)

    def from_empty(self) -> Rates:
        self.generator.reset()
        start = time.perf_counter()
        self._generate(PROMPT, 1)
        seconds = time.perf_counter() - start
        self.generator.reset()
        return Rates(PROMPT / seconds, self._decode(1))

    def after_context(self, rounds: int) -> float:
        """Only the first round reads the context, which the others find in the cache."""
        return statistics.median(self._decode(CONTEXT) for _ in range(rounds))

    def _decode(self, context: int) -> float:
        _, first, *others = self._generate(context, NEW + 1)
        assert len(others) == NEW
        return NEW / (others[-1] - first)

    def _generate(self, prompt: int, count: int) -> list[float]:
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": [], "streamer": (clock := _Clock())}
        self.generator.generate(self.ids[:, :prompt], attention_mask=np.ones((1, prompt), np.int64), **options)
        return clock.times


class LlamaCpp:
    """Gives a figure without flash attention, and one with it."""

    def __init__(self, binaries: Path, path: Path, threads: int) -> None:
        self.command = [binaries / "llama-bench", "-m", path, "-t", threads, "-n", NEW, "-fa", "0,1", "-o", "json"]

    def from_empty(self) -> list[Rates]:
        tests = self._bench("-p", PROMPT, "-r", 1)
        prompts, decodes = ([test["avg_ts"] for test in tests if test[size]] for size in ("n_prompt", "n_gen"))
        return list(map(Rates, prompts, decodes))

    def after_context(self, rounds: int) -> list[float]:
        return [statistics.median(test["samples_ts"]) for test in self._bench("-p", 0, "-d", CONTEXT, "-r", rounds)]

    def _bench(self, *options: Any) -> Any:
        return json.loads(
            subprocess.run([*map(str, [*self.command, *options])], check=True, capture_output=True).stdout
        )


def seconds_to_first_output(command: Sequence[Any]) -> float:
    start = time.perf_counter()
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **pipes) as process:
        assert process.stdout
        first, seconds = process.stdout.read(1), time.perf_counter() - start
        process.communicate()
    if process.returncode or not first:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return seconds
