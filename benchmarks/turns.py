"""Measures several things in turn, so that a change in the machine's speed reaches all alike."""

import statistics
import time
from collections.abc import Callable

_PAUSE_SECONDS = 0.1  # long enough for the last engine's threads to stop spinning


def take_turns(*measures: Callable[[], float], rounds: int) -> list[float]:
    """The median of each one's figures."""

    def after_pause(measure: Callable[[], float]) -> float:
        time.sleep(_PAUSE_SECONDS)
        return measure()

    return list(map(statistics.median, zip(*([*map(after_pause, measures)] for _ in range(rounds)), strict=True)))
