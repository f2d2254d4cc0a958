"""Compiles and checks a model of the transformers library that generates tokens."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from tcc.cli.arrays import GREEDY, made_up_prompt, timed_generation
from tcc.cli.model_files import Race, Step
from tcc.cli.texts import read_text
from tcc.frontend.transformers.pretrained import load_tokenizer
from tcc.generation.compiling import compile_generator, own_tokenizer
from tcc.generation.generator import Generator
from tcc.input_shapes import InputShape
from tcc.module import Module
from tcc.relay_ir.errors import TccError
from tcc.verify.generation.cases import Cases
from tcc.verify.generation.steps import REFERENCE, compare_steps, measure_steps
from tcc.verify.generation.widening import widened

_SAMPLE_TOKENS, _MOST_SAMPLES = 512, 32  # for calibration
_SAMPLE_STEPS = 16  # for `make check`
# Logits this far from the original's have little left in common with them.
_USELESS = 0.75


@dataclass(frozen=True)
class GeneratorFile:
    model: Any
    path: Path
    trusted: bool
    files: tuple[Path, ...]
    max_length: int | None = None

    def compile(self, calibration: Any = None, **options: Any) -> Module:
        samples = calibration and self._samples(calibration.read.path)
        files = own_tokenizer(self.path, self.trusted)
        generator = compile_generator(self.model, max_length=self.max_length, calibration=samples, **options)
        return generator.with_files(files).module

    def capture(self) -> NoReturn:
        raise TccError("a generator's passes are not shown.\nUse --ir or --source for what comes of them.")

    def other_files(self) -> list[Path]:
        return list(self.files)

    def like(self, saved: Module, shapes: list[InputShape] | None) -> "GeneratorFile":
        return replace(self, max_length=Generator(saved).max_length)

    def compare(self, module: Module, rtol: float | None, atol: float | None, step: Step) -> tuple[str, float]:
        step(f"comparing with {REFERENCE}")
        generator = Generator(module)
        return REFERENCE, compare_steps(generator, self.model, Cases(generator, self.model).thorough(), rtol, atol)

    def measure(self, module: Module, samples: Path | None, rtol: float | None, briefly: bool = False) -> str:
        """A line on what a lower precision costs. Raises AssertionError if that is more than `rtol`."""
        generator = Generator(module)
        cases = Cases(generator, self.model, read_text(samples) if samples else None)
        accuracy, count = measure_steps(generator, self.model, cases.brief() if briefly else cases.thorough())
        error, cosine, top1 = accuracy
        if not math.isfinite(error) or error > (_USELESS if rtol is None else rtol):
            raise AssertionError(
                f"the logits have a relative error of {error:.3g} against {REFERENCE}.\n"
                "Choose a higher precision, or keep more layers with --keep-float32."
            )
        agreement = "" if briefly else f", top-1 agreement {top1:.1%}"
        return (
            f"logits of {count} steps against {REFERENCE}: relative error {error:.3g}, cosine {cosine:.6f}{agreement}"
        )

    def check(self, module: Module) -> str:
        """A line on how a few steps compare. Raises AssertionError if they are wrong."""
        if module.precision:
            return self.measure(module, None, None, briefly=True)
        generator = Generator(module)
        difference = compare_steps(generator, self.model, Cases(generator, self.model).brief())
        return f"logits of the first steps match {REFERENCE}: the largest difference is {difference:.3g}"

    @contextmanager
    def race(self, module: Module) -> Iterator[Race]:
        generator = Generator(module)
        prompt, options = made_up_prompt(generator), timed_generation(generator)
        tensor = torch.from_numpy(prompt)
        tensor = tensor.to(self.model.dtype) if tensor.is_floating_point() else tensor
        torch.set_num_threads(module.threads)

        def ours() -> None:
            generator.reset()
            generator.generate(prompt, **options)

        yield Race(ours, REFERENCE, lambda: self.model.generate(tensor, **options))

    def sample(self, module: Module, real: bool) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """A lowered generator is not meant to give the model's tokens, so it is held to its own."""
        generator = Generator(module)
        prompt = Cases(generator, self.model).brief()[0].prompt
        count = min(_SAMPLE_STEPS, generator.max_length // 4 + 1)
        options = GREEDY | {"max_new_tokens": count}
        if module.precision:
            return (prompt,), {}, generator.generate(prompt, **options)
        with widened(self.model, torch.float32):
            return (prompt,), {}, self.model.generate(torch.from_numpy(prompt), **options).numpy()

    def _samples(self, path: Path) -> list[list[int]]:
        """Passages from all through a text file."""
        text = read_text(path)
        if self.model.main_input_name != "input_ids" or not (tokenizer := load_tokenizer(self.path, self.trusted)):
            raise TccError(
                f"'{self.path}' has no tokenizer or takes no text, so a text file cannot calibrate it.\n"
                "In Python, give tcc.compile_generator the model's own inputs as calibration."
            )
        limits = _SAMPLE_TOKENS, self.max_length, getattr(self.model.config, "max_position_embeddings", None)
        length = min(limit for limit in limits if limit and limit > 0) - 1
        first, ids = tokenizer.encode("")[:1], tokenizer.encode(text, add_special_tokens=False)
        if not ids:
            raise TccError(f"the model's tokenizer finds no token in '{path}'.\nGive text that the model can read.")
        first = first if first == [tokenizer.bos_token_id] else []
        starts = range(0, len(ids), size := max(length - len(first), 1))
        return [first + ids[start : start + size] for start in starts[:: math.ceil(len(starts) / _MOST_SAMPLES)]]
