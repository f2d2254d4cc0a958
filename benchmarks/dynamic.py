"""Times dynamic builds against static ones, and generation against transformers.

python -m benchmarks.dynamic [minilm] [resnet] [generate]

It downloads three models. Builds are cached, so a second run is mostly timing.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tcc
from benchmarks.turns import token_seconds
from examples import classify, embed

Row = tuple[str, str, float, float]
"""What was timed, what it is compared with, and the seconds of each."""

_DECODER = "distilbert/distilgpt2"
_SECONDS = 1.5
_TOKENS = 64
_BURST = 3  # calls in a row, of which the first pays for the other side's threads and cache


def race(*calls: Callable[[], object], burst: int = _BURST) -> list[float]:
    """The median time of each. They take turns, so that a change in the machine's speed reaches all alike."""
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + _SECONDS
    while len(times[0]) < 3 or time.perf_counter() < end:
        for call, samples in zip(calls, times, strict=True):
            for _ in range(burst):
                start = time.perf_counter()
                call()
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times]


def _against_static(name: str, model: nn.Module, dynamic: tcc.Module, examples: Sequence[Any]) -> Iterator[Row]:
    for inputs in examples:
        static = tcc.compile(model, inputs)
        torch.testing.assert_close(dynamic(*inputs), static(*inputs), rtol=1e-3, atol=1e-3)
        ours, theirs = race(partial(dynamic, *inputs), partial(static, *inputs))
        yield f"{name}, dynamic, at {'×'.join(map(str, inputs[0].shape))}", "static build", ours, theirs


def minilm() -> Iterator[Row]:
    model = embed.Embedder(embed.AutoModel.from_pretrained(embed.NAME)).eval()
    sizes = [(1, 16), (4, 64), (8, 128)]
    examples = [(torch.randint(1000, size), torch.ones(size, dtype=torch.int64)) for size in sizes]
    return _against_static("MiniLM", model, embed.compile_embedder(model), examples)


def resnet() -> Iterator[Row]:
    model = classify.timm.create_model(classify.NAME, pretrained=True).eval()
    examples = [(torch.randn(size),) for size in [(1, 3, 224, 224), (4, 3, 128, 128), (1, 3, 320, 480)]]
    return _against_static("ResNet-18", model, classify.compile_classifier(model), examples)


def generation() -> Iterator[Row]:
    model = AutoModelForCausalLM.from_pretrained(_DECODER)
    prompt = AutoTokenizer.from_pretrained(_DECODER)("A compiler is", return_tensors="pt")
    generator = tcc.compile_generator(model)
    options = {"max_new_tokens": _TOKENS, "do_sample": False, "eos_token_id": None}

    def ours() -> Tensor:
        generator.reset()
        return generator.generate(**prompt, **options)

    theirs = partial(model.generate, **prompt, **options)
    assert ours().equal(theirs()), "the tokens differ"
    first, second = race(ours, theirs, burst=1)
    yield f"distilgpt2, each of {_TOKENS} tokens", "transformers", first / _TOKENS, second / _TOKENS
    yield "distilgpt2, a token after 900", "a token after 4", token_seconds(generator, 900), token_seconds(generator, 4)


PARTS = {"minilm": minilm, "resnet": resnet, "generate": generation}


def main(names: Sequence[str]) -> None:
    if not set(names) <= set(PARTS):
        sys.exit(__doc__)
    torch.manual_seed(0)
    os.environ.setdefault("TCC_NUM_THREADS", str(torch.get_num_threads()))
    print("| tcc | against | tcc, ms | other, ms | time ratio |\n|---|---|--:|--:|--:|")
    for name in names or PARTS:
        for subject, rival, ours, theirs in PARTS[name]():
            print(f"| {subject} | {rival} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
