"""What PyTorch's shape rules and sympy conclude from the example must not be taken to hold at other sizes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, sym_int
from torch.export import Dim

import tcc
from tests.frontend.agreement import Interpreted, assert_agrees

ROWS = [{0: Dim.AUTO}]

FIT_ONLY_FOUR = {
    "unfold": lambda x: x.unfold(0, 4, 1),
    "slice_scatter": lambda x: x.slice_scatter(torch.ones(2, 4), 0, 2),
    "select_scatter": lambda x: x.select_scatter(torch.ones(4), 1, 0),
    "masked_scatter": lambda x: x.masked_scatter(torch.ones(4, 4) > 0, torch.arange(16.0)),
    "layer_norm": lambda x: F.layer_norm(x, (4, 4)),
    "rms_norm": lambda x: F.rms_norm(x, (4, 4)),
    "inv": lambda x: linalg.inv(x + 9 * torch.eye(x.shape[0], 4)),
    "triangular": lambda x: linalg.solve_triangular(x.t(), torch.ones(4, 1), upper=True, unitriangular=True),
    "householder": lambda x: linalg.householder_product(x, torch.ones(2)),
    "ormqr": lambda x: torch.ormqr(torch.eye(4), x[:, 0], torch.ones(4, 2)),
    "targets": lambda x: F.cross_entropy(torch.ones(1, 2, 4, 4), (x > 0).long()[None]),
    "lu_solve": lambda x: linalg.lu_solve(9 * torch.eye(4), x[:, 0].int() * 0 + 4, torch.ones(4, 2)),
}


@pytest.mark.parametrize("function", FIT_ONLY_FOUR.values(), ids=FIT_ONLY_FOUR)
def test_a_size_that_eager_refuses_is_refused(function):
    x = torch.randn(4, 4)
    module = Interpreted(function, x, ROWS)
    assert_agrees(module, function, (x,))
    with pytest.raises(RuntimeError):
        function(x[:3])
    with pytest.raises(tcc.TccError):
        module(x[:3])


def written_through(compact):
    def function(x):
        y = x.t().clone(memory_format=torch.contiguous_format)
        return compact(y[:, :6]).mul_(2) + 0, y

    return function


CHANGE_MEANING = {
    "reshape": written_through(torch.Tensor.flatten),
    "contiguous": written_through(torch.Tensor.contiguous),
    "solve": lambda x: linalg.solve((x[:, None] + 9) * torch.eye(4), torch.arange(16.0).view(4, 4)),
}


@pytest.mark.parametrize("function", CHANGE_MEANING.values(), ids=CHANGE_MEANING)
@pytest.mark.parametrize(("example", "other"), [(4, 9), (9, 4)])
def test_a_meaning_that_changes_with_the_size_is_followed_or_refused(function, example, other):
    module = Interpreted(function, x := torch.randn(example, 4), ROWS)
    assert_agrees(module, function, (x,))
    with pytest.raises(tcc.TccError, match="needs"):
        module(torch.randn(other, 4))


SCALES = {
    "twice": lambda n: sym_int(n * 0.7 * 10),
    "ratio": lambda n: sym_int(n / 49 * 49),
    "divided": lambda n: sym_int(n / 0.7),
    "up": lambda n: math.ceil(n * 1.1),
    "nearest": lambda n: round(n * 0.35),
    "shifted": lambda n: math.floor(n * 0.7 + 0.5),
}


@pytest.mark.parametrize("scale", SCALES.values(), ids=SCALES)
def test_a_size_is_rounded_as_python_rounds_it(scale):
    module = Interpreted(lambda x: x.new_zeros(scale(x.shape[0])), torch.zeros(20), ROWS)
    sizes = [*range(1, 12), 45, 49, 90, 110, 170]
    assert [len(module(torch.zeros(n))) for n in sizes] == [*map(scale, sizes)]


@pytest.mark.parametrize("make", [Interpreted, tcc.compile])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[: int(x.shape[0] * 0.7)] + 1,
        lambda x: x[: int(x.shape[0] / 3 * 2)] + 1,
        lambda x: x + 1 if math.floor(x.shape[0] * 0.7) > 10 else x - 1,
    ],
)
def test_what_python_learns_of_a_scaled_size_is_checked(function, make):
    module = make(function, x := torch.randn(20), dynamic_shapes=ROWS)
    assert_agrees(module, function, (x,))
    with pytest.raises(tcc.TccError):
        module(x[:7])


def test_python_may_branch_on_a_flag_that_it_reads():
    def padded(x):
        if (x > 0).any().item():
            count = (x > 0).sum()
            x = x.new_ones(count, 2)
            assert list(x.shape) == [count, 2]
        return x.sum()

    module = Interpreted(padded, torch.ones(3))
    for x in (torch.tensor([1.0, -2, 3]), -torch.ones(3)):
        assert_agrees(module, padded, (x,))
