"""The results of a race, the verdict on tcc's accuracy, and their forms as Markdown and JSON."""

import os
import platform
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.engines import ENGINES, PEERS

MATCH_TOLERANCE = 1e-4
MATCH_ONNXRUNTIME_FACTOR = 10
LIBRARIES = ("tcc", "torch", "torchvision", "timm", "transformers", "onnxruntime", "openvino", "numpy")
VECTOR_EXTENSIONS = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}


@dataclass
class Result:
    """One engine on one model. If it failed, `failure` says why and it has no latency."""

    compile_seconds: float | None = None
    relative_error: float | None = None
    arena_bytes: int | None = None
    round_ms: list[float] = field(default_factory=list)
    failure: str | None = None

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


def matches(heat: Heat, engine: str = "tcc") -> bool | None:
    """Say whether tcc agrees with eager, or None if it did not take part.

    ONNX Runtime's error shows how much a model amplifies rounding, so a large one widens the tolerance.
    """
    if engine not in heat:
        return None
    error = heat[engine].relative_error
    if error is None or heat[engine].failure:
        return False
    peer_error = heat.get("onnxruntime", Result()).relative_error or 0.0
    return error <= MATCH_TOLERANCE or error <= MATCH_ONNXRUNTIME_FACTOR * peer_error


def speedup(heat: Heat, rivals: Sequence[str]) -> float | None:
    """Return how many times faster tcc is than the fastest of `rivals`."""
    ours = heat.get("tcc", Result()).latency_ms
    theirs = [latency for rival in rivals if (latency := heat.get(rival, Result()).latency_ms)]
    return min(theirs) / ours if ours and theirs else None


def _geometric_mean(heats: dict[str, Heat], column: Column) -> float | None:
    """A column with a gap has no mean: leaving a model out would flatter or wrong the engine."""
    values = [value for heat in heats.values() if (value := column(heat))]
    return statistics.geometric_mean(values) if values and len(values) == len(heats) else None


def _speedup_columns() -> dict[str, Column]:
    return {"eager": lambda heat: speedup(heat, ["eager"]), "best peer": lambda heat: speedup(heat, PEERS)}


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = fields.get("flags", fields.get("Features", "")).split()
    widest = [title for flag, title in VECTOR_EXTENSIONS.items() if flag in flags][:1]
    name = fields.get("model name", platform.machine())
    return ", ".join([name, *widest, f"{os.cpu_count()} logical CPUs", platform.system()])


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for library in LIBRARIES:
        try:
            found[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            continue
    return found


def to_json(heats: dict[str, Heat], settings: Settings) -> dict[str, Any]:
    speedups = _speedup_columns()
    return {
        "settings": asdict(settings),
        "hardware": hardware(),
        "versions": versions(),
        "models": {
            model: {
                "engines": {name: {"latency_ms": result.latency_ms, **asdict(result)} for name, result in heat.items()},
                "matches": matches(heat),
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
        f"Milliseconds a call, float32 (batch: {settings.batch}, threads: {settings.threads}, "
        f"rounds: {settings.rounds}{', held to AVX2' * settings.avx2}):",
        _latency_table(heats, settings.engines),
    ]
    if compilers := [name for name in settings.engines if name != "eager"]:
        paragraphs += [
            "Relative error against eager:",
            _error_table(heats, compilers),
            f"Seconds to compile and give a first result, ONNX export excluded ({caches}):",
            _compile_table(heats, compilers),
        ]
    libraries = ", ".join(f"{library} {number}" for library, number in versions().items())
    return "\n\n".join(filter(None, [*paragraphs, "\n".join(failures), f"{hardware()}.\n{libraries}."]))


def _latency_table(heats: dict[str, Heat], engines: Sequence[str]) -> str:
    def cells(column: Column, spec: str) -> list[str]:
        return [_cell(value, spec) for value in (*map(column, heats.values()), _geometric_mean(heats, column))]

    columns = {"model": [*heats, "geometric mean"]}
    for name in engines:
        columns[ENGINES[name].title] = cells(_field(name, "latency_ms"), "{:.4g}")
    if "tcc" in engines:
        columns |= {f"tcc vs {rival}": cells(column, "{:.2f}×") for rival, column in _speedup_columns().items()}
    return table(columns)


def _error_table(heats: dict[str, Heat], engines: Sequence[str]) -> str:
    columns = _field_columns(heats, engines, "relative_error", "{:.1e}")
    if "tcc" in engines:
        columns["tcc matches"] = ["yes" if matches(heat) else "NO" for heat in heats.values()]
    return table(columns)


def _compile_table(heats: dict[str, Heat], engines: Sequence[str]) -> str:
    columns = _field_columns(heats, engines, "compile_seconds", "{:.1f}")
    if "tcc" in engines:
        sizes = [heat["tcc"].arena_bytes for heat in heats.values()]
        columns["tcc's arena, MB"] = [_cell(size and size / 1e6, "{:.2f}") for size in sizes]
    return table(columns)


def _field(engine: str, attribute: str) -> Column:
    return lambda heat: getattr(heat[engine], attribute)


def _field_columns(heats: dict[str, Heat], engines: Sequence[str], attribute: str, spec: str) -> dict[str, list[str]]:
    columns = {"model": list(heats)}
    for name in engines:
        columns[ENGINES[name].title] = [_cell(getattr(heat[name], attribute), spec) for heat in heats.values()]
    return columns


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
