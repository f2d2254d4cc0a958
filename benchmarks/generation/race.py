"""Runs the heats on a prepared folder, and lays out their figures as Markdown."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tcc
from benchmarks.generation.engines import CONTEXT, LlamaCpp, Tcc, seconds_to_first_output
from benchmarks.generation.prepare import FEATURES, PRECISIONS, SMALL, WHISPER
from benchmarks.report import table
from benchmarks.turns import take_turns
from tcc.inspection.peaks import measure_limits

JOBS = ("short", "long", "start")
_BEYOND_CACHES = 1 << 30  # bytes
_QUESTION = "The capital of France is"


class Race(NamedTuple):
    folder: Path
    peer: Path
    threads: int
    rounds: int
    jobs: Sequence[str]

    def report(self, models: Sequence[str], precisions: Sequence[str]) -> Iterator[str]:
        if {"short", "long"} & {*self.jobs} and (decoders := [model for model in models if model != WHISPER]):
            yield self.rates([(model, precision) for model in decoders for precision in precisions])
        if "start" in self.jobs and SMALL in models:
            yield self.first_tokens(precisions)
        if WHISPER in models:
            yield self.transcription()

    def rates(self, heats: Sequence[tuple[str, str]]) -> str:
        rows = [self.heat(*heat) for heat in heats]
        columns = {"model": [*(f"{m}, {p} and {PRECISIONS[p]}" for m, p in heats), "geometric mean"]}
        for job in rows[0][0]:
            pairs = [figures[job] for figures, _ in rows]
            columns[job] = [f"{ours:.4g} / {theirs:.4g} = {ours / theirs:.2f}×" for ours, theirs in pairs]
            columns[job].append(f"{statistics.geometric_mean(ours / theirs for ours, theirs in pairs):.2f}×")
        if "short" in self.jobs:
            columns["share of bandwidth"] = [*(share for _, share in rows), ""]
        return f"Tokens a second on {self.threads} threads, tcc / llama.cpp:\n\n{table(columns)}"

    def heat(self, model: str, precision: str) -> tuple[dict[str, tuple[float, float]], str]:
        """Both engines' figures for each job, and how near decoding comes to the speed at which memory is read."""
        ours = Tcc(self.folder / model / f"{precision}.tcc", self.threads)
        theirs = LlamaCpp(self.peer, self.folder / model / f"{precision}.gguf", self.threads)
        figures, share = {}, ""
        if "short" in self.jobs:
            rounds = [[ours.from_empty(), *theirs.from_empty()] for _ in range(self.rounds)]
            own, *others = np.median(rounds, axis=0)
            figures["prompt"], figures["decode"] = zip(own, np.max(others, axis=0), strict=True)
            bandwidth = measure_limits(self.threads, _BEYOND_CACHES).bandwidth
            share = f"{own[1] * ours.generator.module.weights_bytes / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s"
        if "long" in self.jobs:
            figures[f"decode after {CONTEXT}"] = ours.after_context(self.rounds), max(theirs.after_context(self.rounds))
        print(model, precision, {job: np.round(x, 1).tolist() for job, x in figures.items()}, share, file=sys.stderr)
        return figures, share

    def first_tokens(self, precisions: Sequence[str]) -> str:
        def heat(path: Path) -> list[float]:
            ours = [sys.executable, "-m", "tcc", "generate", path.with_suffix(".tcc"), _QUESTION, "--raw"]
            theirs = [self.peer / "llama-completion", "-m", path.with_suffix(".gguf"), "-p", _QUESTION, "-c", CONTEXT]
            ours += ["-n", 2, "--temperature", 0, "--threads", self.threads]
            theirs += ["-n", 2, "--temp", 0, "-t", self.threads, "-no-cnv", "--no-display-prompt", "--no-warmup"]
            return take_turns(
                *(partial(seconds_to_first_output, x) for x in (ours, theirs)), rounds=2 * self.rounds + 1
            )

        rows = {f"{SMALL}, {precision}": heat(self.folder / SMALL / precision) for precision in precisions}
        return f"Seconds from the start of a process to its first token:\n\n{_seconds(rows, 'llama.cpp')}"

    def transcription(self) -> str:
        import torch
        import transformers

        torch.set_num_threads(self.threads)
        home = self.folder / WHISPER
        features, generator = (
            torch.from_numpy(np.load(home / FEATURES)),
            tcc.load(home / "float32.tcc", threads=self.threads),
        )
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(home / "checkpoint", dtype=torch.float32)

        def ours() -> Any:
            generator.reset()
            return generator.generate(features, language="en")

        theirs = partial(model.generate, features, language="en")
        if not torch.equal(tokens := ours(), theirs()):
            sys.exit("error: tcc's transcription differs from that of transformers")
        row = take_turns(partial(_time, ours), partial(_time, theirs), rounds=2 * self.rounds + 1)
        rows = {f"{WHISPER}, {tokens.shape[1]} tokens": row}
        return f"Seconds to transcribe 30 s of speech:\n\n{_seconds(rows, 'transformers')}"


def _time(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _seconds(rows: dict[str, list[float]], peer: str) -> str:
    columns = {name: [f"{row[n]:.3f}" for row in rows.values()] for n, name in enumerate(["tcc", peer])}
    return table({"model": list(rows), **columns, "speed": [f"{b / a:.2f}×" for a, b in rows.values()]})
