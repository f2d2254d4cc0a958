"""Each pass leaves a valid graph with the same results, and together they do what they are there for."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tcc
from tcc.relay_ir.passes import PASSES, optimize
from tcc.relay_ir.passes.hand_over import hand_over
from tcc.relay_ir.passes.isolate import isolate
from tcc.relay_ir.passes.split_reductions import split_reductions
from tcc.relay_ir.verifier import verify
from tests.frontend.agreement import Interpreted, assert_agrees
from tests.test_open_cases import CASES


def normalised(layer, norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return nn.Sequential(layer, norm).eval()


def long_reductions():
    return lambda x: (x.sum(), x.amax((0, 2)), x.mean(1)), (torch.rand(3, 5, 6001),)


@pytest.mark.parametrize("case", [*CASES.values(), long_reductions], ids=lambda case: case.__name__)
def test_every_pass_keeps_the_graph_valid_and_right(case):
    model, inputs = case()
    module = Interpreted(model, inputs)
    for run in (*PASSES, split_reductions, isolate):
        module.program = replace(module.program, graph=run(module.program.graph))
        verify(module.program.graph)
        assert_agrees(module, model, inputs)


def operators(model, *inputs):
    nodes = optimize(Interpreted(model, inputs).program).graph.nodes
    return [node.op.name for node in nodes if node.operands and node.op.name not in ("reshape", "expand")]


def test_batch_norm_folds_into_the_layer_before_it():
    assert operators(normalised(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), torch.randn(1, 3, 5, 5)) == ["conv", "add"]
    assert operators(normalised(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(2, 3)) == ["matmul", "add"]


def test_a_scale_that_is_not_along_the_channels_stays():
    model = normalised(nn.Linear(3, 4), nn.BatchNorm1d(4))
    tcc.verify_model(model, torch.randn(2, 4, 3), targets="c")
    assert "mul" in operators(model, torch.randn(2, 4, 3))


def test_constants_repeats_and_dead_code_go():
    table = torch.randn(4)

    def model(x):
        torch.cos(x)
        return (x.t().t() * 1).sin() + x.sin() * table.exp().sqrt()

    assert operators(model, torch.randn(3, 4)) == ["sin", "mul", "add"]


FUSED = {
    "linear_norm_hardswish_tanh": (
        nn.Sequential(normalised(nn.Linear(20, 30), nn.BatchNorm1d(30)), nn.Hardswish(), nn.Tanh()).eval(),
        (4, 20),
    ),
    "layer_norm_of_a_sum": (lambda x: F.gelu(F.layer_norm(x + x.flip(0), (50,))), (7, 50)),
    "softmax_across_rows": (lambda x: (x * 2).softmax(0), (9, 40)),
    "group_norm": (lambda x: F.silu(F.group_norm(x, 4)), (2, 8, 5, 5)),
    "var_mean": (lambda x: torch.var_mean(x, 1), (6, 70)),
    "padded_pool": (lambda x: F.max_pool2d(x.relu(), 3, 2, 1) + 1, (1, 4, 9, 9)),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear").tanh(), (1, 3, 6, 7)),
}


@pytest.mark.parametrize("name", FUSED)
def test_fuses_into_one_kernel(name):
    model, shape = FUSED[name]
    x = torch.randn(shape)
    module = tcc.compile(model, x)
    assert len(module.kernels) == 1
    assert_agrees(module, model, (x,))


def test_producers_write_straight_into_a_concatenation():
    left, right = nn.Linear(8, 5), nn.Linear(8, 19)

    def model(x):
        return torch.cat([left(x).relu(), right(x)], 1)

    x = torch.randn(3, 8)
    module = tcc.compile(model, x)
    assert len(module.kernels) == 2
    assert_agrees(module, model, (x,))


def test_the_arena_reuses_memory_that_is_dead():
    def arena(depth):
        return tcc.compile(nn.Sequential(*(nn.Linear(64, 64) for _ in range(depth))), torch.randn(32, 64)).arena_bytes

    assert arena(9) == arena(3)


def test_a_long_product_stays_accurate():
    x = (torch.randn(1 << 20, generator=torch.Generator().manual_seed(0)) / 1000).exp()
    torch.testing.assert_close(tcc.compile(torch.prod, x)(x), x.double().prod().float(), rtol=1e-6, atol=0)


def test_results_that_are_handed_over_keep_their_layout():
    def model(x, w):
        y = F.conv2d(x, w)
        return y.relu(), y, y.clone(), x * 2, x.contiguous()

    inputs = torch.randn(2, 3, 6, 5).mT, torch.randn(4, 3, 2, 2)
    compiled = Interpreted(model, inputs)
    compiled.program = hand_over(compiled.program, [1, 2, 3, 4])
    verify(compiled.program.graph)
    assert_agrees(compiled, model, inputs)
    assert [y.stride(1) == 1 for y in compiled(*inputs)[:3]] == [False, True, True]
