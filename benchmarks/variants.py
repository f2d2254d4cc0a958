"""Finds which of a peer's variants is the fastest that answers properly, and remembers it."""

import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks.cases import Case, cached, read_sample, relative_distance
from benchmarks.engines import ENGINES
from benchmarks.timing import first_output, time_round, wait_until_idle

#: A variant answers properly with an error this small, or within a factor of the least that the peer reaches.
#: Random weights magnify rounding in the deep convolutional models, so no limit alone would do.
ERROR_LIMITS = {"float32": 1e-4, "bf16": 0.05, "int8": 0.2}
ERROR_FACTOR = 3
ROUNDS = 3


@dataclass
class Trial:
    """One variant on one case. If it failed, `failure` says why."""

    latency_ms: float | None = None
    relative_error: float | None = None
    failure: str | None = None


def fastest(trials: dict[str, Trial], precision: str) -> str:
    errors = {name: trial.relative_error for name, trial in trials.items() if trial.relative_error is not None}
    errors = {name: error for name, error in errors.items() if error < 1}  # all zeros would have an error of 1
    if not errors:
        reasons = (f"{name}: {each.failure or f'error {each.relative_error:.2g}'}" for name, each in trials.items())
        raise ValueError(f"no variant answers properly ({'; '.join(reasons)})")
    limit = max(ERROR_LIMITS[precision], ERROR_FACTOR * min(errors.values()))
    return min((name for name in errors if errors[name] <= limit), key=lambda name: trials[name].latency_ms or 0)


def trials_path(peer: str, case: Case) -> Path:
    return replace(case, cold=None).path(ENGINES[peer].packages[0], f"{case.setting}.json")


def read_trials(peer: str, case: Case) -> dict[str, Trial]:
    return {name: Trial(**fields) for name, fields in json.loads(trials_path(peer, case).read_text()).items()}


def run_trials(peer: str, case: Case) -> None:
    """Build each variant and time them in turn, unless that has been done. Nothing else may use the CPU meanwhile."""

    def write(path: Path) -> None:
        trials = _measure(peer, replace(case, cold=None))
        fastest(trials, case.precision)  # a failure of all is not worth remembering
        path.write_text(json.dumps({name: asdict(trial) for name, trial in trials.items()}, indent=2) + "\n")

    cached(trials_path(peer, case), write)


def _measure(peer: str, case: Case) -> dict[str, Trial]:
    engine, expected = ENGINES[peer], read_sample(case).output
    assert engine.variants is not None
    trials, calls = {}, {}
    for name in engine.variants(case):
        try:
            runner = engine.load(case, name)
            trials[name] = Trial(relative_error=relative_distance(first_output(runner), expected))
            calls[name] = runner.call
        except Exception as error:
            trials[name] = Trial(failure=f"{type(error).__name__}: {error}".splitlines()[0])
    for name, seconds in _take_turns(calls).items():
        trials[name].latency_ms = 1e3 * seconds
    return trials


def _take_turns(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS if len(calls) > 1 else 1):
        for name, call in calls.items():
            wait_until_idle()
            rounds[name].append(time_round(call))
    return {name: statistics.median(seconds) for name, seconds in rounds.items()}
