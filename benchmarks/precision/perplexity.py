"""Measures how much int4 and int8 raise a language model's perplexity, beside Q4_0 as the `gguf` package rounds it.

tcc's modules are compiled and run. The Q4_0 rows are eager PyTorch on the weights that the codes stand for, with
float32 activations. Exit status 1 means that a figure is past its limit.
"""

import argparse
import importlib
import math
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tcc
from benchmarks.precision.logits import Logits

_HERE = Path(__file__).parent
_WINDOW = 512
_TOPICS = ("execmodel", "objects", "try", "import", "with", "types")  # of Python's reference, to measure on
_MODULES = ("pickletools", "heapq", "difflib", "random", "statistics", "argparse", "sched", "timeit", "unittest")
_MOST_CALIBRATED, _MOST_BYTES = 0.6, 1.1  # shares of Q4_0's rise and of its size

_Q4_0, _Q8_0 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q8_0
_PEERS = {"Q4_0, every matrix": _Q4_0, "Q4_0, table and head in Q8_0": _Q8_0}
_OURS = {"int4": ("int4", False), "int4, calibrated": ("int4", True), "int8": ("int8", False)}


class Score(NamedTuple):
    perplexity: float
    divergence: float
    """Kullback and Leibler's, from float32's predictions, for each token."""
    bytes: int


def texts() -> tuple[str, str]:
    """To measure on, and to calibrate on."""
    measured = [(_HERE / "passage.txt").read_text(), *(topics[name][:3000] for name in _TOPICS)]
    docstrings = (importlib.import_module(name).__doc__ or "" for name in _MODULES)
    return "\n\n".join(measured), "\n\n".join([(_HERE / "sentences.txt").read_text(), *docstrings])


def windows(tokenizer: Any, text: str, count: int) -> list[Tensor]:
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    return [part for part in ids.split(_WINDOW, 1) if part.numel() == _WINDOW][:count]


def round_as_gguf(model: nn.Module, original: dict[str, Tensor], table_kind: Any) -> int:
    """Gives the bytes of the tensors. Vectors stay in float32."""
    tables, size = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}, 0  # type: ignore[operator]
    for name, weights in model.named_parameters():
        stored = original[name].numpy()
        if weights.ndim == 2:
            kind = table_kind if weights in tables else _Q4_0
            stored = gguf.quantize(stored, kind)
            weights.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
        size += stored.nbytes
    return size


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--windows", type=int, default=6, help=f"of {_WINDOW} tokens, at most, in each of the two texts"
    )
    parser.add_argument("--only", nargs="+", choices=[*_OURS, *_PEERS], default=[*_OURS, *_PEERS])
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    measured, calibration = (windows(tokenizer, text, options.windows) for text in texts())
    model = Logits(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)).eval()
    expected = [model(ids)[:-1].log_softmax(-1) for ids in measured]

    def score(logits: Callable[[int], Tensor], size: int) -> Score:
        loss = divergence = 0.0
        for number, (ids, wanted) in enumerate(zip(measured, expected, strict=True)):
            got = logits(number)[: len(wanted)].log_softmax(-1)
            loss += float(nn.functional.nll_loss(got, ids[0, 1:]))
            divergence += float(nn.functional.kl_div(got, wanted, reduction="batchmean", log_target=True))
        return Score(math.exp(loss / len(measured)), abs(divergence) / len(measured), size)

    def show(name: str, found: Score) -> None:
        scores[name], rise = found, found.perplexity / plain.perplexity - 1
        print(
            f"| {name} | {found.perplexity:.2f} | {rise:+.1%} | {found.divergence:.3f} | {found.bytes / 1e6:.1f} |",
            flush=True,
        )

    print(f"{len(measured) * _WINDOW} tokens measured, and {len(calibration) * _WINDOW} others to calibrate.\n")
    print("| weights | perplexity | rise | divergence | MB |\n|---|--:|--:|--:|--:|")
    scores: dict[str, Score] = {}
    show("float32", plain := score(expected.__getitem__, sum(x.nbytes for x in model.parameters())))
    for name in filter(options.only.__contains__, _OURS):
        precision, is_calibrated = _OURS[name]
        module = tcc.compile(
            model, measured[0], precision=precision, calibration=calibration if is_calibrated else None
        )
        show(name, score(lambda number: module(measured[number]), module.weights_bytes))  # noqa: B023
    original = {name: weights.clone() for name, weights in model.model.named_parameters()}
    for name in filter(options.only.__contains__, _PEERS):
        size = round_as_gguf(model.model, original, _PEERS[name])
        show(name, score(lambda number: model(measured[number]), size))
    return not _meets_limits(scores, plain.perplexity)


def _meets_limits(scores: dict[str, Score], plain: float) -> bool:
    peer = scores.get(next(iter(_PEERS)))
    shares = {"int4": 1, "int4, calibrated": _MOST_CALIBRATED}
    return peer is None or all(
        scores[name].perplexity - plain <= share * (peer.perplexity - plain)
        and scores[name].bytes <= _MOST_BYTES * peer.bytes
        for name, share in shares.items()
        if name in scores
    )


if __name__ == "__main__":
    sys.exit(main())
