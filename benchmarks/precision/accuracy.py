"""Measures lower precisions against eager PyTorch in float32, and prints Markdown tables.

It downloads three models from the Hugging Face hub. Exit status 1 means that a figure is past its limit.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import tcc
from benchmarks.models import MODELS, relative_error
from benchmarks.precision.logits import Logits
from benchmarks.precision.rival import dead_leaves, exact_session, quantized
from examples import embed
from tcc.verify.onnx.engines import runtime_session

_HERE = Path(__file__).parent
_DECODER = "distilbert/distilgpt2"
_BATCH = 20
_IMAGES = 16

Row = tuple[list[str], bool]  # the cells, and whether the figure is within its limit


def race_model(name: str) -> Iterator[Row]:
    model, inputs = MODELS[name]()
    expected, size = model(*inputs), sum(x.nbytes for x in model.parameters())
    half, byte = (tcc.compile(model, inputs, precision=precision, winograd=False) for precision in ("bf16", "int8"))
    error, allowed = relative_error(half(*inputs), expected), 0.05
    cells = [f"`{name}`", f"{error:.4f}"]
    if error > allowed:
        with torch.autocast("cpu", torch.bfloat16):
            allowed = max(allowed, relative_error(model(*inputs), expected))
        cells[1] += f" (autocast {allowed:.4f})"
    cells += [f"{relative_error(byte(*inputs), expected):.4f}", f"{size / 1e6:.1f}"]
    yield [*cells, *(f"{module.weights_bytes / size:.2f}" for module in (half, byte))], error <= allowed


def minilm() -> Iterator[Row]:
    model, tokenizer = embed.Embedder(AutoModel.from_pretrained(embed.NAME)), AutoTokenizer.from_pretrained(embed.NAME)
    sentences = (_HERE / "sentences.txt").read_text().splitlines()
    module, cosines = embed.compile_embedder(model, precision="int8"), []
    for start in range(0, len(sentences), _BATCH):
        batch = tokenizer(sentences[start : start + _BATCH], padding=True, return_tensors="pt")
        inputs = batch.input_ids, batch.attention_mask
        cosines += torch.cosine_similarity(module(*inputs), model(*inputs)).tolist()
    figure = f"least {min(cosines):.4f}, mean {sum(cosines) / len(cosines):.4f}"
    yield ["MiniLM, int8", f"cosine over {len(cosines)} sentences", figure], min(cosines) >= 0.99


def resnet50() -> Iterator[Row]:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    calibration, images = dead_leaves(_IMAGES, seed=0), dead_leaves(_IMAGES, seed=1)
    module = tcc.compile(model, images[0], precision="int8", calibration=calibration)
    rival, expected = quantized("resnet50.a1_in1k", model, images[0], calibration), torch.cat(list(map(model, images)))
    ours = relative_error(torch.cat([module(x) for x in images]), expected)
    default, exact = (
        relative_error([session.run(None, {"x": x.numpy()})[0][0] for x in images], expected)
        for session in (runtime_session(rival), exact_session(rival))
    )
    measure = f"relative error of the logits over {_IMAGES} images"
    figure = f"{ours:.4f}; ONNX Runtime's is {default:.4f}, or {exact:.4f} without saturation"
    yield ["ResNet-50, static int8", measure, figure], ours <= min(default, exact)


def distilgpt2() -> Iterator[Row]:
    model = Logits(AutoModelForCausalLM.from_pretrained(_DECODER))
    text = (_HERE / "passage.txt").read_text()
    ids = AutoTokenizer.from_pretrained(_DECODER)(text, return_tensors="pt").input_ids

    def perplexity(logits: Tensor) -> float:
        return math.exp(nn.functional.cross_entropy(logits[:-1], ids[0, 1:]))

    plain = perplexity(model(ids))
    for precision in ("bf16", "int8"):
        lowered = perplexity(tcc.compile(model, ids, precision=precision)(ids))
        figure = f"{plain:.2f} to {lowered:.2f}, {lowered / plain - 1:+.2%}"
        measure = f"perplexity over {ids.numel()} tokens"
        yield [f"`distilgpt2`, {precision}", measure, figure], lowered < 1.03 * plain


PUBLISHED = {"MiniLM": minilm, "ResNet-50": resnet50, "distilgpt2": distilgpt2}


def _table(heads: list[str], rows: Iterator[Row]) -> bool:
    print(f"\n| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    all_met = True
    for cells, is_met in rows:
        print(f"| {' | '.join(cells)}{'' if is_met else ' **missed**'} |", flush=True)
        all_met &= is_met
    return all_met


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*MODELS, *PUBLISHED], default=[*MODELS, *PUBLISHED])
    names = parser.parse_args().only
    heads = ["model", "bf16 error", "int8 error", "float32 MB", "bf16 size", "int8 size"]
    random = _table(heads, (row for name in names if name in MODELS for row in race_model(name)))
    rows = (row for name in names if name in PUBLISHED for row in PUBLISHED[name]())
    return not (_table(["model", "measure", "result"], rows) and random)


if __name__ == "__main__":
    sys.exit(main())
