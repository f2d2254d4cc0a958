"""Compares a generator's logits with those that its original has in transformers' own loop."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import GenerationMixin

from tcc.generation.generator import Generator
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.pages import release
from tcc.verify.accuracy import Accuracy, measure
from tcc.verify.comparison import TOLERANCES, Comparator, Mismatch, Seen, magnitude
from tcc.verify.generation.cases import Case
from tcc.verify.generation.widening import widened

REFERENCE = "transformers"
_MASKED = 1e3  # a logit beyond this only rules its token out


def compare_steps(
    generator: Generator, model: Any, cases: Sequence[Case], rtol: float | None = None, atol: float | None = None
) -> float:
    """The largest difference. Raises AssertionError at the first step that differs by more than rounding."""
    return max(_compare(generator, model, case, rtol, atol) for case in cases)


def measure_steps(generator: Generator, model: Any, cases: Sequence[Case]) -> tuple[Accuracy, int]:
    """For a lower precision, with the number of tokens. A row's mean is taken off, as it changes no probability."""
    ours = [_centred(_our_logits(generator, case)) for case in cases]
    theirs = [_centred(_their_logits(model, case, torch.float32)) for case in cases]
    return measure(ours, theirs), sum(len(x) * x.shape[1] for x in theirs)


def _compare(generator: Generator, model: Any, case: Case, rtol: float | None, atol: float | None) -> float:
    @cache
    def exact() -> list[Seen]:
        try:
            return _by_step(_their_logits(model, case, torch.float64))
        except TccError:
            return []

    expected = _by_step(logits := _their_logits(model, case, torch.float32))
    if atol is None:
        # Every logit is a sum over the same hidden state, so one near zero carries the rounding of the largest.
        sizes = magnitude(logits)
        atol = TOLERANCES["float32"][1] * float(sizes.max(initial=0, where=sizes < _MASKED))
    comparator = Comparator(REFERENCE, rtol, atol, lambda steps: exact()[:steps])
    try:
        return comparator.compare(_by_step(_our_logits(generator, case)), expected)
    except Mismatch as error:
        where = f"step {error.call} through the cache, after" if error.call else "the end of"
        raise AssertionError(f"{error}, at {where} {case.name} of shape {case.prompt.shape}.") from None


def _by_step(logits: np.ndarray) -> list[Seen]:
    return [{"logits": step} for step in logits.swapaxes(0, 1)]


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - np.mean(logits, -1, keepdims=True, where=np.isfinite(logits))


def _our_logits(generator: Generator, case: Case) -> np.ndarray:
    if generator.is_encoder_decoder:
        logits = generator.logits(case.prompt, case.mask, decoder_input_ids=case.fed)
    else:
        assert case.mask is not None
        mask = np.hstack([case.mask, np.ones_like(case.fed)])
        logits = generator.logits(np.hstack([case.prompt, case.fed]), mask, start=case.prompt.shape[1] - 1)
    release(generator.module.bundle.weights)
    return logits


def _their_logits(model: Any, case: Case, dtype: torch.dtype) -> np.ndarray:
    """[batch, steps, vocabulary]. A model's own `generate` may do more than one loop, so this takes the common one."""

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array.copy(), dtype=dtype if array.dtype.kind == "f" else torch.int64, device=model.device)

    inputs, fed = {} if case.mask is None else {"attention_mask": tensor(case.mask)}, tensor(case.fed)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"], fed = fed[:, :1], fed[:, 1:]
    steps = iter(fed.T)

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores).scatter_(1, next(steps, ids[:, -1] * 0)[:, None], 1)

    options = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "eos_token_id": None, "max_length": None}
    options |= {"max_new_tokens": fed.shape[1] + 1, "return_dict_in_generate": True, "output_logits": True}
    options |= {"stop_strings": None, "max_time": None}
    try:
        with widened(model, dtype), warnings.catch_warnings(action="ignore"):
            result: Any = GenerationMixin.generate(
                model, tensor(case.prompt), logits_processor=[force], **inputs, **options
            )
    except Exception as error:
        # Models refuse an input with whatever error they like.
        cause = str(error).strip().partition("\n")[0]
        raise TccError(
            f"transformers itself fails on {case.name} of shape {case.prompt.shape}: {cause}\n"
            "Check that this is the generator's own model, and that its max_length is within the model's."
        ) from error
    return torch.stack(result.logits, 1).numpy(force=True)
