"""Two programs are called the same function on proof alone."""

import pytest
import torch
import torch.nn.functional as F

from tcc.frontend.pytorch.capture import capture
from tcc.frontend.pytorch.equivalence import same_function
from tcc.frontend.pytorch.sources import open_source

WEIGHT = torch.randn(40)
NEARLY = torch.cat([WEIGHT[:-1], WEIGHT[-1:] + 1e-3])


def proved(a, b, x):
    return same_function(capture(open_source(a, x)), capture(open_source(b, x)))


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x, x, **options)


SAME = {
    "itself": (lambda x: x.softmax(1).sort().values, lambda x: x.softmax(1).sort().values, (3, 4)),
    "equal weights": (lambda x: x * WEIGHT, lambda x: WEIGHT.clone() * x, (40,)),
    "views and copies": (lambda x: x.t().clone().t().relu(), lambda x: x.flatten().relu().view(3, 4), (3, 4)),
    "a broadcast": (lambda x: x.expand(5, 4).exp(), lambda x: x.exp().repeat(5, 1), (1, 4)),
    "the mean of one": (lambda x: x.mean(0) + 1, lambda x: x[0] + 1, (1, 4)),
    "mm and bmm": (lambda x: x @ x.mT, lambda x: (x[0] @ x[0].t())[None], (1, 3, 4)),
    "one key": (lambda x: attend(x, is_causal=True), attend, (2, 2, 1, 4)),
    "a full mask": (lambda x: attend(x, attn_mask=torch.arange(3)[None] < 3), attend, (2, 2, 3, 4)),
}
DIFFERENT = {
    "one weight": (lambda x: x * WEIGHT, lambda x: x * NEARLY, (40,)),
    "a rare value": (lambda x: x + 1, lambda x: x.clamp(max=1e30) + 1, (4,)),
    "a transposition": (lambda x: x.relu(), lambda x: x.relu().t(), (4, 4)),
    "a reshape for a transposition": (lambda x: x.view(4, 3).relu(), lambda x: x.t().relu(), (3, 4)),
    "an axis": (lambda x: x.sum(0), lambda x: x.sum(1), (4, 4)),
    "the order of operands": (lambda x: x - x.exp(), lambda x: x.exp() - x, (4,)),
    "infinity": (lambda x: x.softmax(1), torch.ones_like, (4, 1)),
    "two keys": (lambda x: attend(x, is_causal=True), attend, (2, 2, 2, 4)),
    "a view for a copy": (lambda x: x[:], lambda x: x.clone(), (4,)),
    "shared results": (lambda x: [x + 1] * 2, lambda x: [x + 1, x + 1], (4,)),
    "a write": (lambda x: x.add_(1) * 2, lambda x: (x + 1) * 2, (4,)),
    "a constant result": (lambda x: (x + 1, 1), lambda x: (x + 1, True), (4,)),
    "a second draw": (lambda x: (r := torch.rand(4)) + r, lambda x: torch.rand(4) + torch.rand(4), (4,)),
}


@pytest.mark.parametrize(("a", "b", "shape"), SAME.values(), ids=SAME)
def test_two_ways_to_one_function_are_proved_the_same(a, b, shape):
    x = torch.randn(shape)
    torch.testing.assert_close(a(x), b(x))
    assert proved(a, b, x)


@pytest.mark.parametrize(("a", "b", "shape"), DIFFERENT.values(), ids=DIFFERENT)
def test_different_functions_are_told_apart(a, b, shape):
    assert not proved(a, b, torch.randn(shape))
