"""The vector versions of libm's functions: their accuracy over the whole range of float32, and their special cases."""

import math

import pytest
import torch

import tcc
from tcc.codegen.c.machine import CPUS, missing_features

UNARY = ("exp", "expm1", "log", "log1p", "log2", "log10", "lgamma", "erf", "sin", "cos", "tan", "asin", "acos", "atan")
UNARY += ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
BINARY = ("atan2", "hypot", "fmod", "pow")
SPECIAL = torch.tensor([0, 1e-42, 1e-20, 0.5, 1, 2, 3, 10, 88.9, 1e3, 1e20, 3e38, math.inf, math.nan])
MOST_ULPS = 8


def arguments():
    generator, special = torch.Generator().manual_seed(0), torch.cat([SPECIAL, -SPECIAL])
    bits = torch.randint(-(2**31), 2**31, (2, 30_000), generator=generator).int().view(torch.float32)
    spread = [torch.randn(2, 20_000, generator=generator) * scale for scale in (0.5, 4, 50, 3000)]
    return torch.cat([torch.cartesian_prod(special, special).T, bits, *spread, spread[1].round()[:, :999]], 1).unbind()


def apply_all(x, y):
    return {name: getattr(torch, name)(x) for name in UNARY} | {name: getattr(torch, name)(x, y) for name in BINARY}


@pytest.fixture(scope="module", params=[None, "x86-64-v2"])
def results(request):
    if request.param and missing_features(CPUS[request.param].features):
        pytest.skip(f"this machine cannot run {request.param}")
    x, y = arguments()
    return tcc.compile(apply_all, (x, y), cpu=request.param)(x, y), apply_all(x.double(), y.double())


@pytest.mark.parametrize("name", UNARY + BINARY)
def test_within_a_few_units_in_the_last_place(results, name):
    actual, exact = (each[name] for each in results)
    rounded = exact.float()
    limit = 0 if name == "fmod" else MOST_ULPS
    torch.testing.assert_close(actual, rounded, rtol=limit * 2.0**-23, atol=limit * 2.0**-149, equal_nan=True)
    zeros = (rounded == 0) & (actual == 0)
    assert actual[zeros].signbit().equal(rounded[zeros].signbit())


def test_whole_results_are_exact():
    def model(n):
        return 2**n, n**3.0, 3 ** n.clamp(0, 15), (2**n).log2(), (10 ** n.clamp(0, 10)).log10()

    n = torch.arange(-40.0, 41)
    for actual, exact in zip(tcc.compile(model, n)(n), model(n.double()), strict=True):
        assert actual.equal(exact.float())
