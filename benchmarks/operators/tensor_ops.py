"""tinygrad's tensor operations, each as its PyTorch equivalent. The list gives no sizes, so they are chosen here."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.distributions import assert_same_distribution
from benchmarks.operators.cases import WORKLOADS, Function, Row, noise

_SMALLER = {512: 19, 1000: 37, 56: 10, 32: 4, 128: 9, 64: 8}
_MATRIX, _IMAGES = [512, 1000], [2, 32, 56, 56]


def _labels(x: Tensor, classes: int) -> Tensor:
    return (x.abs() * 1000).long() % classes


def _unpool(x: Tensor) -> Tensor:
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def _scatter(x: Tensor, updates: Tensor) -> Tensor:
    positions = (torch.arange(x.shape[1]) * 3 + torch.arange(len(x))[:, None]) % x.shape[1]
    return x.scatter(1, positions[:, ::2], updates)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    attend = partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)
    return attend(attn_mask=mask > -1), attend(is_causal=True)


_OPERATIONS: dict[str, tuple[Function, *tuple[list[int], ...]]] = {
    "sum": (lambda x: x.sum(0), _MATRIX),
    "prod": (lambda x: (x / 100 + 1).prod(1), _MATRIX),
    "max": (lambda x: tuple(x.max(0)), _MATRIX),
    "min": (lambda x: tuple(x.min(1)), _MATRIX),
    "any": (lambda x: (x > 2).any(0), _MATRIX),
    "all": (lambda x: (x > -2).all(1), _MATRIX),
    "isclose": (lambda a, b: a.isclose(b, 0.5, 0.125), _MATRIX, _MATRIX),
    "mean": (lambda x: x.mean((0, 2, 3)), _IMAGES),
    "var": (lambda x: x.var(0), _MATRIX),
    "std": (lambda x: x.std(1), _MATRIX),
    "std_mean": (torch.std_mean, _MATRIX),
    "softmax": (lambda x: x.softmax(0), _MATRIX),
    "log_softmax": (lambda x: x.log_softmax(1), _MATRIX),
    "logsumexp": (lambda x: x.logsumexp(1), _MATRIX),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), _MATRIX),
    "argmax": (lambda x: x.argmax(1), _MATRIX),
    "argmin": (torch.argmin, _MATRIX),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1), _IMAGES),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1), _IMAGES),
    "max_unpool2d": (_unpool, _IMAGES),
    "conv2d": (lambda x, w: F.conv2d(x, w, padding=1), _IMAGES, [64, 32, 3, 3]),
    "conv_transpose2d": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1), _IMAGES, [32, 32, 3, 3]),
    "dot": (torch.dot, [1000], [1000]),
    "matmul": (torch.matmul, _MATRIX, [1000, 128]),
    "einsum": (lambda a, b: torch.einsum("bij,kbj->ikb", a, b), [32, 128, 64], [56, 32, 64]),
    "cumsum": (lambda x: x.cumsum(1), _MATRIX),
    "cummax": (lambda x: tuple(x.cummax(1)), _MATRIX),
    "triu": (lambda x: x.triu(1), _MATRIX),
    "tril": (lambda x: x.tril(-1), _MATRIX),
    "interpolate": (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), _IMAGES),
    "scatter": (_scatter, _MATRIX, _MATRIX),
    "scatter_reduce": (lambda x, at, y: x.scatter_reduce(0, _labels(at, len(x)), y, "amax"), *[_MATRIX] * 3),
    "sort": (lambda x: tuple(x.sort(stable=True)), _MATRIX),
    "topk": (lambda x: tuple(x.topk(5)), _MATRIX),
    "linear": (F.linear, _MATRIX, [128, 1000], [128]),
    "sequential": (lambda x, a, b: F.linear(F.linear(x, a).relu(), b), _MATRIX, [128, 1000], [64, 128]),
    "layernorm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), _MATRIX, [1000], [1000]),
    "batchnorm": (lambda x, mean, spread, w, b: F.batch_norm(x, mean, spread.exp(), w, b), _IMAGES, *[[32]] * 4),
    "dropout": (lambda x: F.dropout(x, 0.25), _MATRIX),
    "one_hot": (lambda x: F.one_hot(_labels(x, 100), 100), [1000]),
    "scaled_dot_product_attention": (_attention, [2, 8, 128, 64], [2, 2, 128, 64], [2, 2, 128, 64], [128, 128]),
    "binary_crossentropy": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), (y > 0).to(x.dtype)), _MATRIX, _MATRIX),
    "binary_crossentropy_logits": (lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()), _MATRIX, _MATRIX),
    "sparse_categorical_crossentropy": (
        lambda x, y: F.cross_entropy(x, _labels(y, 10), ignore_index=3, label_smoothing=0.1),
        _MATRIX,
        [512],
    ),
    "cross_entropy": (lambda x, y: F.cross_entropy(x, y.softmax(1)), _MATRIX, _MATRIX),
    "nll_loss": (lambda x, y, w: F.nll_loss(x, _labels(y, len(w)), w.exp()), _MATRIX, [512], [1000]),
}


def _inputs(shapes: Sequence[list[int]]) -> tuple[Tensor, ...]:
    return tuple(noise(shape, seed=n) for n, shape in enumerate(shapes))


def _compare_dropout(actual: Tensor, expected: Tensor, inputs: Sequence[Tensor]) -> None:
    assert_same_distribution(*((x / inputs[0]).round(decimals=4) for x in (actual, expected)))


def rows(small: bool) -> list[Row]:
    found = []
    for name in (WORKLOADS / "tensor_ops.txt").read_text().split():
        function, *shapes = _OPERATIONS[name]
        shapes = [[_SMALLER.get(n, n) if small else n for n in shape] for shape in shapes]
        compare = _compare_dropout if name == "dropout" else None
        found.append(Row("tensor", name, " ".join(map(str, shapes)), function, partial(_inputs, shapes), 0, compare))
    return found
