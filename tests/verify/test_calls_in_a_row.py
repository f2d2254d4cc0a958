"""Verification catches a module that is right only at first, only for the example, or only at the example's size."""

import itertools
import random
import warnings

import pytest
import torch
from torch import nn

import tcc
import tcc.compiler
from tests.frontend.onnx.models import parse


@pytest.fixture
def build_instead(monkeypatch):
    """Makes the verifier's first build that of another model, as a fault in the compiler would."""

    def plant(wrong):
        def compile(model, *args, **options):
            monkeypatch.undo()
            return tcc.compiler.compile(wrong, *args, **options)

        monkeypatch.setattr(tcc.compiler, "compile", compile)

    return plant


class Counting(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit, self.calls = limit, nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * torch.where(self.calls + 0 > self.limit, 2, 1)


def test_state_is_followed_from_the_same_start():
    tcc.verify_model(model := Counting(2), torch.randn(3), targets="c")
    assert model.calls == 0


def test_a_drift_in_a_later_call_fails(build_instead):
    build_instead(Counting(99))
    with pytest.raises(AssertionError, match=r"output differs.*in call 3 of"):
        tcc.verify_model(Counting(2), torch.randn(3), targets="c")


CALLS = 0


def test_python_state_is_compared_and_then_put_back(build_instead):
    history, total = [], torch.zeros(3)

    class Drifting(nn.Module):
        seen = 0

        def forward(self, x):
            global CALLS
            CALLS += 1
            Drifting.seen += 1
            history.append(total.add_(x))
            return x * (2 if CALLS == Drifting.seen == len(history) > 2 else 1)

    build_instead(lambda x: x * 1)
    with pytest.raises(AssertionError, match=r"output differs.*in call 3 of"):
        tcc.verify_model(Drifting(), torch.randn(3), targets="c")
    assert (CALLS, Drifting.seen, history, total.tolist()) == (0, 0, [], [0, 0, 0])


def test_a_module_that_ignores_its_input_fails(build_instead):
    x = torch.randn(5)
    build_instead(lambda y: x * 2)
    with pytest.raises(AssertionError, match="in call 2"):
        tcc.verify_model(lambda y: y * 2, x, targets="c")


@pytest.mark.parametrize(
    "make", [lambda: (10**n for n in range(99)).__next__, lambda: itertools.count().__next__, lambda: random.random]
)
def test_a_model_that_does_not_repeat_fails_by_that_name(make):
    draw = make()
    with pytest.raises(AssertionError, match="does not repeat its own answer"):
        tcc.verify_model(lambda x: x + draw(), torch.randn(4), targets="c")


def test_torchs_random_numbers_are_named():
    with pytest.raises(AssertionError, match="does not repeat its own answer: it draws random numbers"):
        tcc.verify_model(lambda x: x + torch.randn_like(x), torch.randn(4), targets="c")


@pytest.mark.parametrize("name", ["sqrt", "relu"])
def test_given_inputs_that_show_nothing_draw_a_warning(name):
    with pytest.warns(UserWarning, match="constant or all NaN for the given inputs") as seen:
        tcc.verify_model(lambda x: getattr(x - 100, name)(), torch.randn(8), targets="c")
    assert seen[0].filename == __file__


@pytest.mark.parametrize("name", ["sqrt", "relu"])
def test_made_up_inputs_that_show_nothing_are_redrawn(name, build_instead):
    def model(x):
        return getattr(x.view(67) - 100, name)()

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        tcc.verify_model(model, targets="c")
    build_instead(lambda x: model(x) * 2)
    with pytest.raises(AssertionError, match="differs from eager"):
        tcc.verify_model(model, targets="c")


def test_a_model_that_nothing_stirs_draws_a_warning():
    with pytest.warns(UserWarning, match="for every input that was tried"):
        tcc.verify_model(lambda x: x.view(67) * 0, targets="c")


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


@pytest.mark.parametrize("wrong", [lambda x: x.sum(1) / 4, lambda x: x.mean(1) * (x.new_ones(x.shape[0]).sum() < 5)])
def test_each_dynamic_axis_takes_other_sizes(wrong, build_instead):
    axes = {0: torch.export.Dim("batch", max=6), 1: torch.export.Dim("length")}
    build_instead(wrong)
    with pytest.raises(AssertionError, match=r"output differs.*with inputs of shape"):
        tcc.verify_model(Mean(), torch.randn(3, 4), dynamic_shapes=(axes,), targets="c")


def test_sizes_that_the_module_refuses_are_not_failures():
    class Pairs(nn.Module):
        def forward(self, x):
            return x.view(-1, 2).sum(1)

    length = 2 * torch.export.Dim("half", min=3, max=9)
    tcc.verify_model(torch.export.export(Pairs(), (torch.randn(8),), dynamic_shapes=({0: length},)), targets="c")


def test_onnx_takes_other_sizes_too(build_instead):
    mean = "(float[n] x) => (float[1] y) { y = ReduceMean(x) }"
    tcc.verify_model(parse(mean), targets="c")
    build_instead(parse(mean.replace("ReduceMean", "ReduceSum")))
    with pytest.raises(AssertionError, match=r"output 'y' differs.*with inputs of shape"):
        tcc.verify_model(parse(mean), targets="c")
