"""Compares a sampler's draws with eager's, where the numbers themselves cannot agree."""

import math

import torch

_FALSE_ALARMS = 1e-6
_MOST_COMPARED = 200_000
_STANDARD_ERRORS = 5


def assert_same_distribution(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """The two-sample Kolmogorov–Smirnov test, and the first two moments, which show errors in the tails."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), "the types differ"
    assert actual.isfinite().all(), "some draws are not finite"
    step = actual.numel() // _MOST_COMPARED + 1
    a, b = (x.flatten()[::step].double().sort().values for x in (actual, expected))
    both, count = torch.cat([a, b]), len(a)
    gap = (torch.searchsorted(a, both, right=True) - torch.searchsorted(b, both, right=True)).abs().max() / count
    limit = math.sqrt(math.log(2 / _FALSE_ALARMS) / count)
    assert gap <= limit, f"the distribution functions differ by {gap:.4f}, where chance explains {limit:.4f}"
    for power in (1, 2):
        x, y = ((each - b[count // 2]) ** power for each in (a, b))
        error = ((x.var() + y.var()) / count).sqrt()
        assert (x.mean() - y.mean()).abs() <= _STANDARD_ERRORS * error, f"moment {power} differs from eager's"
