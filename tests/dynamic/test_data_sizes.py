"""Sizes and positions that depend on data, through generated code."""

import pytest
import torch
from torch.export import Dim
from torchvision.ops import nms

import tcc
from tests.frontend.agreement import assert_agrees


def masks(x):
    chosen = x[x[:, 0] > 0]
    return x.nonzero(), x[x > 0], chosen.softmax(1) @ x.T, x.masked_select(x[0] > 0), chosen[chosen[:, 1] > 0][:2]


def joined(x):
    before = x.exp().flatten()
    return torch.cat([before, x[x > 0] * x.tanh()[x > 0]]), torch.where(x < 0), x[x > 0].sum(), x[x > 0].numel()


def distinct(x):
    x = x.round()
    rows = torch.unique(x[:, :2], dim=0, return_inverse=True, return_counts=True)
    return torch.unique(x, return_inverse=True, return_counts=True), rows, x.unique_consecutive(return_counts=True)


def sorted_and_repeated(x):
    return x[x > 0].sort(stable=True).values, x[0].repeat_interleave((x[1] > 0) * 2)


def counted(x):
    n = (x[:, 0] > 0).sum()
    return x[:n].sum(0), x[1 : n + 1] * 2, torch.arange(n.item()), x[n - 1] * 2, x.new_ones(n.item(), 2)


def samples(rows):
    torch.manual_seed(0)
    return [torch.randn(rows, 4), -torch.rand(rows, 4), torch.rand(rows, 4) + 1, torch.zeros(rows, 4)]


CASES = [masks, joined, distinct, sorted_and_repeated, counted]


@pytest.mark.parametrize("function", CASES)
def test_sizes_follow_the_data_and_the_input(function, target):
    module = tcc.compile(function, samples(6)[0], target=target, dynamic_shapes=[{0: Dim("rows", min=2)}])
    for x in [*samples(6), *samples(2), *samples(37)]:
        assert_agrees(module, function, (x,))


def test_non_maximum_suppression(target):
    def detect(boxes, scores):
        good = scores > 0.3
        keep = nms(boxes[good], scores[good], 0.3)[:20]
        return boxes[good][keep], keep

    def inputs(count, top=1.0):
        corners = torch.rand(count, 2) * 10
        return torch.cat([corners, corners + torch.rand(count, 2) * 5], 1), torch.rand(count) * top

    module = tcc.compile(detect, inputs(30), target=target, dynamic_shapes=[{0: Dim("boxes")}] * 2)
    for example in (inputs(30), inputs(1), inputs(150), inputs(9, top=0.2)):
        assert_agrees(module, detect, example)


def test_results_belong_to_the_caller_and_survive_saving(tmp_path):
    tcc.compile(lambda x: x[x > 0], torch.randn(9)).save(tmp_path / "m")
    module, x = tcc.load(tmp_path / "m"), torch.linspace(-1, 1, 9)
    first = module(x)
    module(-3 * x)
    torch.testing.assert_close(first, x[x > 0])


@pytest.mark.parametrize(
    "function",
    [lambda x: x[x > 0][0] * 2, lambda x: x[x > 0] + x[x < 0], lambda x: x.narrow(0, (x < 0).sum().item(), 2) * 2],
)
def test_a_size_that_does_not_fit_is_an_error(function, target):
    good = torch.tensor([1.0, -2.0, 3.0, -4.0])
    module = tcc.compile(function, good, target=target)
    with pytest.raises(IndexError):
        module(-good.abs())
    assert_agrees(module, function, (good,))


def test_python_cannot_branch_on_such_a_size():
    def model(x):
        return x if x[x > 0].numel() > 2 else -x

    with pytest.raises(tcc.TccError, match=r"(?s)test_data_sizes.py:\d+.*torch.cond"):
        tcc.compile(model, torch.randn(5))
