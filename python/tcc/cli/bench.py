"""`tcc bench`: times a module, alone, kernel by kernel or beside its model."""

import statistics
import timeit
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tcc.cli.arrays import made_up_inputs
from tcc.cli.opening import open_or_compile
from tcc.cli.options import (
    Arch,
    Calibration,
    Cpu,
    Keep,
    ModelOrModule,
    Precision,
    Shapes,
    Target,
    Threads,
    Winograd,
    parse_shapes,
)
from tcc.cli.precision import lowering_options
from tcc.cli.reports import show_profile
from tcc.cli.terminal import say

_TIMING_ROUNDS = 20
_MOST_PROFILED = 1000


def bench(
    model: ModelOrModule,
    target: Target = None,
    cpu: Cpu = None,
    arch: Arch = None,
    input_shapes: Shapes = None,
    threads: Threads = None,
    precision: Precision = None,
    calibration: Calibration = None,
    keep: Keep = None,
    winograd: Winograd = True,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel, beside this machine's limits.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="Roughly how long to time each engine for.")] = 2.0,
) -> None:
    """Time a saved module or a model file.

    A model file is timed beside eager PyTorch or ONNX Runtime.
    """
    shapes = parse_shapes(input_shapes)
    options = {"target": target, "cpu": cpu, "arch": arch, "winograd": winograd}
    module, file = open_or_compile(model, shapes, threads, **options, **lowering_options(precision, calibration, keep))
    # Timing runs with no progress display, whose thread would compete with the model.
    if file is None or profile:
        arrays = made_up_inputs(module, shapes)
        median = _time("tcc", lambda: module.run(*arrays), seconds)
        if profile:
            show_profile(module, module.profile(*arrays, calls=min(max(int(seconds / median), 3), _MOST_PROFILED)))
        return
    with file.race(module) as (ours, rival, theirs):
        compiled, other = _time("tcc".ljust(len(rival)), ours, seconds), _time(rival, theirs, seconds)
    say(f"tcc runs at {other / compiled:.2f}× the speed of {rival}")


def _time(engine: str, call: Callable[[], Any], seconds: float) -> float:
    """Print and return the median time of a call. TorchScript optimises itself during its first calls."""
    timer = timeit.Timer(call)
    once = min(timer.repeat(3, 1))
    calls = max(1, int(seconds / _TIMING_ROUNDS / once))
    rounds = max(3, min(_TIMING_ROUNDS, int(seconds / once)))
    times = [total / calls for total in timer.repeat(rounds, calls)]
    median = statistics.median(times)
    say(f"{engine} {median * 1e3:10.4f} ms median, {min(times) * 1e3:.4f} ms best, over {rounds * calls} calls")
    return median
