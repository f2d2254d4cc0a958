"""What lies between int8 layers works on codes where it can, and still gives eager's numbers and NaNs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tcc
from tests.precision.test_integer_kernels import build
from tests.precision.test_lowering import error


class Hourglass(nn.Module):
    """Pooling, a skip, resizing and a gate. Only `shown` is read for anything but another layer."""

    def __init__(self):
        super().__init__()
        self.first, self.inner, self.joined = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 1), nn.Conv2d(16, 8, 1)
        self.depthwise, self.last = nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 1)
        self.pooled, self.gate, self.head = nn.Conv2d(3, 4, 1), nn.Conv2d(8, 8, 1), nn.Linear(8, 4)

    def forward(self, image):
        skip = F.relu6(self.first(image))
        shown = self.inner(F.max_pool2d(skip, 3, 2, 1))
        x = self.joined(torch.cat([F.interpolate(shown, scale_factor=2, mode="bilinear"), skip], 1))
        y = self.last(self.depthwise(F.silu(x)))
        gated = y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        masked = image.masked_fill(torch.arange(image.shape[-1]) % 2 == 1, -math.inf)
        return shown, y[:, :3], self.head(gated.amax((2, 3))), self.pooled(F.max_pool2d(masked, 3, 2, 1))


@pytest.mark.parametrize("target", ["c", pytest.param("cuda-sim", marks=pytest.mark.slow)])
@torch.no_grad()
def test_codes_and_marks_pass_through_pools_joins_and_gates(target):
    torch.manual_seed(0)
    model, image = Hourglass().eval(), torch.randn(2, 3, 24, 20)
    module = tcc.compile(model, image, target=target, precision="int8", calibration=[image])
    assert all(error(*pair) < 0.03 for pair in zip(module(image), model(image), strict=True))
    image[1, 2, 11, 10] = math.nan
    for actual, expected in zip(module(image), model(image), strict=True):
        assert 0 < expected.isnan().float().mean() < 1
        torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05, equal_nan=True)


@torch.no_grad()
def test_a_faint_image_keeps_its_own_range_beside_a_bright_one():
    def model(image):
        faint = first(image)
        return second(faint), joined(torch.cat([faint, faint * 1000], 1))

    torch.manual_seed(0)
    first, second, joined = (nn.Conv2d(n, 4, 1, bias=False) for n in (4, 4, 8))
    image = torch.randn(1, 4, 6, 6)
    assert error(tcc.compile(model, image, precision="int8", calibration=[image])(image)[0], model(image)[0]) < 0.03


@torch.no_grad()
def test_integer_sums_fill_a_depthwise_ring():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 72, 1), nn.Hardswish(), nn.Conv2d(72, 72, 3, 2, 1, groups=72))
    image = torch.randn(1, 16, 150, 130)
    module = tcc.compile(model, image, precision="int8", calibration=[image])
    assert any(kernel.name.startswith("depthwise_conv") for kernel in module.kernels)
    assert error(module(image), model(image)) < 0.02


@torch.no_grad()
def test_gelu_is_shortened_only_ahead_of_rounding():
    def model(x, shown):
        return layer(F.gelu(x)), layer(y := F.gelu(shown)), y

    layer, x = nn.Linear(1, 1, bias=False), torch.cat([torch.linspace(-6, 6, 201), torch.tensor([-1e30, 1e30, -50])])
    layer.weight.fill_(1)
    inputs = x[:, None], x[:, None].clone()
    rounded, _, exact = tcc.compile(model, inputs, precision="int8")(*inputs)  # a row of one number loses nothing
    torch.testing.assert_close(rounded, F.gelu(inputs[0]), rtol=1e-5, atol=3e-4)
    torch.testing.assert_close(exact, F.gelu(inputs[0]))


@pytest.mark.parametrize(
    "machine", ["x86-64-v4-bf16", pytest.param("simulated x86-64-v4-bf16", marks=pytest.mark.slow)]
)
def test_attention_multiplies_pairs_of_bfloats(machine, monkeypatch):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    def operands(keys):
        q, k, v = (torch.randn(1, *shape).bfloat16().float() for shape in ((4, 45, 22), (2, keys, 22), (2, keys, 19)))
        return q, k, v, torch.rand(45, keys) < 0.8

    torch.manual_seed(0)
    keys = Dim("keys", min=2)
    shapes = None, {2: keys}, {2: keys}, {1: keys}
    module = build(monkeypatch, machine, attend, operands(70), precision="bf16", dynamic_shapes=shapes)
    assert "dot_bfloats" in module.source
    for count in (9, 128, 261):
        inputs = operands(count)
        inputs[1][0, 0, -1, 3], inputs[2][0, 1, -1, 5] = math.nan if count == 9 else 1, math.nan
        torch.testing.assert_close(module(*inputs), attend(*inputs), rtol=0, atol=0.01, equal_nan=True)
