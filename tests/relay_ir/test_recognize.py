"""What is spelled out in small operators becomes one, and computes what eager PyTorch does."""

import math

import numpy as np
import pytest
import torch

import tcc
from tcc.frontend.pytorch.capture import capture
from tcc.frontend.pytorch.sources import open_source
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.ops.linear import Attention
from tcc.relay_ir.passes import optimize
from tcc.relay_ir.verifier import verify
from tcc.targets import runnable_targets

LOWEST = torch.finfo(torch.float32).min
LATER = torch.ones(5, 5, dtype=torch.bool).triu(1)
CAUSAL = torch.zeros(5, 5).masked_fill(LATER, LOWEST)


def windows(q, k, v, bias):
    scores = (q * 0.3) @ k.mT + bias
    return (scores.view(2, 2, 3, 5, 5) + bias[:2].view(1, 2, 1, 5, 5)).view(4, 3, 5, 5).softmax(-1) @ v


def merged(q, k, v, bias):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(4, 3, 5, 5)
    return torch.bmm((scores + bias).softmax(-1).flatten(0, 1), v.flatten(0, 1))


def exported(q, k, v, bias):
    weights = ((q * 0.5) @ (k.mT * 0.5) + torch.where(bias > 0.5, 0, -math.inf)).softmax(-1)
    return torch.where(weights.isnan(), 0, weights) @ v


def with_weights(q, k, v, bias):
    weights = (q @ k.mT).softmax(-1)
    return torch.cat([weights @ v, weights], -1)


# Each function, and how many attentions should be found in it.
CASES = {
    "plain": (lambda q, k, v, bias: (q @ k.mT / 3).softmax(-1) @ v, 1),
    "bias first": (lambda q, k, v, bias: (bias + 0.3 * (q @ k.mT)).softmax(-1) @ v, 1),
    "one head": (lambda q, k, v, bias: (q @ k[0, 0].T + bias).softmax(-1) @ v[0, 0], 1),
    "windows": (windows, 1),
    "merged heads": (merged, 1),
    "hidden rows give zeros": (exported, 1),
    "hidden rows give NaN": (
        lambda q, k, v, bias: (q @ k.mT).masked_fill(bias < 0.5, -math.inf).softmax(-1) @ v,
        1,
    ),
    "hidden rows are uniform": (
        lambda q, k, v, bias: (q @ k.mT).masked_fill(bias < 0.5, LOWEST).softmax(-1) @ v,
        1,
    ),
    "causal": (lambda q, k, v, bias: (q @ k.mT + CAUSAL).softmax(-1) @ v, 1),
    "small fill": (lambda q, k, v, bias: (q @ k.mT).masked_fill(bias < 0.5, -2).softmax(-1) @ v, 1),
    "other axis": (lambda q, k, v, bias: (q @ k.mT).softmax(-2) @ v, 0),
    "weights are returned": (with_weights, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_spelled_out_attention(name):
    function, count = CASES[name]
    generator = torch.Generator().manual_seed(0)
    inputs = tuple(torch.randn(shape, generator=generator) for shape in [(4, 3, 5, 8)] * 3 + [(4, 1, 5, 5)])
    assert (inputs[3] < 0.5).all(-1).any()
    graph = optimize(capture(open_source(function, inputs))).graph
    verify(graph)
    assert sum(isinstance(node.op, Attention) for node in graph.nodes) == count
    (actual,), expected = interpret(graph, [x.numpy() for x in inputs]), function(*inputs).numpy()
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("target", runnable_targets())
def test_a_score_that_is_nan_goes_as_far_as_in_eager(target):
    def every_case(*inputs):
        return [function(*(x + n for x in inputs[:3]), inputs[3]) for n, (function, _) in enumerate(CASES.values())]

    generator = torch.Generator().manual_seed(0)
    inputs = tuple(torch.randn(shape, generator=generator) for shape in [(4, 3, 5, 8)] * 3 + [(4, 1, 5, 5)])
    inputs[1][:2, :, 3, 0] = math.nan
    tcc.verify_model(every_case, inputs, targets=target)


@pytest.mark.parametrize(("start", "end", "rolls"), [(2, 2, True), (2, 3, False), (3, 2, False)])
def test_two_slices_are_a_roll_only_if_they_tile_the_axis(start, end, rolls):
    def function(x):
        return torch.cat([x[:, start:], x[:, :end]], 1)

    x = torch.arange(14.0).view(2, 7)
    graph = optimize(capture(open_source(function, (x,)))).graph
    assert any(node.op.name == "roll" for node in graph.nodes) == rolls
    np.testing.assert_array_equal(interpret(graph, [x.numpy()])[0], function(x).numpy())
