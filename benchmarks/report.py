"""The results of a race, the verdict on tcc's accuracy, and their forms as Markdown and JSON."""

import platform
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import metadata
from typing import Any

from benchmarks.cases import hardware
from benchmarks.engines import ENGINES, PEERS
from benchmarks.variants import Trial

MATCH_TOLERANCES = {"float32": 1e-4, "bf16": 0.01, "int8": 0.05}
MATCH_ONNXRUNTIME_FACTOR = 10  # in float32
MATCH_PEER_FACTOR = 2  # at lower precision
LIBRARIES = ("tcc", "torch", "torchvision", "timm", "transformers", "onnxruntime", "openvino", "nncf", "numpy")


@dataclass
class Result:
    """One engine on one model. If it failed, `failure` says why and it has no latency."""

    compile_seconds: float | None = None
    relative_error: float | None = None
    arena_bytes: int | None = None
    round_ms: list[float] = field(default_factory=list)
    failure: str | None = None
    left_out: bool = False
    variant: str | None = None
    trials: dict[str, Trial] = field(default_factory=dict)  # from which a peer's variant was chosen

    @property
    def latency_ms(self) -> float | None:
        return statistics.median(self.round_ms) if self.round_ms and not self.failure else None


#: One model's results, by engine.
Heat = dict[str, Result]
Column = Callable[[Heat], float | None]


@dataclass(frozen=True)
class Settings:
    engines: Sequence[str]
    threads: int
    batch: int
    rounds: int
    cold: bool
    avx2: bool
    precision: str
    cached_only: bool


def matches(heat: Heat, precision: str, engine: str = "tcc") -> bool | None:
    """Say whether tcc agrees with eager, or None if it did not take part.

    A peer's error shows how much a model amplifies rounding, so a large one widens the tolerance. In float32 that
    peer is ONNX Runtime, and at lower precision the fastest.
    """
    if engine not in heat:
        return None
    error = heat[engine].relative_error
    if error is None or heat[engine].failure:
        return False
    if precision == "float32":
        peer, factor = heat.get("onnxruntime", Result()), MATCH_ONNXRUNTIME_FACTOR
    else:
        timed = [heat[name] for name in PEERS if name in heat and heat[name].latency_ms]
        peer, factor = min(timed, key=lambda result: result.latency_ms or 0, default=Result()), MATCH_PEER_FACTOR
    return error <= MATCH_TOLERANCES[precision] or error <= factor * (peer.relative_error or 0.0)


def speedup(heat: Heat, rivals: Sequence[str]) -> float | None:
    """Return how many times faster tcc is than the fastest of `rivals`."""
    ours = heat.get("tcc", Result()).latency_ms
    theirs = [latency for rival in rivals if (latency := heat.get(rival, Result()).latency_ms)]
    return min(theirs) / ours if ours and theirs else None


def _geometric_mean(heats: dict[str, Heat], column: Column) -> float | None:
    """A column with a gap has no mean: leaving a model out would flatter or wrong the engine."""
    values = [value for heat in heats.values() if (value := column(heat))]
    return statistics.geometric_mean(values) if values and len(values) == len(heats) else None


def _speedup_columns(engines: Sequence[str]) -> dict[str, Column]:
    rivals = {"eager": ["eager"], "best peer": PEERS, "its float32": ["tcc-float32"]}
    return {title: partial(speedup, rivals=names) for title, names in rivals.items() if set(names) & set(engines)}


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for library in LIBRARIES:
        try:
            found[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            continue
    return found


def to_json(heats: dict[str, Heat], settings: Settings) -> dict[str, Any]:
    speedups = _speedup_columns(settings.engines)
    return {
        "settings": asdict(settings),
        "hardware": hardware(),
        "versions": versions(),
        "models": {
            model: {
                "engines": {name: {"latency_ms": result.latency_ms, **asdict(result)} for name, result in heat.items()},
                "matches": matches(heat, settings.precision),
                "speedup": {rival: column(heat) for rival, column in speedups.items()},
            }
            for model, heat in heats.items()
        },
        "geometric_mean_speedup": {rival: _geometric_mean(heats, column) for rival, column in speedups.items()},
    }


def to_markdown(heats: dict[str, Heat], settings: Settings) -> str:
    caches = "empty caches" if settings.cold else "caches reused and engines loading at once; --cold measures them"
    failures = [
        f"- {ENGINES[name].title} failed on {model}: {result.failure.splitlines()[0]}"
        for model, heat in heats.items()
        for name, result in heat.items()
        if result.failure
    ]
    paragraphs = [
        f"Milliseconds a call, {settings.precision} (batch: {settings.batch}, threads: {settings.threads}, "
        f"rounds: {settings.rounds}{', held to AVX2' * settings.avx2}):",
        _latency_table(heats, settings.engines),
    ]
    if compilers := [name for name in settings.engines if name != "eager"]:
        paragraphs += [
            "Relative error against eager:",
            _error_table(heats, compilers, settings.precision),
            f"Seconds to compile and give a first result, ONNX export excluded ({caches}):",
            _compile_table(heats, compilers),
        ]
    if peers := [name for name in settings.engines if name in PEERS]:
        paragraphs += ["Each peer's fastest variant that answers properly:", _variant_table(heats, peers)]
    libraries = ", ".join(f"{library} {number}" for library, number in versions().items())
    return "\n\n".join(filter(None, [*paragraphs, "\n".join(failures), f"{hardware()}.\n{libraries}."]))


def _latency_table(heats: dict[str, Heat], engines: Sequence[str]) -> str:
    columns = {"model": [*heats, "geometric mean"]}
    for name in engines:
        columns[ENGINES[name].title] = _cells(heats, _field(name, "latency_ms"), "{:.4g}")
    if "tcc" in engines:
        for rival, column in _speedup_columns(engines).items():
            columns[f"tcc vs {rival}"] = _cells(heats, column, "{:.2f}×")
    return table(columns)


def _variant(result: Result) -> str:
    timed = sum(trial.latency_ms is not None for trial in result.trials.values())
    return f"{result.variant} (of {timed})" if result.variant else "left out" if result.left_out else "-"


def _variant_table(heats: dict[str, Heat], peers: Sequence[str]) -> str:
    won = {ENGINES[name].title: [_variant(heat[name]) for heat in heats.values()] for name in peers}
    return table({"model": list(heats), **won})


def _error_table(heats: dict[str, Heat], engines: Sequence[str], precision: str) -> str:
    columns = {"model": list(heats)}
    for name in engines:
        columns[ENGINES[name].title] = [_cell(heat[name].relative_error, "{:.1e}") for heat in heats.values()]
    if "tcc" in engines:
        columns["tcc matches"] = ["yes" if matches(heat, precision) else "NO" for heat in heats.values()]
    return table(columns)


def _compile_table(heats: dict[str, Heat], engines: Sequence[str]) -> str:
    columns = {"model": [*heats, "geometric mean"]}
    for name in engines:
        columns[ENGINES[name].title] = _cells(heats, _field(name, "compile_seconds"), "{:.2f}")
    if "tcc" in engines:
        columns["tcc's arena, MB"] = _cells(heats, lambda heat: (heat["tcc"].arena_bytes or 0) / 1e6 or None, "{:.2f}")
    return table(columns)


def _cells(heats: dict[str, Heat], column: Column, spec: str) -> list[str]:
    return [_cell(value, spec) for value in (*map(column, heats.values()), _geometric_mean(heats, column))]


def _field(engine: str, attribute: str) -> Column:
    return lambda heat: getattr(heat[engine], attribute)


def _cell(value: float | None, spec: str) -> str:
    return "-" if value is None else spec.format(value)


def table(columns: dict[str, list[str]]) -> str:
    """Lay out a Markdown table that also lines up in a terminal: names to the left, figures to the right."""
    padded = []
    for index, (title, cells) in enumerate(columns.items()):
        width = max(4, len(title), *map(len, cells))
        align, rule = (str.ljust, "-" * width) if index == 0 else (str.rjust, "-" * (width - 1) + ":")
        padded.append([align(text, width) for text in (title, rule, *cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))
