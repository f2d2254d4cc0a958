"""A step of generation as a function of tensors, and its rehearsal against the library's own loop."""

import inspect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import GenerationConfig, GenerationMixin, cache_utils

from tcc.frontend.transformers.caches import in_place, places_of, refusal
from tcc.frontend.transformers.encoders import BATCH, Encoder, some_tokens
from tcc.frontend.transformers.interfaces import substituted
from tcc.relay_ir.errors import TccError

_PADDED = ((1, 1, 1, 1, 1), (0, 0, 1, 1, 1))
_PROMPT = len(_PADDED[0])
_TOLERANCE = 2e-3
_PADDING = "the model's code does not treat a padded row here as it does in transformers"
_CHUNKS = "the model gives other logits when it reads a prompt in parts"


class _Reference(NamedTuple):
    """What the library's loop computes for a prompt and one more token."""

    ids: torch.Tensor
    mask: torch.Tensor
    logits: torch.Tensor
    cache: Any


class Step:
    """Runs the model's own forward pass over a cache of ours. Making one runs the model, to learn what it caches."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._accepted = inspect.signature(model.forward).parameters
        self._failure: Exception | None = None
        self.encoder = Encoder(model) if model.config.is_encoder_decoder else None
        self._positions = self._accepted.keys() & {"position_ids"}
        if self.encoder:
            ones = torch.ones(1, 1, dtype=torch.int64, device=model.device)
            prepared = model.prepare_inputs_for_generation(ones, decoder_attention_mask=ones)
            self._positions = prepared.keys() & {"decoder_position_ids"}
        self._padded = self._reference(padded=True)
        self._plain = None if self._padded else self._reference(padded=False)
        self.own = both = (self._padded or self._plain).cache  # type: ignore[union-attr]
        self.memories: list[torch.Tensor] = []
        if isinstance(both, cache_utils.EncoderDecoderCache):
            self.own = both.self_attention_cache
            self.memories = self.encoder.learn(both.cross_attention_cache) if self.encoder else []
        elif self.encoder:
            raise refusal("does not cache the keys of its cross-attention in an EncoderDecoderCache")
        self.places = places_of(self.own, BATCH, _PROMPT + 1)
        # The library scans a prompt in Python loops, whose length would be fixed by a trace.
        self.is_serial = any(place.field == "recurrent_states" for place in self.places)

    def __call__(self, ids: Any, positions: Any, mask: Any, *rest: Any) -> torch.Tensor:
        memories, stores = rest[: len(self.memories)], rest[len(self.memories) :]
        cache = in_place(self.own, self.places, stores, mask.shape[1] - ids.shape[1])
        if all(None not in place.shape for place in self.places):  # with no attention, nothing looks back
            mask = mask.narrow(1, mask.shape[1] - ids.shape[1], ids.shape[1])
        if self.encoder:
            given = {"decoder_input_ids": ids, "decoder_attention_mask": mask} | self.encoder.arguments(memories, cache)
        else:
            given = {"input_ids": ids, "attention_mask": mask, "cache": cache}
        given |= dict.fromkeys(self._positions, positions)
        given |= {"logits_to_keep": 1} if "logits_to_keep" in self._accepted else {}
        logits = self.model(**given | {"use_cache": True, "return_dict": True}).logits[:, -1].float()
        if any(store.dtype is torch.float16 for store in stores):
            message = "a key or value is NaN, or too large for a float16 cache. Compile with cache_dtype='bfloat16'."
            torch._assert_async(~logits[:, 0].isnan().any(), message)
        return logits.clone(memory_format=torch.contiguous_format)

    def unsafe(self) -> dict[str, str]:
        """What this step does not do as the library does, with reasons. Raises if that is even a plain prompt."""
        ways: list[tuple[Sequence[int], dict[str, str]]] = [((0, 3, 6), {}), ((0, 5, 6), {"chunks": _CHUNKS})]
        if self.is_serial:
            ways = [(range(7), {})]
        for ends, unsafe in ways:
            if self._padded and self._agrees(self._padded, ends):
                return unsafe
        plain = self._plain or self._reference(padded=False)
        for ends, unsafe in ways:
            if plain and self._agrees(plain, ends):
                return unsafe | {"padding": _PADDING}
        if self._failure:
            raise refusal(f"fails with tcc's cache: {_described(self._failure)}") from self._failure
        raise refusal("gives other logits with tcc's cache than with its own")

    def _reference(self, padded: bool) -> _Reference | None:
        """None if the model takes no padding."""
        model = self.model
        ids = some_tokens(model.config.get_text_config(decoder=True), _PROMPT).to(model.device)
        mask = ids.new_tensor(_PADDED) if padded else torch.ones_like(ids)
        given: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
        if self.encoder:
            ids[:, 0] = ids[0, 0]
            given = {"decoder_input_ids": ids, "encoder_outputs": self.encoder.encoded}
            given |= {"attention_mask": self.encoder.inputs["attention_mask"]} if self.encoder.has_mask else {}
            given |= {"decoder_attention_mask": mask} if padded else {}
        plain = GenerationConfig(max_new_tokens=2, decoder_start_token_id=int(ids[0, 0]), use_cache=True)
        try:
            with patch.object(model, "generation_config", plain):
                made: Any = GenerationMixin.generate(model, **given, output_logits=True, return_dict_in_generate=True)
        except Exception as error:
            if padded:
                return None
            raise TccError(
                f"transformers cannot generate from tokens alone with this model: {_described(error)}.\n"
                "Check that its own generate runs on input_ids."
            ) from error
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        return _Reference(made.sequences[:, :-1], mask, made.logits[-1], made.get("cache"))

    def _agrees(self, reference: _Reference, ends: Sequence[int]) -> bool:
        """Whether the logits are the same when the tokens are read in parts, which end at these lengths."""
        ids, mask, expected, _ = reference
        positions = (mask.cumsum(1) - 1) * mask
        stores = [ids.new_zeros(place.sized(BATCH, _PROMPT + 2), dtype=place.dtype) for place in self.places]
        try:
            with substituted(self.model, windows := set[int | None]()):
                for start, end in pairwise(ends):
                    part = [x.contiguous() for x in (ids[:, start:end], positions[:, start:end], mask[:, :end])]
                    logits = self(*part, *self.memories, *stores)
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError) as failure:
            self._failure = failure
            return False
        # Where only the cache has a window, a prompt sees past it. The rehearsal may be too short to show that.
        sliding = {getattr(self.own.layers[place.layer], "sliding_window", None) for place in self.places}
        if ends[1] < _PROMPT and sliding - windows - {None}:
            return False
        # A model may rule tokens out, by logits that would swamp the others.
        counted = expected.abs() < 1e4
        spread = expected[counted].std()
        error = (logits - expected)[counted].square().mean().sqrt()
        return bool(error <= spread * _TOLERANCE)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
