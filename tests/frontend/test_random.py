"""Samplers: their distributions against eager's own draws, and how seeds govern them."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tcc
from benchmarks.distributions import assert_same_distribution
from tcc.relay_ir.threefry import threefry

N = 40_001


def poisson(rate, dtype=torch.float32):
    return lambda x: torch.poisson(torch.full((N,), rate, dtype=dtype))


def gamma(shape, dtype=torch.float32):
    return lambda x: torch._standard_gamma(torch.full((N,), shape, dtype=dtype))


def negative_binomial(k, p):
    return lambda x: torch.poisson(torch._standard_gamma(x * k) * ((1 - p) / p))


WEIGHTS = torch.tensor([0.5, 0, 3, 1, 0.01, 2, 0])
# Each takes N ones.
SAMPLERS = {
    "rand": lambda x: torch.rand(N),
    "rand float64": lambda x: torch.rand_like(x.double()),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "randn": lambda x: torch.randn(N),
    "randn float64": lambda x: torch.randn_like(x.double()),
    "randn float16": lambda x: torch.randn_like(x.half()),
    "normal": lambda x: torch.normal(x * 2, x * 3),
    "normal_": lambda x: x.clone().normal_(1, 0.1),
    "log_normal": lambda x: x.clone().log_normal_(),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "exponential": lambda x: x.clone().exponential_(8.5),
    "geometric": lambda x: x.clone().geometric_(0.2),
    "randint": lambda x: torch.randint(-3, 5, (N,)),
    "randint wide": lambda x: torch.randint_like(x.long(), 3 << 50),
    "random uint8": lambda x: x.to(torch.uint8).random_(),
    "random float": lambda x: x.clone().random_(7),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "bernoulli_": lambda x: x.bool().bernoulli_(0.9),
    "dropout": lambda x: F.dropout(x * 3, 0.2),
    "native dropout": lambda x: torch.native_dropout(x, 0.7, True)[0],
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.3, True).round(decimals=3),
    "feature dropout": lambda x: F.dropout1d(x.view(1, -1, 1).expand(-1, -1, 3), 0.4).sum(2).round(),
    "gamma 0.2": gamma(0.2),
    "gamma 1": gamma(1.0),
    "gamma of data": lambda x: torch._standard_gamma(x * 2.5),
    "gamma 1e5": gamma(1e5),
    "gamma float64": gamma(3.0, torch.float64),
    "poisson 0": poisson(0.0),
    "poisson 9.9": poisson(9.9),
    "poisson 10": lambda x: torch.poisson(x * 10),
    "poisson 1e6": poisson(1e6),
    "poisson float64": poisson(30.0, torch.float64),
    "negative binomial": negative_binomial(3, 0.3),
    "multinomial of one": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 1),
    "multinomial second": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 3)[:, 1],
    "multinomial replacing": lambda x: torch.multinomial(WEIGHTS, N, True),
    "randperm steps": lambda x: torch.randperm(N).diff(),
    "two draws": lambda x: torch.rand(N) - torch.rand(N),
    "neighbours": lambda x: torch.randn(N).diff(),
}


def draw_all(x):
    return {name: sampler(x) for name, sampler in SAMPLERS.items()}


@pytest.fixture(scope="module")
def module():
    return tcc.compile(draw_all, torch.ones(N), threads=1)


@pytest.fixture(scope="module")
def draws(module):
    torch.manual_seed(0)
    return module(torch.ones(N)), draw_all(torch.ones(N))


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution_is_eagers(draws, name):
    assert_same_distribution(draws[0][name], draws[1][name])


def test_the_comparison_tells_close_distributions_apart():
    torch.manual_seed(0)
    with pytest.raises(AssertionError):
        assert_same_distribution(torch.poisson(torch.full((N,), 10.0)), torch.poisson(torch.full((N,), 10.2)))


def test_one_seed_gives_one_result_at_any_thread_count(module, draws):
    torch.manual_seed(0)
    torch.testing.assert_close(module.context(threads=3)(torch.ones(N)), draws[0], rtol=0, atol=0)


def test_each_call_draws_afresh(module, draws):
    torch.manual_seed(0)
    first, second = module(torch.ones(N)), module(torch.ones(N))
    assert [name for name in SAMPLERS if torch.equal(first[name], second[name])] == ["poisson 0"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((0, 0, 0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_its_published_answers(words, expected):
    assert tuple(int(x[0]) for x in threefry(*(np.array([word], np.uint32) for word in words))) == expected


def test_results_keep_to_their_ranges():
    def model(x):
        return torch.randperm(1000), torch.rand_like(x), x.clone().uniform_(1, 2), torch.multinomial(WEIGHTS, 5)

    x = torch.ones(N, dtype=torch.bfloat16)
    order, unit, shifted, picks = tcc.compile(model, x)(x)
    assert order.sort().values.equal(torch.arange(1000))
    assert (unit.min(), shifted.min()) == (0, 1) and unit.max() < 1 and shifted.max() < 2
    assert sorted(picks.tolist()) == [0, 2, 3, 4, 5]


def test_every_permutation_is_equally_likely():
    module = tcc.compile(lambda: torch.randperm(4), ())
    torch.manual_seed(0)
    digits = 4 ** torch.arange(4)
    ours, theirs = (torch.stack([draw() for _ in range(6000)]) @ digits for draw in (module, lambda: torch.randperm(4)))
    assert ours.unique().equal(theirs.unique())
    assert_same_distribution(ours, theirs)


def test_a_draw_is_the_same_wherever_it_is_read():
    def model(x):
        noise = torch.randn_like(x)
        return noise, noise.t().contiguous(), noise.amax(0)

    x = torch.ones(37, 21)
    noise, turned, top = tcc.compile(model, x)(x)
    assert noise.t().equal(turned) and noise.amax(0).equal(top)


def test_dropout_trains_beside_state_and_a_dynamic_size():
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5)), torch.randn(500, 4)
    with pytest.warns(UserWarning, match="training mode"):
        module = tcc.compile(model, x[:9], dynamic_shapes=({0: torch.export.Dim("batch", min=2)},))
    result = module(x)
    assert 0.4 < (result == 0).float().mean() < 0.6
    torch.testing.assert_close(result, model[0](x).detach() * 2 * (result != 0))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: torch.rand(3, generator=torch.Generator()), "manual_seed"),
        (lambda x: torch.poisson(x, torch.Generator()), "manual_seed"),
        (lambda x: x.clone().bernoulli_(1.5), "p"),
        (lambda x: x.clone().exponential_(-1), "lambda"),
        (lambda x: x.to(torch.int8).random_(0, 1000), "out of bounds"),
    ],
)
def test_bad_arguments_are_refused(model, message):
    with pytest.raises(tcc.TccError, match=message):
        tcc.compile(model, torch.ones(3))


def test_bad_parameters_in_tensors_do_as_in_eager():
    x = torch.tensor([-1.0, math.nan])
    torch.testing.assert_close(tcc.compile(torch._standard_gamma, x)(x), torch._standard_gamma(x), rtol=1e-6, atol=0)
    pick = tcc.compile(lambda x: torch.multinomial(x, 1), x)
    for weights in (x, torch.zeros(2), torch.tensor([1, math.inf])):
        with pytest.raises(tcc.TccError):
            pick(weights)
