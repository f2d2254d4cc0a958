"""`verify_model` passes right builds, fails wrong ones, and leaves what it is given alone."""

import threading

import pytest
import torch
from torch import nn

import tcc
import tcc.compiler


@pytest.mark.parametrize(
    "build",
    [
        nn.Hardswish,
        lambda: nn.Hardswish(inplace=True),
        lambda: nn.Linear(5, 3),
        lambda: nn.Conv2d(2, 4, 3),
        lambda: nn.BatchNorm2d(3),
        lambda: nn.LayerNorm(6),
        lambda: nn.Embedding(10, 4),
        lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
        lambda: lambda a, b: a * b,
        lambda: torch.jit.trace(nn.Linear(5, 3), torch.ones(2, 5)),
        lambda: torch.jit.script(nn.Hardswish()),
        lambda: torch.export.export(nn.Linear(5, 3), (torch.ones(2, 5),)),
    ],
)
def test_inputs_are_made_up_to_suit_the_model(build, monkeypatch):
    compiled, real = [], tcc.compiler.compile
    monkeypatch.setattr(tcc.compiler, "compile", lambda *args, **kwargs: compiled.append(1) or real(*args, **kwargs))
    tcc.verify_model(build())
    assert compiled


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x * (x + 3).clamp(min=0) / 6,
        lambda x: x * (x + 3).clamp(max=6) / 6,
        lambda x: x.relu(),
    ],
    ids=["above_three", "below_minus_three", "between"],
)
def test_a_result_wrong_on_any_piece_of_hardswish_fails(wrong, monkeypatch):
    real = tcc.compiler.compile
    monkeypatch.setattr(tcc.compiler, "compile", lambda model, inputs, **options: real(wrong, inputs, **options))
    with pytest.raises(AssertionError, match=r"on target 'c', output differs from eager.*The worst is at"):
        tcc.verify_model(nn.Hardswish())


def test_the_model_and_inputs_are_left_alone():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Dropout()), -torch.ones(2, 3)
    tcc.verify_model(model, x)
    tcc.verify_trace_model(model, [x], ["llvm"])
    assert (model.training, int(model[1].num_batches_tracked), x.sum()) == (True, 0, -6)


def test_a_trace_is_compared_with_the_model_and_not_with_itself():
    def differs_when_traced(x):
        return x + 1 if torch.jit.is_tracing() else x + 2

    with pytest.raises(AssertionError, match="differs from eager"):
        tcc.verify_trace_model(differs_when_traced, torch.ones(3))


def test_inputs_that_cannot_be_guessed_are_asked_for():
    with pytest.raises(tcc.TccError, match="input_data"):
        tcc.verify_model(lambda x: x.view(17, 19))


def test_an_empty_list_of_targets_is_refused():
    with pytest.raises(tcc.TccError, match="targets is empty"):
        tcc.verify_model(torch.relu, torch.ones(2), targets=[])


def test_a_lock_is_shared_with_the_copy_and_what_cannot_be_copied_is_named():
    model = nn.Linear(3, 2)
    model.lock = threading.Lock()
    tcc.verify_model(model, torch.randn(2, 3), targets="c")
    model.lock = [threading.Lock()]
    with pytest.raises(tcc.TccError, match=r"copy of the model.*lock"):
        tcc.verify_model(model, torch.randn(2, 3), targets="c")
