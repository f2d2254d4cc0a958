"""Operators written as other torch calls, where PyTorch's own decomposition is missing, slow or inexact."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

aten = torch.ops.aten
REWRITES: dict[str, Callable[..., Any]] = {}
Function = TypeVar("Function", bound=Callable[..., Any])


def rewrite(*names: str) -> Callable[[Function], Function]:
    """Registers for one overload or for all, as the ATen table does. Returning `NotImplemented` declines."""

    def register(function: Function) -> Function:
        REWRITES.update(dict.fromkeys(names, function))
        return function

    return register


@rewrite("_assert_async", "_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range")
@rewrite("sym_constrain_range_for_size", "record_stream")
def nothing(*args: Any, **kwargs: Any) -> None:
    return None


@rewrite("batch_norm")
def batch_norm(*args: Any) -> Tensor:
    """Without the choice between cuDNN and the rest."""
    return native_batch_norm(*args[:-1])[0]


@rewrite("native_batch_norm", "_native_batch_norm_legit.default")
def native_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """The schema does not say that training writes to the running statistics."""
    if not training:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)
    if mean is not None:
        seen = torch.var_mean(x.to(torch.promote_types(x.dtype, torch.float32)), [0, *range(2, x.dim())])
        for running, new in zip((variance, mean), seen, strict=True):
            running.copy_(momentum * new + (1 - momentum) * running)
    return aten._native_batch_norm_legit.no_stats(x, weight, bias, True, momentum, eps)


@rewrite("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return x if not train or p == 0 else NotImplemented


@rewrite("equal")
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@rewrite("as_strided_scatter")
def as_strided_scatter(x: Tensor, patch: Tensor, size: Any, stride: Any, offset: Any = None) -> Tensor:
    result = x.new_empty_strided(x.shape, x.stride()).copy_(x)
    result.as_strided(size, stride, 0 if offset is None else offset - x.storage_offset()).copy_(patch)
    return result


@rewrite("diagonal_scatter")
def diagonal_scatter(x: Tensor, patch: Tensor, *args: int) -> Tensor:
    result = x.clone()
    result.diagonal(*args).copy_(patch)
    return result
