"""Makes inputs for verifying a model when the user gives none."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import nn

from tcc.frontend.pytorch.copies import borrowed, copy_inputs
from tcc.frontend.pytorch.sources import Source
from tcc.relay_ir.errors import TccError

_SAMPLES = 3
_MOST_INPUTS = 4
# Odd sizes leave a tail after the last full vector, where mistakes hide.
_ANY_SHAPES = [(67,), (5, 33), (2, 3, 9, 11), (2, 7, 13), (1, 3, 32, 32), (1, 2, 5, 6, 7)]


def guess_inputs(source: Source) -> list[tuple[torch.Tensor, ...]]:
    """Positional inputs of several shapes that the eager model accepts, as few at a time as it will take."""
    for count in range(1, min(max(len(source.parameters), 1), _MOST_INPUTS) + 1):
        samples = (tuple(_filled(like, seed) for seed in range(count)) for like in _candidates(source.module))
        if accepted := list(islice((args for args in samples if _accepts(source.eager, args)), _SAMPLES)):
            return accepted
    raise TccError("cannot guess inputs that this model accepts.\nPass some as input_data.")


def _filled(like: torch.Tensor, seed: int) -> torch.Tensor:
    if not like.is_floating_point():
        return like.clone()
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like)


def _accepts(model: Any, args: tuple[torch.Tensor, ...]) -> bool:
    try:
        with torch.no_grad(), borrowed(model) as spare:
            spare(*copy_inputs(args))
    except Exception:
        # Models refuse an input with whatever error they like.
        return False
    return True


def _candidates(module: nn.Module | None) -> Iterator[torch.Tensor]:
    layers = [] if module is None else list(module.modules())
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.is_floating_point()]
    template = weights[0].detach() if weights else torch.empty(0)
    first = next((layer for layer in layers if isinstance(layer, nn.Embedding) or _shapes_for(layer)), None)
    if isinstance(first, nn.Embedding):
        generator = torch.Generator().manual_seed(0)
        for tokens in ((1, 7), (3, 5), (2, 16)):
            yield torch.randint(first.num_embeddings, tokens, generator=generator).to(template.device)
    for shape in (*_shapes_for(first), *_ANY_SHAPES):
        yield template.new_zeros(shape)


def _shapes_for(layer: Any) -> list[tuple[int, ...]]:
    """Shapes that suit a layer, from the attributes that torch's layers use for the size of their input."""
    if hasattr(layer, "in_channels") and hasattr(layer, "kernel_size"):
        rank = len(layer.kernel_size)
        sizes = [(2, 13), (1, 32), (3, 18), (1, 28), *([(1, 224)] if rank < 3 else [])]
        return [(batch, layer.in_channels, *[size] * rank) for batch, size in sizes]
    if hasattr(layer, "normalized_shape"):
        return [(*outer, *layer.normalized_shape) for outer in ((1,), (5,), (2, 7))]
    for name in ("in_features", "input_size", "embed_dim"):
        if hasattr(layer, name):
            return [(*outer, getattr(layer, name)) for outer in ((1,), (5,), (2, 7), (3, 4))]
    for name in ("num_features", "num_channels", "num_parameters"):
        if hasattr(layer, name):
            inner = ((), (19,), (5, 7), (9, 4), (3, 4, 5), (2, 2, 9))
            return [(2 + index % 2, getattr(layer, name), *sizes) for index, sizes in enumerate(inner)]
    return []
