"""Compiles and saves each model, checks it on other inputs where torch cannot be imported, and races it.

Prints a Markdown table. Exit status 1 means that a model was refused or gave other results than its original.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tcc
from benchmarks.ordinary.models import MODELS, Inputs, Ordinary
from benchmarks.turns import take_turns
from tcc.verify.onnx.engines import runtime_session
from tcc.verify.onnx.graphs import describe_input

_BURST_SECONDS = 0.2
_WITHOUT_TORCH = """
import pickle, sys
sys.modules["torch"] = None
import tcc
module = tcc.load(sys.argv[1])
pickle.dump([module.run(*arrays) for arrays in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""


def _arrays(tree: Any) -> list[np.ndarray]:
    if isinstance(tree, dict | list | tuple):
        return [x for part in (tree.values() if isinstance(tree, dict) else tree) for x in _arrays(part)]
    x = np.asarray(tree)
    return [] if tree is None else [np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x]


def _original(case: Ordinary, threads: int) -> tuple[str, Callable[[Inputs], Any]]:
    if isinstance(case.model, Path):
        return "ONNX Runtime", partial(runtime_session(case.model, threads).run, None)
    import torch

    torch.set_num_threads(threads)
    return "eager", torch.no_grad()(
        lambda given: case.model(**given) if isinstance(given, dict) else case.model(*given)
    )


def _error(ours: np.ndarray, theirs: np.ndarray) -> float:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return np.inf
    return np.abs(ours.astype(float) - theirs).max(initial=0) / (np.abs(theirs).max(initial=0) or 1)


def _following(case: Ordinary, results: list[list[np.ndarray]]) -> list[Any]:
    model = onnx.load(case.model)
    name = model.graph.output[-1].name
    maker = next(node for node in model.graph.node if node.output[0] == name)
    maker.output[0] = model.graph.output[-1].name = f"{name} (its own)"
    model.graph.input.append(describe_input(name, results[0][-1]))
    session = runtime_session(model)
    return [
        session.run(None, dict(given) | {name: ours[-1]}) for given, ours in zip(case.inputs[1:], results, strict=True)
    ]


def check(case: Ordinary, saved: Path, original: Callable[[Inputs], Any]) -> tuple[str, bool]:
    """The largest errors of the saved module, and whether they are within their tolerances."""
    command, given = [sys.executable, "-c", _WITHOUT_TORCH, str(saved)], list(map(_arrays, case.inputs[1:]))
    results = pickle.loads(
        subprocess.run(command, input=pickle.dumps(given), stdout=subprocess.PIPE, check=True).stdout
    )
    expected = _following(case, results) if case.follows else list(map(original, case.inputs[1:]))
    errors = [
        [_error(*pair) for pair in zip(case.arrange(ours), case.arrange(_arrays(theirs)), strict=True)]
        for ours, theirs in zip(results, expected, strict=True)
    ]
    inner = np.max([each.pop() for each in errors]) if case.follows else 0
    outer = np.max([error for each in errors for error in each])
    is_right = outer <= case.tolerance and inner <= (case.follows or 0)
    return f"{outer:.0e}" + f" ({inner:.0e} inside)" * bool(case.follows) + " WRONG" * (not is_right), is_right


def _burst(call: Callable[[], Any]) -> float:
    calls = max(1, int(_BURST_SECONDS / timeit.timeit(call, number=1)))
    return statistics.median(timeit.repeat(call, number=1, repeat=calls))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="of the race; 0 only checks")
    parser.add_argument("--folder", type=Path, default=Path("build/ordinary"))
    parser.add_argument("--reuse", action="store_true", help="take the modules that an earlier run saved")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model named {', '.join(sorted(unknown))}")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    print("| model | compile, s | error | against | tcc, ms | theirs, ms | speed-up |\n|---|--:|--:|---|--:|--:|--:|")
    speedups, failed = [], False
    for name in options.models or MODELS:
        (folder := options.folder / name).mkdir(parents=True, exist_ok=True)
        case, saved, seconds = MODELS[name](folder), folder / "module.tcc", ""
        try:
            if not (options.reuse and saved.exists()):
                start = time.perf_counter()
                tcc.compile(case.model, case.inputs[0], dynamic_shapes=case.dynamic_shapes).save(saved)
                seconds = f"{time.perf_counter() - start:.0f}"
        except tcc.TccError as error:
            print(f"| {name} | refused: {' '.join(str(error).split())} | | | | | |", flush=True)
            failed = True
            continue
        rival, original = _original(case, options.threads)
        (errors, is_right), times = check(case, saved, original), "| |"
        failed |= not is_right
        if options.rounds:
            module, timed = tcc.load(saved, threads=options.threads), case.inputs[-1]
            calls = partial(module.run, *_arrays(timed)), partial(original, timed)
            ours, theirs = take_turns(*(partial(_burst, call) for call in calls), rounds=options.rounds)
            speedups.append(theirs / ours)
            times = f"{ours * 1e3:.3g} | {theirs * 1e3:.3g} | {theirs / ours:.2f}×"
        print(f"| {name} | {seconds} | {errors} | {rival} | {times} |", flush=True)
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"\nOn {options.threads} threads: {mean:.2f}× in geometric mean, and {min(speedups):.2f}× at the least")
    return failed


if __name__ == "__main__":
    sys.exit(main())
