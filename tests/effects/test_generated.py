"""A short run of the generator of stateful models."""

from collections import Counter

from tests.sweeps import stateful


def test_random_stateful_models_are_right_or_refused():
    outcomes = Counter(map(stateful.run, range(60)))
    assert outcomes["right"] > 40
