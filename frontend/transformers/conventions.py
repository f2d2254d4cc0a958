"""What a model's own `generate` does around its forward pass, as data for a generator."""

import inspect
import json
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from tcc.relay_ir.errors import TccError

# The methods whose work a generator does itself, so that it would miss what a model's own version does.
_REPLACED = (
    *("generate", "_sample", "_beam_search", "_prefill", "_get_logits_processor", "_get_stopping_criteria"),
    *("_prepare_generation_config", "_prepare_generated_length", "_prepare_special_tokens"),
    *("_prepare_decoder_input_ids_for_generation", "_prepare_attention_mask_for_generation"),
)


def conventions_of(model: Any) -> dict[str, Any]:
    """Raises unless a generator can do as this model's `generate` does."""
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel) or not isinstance(model, GenerationMixin):
        raise TccError(
            f"a {name} is not a transformers model that generates.\n"
            "Pass one with a language model's head, as AutoModelForCausalLM gives, or use tcc.compile."
        )
    known = WhisperGenerationMixin if isinstance(model, WhisperGenerationMixin) else GenerationMixin
    for method in _REPLACED:
        is_own = inspect.getattr_static(model, method, None) is not inspect.getattr_static(known, method, None)
        if is_own and not (method == "generate" and known is GenerationMixin and _passes_on(model)):
            raise TccError(
                f"{name} has its own {method}, which a generator would not follow.\n"
                "Compile its parts with tcc.compile_methods, and call them from your own loop."
            )
    settings = {k: _plain(x) for k, x in model.generation_config.to_dict().items() if x is not None}
    facts = _transcription(model) if known is WhisperGenerationMixin else None
    # The library's own loop reads no field that a config does not start with.
    unread = [] if facts else sorted(settings.keys() - vars(GenerationConfig()).keys())
    return {"generation_config": settings, "unread_options": unread, "transcription": facts}


def _passes_on(model: Any) -> bool:
    """Whether its own `generate` only adds options, which a generator refuses by name, and else calls the library's."""
    usual, result, calls = GenerationMixin.generate, object(), []

    def note(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is not model:
            return usual(self, *args, **kwargs)
        calls.append([x for x in (*args, *kwargs.values()) if x is not None and x is not False])
        return result

    names = [model.main_input_name, "attention_mask", *["decoder_input_ids"] * model.config.is_encoder_decoder]
    inputs = {name: torch.ones(2, 3, dtype=torch.int64) for name in names}
    options = {"max_new_tokens": 5, "num_beams": 3, "do_sample": True, "temperature": 0.7}
    with patch.object(GenerationMixin, "generate", note), suppress(Exception):
        return not getattr(model, "_hf_peft_config_loaded", False) and all(
            model.generate(**given) is result and sorted(map(id, calls.pop())) == sorted(map(id, given.values()))
            for given in (inputs, inputs | options)
        )
    return False


def _plain(value: Any) -> Any:
    """As JSON gives it back. A dict whose keys are sequences of tokens becomes pairs."""
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        value = list(value.items())
    return json.loads(json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else repr(x)))


def _transcription(model: Any) -> dict[str, Any]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    encoder = model.get_encoder()
    return {
        "positions": model.config.max_target_positions,
        "frames_per_timestamp": encoder.conv1.stride[0] * encoder.conv2.stride[0],
        "forced_decoder_ids": _plain(getattr(model.config, "forced_decoder_ids", None)),
        "languages": TO_LANGUAGE_CODE,
    }
