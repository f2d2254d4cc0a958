"""The library's caches, remade over tensors that are given to them and that they write in place."""

import copy
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from transformers import cache_utils

from tcc.relay_ir.errors import TccError

_RECURRENT = ("conv_states", "recurrent_states")
_TABLES = (*_RECURRENT, "compressed_states", "compression_tails")


class Place(NamedTuple):
    """One tensor of a cache: a layer's attribute, or with `key` an item of one."""

    layer: int
    field: str
    key: Any
    dtype: torch.dtype
    shape: tuple[int | None, ...]
    """Without the batch, and with None for the axis that grows."""

    def sized(self, batch: int, capacity: int) -> tuple[int, ...]:
        return (batch, *(capacity if size is None else size for size in self.shape))


def places_of(own: Any, batch: int, length: int | None = None) -> list[Place]:
    """All that a cache holds, after the model has filled it with `length` tokens."""
    layers = getattr(own, "layers", ())
    for kind in (type(own), *map(type, layers)):
        if kind.__module__ != cache_utils.__name__:
            raise refusal("keeps no cache" if own is None else f"has a cache of its own kind, {kind.__name__}")
    places = []
    for number, layer in enumerate(layers):
        for field, key, x in _held(layer):
            shape: list[int | None] = list(x.shape[1:])
            if field in ("keys", "values", "compressed_states"):
                shape[-2] = None
            if len(x) != batch or (key is None and length not in (None, layer.get_seq_length())):
                raise refusal("does not cache one key for each token of each row")
            places.append(Place(number, field, key, x.dtype, tuple(shape)))
    if length and not places:
        raise refusal("keeps no cache")
    return places


def refusal(deed: str) -> TccError:
    return TccError(f"the model {deed}.\nCompile it with tcc.compile, and call that from your own loop.")


def _held(layer: Any) -> Iterator[tuple[str, Any, torch.Tensor]]:
    if getattr(layer, "keys", None) is not None and layer.keys.dim() > 2:
        yield from (("keys", None, layer.keys), ("values", None, layer.values))
    for field in _TABLES:
        yield from ((field, key, x) for key, x in getattr(layer, field, {}).items() if x is not None)


def tensors_of(own: Any) -> list[torch.Tensor]:
    return [x for layer in own.layers for _, _, x in _held(layer)]


def holding(own: Any, places: Sequence[Place], tensors: Sequence[Any]) -> Any:
    """A cache like the model's `own`, with other tensors."""
    made = copy.copy(own)
    made.layers = [copy.copy(layer) for layer in own.layers]
    for layer in made.layers:
        vars(layer).update({name: copy.copy(x) for name, x in vars(layer).items() if isinstance(x, dict)})
    for place, x in zip(places, tensors, strict=True):
        fields = vars(made.layers[place.layer])
        if place.key is None:
            fields[place.field] = x
        else:
            fields[place.field][place.key] = x
    return made


def in_place(own: Any, places: Sequence[Place], stores: Sequence[torch.Tensor], length: Any) -> Any:
    """A cache of `length` tokens over stores with room for more. A recurrent state of zeros is as good as none."""
    made = holding(own, places, stores)
    for number in {place.layer for place in places}:
        fields = vars(made.layers[number]) | {"cumulative_length": length}
        if "conv_states" in fields:
            fields["cumulative_length_linear"] = torch.full((), length, device=stores[0].device)
        if any(place.layer == number and place.field not in _RECURRENT for place in places):
            fields["stores"] = fields.pop("keys"), fields.pop("values")
            made.layers[number] = object.__new__(_in_place_kind(made.layers[number].__class__))
        vars(made.layers[number]).update(fields)
    return made


def with_source(decoder: Any, cross: Any) -> Any:
    """Adds the keys and values of cross-attention, which the model then takes as they are."""
    both = cache_utils.EncoderDecoderCache(decoder, cache_utils.DynamicCache())
    both.cross_attention_cache = cross
    both.is_updated = {number: layer.is_initialized for number, layer in enumerate(cross.layers)}
    return both


@cache
def _in_place_kind(kind: type) -> type:
    return type(kind.__name__, (_InPlace, kind), {"__module__": __name__})


class _InPlace:
    """Goes ahead of one of the library's layers. Token `i` has slot `i` of the stores, in a sliding layer too."""

    stores: tuple[torch.Tensor, torch.Tensor]
    cumulative_length: Any
    compressed_states: dict[str, torch.Tensor]
    compression_tails: dict[str, torch.Tensor]

    def get_seq_length(self) -> Any:
        return self.cumulative_length

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, Any]:
        return self.cumulative_length + query_length - self._first, self._first

    @property
    def _first(self) -> Any:
        """The first token that the next one can see."""
        window = getattr(self, "sliding_window", None)
        return torch.sym_max(self.cumulative_length - window + 1, 0) if window else 0

    def _seen(self, store: torch.Tensor, first: Any) -> torch.Tensor:
        return store.narrow(-2, first, self.cumulative_length - first)

    keys = property(lambda self: self._seen(self.stores[0], self._first))
    values = property(lambda self: self._seen(self.stores[1], self._first))

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        first, count, pair = self._first, key_states.shape[-2], (key_states, value_states)
        for store, new in zip(self.stores, pair, strict=True):
            if store.dtype is torch.float16 is not new.dtype:
                # An infinite key could go unnoticed, by getting no attention.
                new = new.masked_fill(new.abs() > torch.finfo(store.dtype).max, torch.nan)
            store.narrow(-2, self.cumulative_length, count).copy_(new)
        self.cumulative_length = self.cumulative_length + count
        return tuple(self._seen(store, first).to(new.dtype) for store, new in zip(self.stores, pair, strict=True))

    def update_compressed_states(
        self, states: Any, counts: Any, count: Any, group_size: int, name: str, tail: Any, groups: Any
    ) -> Any:
        """One slot for each whole group of tokens that are not padding. `counts` has how many there are so far."""
        store, length = self.compressed_states[name], counts.shape[1] - 1
        slots = counts.narrow(1, length - count, 1) // group_size + torch.arange(states.shape[1], device=store.device)
        store.scatter_(1, slots[..., None].expand_as(states), states)
        if tail is not None:
            self.compression_tails[name].copy_(tail)
        return store.narrow(1, 0, (length + group_size - 1) // group_size)
