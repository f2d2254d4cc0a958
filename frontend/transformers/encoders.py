"""The encoder of an encoder-decoder, which gives once all that the decoder's steps need of the source."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import cache_utils

from tcc.frontend.transformers.caches import holding, places_of, tensors_of, with_source
from tcc.frontend.transformers.positions import stated_limit
from tcc.relay_ir.errors import TccError

BATCH = 2
_TOKENS, _FRAMES, _SAMPLES = 19, 83, 8000
_FEATURES = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size")


class Encoder:
    """Making one runs the encoder on an example of its input."""

    def __init__(self, model: Any) -> None:
        self.model, problem = model, "it takes neither tokens nor sound"
        for self.inputs in _examples(model):
            try:
                self.encoded = self._encode(*self.inputs.values())
                break
            except (ValueError, RuntimeError, IndexError, TypeError) as error:
                problem = str(error).partition("\n")[0]
        else:
            raise TccError(
                f"no example could be made of the encoder's {model.main_input_name}: {problem}.\n"
                "Compile the model's parts with tcc.compile_methods, and call them from your own loop."
            )
        self.has_mask = len(self.inputs) > 1
        self._fields = [name for name, x in self.encoded.items() if torch.is_tensor(x)]

    def learn(self, cross: Any) -> list[torch.Tensor]:
        """Takes the cache of cross-attention that the model made for the example. Gives the example's memories."""
        self._cross, self._places = cross, places_of(cross, BATCH)
        return self._memories(self.encoded, list(self.inputs.values()), cross)

    def __call__(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """The decoder is run only for its keys and values of the source. The rest of that is dead code."""
        encoded = self._encode(*inputs)
        cache = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache())
        first = inputs[0].new_zeros(inputs[0].shape[0], 1, dtype=torch.int64)
        mask = inputs[1] if self.has_mask else None
        self.model(decoder_input_ids=first, encoder_outputs=encoded, attention_mask=mask, cache=cache, use_cache=True)
        memories = self._memories(encoded, inputs, cache.cross_attention_cache)
        return {f"memory{n}": x.clone(memory_format=torch.contiguous_format) for n, x in enumerate(memories)}

    def _encode(self, main: torch.Tensor, mask: torch.Tensor | None = None) -> Any:
        masks = {} if mask is None else {"attention_mask": mask}
        return self.model.get_encoder()(main, **masks, return_dict=True)

    def _memories(self, encoded: Any, inputs: Sequence[torch.Tensor], cross: Any) -> list[torch.Tensor]:
        return [*inputs[1:], *(encoded[name] for name in self._fields), *tensors_of(cross)]

    def arguments(self, memories: Sequence[torch.Tensor], cache: Any) -> dict[str, Any]:
        """What the model takes at a step, beside its tokens."""
        rest = iter(memories)
        return {
            "attention_mask": next(rest) if self.has_mask else None,
            "encoder_outputs": type(self.encoded)(**{name: next(rest) for name in self._fields}),
            "cache": with_source(cache, holding(self._cross, self._places, list(rest))),
        }


def _examples(model: Any) -> Iterator[dict[str, torch.Tensor]]:
    """Inputs that the encoder may take. Those with a mask have any length along axis 1, and the others a fixed one."""
    encoder, random = model.get_encoder(), torch.Generator().manual_seed(0)
    name, config = getattr(encoder, "main_input_name", "input_ids"), getattr(encoder, "config", model.config)
    name = name if model.main_input_name not in inspect.signature(encoder.forward).parameters else model.main_input_name

    def masked(x: torch.Tensor) -> dict[str, torch.Tensor]:
        mask = torch.ones(x.shape[:2], dtype=torch.int64)
        mask[1, -x.shape[1] // 4 :] = 0
        return {name: x.to(model.device), "attention_mask": mask.to(model.device)}

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(BATCH, *shape, generator=random).to(model.device, model.dtype)

    if name == "input_ids":
        yield masked(some_tokens(config, min(_TOKENS, (stated_limit(config) or _TOKENS + 1) - 1)))
    elif name == "input_values":
        yield masked(noise(_SAMPLES))
    elif name == "input_features" and (width := stated_limit(config, _FEATURES)):
        yield masked(noise(_FRAMES, width * getattr(config, "input_channels", 1)))
        if positions := getattr(config, "max_source_positions", None):
            yield {name: noise(width, 2 * positions)}


def some_tokens(config: Any, count: int) -> torch.Tensor:
    """A batch of them, from the start of the vocabulary but past the special ones."""
    vocabulary = getattr(config.get_text_config(), "vocab_size", None) or 8
    return (5 + torch.arange(BATCH * count).view(BATCH, count) * 7 % 53) % vocabulary
