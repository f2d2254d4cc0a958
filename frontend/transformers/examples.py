"""The inputs of a model that does not generate: those that its tokenizer or its processor would give it."""

import inspect
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch.export import Dim

_BATCH, _TOKENS, _PIXELS, _SAMPLES = 2, 64, 224, 16000


def example_inputs(model: Any, tokenizer: Any = None) -> dict[str, torch.Tensor] | None:
    """By name, in the order of the model's parameters. None for a kind of input that is not known here."""
    config, random = model.config, torch.Generator().manual_seed(0)
    accepted = inspect.signature(model.forward).parameters
    if {"input_ids", "pixel_values"} <= accepted.keys():
        return None
    if model.main_input_name == "input_ids":
        shape = _BATCH, min(_TOKENS, (_most_tokens(config) or 2 * _TOKENS) // 2)
        ids = torch.randint(config.vocab_size, shape, generator=random)
        if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
            # Some classifiers read the last of these, and want as many in each row.
            ids[ids == end] = (end + 1) % config.vocab_size
            ids[:, -1] = end
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if "token_type_ids" in getattr(tokenizer, "model_input_names", ()):
            inputs["token_type_ids"] = torch.zeros_like(ids)
        return {name: inputs[name] for name in accepted if name in inputs}
    if model.main_input_name == "pixel_values" and not hasattr(config, "num_frames"):
        channels = getattr(config, "num_channels", 3)
        return {"pixel_values": torch.randn(_BATCH, channels, *_image_size(model), generator=random)}
    if model.main_input_name == "input_values" and hasattr(config, "conv_kernel"):
        return {"input_values": torch.randn(_BATCH, _SAMPLES, generator=random)}
    return None


def dynamic_shapes(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, dict[int, Any]]:
    """Any batch, and any length of text or sound. An image keeps its size."""
    axes = {0: Dim("batch", min=1)}
    if "input_ids" in inputs:
        axes[1] = Dim("length", min=1, max=_most_tokens(model.config))
    elif "input_values" in inputs:
        axes[1] = Dim("length", min=1)
    return dict.fromkeys(inputs, axes)


def _most_tokens(config: Any) -> int | None:
    limit = getattr(config, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def _image_size(model: Any) -> tuple[int, int]:
    processor: dict[str, Any] = {}
    with suppress(OSError):
        if model.name_or_path:
            processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(model.name_or_path)
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = crop or processor.get("size") or getattr(model.config, "image_size", None) or _PIXELS
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if "height" in size else size.get("shortest_edge", _PIXELS)
    return (size, size) if isinstance(size, int) else (size[0], size[1])
