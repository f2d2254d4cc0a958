"""A layer that repeats another costs little to compile, and is still compiled as itself."""

import re
from collections import Counter

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import tcc


class Rotating(nn.Module):
    """Its first block makes a view that the others share, so that its nodes come in another order."""

    def __init__(self, count):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(count))

    def forward(self, x, scale):
        for block in self.blocks:
            y = block(x)
            x = (y * scale.unsqueeze(1) + y.flip(-1)).softmax(-1)
        return x


def work(count, monkeypatch):
    torch.manual_seed(0)
    model, calls, dispatch = Rotating(count), Counter(), FakeTensorMode.dispatch

    def counted(self, op, *args, **kwargs):
        calls[op] += 1
        return dispatch(self, op, *args, **kwargs)

    counted = type(counted)(counted.__code__, {"__name__": "torch"}, closure=counted.__closure__)  # not the model's
    batch, length = torch.export.Dim("batch", min=2), torch.export.Dim("length", min=2)
    with monkeypatch.context() as patch:
        patch.setattr(FakeTensorMode, "dispatch", counted)
        example = torch.randn(3, 5, 16), torch.randn(3, 16)
        module = tcc.compile(model, example, dynamic_shapes=[{0: batch, 1: length}, {0: batch}])
    inputs = torch.randn(4, 7, 16), torch.randn(4, 16)
    torch.testing.assert_close(module(*inputs), model(*inputs))
    source = module.bundle.files["model.c"].decode()
    sizes = [line for line in source.splitlines() if "tcc_launch" in line and re.search(r"\bsize\d", line)]
    shape_rules = sum(count for op, count in calls.items() if op.namespace != "prim")
    return shape_rules, len({kernel["name"] for kernel in module.bundle.manifest["kernels"]}), len(sizes)


def test_more_layers_need_no_more_shape_rules_kernels_or_expressions(monkeypatch):
    few = work(3, monkeypatch)
    assert few[0] > 0
    assert work(9, monkeypatch) == few


def other_strides(x):
    a, b = x.clone() + 1, x.t().contiguous().t() + 1
    return a.flatten(), b.flatten(), b.is_contiguous()


def other_numbers(x):
    x = x.to(torch.int32)
    return x * 1, x * 1.0, x.bool() * True, x.bool() * 1


def other_default_dtype(x):
    first = torch.ones(x.shape)
    torch.set_default_dtype(torch.float64)
    second = torch.ones(x.shape)
    torch.set_default_dtype(torch.float32)
    return first, second


def reshaped_in_place(x):
    a = x + 1
    a.t_()
    b, c = x + 1, x + 1
    b.unsqueeze_(0)
    return a * 2, b * 2, c * 2


def written(x):
    a, b, c = x + 1, x + 1, x + 1
    b[0] = 7
    return a, b, c


def other_offsets(x):
    y = x.clone()
    return [part.view(-1).as_strided((2,), (1,)) + 0 for part in (y[:2], y[1:3], y[:2])]


def counted_twice(x):
    return x.gt(0).nonzero(), x.gt(1).nonzero()


@pytest.mark.parametrize(
    "model",
    [other_strides, other_numbers, other_default_dtype, reshaped_in_place, written, other_offsets, counted_twice],
)
def test_calls_that_only_look_alike_keep_their_own_results(model):
    torch.manual_seed(0)
    module = tcc.compile(model, torch.randn(5, 4), dynamic_shapes=[{0: torch.export.Dim("rows", min=4)}])
    x = 3 * torch.randn(7, 4)
    torch.testing.assert_close(module(x), model(x))
