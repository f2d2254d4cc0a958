"""How many tokens a model can take, and the rotary embeddings whose frequencies follow the length of the text."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

_LIMITS = (
    *("max_target_positions", "max_decoder_position_embeddings", "max_text_positions"),
    *("max_position_embeddings", "max_seq_len"),
)


def stated_limit(config: Any, names: tuple[str, ...] = _LIMITS) -> int | None:
    limits = (getattr(config, name, None) for name in names)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 1), None)


def _rotary(model: Any, kind: str) -> Iterator[tuple[Any, str | None]]:
    """The modules with that kind of scaling, each with the type of layer that it is for, if they differ."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, each in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
            if isinstance(each, str) and kind in each:
                yield module, layer_type


def dynamic_limit(model: Any) -> int | None:
    """Past this length, the frequencies depend on what the model was given in earlier calls."""
    return min((module.original_max_seq_len for module, _ in _rotary(model, "dynamic")), default=None)


def switching_length(model: Any) -> int | None:
    """Past this length, a step uses other frequencies for all of its tokens."""
    found = [(module.config.rope_parameters, layer_type) for module, layer_type in _rotary(model, "longrope")]
    return min(((each[key] if key else each)["original_max_position_embeddings"] for each, key in found), default=None)


def rereads_at(model: Any, own: Any, length: int) -> bool:
    """Whether the model drops its cache when its text grows past that length, so as to read it all again."""
    ids = torch.zeros(1, length + 1, dtype=torch.int64, device=model.device)
    with patch.object(own, "get_seq_length", lambda *args, **kwargs: length):
        return model.prepare_inputs_for_generation(ids, cache=own, next_sequence_length=1).get("cache") is None


def rewritten_buffers(model: Any) -> list[torch.Tensor]:
    """Those that each call writes before it reads them. They are no state."""
    return [getattr(module, f"{key}_inv_freq" if key else "inv_freq") for module, key in _rotary(model, "longrope")]


@contextmanager
def unscaled(model: Any) -> Iterator[None]:
    """Turns dynamic scaling off, which does nothing up to `dynamic_limit`."""
    with ExitStack() as stack:
        for module, key in list(_rotary(model, "dynamic")):
            stack.enter_context(
                patch.object(module, "rope_type", module.rope_type | {key: "default"} if key else "default")
            )
        yield
