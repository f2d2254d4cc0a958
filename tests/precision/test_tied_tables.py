"""An embedding table that is also the last layer's weights is stored once, at every precision."""

from operator import itemgetter

import pytest
import torch
from torch import nn
from torch.export import Dim

import tcc

WORDS, WIDTH = 1501, 96


class Tied(nn.Module):
    def __init__(self, offset=0.0):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.table.weight.data[:, 7] += offset
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.embed(ids), self.score(self.embed(ids).tanh())

    def embed(self, ids):
        return self.table(ids)

    def score(self, x):
        return self.head(x)


def error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


# The scores see each weight's rounding twice.
PRECISIONS = [(None, 32, 1e-6), ("fp16", 16, 1e-3), ("bf16", 16, 6e-3), ("int8", 8.4, 0.02), ("int4", 4.5, 0.11)]


@pytest.mark.parametrize(
    ("target", "offset", "precision", "bits", "tolerance"),
    [
        *(("c", 0.0, *row) for row in PRECISIONS),
        *(("c", 9.0, *row) for row in PRECISIONS[3:]),
        *(("cuda-sim", 0.0, *row) for row in PRECISIONS[1::3]),
    ],
)
def test_a_tied_table_is_stored_once(target, offset, precision, bits, tolerance):
    torch.manual_seed(0)
    model, ids = Tied(offset), torch.tensor([0, WORDS - 1, 17, 640, 33])
    module = tcc.compile(model, ids, target=target, precision=precision)
    assert module.weights_bytes < 1.08 * WORDS * WIDTH * bits / 8
    for got, wanted in zip(module(ids), model(ids), strict=True):
        assert error(got, wanted) < tolerance
    with pytest.raises(IndexError):
        module(torch.tensor([0, 1, 2, 3, WORDS]))


@pytest.mark.parametrize(("precision", "bits", "tolerance"), itemgetter(0, 3, 4)(PRECISIONS))
def test_the_two_may_be_in_different_methods(precision, bits, tolerance):
    torch.manual_seed(0)
    model, ids, x = Tied(), torch.tensor([3, 900]), torch.randn(2, WIDTH)
    shapes = {"score": ({0: Dim.AUTO},)}
    module = tcc.compile_methods(model, {"embed": ids, "score": x}, dynamic_shapes=shapes, precision=precision)
    assert module.weights_bytes < 1.08 * WORDS * WIDTH * bits / 8
    assert error(module.embed(ids), model.embed(ids)) < tolerance
    assert error(module.score(x), model.score(x)) < tolerance


def test_a_table_that_differs_in_one_weight_is_not_tied():
    model, ids = Tied(), torch.tensor([WORDS - 1])
    model.head.weight = nn.Parameter(model.table.weight.detach().clone())
    model.head.weight.data[-1, -1] += 1
    assert torch.equal(tcc.compile(model, ids)(ids)[0], model.embed(ids))
