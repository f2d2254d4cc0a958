"""Times DynamicQuantizeLinear on the shapes of its workload, beside ONNX Runtime, and prints a Markdown table.

Exit status 1 means that tcc's result was not exactly that of ONNX's reference evaluator.
"""

import argparse
import json
import math
import statistics
import sys
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import tcc
from benchmarks.turns import take_turns
from tcc.verify.onnx.engines import runtime_session

WORKLOAD = Path(__file__).parent / "workloads" / "dynamic_quantize.jsonl"
_BURST_SECONDS = 0.05


def make_model(shape: Sequence[int]) -> onnx.ModelProto:
    ports = f"(float{list(shape)} x) => (uint8{list(shape)} y, float scale, uint8 zero)"
    body = "y, scale, zero = DynamicQuantizeLinear(x)"
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 11]> quantize {ports} {{ {body} }}')


def make_input(shape: Sequence[int]) -> np.ndarray:
    at = np.arange(math.prod(shape))
    return (3 * (np.sin(at * 0.013) + np.cos(at * 0.017))).astype(np.float32).reshape(shape)


def _burst(call: Callable[[], Any]) -> float:
    calls = max(3, int(_BURST_SECONDS / min(timeit.repeat(call, number=1, repeat=3))))
    return statistics.median(timeit.repeat(call, number=1, repeat=calls))


def race(shape: Sequence[int], threads: int, rounds: int) -> tuple[bool, float, float]:
    """Whether tcc is exact, and the median seconds of tcc and of ONNX Runtime. The two take turns."""
    model, x = make_model(shape), make_input(shape)
    module, session = tcc.compile(model, threads=threads), runtime_session(model, threads)
    expected: Any = ReferenceEvaluator(model).run(None, {"x": x})
    exact = all(np.array_equal(*pair) for pair in zip(module(x), expected, strict=True))
    calls = partial(module, x), partial(session.run, None, {"x": x})
    ours, theirs = take_turns(*(partial(_burst, call) for call in calls), rounds=rounds)
    return exact, ours, theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print("| shape | exact | tcc, ms | tcc, GB/s | ONNX Runtime, ms | speed-up |\n|---|---|--:|--:|--:|--:|")
    speedups, all_exact = [], True
    for line in WORKLOAD.read_text().splitlines():
        shape = json.loads(line)["shape"]
        exact, ours, theirs = race(shape, options.threads, options.rounds)
        speedups.append(theirs / ours)
        all_exact &= exact
        times = f"{ours * 1e3:.3f} | {(5 * math.prod(shape) + 5) / ours / 1e9:.1f} | {theirs * 1e3:.3f}"
        print(f"| {shape} | {'yes' if exact else 'NO'} | {times} | {theirs / ours:.2f}× |")
    print(f"\nGeometric mean on {options.threads} threads: {statistics.geometric_mean(speedups):.2f}×")
    return not all_exact


if __name__ == "__main__":
    sys.exit(main())
