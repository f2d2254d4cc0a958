"""Winograd's convolution keeps NaN, infinity, overflow and an outlier's rounding to the outputs that see them."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tcc
from tests.codegen.test_anchors import WIDTHS, SideBySide
from tests.sweeps.graphs import compiler

EVERY = slice(None)
# Each is a layer's channels, outputs and padding, and its input's images, height and width.
LAYERS = [(32, 32, 1, 1, 32, 32), (35, 43, 1, 2, 29, 27), (40, 72, (2, 0), 3, 17, 22), (96, 96, 1, 1, 9, 9)]
PLACES = {
    "one number": (-1, 3, 5, 6),
    "one pixel": (0, EVERY, 4, 3),
    "the first corner": (0, -1, 0, 0),
    "the last corner": (-1, -1, -1, -1),
    "a row": (0, 0, 3, EVERY),
    "a column": (EVERY, EVERY, EVERY, 7),
    "a region": (0, EVERY, slice(6), slice(7)),
    "a lattice": (EVERY, 1, slice(None, None, 5), slice(None, None, 5)),
}


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled(model, x, **options):
    module = tcc.compile(model.eval(), x, **options)
    assert any("winograd" in kernel.name for kernel in module.kernels)
    return module


@functools.cache
def layers(cpu):
    model = SideBySide([nn.Conv2d(c, o, 3, padding=padding, bias=False) for c, o, padding, *_ in LAYERS])
    inputs = tuple(torch.randn(n, c, height, width) for c, _, _, n, height, width in LAYERS)
    module = compiler(cpu, "c")(model.eval(), inputs)
    assert sum("winograd" in kernel.name for kernel in module.kernels) == len(LAYERS)
    return model, inputs, module


def assert_rounds_by_its_own_window(got, layer, x):
    """What is not finite is as in float64. Each other output's error is small beside its own products."""
    weight, x = layer.weight.double(), x.double()
    want, scale = F.conv2d(x, weight, padding=layer.padding), F.conv2d(x**2, weight**2, padding=layer.padding).sqrt()
    finite = want.isfinite()
    torch.testing.assert_close(got.double()[~finite], want[~finite], equal_nan=True)
    assert ((got - want).abs() <= 1e-4 * scale)[finite].all()


@pytest.mark.parametrize("cpu", WIDTHS)
@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, 1e3, -1e4, 1e6, 1e30, 3e38, 1e-6, 0.0])
def test_a_number_reaches_only_the_outputs_that_see_it(number, cpu):
    model, inputs, module = layers(cpu)
    for place in PLACES.values() if abs(number) != 3e38 else [PLACES["one number"], PLACES["a lattice"]]:
        changed = [x.clone() for x in inputs]
        for x in changed:
            x[place] = number
        for got, layer, x in zip(module(*changed), model.layers, changed, strict=True):
            assert_rounds_by_its_own_window(got, layer, x)


def test_an_outlier_is_found_at_every_position_of_a_patch():
    layer, x = nn.Conv2d(32, 32, 3, padding=1, bias=False), torch.randn(16, 32, 16, 16)
    for image in range(16):
        x[image, image, 4 + image // 4, 4 + image % 4] = 1e5
    assert_rounds_by_its_own_window(compiled(layer, x)(x), layer, x)


def test_a_large_channel_with_small_weights_hides_no_outlier():
    layer, x = nn.Conv2d(32, 32, 3, padding=1, bias=False), torch.randn(1, 32, 32, 32)
    layer.weight[:, 0] *= 1e-6
    x[:, 0] *= 1e6
    x[0, 1, 9, 9] = 1e6
    assert_rounds_by_its_own_window(compiled(layer, x)(x), layer, x)


@pytest.mark.parametrize(("channels", "side"), [(32, 32), (96, 9)])
@pytest.mark.parametrize("number", [math.inf, 1e6])
def test_weights_of_zero_stay_zero(number, channels, side):
    layer, x = nn.Conv2d(channels, channels, 3, padding=1, bias=False), torch.randn(1, channels, side, side)
    layer.weight[torch.rand_like(layer.weight) < 0.5] = 0
    x[0, 1, 5, 5] = number
    assert_rounds_by_its_own_window(compiled(layer, x)(x), layer, x)


@pytest.mark.parametrize("number", [math.nan, math.inf, 3e38])
def test_weights_that_the_transform_would_spoil_are_multiplied_directly(number):
    layer, x = nn.Conv2d(32, 32, 3, bias=False).eval(), torch.rand(1, 32, 32, 32) + 1e-3
    layer.weight[2, 3, 1, 1] = number
    assert_rounds_by_its_own_window(tcc.compile(layer, x)(x), layer, x)


@pytest.mark.parametrize("threads", [1, 5])
def test_a_nan_stays_in_its_windows_through_fused_layers_of_any_size(threads):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(24, 40, 3), nn.Conv2d(40, 24, 3, padding=1)

        def forward(self, x):
            return (self.second(self.first(F.pad(x.tanh(), (1, 1, 1, 1))).relu()) + x).relu()

    model, axes = Block(), {0: Dim("batch"), 2: Dim("height"), 3: Dim("width")}
    module = compiled(model, torch.randn(2, 24, 30, 30), dynamic_shapes=(axes,), threads=threads)
    for images, height, width in [(1, 2, 3), (3, 13, 7), (2, 33, 42)]:
        x = torch.randn(images, 24, height, width)
        x[-1, 5, -1, width // 2] = math.nan
        torch.testing.assert_close(module(x), model(x), equal_nan=True)


def test_a_deep_stack_rounds_about_as_eager_does():
    stack = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32, momentum=1), nn.ReLU()) for _ in range(3)]
    stack += [(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32, momentum=1), nn.ReLU()) for _ in range(30)]
    model, x = nn.Sequential(*(layer for block in stack for layer in block)), torch.randn(2, 32, 32, 32)
    model(x)
    module, exact = compiled(model, x), copy.deepcopy(model).double()(x.double())
    assert (module(x) - exact).norm() <= 1.5 * (model(x) - exact).norm()
