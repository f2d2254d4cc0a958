"""The prompts on which a generator is checked, and the tokens that are fed to it after them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcc.generation.generator import Generator
from tcc.generation.inputs import as_array, read_mask
from tcc.relay_ir.errors import TccError

_PASSAGE = (
    "The ferry left the harbour at seven, an hour later than planned, because fog had settled over the water during "
    "the night. Most of the passengers stayed inside and drank coffee. A few stood on the deck and watched the town "
    "disappear behind them. When they reached the island, the sun had come out, and the first thing that they saw was "
    "a row of white houses with red roofs. Nobody was waiting for them, so they picked up their bags and began to walk."
)
# The long prompt is read in more than one chunk, and outgrows a small sliding window.
_SHORT, _LONG = 13, 530
_STEPS, _FEW_STEPS = 16, 3


@dataclass(frozen=True)
class Case:
    name: str
    prompt: np.ndarray
    """For an encoder-decoder, what the encoder reads."""
    mask: np.ndarray | None
    fed: np.ndarray
    """The tokens of the steps. For an encoder-decoder, the first is the one that the decoder starts from."""


class Cases:
    def __init__(self, generator: Generator, model: Any, text: str | None = None) -> None:
        """Tokens come from a text if there is a tokenizer, since the cost of a lower precision depends on them."""
        self._generator, self._random, self._taken = generator, np.random.default_rng(0), 0
        settings = model.config.to_dict() | generator.generation_config
        marks = [x for name, x in settings.items() if name.endswith(("_token_id", "_token_index")) and x is not None]
        starts = settings.get("decoder_start_token_id"), settings.get("bos_token_id"), 0
        self._first = next(token for token in starts if token is not None)
        self._source = generator.module.methods["encode"] if generator.is_encoder_decoder else None
        if text is not None and generator.tokenizer is None:
            raise TccError("this generator carries no tokenizer to read the samples with.\nLeave them out.")
        count = min(generator.vocabulary, getattr(model.config, "vocab_size", None) or generator.vocabulary)
        ids = np.array(generator.tokenizer.encode(text or _PASSAGE, False) if generator.tokenizer else [], np.int64)
        if not (ids := ids[ids < count]).size:
            ids = self._random.integers(count, size=_LONG)
        # transformers would take some of these for padding, or for the place of an image.
        plain = ids[~np.isin(ids, np.hstack([-1, *marks]))]
        self._ids = plain if plain.size else ids

    def brief(self) -> list[Case]:
        return [self._case("a prompt", [_SHORT], _FEW_STEPS)]

    def thorough(self) -> list[Case]:
        unsafe = self._generator.description["unsafe"]
        cases = [self._case("a prompt", [_SHORT], _STEPS)]
        if "batches" not in unsafe:
            is_padded = self._reads_text and "padding" not in unsafe
            name, lengths = ("a padded batch", [5, 9, 1]) if is_padded else ("a batch", [9, 9])
            cases.append(self._case(name, lengths, _FEW_STEPS))
        if self._reads_text and self._generator.max_length > 2 * (_SHORT + _STEPS):
            cases.append(self._case("a long prompt", [_LONG], _FEW_STEPS))
        return cases

    def given(self, inputs: Any) -> Case:
        """`inputs` is a prompt, or a dict of one and its attention_mask."""
        if isinstance(inputs, Mapping):
            mask, (prompt,) = inputs.get("attention_mask"), (x for key, x in inputs.items() if key != "attention_mask")
        else:
            mask, (prompt,) = None, inputs if isinstance(inputs, tuple) else (inputs,)
        prompt = as_array("the prompt", prompt)
        if prompt.ndim < 2:
            raise TccError(f"the prompt has the shape {prompt.shape}.\nPass one with the batch first, as to generate.")
        room = self._generator.max_length - (1 if self._source else prompt.shape[1]) - 1
        mask = read_mask(mask, prompt.shape) if self._reads_text else None
        return Case("the given prompt", prompt, mask, self._fed(len(prompt), max(0, min(_FEW_STEPS, room))))

    @property
    def _reads_text(self) -> bool:
        return self._source is None or self._source.inputs[0].dtype == "int64"

    def _case(self, name: str, lengths: list[int], steps: int) -> Case:
        rows, room = len(lengths), self._generator.max_length - 1
        steps = min(steps, room // 2)
        if self._source and not self._reads_text:
            features = self._random.normal(0, 0.5, (rows, *self._source.example_shapes[0][1:])).astype(np.float32)
            return Case(name, features, None, self._fed(rows, steps))
        longest = min(max(lengths), room - steps)
        mask = (np.arange(longest) < np.array(lengths)[:, None]).astype(np.int64)
        # A decoder's padding is on the left, so that every row ends in a token.
        return Case(name, self._take(rows, longest), mask if self._source else mask[:, ::-1], self._fed(rows, steps))

    def _fed(self, rows: int, steps: int) -> np.ndarray:
        ids = self._take(rows, steps)
        return np.hstack([np.full((rows, 1), np.ravel(self._first)[0]), ids]) if self._source else ids

    def _take(self, rows: int, count: int) -> np.ndarray:
        self._taken += rows * count
        return self._ids.take(np.arange(self._taken - rows * count, self._taken), mode="wrap").reshape(rows, count)
