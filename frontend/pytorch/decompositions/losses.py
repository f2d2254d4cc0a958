"""Rewrites for margin losses, segment reductions, and the backward passes of distances and embedding bags."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tcc.frontend.aten.embeddings import MAX, MEAN
from tcc.frontend.pytorch.decompositions.operators import decomposes, expect

_MEAN_REDUCTION = 1


@decomposes("nll_loss_forward", "nll_loss2d_forward")
def check_targets(x: Tensor, target: Tensor, *options: Any) -> Any:
    """PyTorch's decomposition, which does the rest, would take fewer targets than there are predictions."""
    for size, count in zip((x.shape[0], *x.shape[2:]) if x.dim() > 1 else (), target.shape, strict=False):
        if not statically_known_true(size == count):
            expect(target.new_full((), size, dtype=torch.int64) == count, "there is not one target for each prediction")
    return NotImplemented


def _norm_backward(gradient: Tensor, difference: Tensor, p: float, distance: Tensor) -> Tensor:
    gradient, distance, size = gradient.unsqueeze(-1), distance.unsqueeze(-1), difference.abs()
    if p in (0, 1, math.inf):
        return gradient * difference.sign() * (size == distance if p == math.inf else p)
    slope = difference.sign() * size ** (p - 1) / distance ** (p - 1)
    return torch.where((distance == 0) | (size == 0), 0, gradient * slope)


@decomposes("_cdist_backward")
def cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distance: Tensor) -> Tensor:
    return _norm_backward(gradient, a.unsqueeze(-2) - b.unsqueeze(-3), p, distance).sum(-2)


@decomposes("_pdist_backward")
def pdist_backward(gradient: Tensor, x: Tensor, p: float, distance: Tensor) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    pull = _norm_backward(gradient, x[first] - x[second], p, distance)
    return torch.zeros_like(x).index_add(0, first, pull).index_add(0, second, -pull)


@decomposes("binary_cross_entropy")
def binary_cross_entropy(x: Tensor, target: Tensor, *options: Any) -> Any:
    """Only the checks, which PyTorch's decomposition leaves out."""
    for name, each in (("input", x), ("target", target)):
        expect((each >= 0) & (each <= 1), f"all elements of {name} should be between 0 and 1")
    return NotImplemented


@decomposes("multi_margin_loss")
def multi_margin(x: Tensor, target: Tensor, *options: Any) -> Tensor:
    """PyTorch's decompositions of the margin losses give one sample's loss an axis that eager does not."""
    return NotImplemented if target.dim() else torch.ops.aten.multi_margin_loss(x, target, *options).reshape(())


@decomposes("multilabel_margin_loss_forward")
def multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    expect((target >= -1) & (target < (x.shape[-1] if x.dim() else 1)), "the target is out of range")
    loss, is_target = torch.ops.aten.multilabel_margin_loss_forward(x, target, reduction)
    return loss if x.dim() > 1 else loss.reshape(()), is_target


def _per_sample(gradient: Tensor, rows: Tensor, reduction: int) -> Tensor:
    return gradient.reshape(-1, 1) / (rows.numel() if reduction == _MEAN_REDUCTION else rows.shape[1])


@decomposes("multi_margin_loss_backward")
def multi_margin_backward(
    gradient: Tensor, x: Tensor, target: Tensor, p: int, margin: float, weight: Any = None, reduction: int = 1
) -> Tensor:
    rows, target = torch.atleast_2d(x), target.reshape(-1, 1)
    excess = margin - rows.gather(1, target) + rows
    slope = torch.where(excess > 0, torch.ones_like(excess) if p == 1 else 2 * excess, 0).scatter(1, target, 0)
    slope = slope if weight is None else slope * weight.reshape(-1)[target]
    return (slope.scatter(1, target, -slope.sum(1, keepdim=True)) * _per_sample(gradient, rows, reduction)).view(
        x.shape
    )


@decomposes("multilabel_margin_loss_backward")
def multilabel_margin_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    rows, target, is_target = torch.atleast_2d(x, target, is_target)
    listed, at = (target < 0).cumsum(1) == 0, target.clamp(min=0)
    violated = (1 - rows.gather(1, at).unsqueeze(2) + rows.unsqueeze(1) > 0) & listed.unsqueeze(2)
    violated = (violated & (is_target == 0).unsqueeze(1)).to(x.dtype)
    return (violated.sum(1).scatter_add(1, at, -violated.sum(2)) * _per_sample(gradient, rows, reduction)).view(x.shape)


def _bags(gradient: Tensor, indices: Tensor, offsets: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    """Each index's bag, and whether it counts."""
    bag = torch.bucketize(torch.arange(indices.numel(), device=indices.device), offsets, right=True) - 1
    return bag.clamp(0, gradient.shape[0] - 1), (indices != padding) & (bag < gradient.shape[0])


@decomposes("_embedding_bag_backward")
def embedding_bag_backward(gradient: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    _, _, maxima, rows, by_frequency, mode, sparse, weights = options[:8]
    padding = options[8] if len(options) > 8 else -1
    if sparse or by_frequency:
        return NotImplemented
    bag, counted = _bags(gradient, indices, offsets, padding)
    sizes = bag.new_zeros(gradient.shape[0]).index_add(0, bag, counted.long()).unsqueeze(1)
    table = gradient.new_zeros(rows, gradient.shape[1])
    if mode == MAX:
        return table.scatter_add(0, maxima.long(), torch.where(sizes > 0, gradient, 0))
    shares = (gradient / sizes if mode == MEAN else gradient)[bag]
    shares = shares if weights is None else shares * weights.unsqueeze(1)
    return table.index_add(0, indices, torch.where(counted.unsqueeze(1), shares, 0))


@decomposes("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(gradient: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    bag, counted = _bags(gradient, indices, offsets, (*options, -1)[2])
    return torch.where(counted, (gradient[bag] * table[indices]).sum(1), 0)


@decomposes("segment_reduce")
def segment_reduce(
    x: Tensor, reduce: str, *, lengths: Any = None, offsets: Any = None, axis: int = 0, initial: Any = None, **rest: Any
) -> Tensor:
    if lengths is not None and not rest.get("unsafe"):
        expect(lengths >= 0, "segment_reduce expects no negative lengths")
        expect(lengths.sum(-1) == x.shape[lengths.dim() - 1], "segment_reduce expects lengths that sum to the axis's")
    offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0)) if offsets is None else offsets.long()
    axis, count = offsets.dim() - 1, offsets.shape[-1] - 1
    places = torch.arange(x.shape[axis], device=x.device).expand(*offsets.shape[:-1], -1)
    trailing = (..., *[None] * (x.dim() - offsets.dim()))
    # Elements before the first segment and after the last go to two spare ones.
    segments = torch.searchsorted(offsets, places.contiguous(), right=True)[trailing].expand(x.shape)
    start = {"max": -math.inf, "min": math.inf, "prod": 1}.get(reduce, 0) if initial is None else initial
    result = x.new_full((*x.shape[:axis], count + 2, *x.shape[axis + 1 :]), start)
    combine = {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce)
    result = result.scatter_reduce(axis, segments, x, combine).narrow(axis, 1, count)
    sizes = offsets.diff()[trailing]
    return result / (sizes if initial is None else sizes.clamp(min=1)) if reduce == "mean" else result.contiguous()
