"""The schedules and rules of a backward pass, against eager's own operators on awkward sizes."""

import math
import random
from functools import partial

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import tcc
from tcc.codegen.options import Options
from tests.codegen.cuda.harness import randn
from tests.frontend.agreement import Interpreted, assert_agrees

aten = torch.ops.aten
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def convolution(shape, kernel, stride=1, padding=0, dilation=1, groups=1, transposed=False, dtype=torch.float32):
    """A backward pass, and the gradient, input and weights for it."""
    per_axis = [[n] * (len(shape) - 2) if isinstance(n, int) else list(n) for n in (stride, padding, dilation)]
    options = (*per_axis, transposed, [0] * (len(shape) - 2), groups)
    x, w = randn(*shape, dtype=dtype), randn(*kernel, dtype=dtype) / 4
    y = aten.convolution(x, w, None, *options)
    return (
        lambda gradient, x, w: aten.convolution_backward(gradient, x, w, [y.shape[1]], *options, [True] * 3),
        *(randn(*y.shape, dtype=dtype) / 4, x, w),
    )


def channels_last(function, *operands):
    return function, *(x.contiguous(memory_format=torch.channels_last) for x in operands)


def batch_norm(*shape, training=True, offset=0):
    def step(gradient, x, weight, bias, *running):
        results = aten._native_batch_norm_legit_functional(x, weight, bias, *running, training, 0.3, 1e-3)
        backward = aten.native_batch_norm_backward(
            gradient, x, weight, *running, *results[1:3], training, 1e-3, [True] * 3
        )
        return results[0], *results[3:], *backward

    return step, randn(*shape) / 8, randn(*shape) + offset, *randn(3, shape[1]).unbind(), randn(shape[1]).exp()


def attention(queries, keys, depth, heads=(2, 2), is_causal=False, mask=None, dtype=torch.float32):
    def step(gradient, q, k, v, *masks):
        options = {"attn_mask": masks[0]} if masks else {}
        results = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, **options)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(gradient, q, k, v, *results, 0.0, is_causal, **options)

    pairs = (randn(2, 2, *sizes, depth, dtype=dtype) for sizes in zip(heads, (queries, keys), strict=True))
    return step, *(x.clone() for pair in pairs for x in pair), *([randn(*mask).relu().log()] if mask else [])


def run_together(cases, build):
    """One module for all, since building it takes most of the time."""

    def model(*operands):
        return [function(*each) for (function, *_), each in zip(cases, operands, strict=True)]

    inputs = tuple([x.clone() for x in operands] for _, *operands in cases)
    assert_agrees(build(model, inputs), model, inputs, **CLOSE)


def common():
    return [
        convolution((3, 19, 7, 9), (21, 19, 3, 3), padding=1),
        convolution((2, 3, 23, 20), (10, 3, 3, 2), stride=2, padding=(1, 0)),
        convolution((2, 21, 9, 8), (21, 1, 3, 3), stride=(1, 2), padding=1, groups=21),
        convolution((5, 6, 300), (4, 3, 3), padding=5, dilation=2, groups=2),
        attention(70, 139, 20, mask=(2, 1, 70, 139)),
        batch_norm(4, 19, 12, 11, offset=30),
    ]


def rare():
    return [
        convolution((9, 40, 3, 3), (112, 40, 3, 3), padding=1),
        channels_last(*convolution((2, 20, 5, 4), (18, 20, 3, 2), padding=1)),
        convolution((3, 100, 21, 20), (24, 100, 1, 1)),
        convolution((2, 8, 7, 6), (16, 8, 1, 1), stride=2),
        convolution((1, 4, 2, 1), (3, 4, 1, 1), stride=3, padding=2),
        convolution((2, 4, 12, 13), (6, 2, 3, 3), stride=(2, 3), padding=(3, 1), dilation=(2, 2), groups=2),
        convolution((2, 3, 17, 16), (5, 3, 5, 5), padding=2),
        convolution((2, 3, 17, 16), (5, 3, 4, 4), stride=4),
        convolution((2, 5, 6, 7), (15, 1, 3, 3), padding=1, groups=5),
        convolution((2, 144, 6, 7), (144, 1, 5, 5), padding=2, groups=144),
        convolution((2, 3, 5, 6, 7), (4, 3, 2, 3, 3), stride=(1, 2, 1), padding=1),
        convolution((2, 6, 5, 4), (6, 5, 3, 3), stride=2, padding=1, transposed=True),
        convolution((2, 5, 6, 7), (9, 5, 3, 3), padding=1, dtype=torch.float64),
        attention(131, 131, 40, heads=(4, 2), is_causal=True),
        attention(9, 70, 32, is_causal=True, dtype=torch.float64),
        attention(64, 1, 3),
        batch_norm(101, 5),
        batch_norm(200, 33),
        batch_norm(6, 3, 2, 3),
        batch_norm(2, 4, 3, 5, 7, training=False),
    ]


def test_gradients_match_eager():
    run_together(common(), tcc.compile)


def test_winograd_takes_weights_at_run_time_and_leaves_those_that_it_would_spoil():
    def convolve(x, w):
        return F.conv2d(x, w, padding=1), F.conv2d(x[:, :32], w[:32, :37].flip(2, 3).transpose(0, 1))

    x, w = randn(2, 37, 21, 19), randn(41, 37, 3, 3) / 18
    compiled = tcc.compile(convolve, (x, w))
    assert sum("winograd" in kernel.name for kernel in compiled.kernels) == 2
    x[:, 3] = x[:, 3].abs() + 1
    for number in (0.0, 1e30, math.inf, math.nan):
        w[2, 3, 1, 1] = number
        assert_agrees(compiled, convolve, (x, w), **CLOSE)


def test_the_rules_match_eager_in_the_interpreter():
    run_together(rare(), Interpreted)


@pytest.mark.slow
@pytest.mark.parametrize(("cases", "target"), [(rare, "c"), (common, "cuda-sim")])
def test_rarer_gradients_match_eager(cases, target):
    run_together(cases(), partial(tcc.compile, target=target))


@pytest.mark.slow
def test_any_configuration_is_right(monkeypatch):
    monkeypatch.setattr("tcc.targets.Options", partial(Options, pick=random.Random(0).choice))
    run_together(common(), tcc.compile)


@pytest.mark.slow
def test_one_module_serves_any_batch_and_image():
    def gradients(x, w):
        gradient = aten.convolution(x, w, None, *options).sin()
        return aten.convolution_backward(gradient, x, w, None, *options, [True, True, False])[:2]

    options, w = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1), randn(7, 17, 3, 3) / 4
    sizes = {0: Dim("batch", min=2), 2: Dim("height", min=2), 3: Dim("width", min=2)}
    compiled = tcc.compile(gradients, (randn(4, 17, 20, 15), w), dynamic_shapes=(sizes, None))
    for shape in [(4, 17, 20, 15), (2, 17, 2, 3), (7, 17, 11, 4)]:
        assert_agrees(compiled, gradients, (randn(*shape), w), **CLOSE)


@pytest.mark.slow
def test_one_module_serves_any_lengths():
    step, *example = attention(40, 150, 8, is_causal=True)
    queries, keys = ({2: Dim(name, min=2)} for name in ("queries", "keys"))
    compiled = tcc.compile(
        lambda a, b, c, d: step(a, b, c, d), tuple(example), dynamic_shapes=(queries, queries, keys, keys)
    )
    for lengths in [(2, 3), (77, 40), (130, 201)]:
        assert_agrees(compiled, step, attention(*lengths, 8)[1:], **CLOSE)
