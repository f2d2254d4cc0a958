"""Measures the time to compile SmolLM2-135M, and the memory to convert a model of 1B parameters.

Each figure comes from a new process with an empty build cache, and leaves out importing torch and transformers.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.generation.prepare import LARGE, SMALL, checkpoint_of

_LENGTH = 2048


class Decoder(nn.Module):
    """A Llama with a cache written by hand, which is what a version of tcc without generators needs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, config = model, model.config
        shape = (config.num_hidden_layers, 1, config.num_key_value_heads, _LENGTH, config.head_dim)
        self.keys, self.values = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))
        self.filled = nn.Buffer(torch.tensor(0))

    def forward(self, ids: Tensor) -> Tensor:
        positions = self.filled + torch.arange(ids.shape[1])
        visible = torch.arange(self.filled.item() + ids.shape[1]) <= positions[:, None]
        hidden = self.model.model(
            ids, cache=self, position_ids=positions[None], attention_mask=visible[None, None], use_cache=True
        ).last_hidden_state
        self.filled += ids.shape[1]
        return self.model.lm_head(hidden[:, -1:])

    def update(self, keys: Tensor, values: Tensor, layer: int, **unused: Any) -> list[Tensor]:
        positions = self.filled + torch.arange(keys.shape[2])
        pairs = (self.keys[layer], keys), (self.values[layer], values)
        length = self.filled.item() + keys.shape[2]
        return [cache.index_copy_(2, positions, new).narrow(2, 0, length) for cache, new in pairs]


def _time(checkpoint: str, way: str) -> dict[str, float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    start, before = time.perf_counter(), sum(os.times()[:4])
    import tcc

    if way == "by-hand":
        shapes = [{1: torch.export.Dim("length", min=1, max=_LENGTH)}]
        tcc.compile(Decoder(model), torch.zeros(1, 4, dtype=torch.int64), dynamic_shapes=shapes)
    else:
        tcc.compile_generator(model, precision=None if way == "float32" else way)
    return {"seconds": time.perf_counter() - start, "cpu": sum(os.times()[:4]) - before}


def _memory(checkpoint: str, precision: str) -> dict[str, float]:
    def status(name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    assert transformers.LlamaForCausalLM  # which imports it
    from tcc.cli import main as command_line

    imports, start = status("VmRSS"), time.perf_counter()
    with tempfile.TemporaryDirectory(dir=Path(checkpoint).parent) as folder:
        options = ["--precision", precision] * (precision != "float32")
        sys.argv = ["tcc", "convert", checkpoint, "-o", f"{folder}/model.tcc", *options]
        try:
            command_line()
        except SystemExit as end:
            if end.code:
                raise
    return {"bytes": status("VmHWM") - imports, "seconds": time.perf_counter() - start}


def _measure(job: str, checkpoint: Path, way: str, package: Path | None = None) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=checkpoint.parent) as cache:
        environment = os.environ | {"TCC_CACHE_DIR": cache, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment |= {"PYTHONPATH": str(package)} if package else {}
        command = [sys.executable, "-m", __spec__.name, "--worker", job, str(checkpoint), way]
        printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def report_time(checkpoint: Path, precisions: list[str], baseline: Path | None, rounds: int) -> None:
    ways: dict[str, Any] = {"baseline, cache by hand": ("by-hand", baseline)} if baseline else {}
    ways |= {"cache by hand": ("by-hand", None)} | {f"generator, {each}": (each, None) for each in precisions}
    turns = [{name: _measure("time", checkpoint, *way) for name, way in ways.items()} for _ in range(rounds)]
    print(f"| {SMALL} | seconds | CPU seconds | share of the first row's seconds |\n|---|---|---|---|")
    rows = {name: [statistics.median(turn[name][x] for turn in turns) for x in ("seconds", "cpu")] for name in ways}
    for name, (seconds, cpu) in rows.items():
        print(f"| {name} | {seconds:.1f} | {cpu:.1f} | {seconds / next(iter(rows.values()))[0]:.2f} |", flush=True)


def report_memory(checkpoint: Path, precisions: list[str]) -> None:
    size = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))
    print(f"| {LARGE}, {size / 1e9:.2f} GB | peak memory, GB | times the checkpoint | seconds |\n|---|---|---|---|")
    for precision in precisions:
        peak, seconds = _measure("memory", checkpoint, precision).values()
        print(f"| {precision} | {peak / 1e9:.2f} | {peak / size:.2f} | {seconds:.0f} |", flush=True)


def main() -> None:
    precisions = ["float32", "fp16", "int8", "int4"]
    parser = argparse.ArgumentParser("python -m benchmarks.generation.compiling", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=["time", "memory"], default=["time", "memory"])
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--baseline", type=Path, help="a folder that holds the package tcc of an earlier version")
    parser.add_argument("--folder", type=Path, default=Path("build/generation"), help="for the checkpoints")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        job, *arguments = given.worker
        print(json.dumps({"time": _time, "memory": _memory}[job](*arguments)))
        return
    if "time" in given.jobs:
        report_time(checkpoint_of(given.folder, SMALL), given.precisions, given.baseline, given.rounds)
    if "memory" in given.jobs:
        report_memory(checkpoint_of(given.folder, LARGE), given.precisions)


if __name__ == "__main__":
    main()
