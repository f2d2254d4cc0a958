"""Makes a generator's entries and its description."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim
from transformers import cache_utils

from tcc.frontend.pytorch.capture import capture_internal
from tcc.frontend.pytorch.sources import Source
from tcc.frontend.transformers.caches import cache_over, tensors_of, with_source
from tcc.frontend.transformers.interfaces import prepared
from tcc.relay_ir.program import Entry

_BATCH, _COUNT, _TOTAL, _CAPACITY, _SOURCE = 2, 7, 61, 127, 19


def capture_generator(
    model: Any, max_length: int | None = None, cache_dtype: torch.dtype = torch.float32
) -> tuple[list[Entry], dict[str, Any]]:
    """The entries `encode`, if the model has an encoder, and the steps. Changes nothing of the model."""
    text = model.config.get_text_config(decoder=True)
    limits = (getattr(text, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    max_length = max_length or next(filter(None, limits), 2048)
    batch, ids = Dim("batch", min=1), torch.zeros(_BATCH, 1, dtype=torch.int64)
    accepted = inspect.signature(model.forward).parameters
    options = {"use_cache": True, "return_dict": True} | ({"logits_to_keep": 1} if "logits_to_keep" in accepted else {})
    entries, axes, source = [], {}, {}
    memories: dict[str, torch.Tensor] = {}
    with prepared(model):
        if model.config.is_encoder_decoder:
            if model.main_input_name == "input_ids":
                source = {name: ids.new_ones(_BATCH, _SOURCE) for name in ("input_ids", "attention_mask")}
                shapes = {name: {0: batch, 1: Dim("source", min=1)} for name in source}
            else:
                source = {model.main_input_name: torch.zeros(_BATCH, text.num_mel_bins, 2 * text.max_source_positions)}
                shapes = {name: {0: batch} for name in source}
            masks = len(source) - 1

            def start(*given: Any) -> Any:
                encoded = model.get_encoder()(**dict(zip(source, given, strict=True)), return_dict=True)
                cache = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache())
                first = ids.new_zeros(given[0].shape[0], 1)
                mask = given[1] if masks else None
                model(decoder_input_ids=first, encoder_outputs=encoded, attention_mask=mask, cache=cache, **options)
                return encoded[0], cache

            def encode(*given: Any) -> dict[str, torch.Tensor]:
                hidden, cache = start(*given)
                kept = [hidden, *given[1:], *tensors_of(cache.cross_attention_cache)]
                return {f"memory{n}": x.clone(memory_format=torch.contiguous_format) for n, x in enumerate(kept)}

            entries.append(_entry("encode", model, encode, source, shapes))
            hidden, both = start(*source.values())
            own, kept = both.self_attention_cache, [hidden, *list(source.values())[1:]]
            kept += tensors_of(both.cross_attention_cache)
            for x, result in zip(kept, entries[0].signature.results, strict=True):
                memories[name := f"memory{len(memories)}"] = torch.empty(x.shape, dtype=x.dtype)
                axes[name] = {a: Dim(str(n), min=1) for a, n in enumerate(result.shape) if not isinstance(n, int)}
        else:
            own = model(input_ids=ids, **options).cache
        stores = {
            f"cache{n}": torch.empty(*x.shape[:-2], _CAPACITY, x.shape[-1], dtype=cache_dtype)
            for n, x in enumerate(tensors_of(own))
        }

        def step(ids: Any, positions: Any, mask: Any, *rest: Any) -> torch.Tensor:
            cache = cache_over(rest[len(memories) :], mask.shape[1] - ids.shape[1])
            if not memories:
                given = {"input_ids": ids, "attention_mask": mask}
                given |= {"position_ids": positions} if "position_ids" in accepted else {}
            else:
                cache = with_source(cache, rest[1 + masks : len(memories)])
                given = {"decoder_input_ids": ids, "decoder_attention_mask": mask, "encoder_outputs": rest[:1]}
                given |= {"attention_mask": rest[1]} if masks else {}
            return model(**given, cache=cache, **options).logits[:, -1].float().contiguous()

        count, total, capacity = (Dim(name, min=1) for name in ("count", "total", "capacity"))
        sizes = {"ids": _COUNT, "positions": _COUNT, "mask": _TOTAL}
        arguments = {name: ids.new_ones(_BATCH, size) for name, size in sizes.items()} | memories | stores
        axes |= {name: {0: batch, 1: total if name == "mask" else count} for name in sizes}
        axes |= {name: {0: batch, x.dim() - 2: capacity} for name, x in stores.items()}
        entries.append(_entry("step", model, step, arguments, axes))
    dtype = str(cache_dtype).removeprefix("torch.")
    return entries, {
        "steps": ["step"],
        "caches": [{"dtype": dtype, "shape": [*x.shape[1:-2], None, x.shape[-1]]} for x in stores.values()],
        "max_length": max_length,
        "vocabulary": entries[-1].signature.results[0].shape[-1],
        "model_type": model.config.model_type,
        "unsafe": {},
    }


def _entry(name: str, model: Any, function: Callable[..., Any], arguments: dict[str, Any], axes: Any) -> Entry:
    source = Source(function, function, model, tuple(arguments.values()), {}, tuple(arguments), axes)
    return replace(capture_internal(source), name=name)
