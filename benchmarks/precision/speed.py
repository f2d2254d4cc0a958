"""Times int8 beside ONNX Runtime's, and distilgpt2's decoding in each precision. Prints a Markdown table.

The engines of a row take turns, so that they share whatever else the machine is doing.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from transformers import AutoModelForCausalLM

import tcc
from benchmarks.models import MODELS
from benchmarks.precision.rival import dead_leaves, quantized
from benchmarks.turns import take_turns, token_seconds
from tcc.verify.onnx.engines import runtime_session

_CALLS = 5
_PROMPT = 8

Row = tuple[str, str, float, float]  # what, beside what, its seconds, the other's


def _time(call: Callable[[], Any]) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=_CALLS))


def against_onnxruntime(name: str, threads: int, rounds: int) -> Iterator[Row]:
    model, (x,) = MODELS[name]()
    calibration = dead_leaves(2, seed=0) if x.is_floating_point() else None
    session = runtime_session(quantized(name, model, x, calibration), threads)
    module = tcc.compile(model, x, precision="int8", calibration=calibration, threads=threads)
    calls = partial(module, x), partial(session.run, None, {"x": x.numpy()})
    ours, theirs = take_turns(*(partial(_time, call) for call in calls), rounds=rounds)
    yield f"`{name}`, {'static' if calibration else 'dynamic'} int8", "ONNX Runtime's int8", ours, theirs


def decoding(threads: int, rounds: int) -> Iterator[Row]:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    generators = [tcc.compile_generator(model, precision=each, threads=threads) for each in (None, "bf16", "int8")]
    plain, half, byte = take_turns(*(partial(token_seconds, each, _PROMPT) for each in generators), rounds=rounds)
    yield "`distilgpt2`, one token in bf16", "tcc's float32", half, plain
    yield "`distilgpt2`, one token in int8", "tcc's float32", byte, plain


CASES = {name: partial(against_onnxruntime, name) for name in ("bert_base", "resnet50")} | {"distilgpt2": decoding}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print("| case | ms | beside | ms | speed-up |\n|---|--:|---|--:|--:|")
    for name in options.only:
        for what, other, ours, theirs in CASES[name](options.threads, options.rounds):
            print(f"| {what} | {ours * 1e3:.2f} | {other} | {theirs * 1e3:.2f} | {theirs / ours:.2f}× |")


if __name__ == "__main__":
    main()
