"""Any configuration in a ranked list is right: modules built from ones drawn at random match eager.

TCC_CHOICE_SEEDS=20 tries that many draws.
"""

import math
import os
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import tcc
from tcc.codegen.options import Options
from tests.codegen.cuda.harness import TARGET, agrees, integers, randn, together
from tests.frontend.agreement import assert_agrees

attend = F.scaled_dot_product_attention


def layer(kernel, dtype=torch.float32, **options):
    weight = randn(*kernel, dtype=dtype) / math.prod(kernel[1:]) ** 0.5
    return lambda x: F.conv2d(x, weight, **options).relu()


def convolution(shape, kernel, dtype=torch.float32, **options):
    return layer(kernel, dtype, **options), randn(*shape, dtype=dtype)


def floats():
    expand, depthwise = layer((21, 5, 1, 1)), layer((21, 1, 3, 3), groups=21)
    weight = randn(75, 256) / 16
    return 1e-4, [
        (lambda x: F.linear(x, weight).relu(), randn(131, 256)),
        (lambda x: F.linear(x, weight), randn(1, 256)),
        (torch.matmul, randn(2, 33, 21), randn(21, 70)),
        convolution((2, 3, 11, 9), (10, 3, 3, 2), stride=2, padding=1),
        convolution((1, 16, 7, 6), (18, 8, 3, 3), groups=2, padding=(2, 0)),
        convolution((2, 19, 9, 11), (21, 19, 3, 3), padding=1),
        convolution((1, 32, 13, 6), (40, 32, 3, 3)),
        convolution((2, 21, 9, 13), (21, 1, 3, 5), groups=21, padding=2, stride=(1, 2)),
        convolution((1, 12, 6, 7), (12, 4, 3, 3), groups=3, padding=1),
        (lambda x: depthwise(expand(x)), randn(1, 5, 13, 14)),
        (partial(attend, is_causal=True), randn(2, 70, 24), randn(2, 70, 24) * 2, randn(2, 70, 10)),
        (attend, randn(2, 3, 20), randn(2, 37, 20), randn(2, 37, 13), randn(3, 37) > -1),
        (lambda x: (x.softmax(1), x.argmax(1), x.sum(0), x.t().contiguous()), randn(37, 301)),
        (lambda x: (x.amax(0), x.log_softmax(0)), randn(70, 128)),
        (lambda x: (x.cumsum(0), x.cumsum(1), *x.sort(stable=True)), randn(5, 70)),
        (lambda x, at: (x.scatter(0, at, -x), x.scatter_add(0, at, x)), randn(6, 70), integers(6, 6, 70)),
    ]


def bfloats():
    r = partial(randn, dtype=torch.bfloat16)
    return 3e-2, [
        (torch.matmul, r(67, 128) / 8, r(128, 41)),
        convolution((1, 7, 9, 8), (19, 7, 3, 3), torch.bfloat16, padding=1),
        convolution((1, 20, 9, 8), (20, 1, 3, 3), torch.bfloat16, groups=20),
        (attend, r(2, 35, 24), r(2, 70, 24), r(2, 70, 10)),
        (lambda x: x.softmax(1), r(9, 131)),
    ]


def int8s():
    def codes(*shape):
        return (integers(256, *shape) - 128).to(torch.int8)

    weight, kernel = codes(256, 45), codes(19, 6, 3, 3)
    return 0, [
        (lambda x: x.int() @ weight.int(), codes(70, 256)),
        (lambda x: x.int() @ weight[:37].int(), codes(3, 37)),
        (lambda x: F.conv2d(x.int() - 5, kernel.int(), padding=1), codes(2, 6, 7, 9)),
    ]


class Draws:
    def __init__(self, seed):
        self.random, self.ranks = random.Random(seed), []

    def __call__(self, choices):
        self.ranks.append(self.random.randrange(len(choices)))
        return choices[self.ranks[-1]]


@pytest.fixture(params=range(int(os.environ.get("TCC_CHOICE_SEEDS", "1"))))
def compile_drawn(request, monkeypatch):
    def build(*arguments, **options):
        draws = Draws(request.param)
        monkeypatch.setattr("tcc.targets.Options", partial(Options, pick=draws))
        module = tcc.compile(*arguments, **options)
        assert sum(rank > 0 for rank in draws.ranks) >= len(draws.ranks) // 4 > 0
        assert all(kernel.configuration for kernel in module.kernels)
        return module

    return build


def check(module, target, model, inputs, tolerance):
    if target == "c":
        assert_agrees(module, model, inputs, rtol=tolerance, atol=tolerance)
    else:
        agrees(module, model, inputs, tolerance)


@pytest.mark.parametrize("target", ["c", TARGET])
@pytest.mark.parametrize("kind", [floats, bfloats, int8s])
def test_drawn_configurations_match_eager(kind, target, compile_drawn):
    tolerance, cases = kind()
    model, inputs = together(cases)
    check(compile_drawn(model, inputs, target=target), target, model, inputs, tolerance)


@pytest.mark.parametrize("target", ["c", TARGET])
def test_drawn_configurations_follow_dynamic_sizes(target, compile_drawn):
    dense, depthwise = layer((18, 16, 3, 3), padding=1), layer((16, 1, 3, 3), groups=16, padding=1)
    weight = randn(16, 70) / 4

    def model(image):
        x = image.flatten(2).mT
        return dense(image), depthwise(image), x @ weight, x.mT @ x / 64, attend(x, x, x), x.softmax(1), x.cumsum(1)

    sizes = {0: Dim("batch"), 2: Dim("height"), 3: Dim("width")}
    module = compile_drawn(model, randn(2, 16, 5, 6), target=target, dynamic_shapes=[sizes])
    for shape in [(1, 16, 1, 1), (2, 16, 11, 13)]:
        check(module, target, model, (randn(*shape),), 1e-4)
