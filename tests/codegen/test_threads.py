"""Kernels divide their work by the number of threads, and give the same bits for any number."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import tcc
from tests.codegen.cuda.harness import randn, together
from tests.codegen.test_choices import convolution, layer

THREADS = (2, 3, 16, 64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_on_any_threads(module, model, *inputs):
    alone = module.context(threads=1)(*inputs)
    torch.testing.assert_close(alone, model(*inputs), rtol=1e-4, atol=1e-4, equal_nan=True)
    for threads in THREADS:
        torch.testing.assert_close(module.context(threads=threads)(*inputs), alone, rtol=0, atol=0, equal_nan=True)


def test_winograd_in_blocks_and_in_stages():
    cases = [convolution((2, 19, 41, 38), (21, 19, 3, 3), padding=1), convolution((1, 96, 13, 14), (150, 96, 3, 3))]
    cases.append(convolution((1, 16, 90, 101), (40, 16, 3, 3)))
    for _, x in cases:
        x[0, 3, 5, 6] = math.nan
    model, inputs = together(cases)
    module = tcc.compile(model, inputs)
    assert sum("winograd" in kernel.name for kernel in module.kernels) == len(cases)
    assert_same_on_any_threads(module, model, *inputs)


def test_short_products_bands_of_rows_and_parts_of_keys():
    def linear(rows, depth, columns):
        weight = randn(depth, columns) / depth**0.5
        return lambda x: (x @ weight).relu(), randn(rows, depth)

    model, inputs = together(
        [
            linear(1, 300, 215),
            linear(3, 260, 400),
            linear(13, 700, 100),
            linear(50, 40, 470),
            convolution((1, 24, 31, 13), (24, 1, 5, 5), groups=24, padding=2),
            (F.scaled_dot_product_attention, randn(2, 1, 32), randn(2, 530, 32), randn(2, 530, 32)),
            (lambda x: (x.mean(0), x.softmax(1)), randn(200, 120)),
        ]
    )
    assert_same_on_any_threads(tcc.compile(model, inputs), model, *inputs)


@pytest.mark.parametrize("shapes", [None, [{0: Dim("rows")}]])
def test_only_independent_launches_share_a_barrier(shapes):
    weights, x = [randn(96, 96) / 10 for _ in range(5)], randn(70, 96)

    def model(x):
        q, k, v = ((x @ weights[0] @ weights[1]) @ weight for weight in weights[2:])
        return F.scaled_dot_product_attention(q[None], k[None], v[None])

    module = tcc.compile(model, x, dynamic_shapes=shapes)
    assert "tcc_launch_siblings(" in module.source
    assert_same_on_any_threads(module, model, x)
    assert all(seconds > 0 for _, seconds in module.context(threads=3).profile(x, calls=1))


def test_integer_products_in_slices():
    weight, x = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(500, 300), (2, 500)])

    def model(x):
        return x.int() @ weight.int()

    assert_same_on_any_threads(tcc.compile(model, x), model, x)


def test_dynamic_sizes():
    dense, weight = layer((32, 32, 3, 3), padding=1), randn(32, 700) / 6

    def model(image):
        return F.layer_norm(dense(image).flatten(2).mT @ weight, [700])

    module = tcc.compile(model, randn(2, 32, 24, 24), dynamic_shapes=[{0: Dim("batch"), 2: Dim("h"), 3: Dim("w")}])
    assert any("winograd" in kernel.name for kernel in module.kernels)
    for shape in [(1, 32, 1, 2), (1, 32, 5, 7), (3, 32, 30, 33)]:
        assert_same_on_any_threads(module, model, randn(*shape))
