"""A run of the operator benchmark as Markdown, alone or beside an earlier run."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import Any

from benchmarks.operators.timing import Measurement

Run = dict[str, Any]  # as it is saved in JSON

_SHORTEST_MS = 0.1
_SLOW = 0.7


def _measurements(run: Run) -> list[Measurement]:
    return [Measurement(**each) for each in run["measurements"]]


def _counted(measurements: Iterable[Measurement]) -> list[Measurement]:
    return [each for each in measurements if not each.is_view and each.eager_ms >= _SHORTEST_MS]


def _table(labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(labels) + ["--:"] * len(figures)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in ([*labels, *figures], rule, *rows))


def summary(run: Run) -> str:
    counted, rows = _counted(_measurements(run)), []
    for workload in dict.fromkeys(each.workload for each in counted):
        speedups = [each.speedup for each in counted if each.workload == workload]
        figures = (f"{x:.2f}×" for x in (geometric_mean(speedups), min(speedups), max(speedups)))
        rows.append([workload, str(len(speedups)), *figures, str(sum(x < _SLOW for x in speedups))])
    slow = [f"- {each.name}: {each.speedup:.2f}×" for each in counted if each.speedup < _SLOW]
    parts = [
        f"{run['hardware']}; threads: {run['threads']}; torch {run['torch']}.",
        f"Speed-up over eager, for the passes that compute something and take eager {_SHORTEST_MS} ms or more:",
        _table(["workload"], ["passes", "geometric mean", "least", "most", f"under {_SLOW}×"], rows),
        "\n".join([f"Under {_SLOW}×:", *slow]) if slow else f"None is under {_SLOW}×.",
    ]
    if q := run["quantize"]:
        parts.append(
            f"Quantising {q['odd_length']:,} elements takes {q['odd_ms']:.3f} ms: {q['odd_ms'] / q['even_ms']:.3f}× "
            f"the time for one more element, and {q['odd_ms'] / q['read_ms']:.2f}× the time to read them once."
        )
    return "\n\n".join(parts)


def _cells(each: Measurement | None) -> list[str]:
    if each is None:
        return [""] * 5
    bandwidth = (
        "view" if each.is_view else " / ".join(f"{each.traffic / ms / 1e6:.1f}" for ms in (each.tcc_ms, each.eager_ms))
    )
    memory = f"{each.tcc_bytes / 1e6:.2f} / {each.eager_bytes / 1e6:.2f}"
    return [f"{each.tcc_ms:.3f}", f"{each.eager_ms:.3f}", f"{each.speedup:.2f}×", bandwidth, memory]


def markdown(run: Run) -> str:
    every, parts = _measurements(run), ["# Operator benchmark", summary(run)]
    figures = ["tcc, ms", "eager, ms", "speed-up", "GB/s, tcc / eager", "peak MB, tcc / eager"]
    for workload in dict.fromkeys(each.workload for each in every):
        own = [each for each in every if each.workload == workload]
        backward = {(each.operator, each.detail): each for each in own if each.direction == "backward"}
        rows = [
            [x.operator, x.detail, *_cells(x), *(_cells(backward.get((x.operator, x.detail))) if backward else ())]
            for x in own
            if x.direction == "forward"
        ]
        headings = figures + [f"backward: {name}" for name in figures if backward]
        parts += [f"## {workload}", _table(["operator", "inputs"], headings, rows)]
    return "\n\n".join(parts) + "\n"


def comparison(old: Run, new: Run) -> str:
    """Eager's change is shown too: where it moved as much as tcc did, the machine is the cause."""
    before = {each.name: each for each in _counted(_measurements(old))}
    pairs = [(before[each.name], each) for each in _measurements(new) if each.name in before]
    if not pairs:
        return "The runs have no timed pass in common."
    gains = [(a.tcc_ms / b.tcc_ms, a.eager_ms / b.eager_ms, a, b) for a, b in pairs]
    rows = [
        [a.name, f"{a.tcc_ms:.3f}", f"{b.tcc_ms:.3f}", f"{ours:.2f}×", f"{theirs:.2f}×"]
        for ours, theirs, a, b in sorted(gains, key=lambda gain: gain[0])
    ]
    ours, theirs = (geometric_mean(gain[n] for gain in gains) for n in range(2))
    table = _table(["pass"], ["old, ms", "new, ms", "tcc's speed-up", "eager's speed-up"], rows)
    return f"{table}\n\nGeometric mean over {len(pairs)} passes: tcc {ours:.2f}×, eager {theirs:.2f}×."
