"""Measures several things in turn, so that a change in the machine's speed reaches all alike."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

_PAUSE_SECONDS = 0.1  # long enough for the last engine's threads to stop spinning


def take_turns(*measures: Callable[[], float], rounds: int) -> list[float]:
    """The median of each one's figures."""

    def after_pause(measure: Callable[[], float]) -> float:
        time.sleep(_PAUSE_SECONDS)
        return measure()

    return list(map(statistics.median, zip(*([*map(after_pause, measures)] for _ in range(rounds)), strict=True)))


def token_seconds(generator: Any, prompt: int, tokens: int = 32) -> float:
    """The median time from one of a generator's tokens to the next, after a prompt of this length."""
    times: list[float] = []
    clock = SimpleNamespace(put=lambda ids: times.append(time.perf_counter()), end=lambda: None)
    generator.generate([list(range(1000, 1000 + prompt))], max_new_tokens=tokens, eos_token_id=None, streamer=clock)
    return statistics.median(later - earlier for earlier, later in pairwise(times[1:]))
