"""A cache whose memory is a step's arguments, and which is written in place."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import cache_utils


class Attended(cache_utils.DynamicLayer):
    """Keys and values of [batch, heads, capacity, width], of which the first `length` are in use."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: Any) -> None:
        super().__init__()
        self.stores, self.length, self.is_initialized = (keys, values), length, True

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        count = key_states.shape[-2]
        for store, new in zip(self.stores, (key_states, value_states), strict=True):
            store.narrow(-2, self.length, count).copy_(new)
        self.length = self.length + count
        self.keys, self.values = (store.narrow(-2, 0, self.length).to(key_states.dtype) for store in self.stores)
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.length


def cache_over(stores: Sequence[torch.Tensor], length: Any) -> Any:
    cache = cache_utils.DynamicCache()
    cache.layers = [Attended(*pair, length) for pair in zip(stores[::2], stores[1::2], strict=True)]
    return cache


def with_source(cache: Any, memories: Sequence[torch.Tensor]) -> Any:
    """Adds the keys and values of cross-attention."""
    both = cache_utils.EncoderDecoderCache(cache, cross := cache_utils.DynamicCache())
    for number, pair in enumerate(zip(memories[::2], memories[1::2], strict=True)):
        cross.layers.append(layer := cache_utils.DynamicLayer())
        layer.keys, layer.values = pair
        layer.is_initialized = both.is_updated[number] = True
    return both


def tensors_of(cache: Any) -> list[torch.Tensor]:
    return [x for layer in cache.layers if layer.keys is not None for x in (layer.keys, layer.values)]
