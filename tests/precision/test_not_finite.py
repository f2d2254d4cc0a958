"""At every precision, NaN and infinity reach just the outputs that they reach in eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tcc


class Layers(nn.Module):
    """A perceptron on rows, and convolutions of each kind on an image, with every intermediate that may be fused."""

    def __init__(self):
        super().__init__()
        self.rows = nn.Sequential(
            nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 24), nn.LayerNorm(24), nn.Linear(24, 8), nn.ReLU()
        )
        self.stem, self.block = nn.Conv2d(3, 8, (3, 5), 2, (1, 2)), nn.Conv2d(8, 8, 3, padding=2, dilation=2)
        self.mix, self.depthwise = nn.Conv2d(16, 8, 1), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.last, self.grouped = nn.Conv2d(8, 4, 1, 2), nn.Conv2d(8, 12, 3, groups=4)
        self.halves, self.line = nn.Conv2d(8, 8, 3, groups=2), nn.Conv1d(16, 4, 3)

    def forward(self, rows, image, planes):
        x = self.stem(image).relu()
        y = (self.block(x) + x).relu()
        y = self.depthwise(F.hardswish(self.mix(torch.cat([y, -y], 1))))
        pooled = F.max_pool2d(F.silu(self.halves(planes)), 2)
        return self.rows(rows), self.last(y), self.grouped(planes), self.last(pooled), self.line(rows.mT)


def sample(batch=2):
    return torch.randn(batch, 7, 16), torch.randn(batch, 3, 30, 34), torch.randn(batch, 8, 14, 14)


@pytest.mark.parametrize(
    ("target", "precision", "calibrated"),
    [
        ("c", "int8", True),
        ("c", "int8", False),
        ("c", "bf16", False),
        ("c", "fp16", False),
        ("cuda-sim", "int8", True),
        ("cuda-sim", "bf16", False),
    ],
)
@torch.no_grad()
def test_what_is_not_finite_reaches_only_the_outputs_that_see_it(target, precision, calibrated):
    torch.manual_seed(0)
    model, inputs, axes = Layers().eval(), sample(3), {0: Dim("batch")}
    options = {"calibration": [inputs] if calibrated else None, "dynamic_shapes": (axes,) * 3}
    module = tcc.compile(model, sample(), target=target, precision=precision, **options)
    for number in (math.nan, math.inf, -math.inf):
        rows, image, planes = changed = [x.clone() for x in inputs]
        rows[1, 2, 3] = image[0, 1, 0, 33] = image[2, 2, 15, 8] = planes[1, 5, 6, 6] = number
        # In int8 an infinity counts as a NaN.
        seen = [x.where(x.isfinite(), math.nan) for x in changed] if precision == "int8" else changed
        for actual, expected in zip(module(*changed), model(*seen), strict=True):
            assert 0 < expected.isfinite().float().mean() < 1
            torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05, equal_nan=True)


@torch.no_grad()
def test_a_nan_that_arises_between_calibrated_layers_is_kept():
    def model(x, offset):
        return second((first(x) + offset).sqrt())

    torch.manual_seed(0)
    first, second, x, offset = nn.Linear(8, 8), nn.Linear(8, 4), torch.rand(3, 8), torch.full((3, 8), 9.0)
    module = tcc.compile(model, (x, offset), precision="int8", calibration=[(x, offset)])
    offset[1, 2] = -9
    assert module(x, offset).isnan().tolist() == [[False] * 4, [True] * 4, [False] * 4]
