"""The race gives each peer its fastest proper variant, and never reuses files made from another model."""

import numpy as np
import pytest

from benchmarks import cases
from benchmarks.variants import Trial, fastest


@pytest.mark.parametrize(
    ("precision", "quick", "winner"),
    [
        ("float32", Trial(1.0, 5e-5), "quick"),
        ("float32", Trial(1.0, 1e-2), "slow"),
        ("int8", Trial(1.0, 0.1), "quick"),
        ("int8", Trial(1.0, 0.6), "slow"),
        ("int8", Trial(1.0, float("nan")), "slow"),
        ("int8", Trial(failure="refused"), "slow"),
    ],
)
def test_a_variant_wins_only_if_it_answers_properly(precision, quick, winner):
    assert fastest({"slow": Trial(2.0, 1e-6), "quick": quick}, precision) == winner


def test_a_peer_with_no_proper_variant_says_why():
    with pytest.raises(ValueError, match=r"static: error 1\.4; dynamic: refused"):
        fastest({"static": Trial(1.0, 1.4), "dynamic": Trial(failure="refused")}, "int8")


def test_a_changed_answer_empties_the_models_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "CACHE", tmp_path)
    case, x = cases.Case("mlp", 1, 2), np.ones((1, 4), np.float32)
    cases.record_sample(case, x, x)
    made = cases.cached(case.path("torch", "made"), lambda path: path.touch())
    cases.record_sample(case, x, x)
    assert made.exists()
    cases.record_sample(case, x, 2 * x)
    assert not made.exists()
    np.testing.assert_array_equal(cases.read_sample(case).output, 2 * x)
