"""The comparison with eager notices each kind of difference, and forgives only rounding."""

import pytest
import torch

from tcc.frontend.pytorch.copies import copy_inputs
from tcc.verify.pytorch.reference import assert_agrees

WRONG = {
    "value": (
        lambda x: x + (x == 4) * 0.01,
        lambda x: x,
        r"1 of 6 elements.*\(1, 1\): tcc gives 4.01.*eager gives 4.0",
    ),
    "nan": (lambda x: x / x, lambda x: torch.ones_like(x), "tcc gives nan"),
    "lost_nan": (lambda x: torch.ones_like(x), lambda x: x / x, "eager gives nan"),
    "sign_of_infinity": (lambda x: 1 / (x * 0), lambda x: -1 / (x * 0), "tcc gives inf"),
    "lost_overflow": (lambda x: x, lambda x: x * 1e30 * 1e30 / 1e30 / 1e30, "eager gives inf"),
    "hidden_by_a_huge_value": (lambda x: (x * 15).exp() + 0.5, lambda x: (x * 15).exp(), "tcc gives 1.5"),
    "large_integer": (lambda x: x.long() * 0 + 2**60 + 1, lambda x: x.long() * 0 + 2**60, "must be equal"),
    "shape": (lambda x: x[None], lambda x: x, r"float32 \(1, 2, 3\) from tcc"),
    "dtype": (lambda x: x.double(), lambda x: x, "float64"),
    "count": (lambda x: (x,), lambda x: (x, x), "structure"),
    "keys": (lambda x: {"a": x}, lambda x: {"b": x}, "structure"),
    "container": (lambda x: [x], lambda x: (x,), "a list"),
    "number": (lambda x: 2, lambda x: 3, "2 from tcc, but 3"),
    "missing_write": (lambda x: x + 1, lambda x: x.add_(1), "input 0 after the call"),
    "stray_write": (lambda x: x.add_(1), lambda x: x + 1, "input 0 after the call"),
}


@pytest.mark.parametrize("name", WRONG)
def test_each_kind_of_difference_fails(name):
    compiled, eager, message = WRONG[name]
    with pytest.raises(AssertionError, match=message):
        assert_agrees(compiled, eager, (torch.arange(6.0).view(2, 3),), {})


def test_equal_results_agree_whatever_they_hold():
    def model(x):
        return {"odd": [x / x, x[:0], None], "plain": (x.long(), 2.5, "text")}

    assert assert_agrees(model, model, (torch.arange(3.0),), {}) == 0


def test_float64_decides_when_eager_itself_is_inexact():
    def cancelling(x):
        return (x + 1e5) - 1e5

    inputs = (torch.linspace(0, 1, 50),)
    assert assert_agrees(lambda x: x.clone(), cancelling, inputs, {}) > 1e-3
    with pytest.raises(AssertionError, match="worst"):
        assert_agrees(lambda x: x + 0.05, cancelling, inputs, {})


def test_given_tolerances_replace_the_defaults():
    assert assert_agrees(lambda x: x + 0.25, lambda x: x, (torch.ones(2),), {}, atol=0.5) == 0.25
    with pytest.raises(AssertionError, match="rtol 0, atol 0"):
        assert_agrees(lambda x: x + 1e-6, lambda x: x, (torch.ones(2),), {}, rtol=0, atol=0)


def test_copies_keep_strides_and_shared_storage():
    base = torch.zeros(4, 3)
    whole, part, expanded = copy_inputs((base, base[1::2].t(), torch.ones(1).expand(5)))
    part.add_(1)
    assert (part.stride(), expanded.stride(), whole.sum(), base.sum()) == ((1, 6), (0,), 6, 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_tolerance_scales_down_with_a_small_result(dtype):
    inputs = (torch.linspace(1, 2, 9, dtype=dtype),)
    assert assert_agrees(lambda x: x / 1e9, lambda x: x * 1e-9, inputs, {}) < 1e-10
    with pytest.raises(AssertionError, match="worst"):
        assert_agrees(lambda x: x * 1.1e-9, lambda x: x * 1e-9, inputs, {})


def test_float64_does_not_excuse_an_error_of_any_size():
    """Eager loses all of the input here, so that any answer of its size is as close to float64."""
    with pytest.raises(AssertionError, match="worst"):
        assert_agrees(lambda x: x.flip(0), lambda x: (x + 1e9) - 1e9, (torch.linspace(0, 1, 50),), {})
