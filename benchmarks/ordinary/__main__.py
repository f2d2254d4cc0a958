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

import tcc
from benchmarks.ordinary.models import MODELS, Inputs, Ordinary
from benchmarks.turns import take_turns
from tcc.verify.onnx.engines import runtime_session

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
    return [] if tree is None else [np.asarray(tree)]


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


def check(case: Ordinary, saved: Path, original: Callable[[Inputs], Any]) -> float:
    """The largest error of the saved module."""
    command, given = [sys.executable, "-c", _WITHOUT_TORCH, str(saved)], list(map(_arrays, case.inputs[1:]))
    results = pickle.loads(
        subprocess.run(command, input=pickle.dumps(given), stdout=subprocess.PIPE, check=True).stdout
    )
    pairs = zip(_arrays(results), _arrays(list(map(original, case.inputs[1:]))), strict=True)
    return float(np.max([_error(*pair) for pair in pairs]))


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
        difference, times = check(case, saved, original), "| |"
        failed |= (is_wrong := not difference <= case.tolerance)
        if options.rounds:
            module, timed = tcc.load(saved, threads=options.threads), case.inputs[-1]
            calls = partial(module.run, *_arrays(timed)), partial(original, timed)
            ours, theirs = take_turns(*(partial(_burst, call) for call in calls), rounds=options.rounds)
            speedups.append(theirs / ours)
            times = f"{ours * 1e3:.3g} | {theirs * 1e3:.3g} | {theirs / ours:.2f}×"
        print(f"| {name} | {seconds} | {difference:.0e}{' WRONG' * is_wrong} | {rival} | {times} |", flush=True)
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"\nOn {options.threads} threads: {mean:.2f}× in geometric mean, and {min(speedups):.2f}× at the least")
    return failed


if __name__ == "__main__":
    sys.exit(main())
