"""Races tcc against eager PyTorch and torch.compile on a GPU at batch 1, and prints the results as Markdown.

TF32 is off for every engine, since tcc does not use it. Exit status 1 means that a result was wrong, or that an
engine failed. With --target cuda-sim the same steps run on the CPU, as a rehearsal whose times mean nothing.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import tcc
from benchmarks.models import MODELS, Example, relative_error

RIVALS = ("eager", "compile", "reduce-overhead")
ENGINES = ("tcc", *RIVALS)
_ROUNDS = 15
_WARMUP = 3  # reduce-overhead records its graph on the second call
_FLOAT32_ERROR = 1e-4
_SLACK = 3  # how much further from float32 than eager's own a 16-bit result may be


def example(built: Example, dtype: torch.dtype, device: str = "cpu") -> Example:
    model, inputs = built
    moved = tuple(x.to(device, dtype if x.is_floating_point() else x.dtype) for x in inputs)
    return copy.deepcopy(model).to(device, dtype), moved


def _load(engine: str, target: str, model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> Callable[[], Any]:
    if engine == "tcc":
        return partial(tcc.compile(model, inputs, target=target), *inputs)
    if engine == "eager":
        return partial(model, *inputs)
    return partial(torch.compile(model, mode=None if engine == "compile" else engine), *inputs)


def _seconds(call: Callable[[], Any], count: int) -> float:
    """For one call, with the device's work included."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def _heat(built: Example, dtype: torch.dtype, options: argparse.Namespace) -> tuple[dict[str, float], list[str]]:
    """Each engine's median time, and what went wrong. The engines take turns, so that drift affects all alike."""
    device = "cuda" if options.target == "cuda" else "cpu"
    exact_model, exact_inputs = example(built, torch.float32, device)
    expected, (model, inputs) = exact_model(*exact_inputs), example(built, dtype, device)
    allowed = max(_FLOAT32_ERROR, _SLACK * relative_error(model(*inputs), expected))
    torch.compiler.reset()
    calls, faults = {}, []
    for engine in options.engines:
        try:
            call = _load(engine, options.target, model, inputs)
            error = [relative_error(call(), expected) for _ in range(_WARMUP)][-1]
        except Exception as failure:
            faults.append(f"{engine} failed: {type(failure).__name__}: {failure}")
            continue
        if error <= allowed:
            calls[engine] = call
        else:
            faults.append(f"{engine} is wrong: its relative error is {error:.2e}, and {allowed:.2e} is allowed")
    counts = {engine: max(1, int(options.seconds / _ROUNDS / _seconds(call, 1))) for engine, call in calls.items()}
    rounds = [{engine: _seconds(call, counts[engine]) for engine, call in calls.items()} for _ in range(_ROUNDS)]
    return {engine: statistics.median(each[engine] for each in rounds) for engine in calls}, faults


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--target", choices=["cuda", "cuda-sim"], default="cuda")
    parser.add_argument("--seconds", type=float, default=0.5, help="to time each engine for")
    options = parser.parse_args(arguments)
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    if options.target == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --target cuda-sim rehearses without one")
    torch.backends.cuda.matmul.allow_tf32 = False

    machine = torch.cuda.get_device_name() if options.target == "cuda" else "A rehearsal on the simulator"
    print(f"{machine}, torch {torch.__version__}, median milliseconds\n")
    print(f"| model | dtype | {' | '.join(options.engines)} |\n|---|---|{'--:|' * len(options.engines)}")
    results: dict[str, list[dict[str, float]]] = {dtype: [] for dtype in options.dtypes}
    faults = []
    for name in options.models:
        try:
            built = MODELS[name]()
        except ModuleNotFoundError as error:
            faults.append(f"{name} needs the package {error.name}")
            continue
        for dtype in options.dtypes:
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
                times, found = _heat(built, getattr(torch, dtype), options)
            results[dtype].append(times)
            faults += [f"{name}, {dtype}: {fault}" for fault in found]
            cells = [f"{times[engine] * 1e3:.3f}" if engine in times else "failed" for engine in options.engines]
            print(f"| {name} | {dtype} | {' | '.join(cells)} |", flush=True)
    print()
    for dtype, heats in results.items():
        for rival in RIVALS:
            if ratios := [times[rival] / times["tcc"] for times in heats if {rival, "tcc"} <= times.keys()]:
                mean = statistics.geometric_mean(ratios)
                print(f"- {dtype}: tcc is {mean:.2f}× as fast as {rival}, in geometric mean over {len(ratios)}")
    for fault in faults:
        print(f"- {fault}")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
