"""A fault planted anywhere in the compiler is traced to its stage and to the first layer that it spoils."""

import dataclasses
import importlib

import pytest
import torch
from torch import nn

import tcc
from tcc.codegen.c import generate
from tcc.frontend.aten.table import RULES
from tcc.frontend.pytorch.tracing.operands import find_rule

# The package's attribute of this name is the function.
fold_scales = importlib.import_module("tcc.relay_ir.passes.fold_scales")


class Block(nn.Module):
    """Has a branch beside the faulty layers, so that values made after a wrong one can still be right."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.norm = nn.Conv2d(2, 8, 1), nn.Conv2d(8, 8, 1, groups=2), nn.BatchNorm2d(8)
        self.act, self.side, self.head = nn.Tanh(), nn.Sequential(nn.ReLU(), nn.Sigmoid(), nn.ELU()), nn.Linear(5, 3)
        self.norm.running_var.uniform_(2, 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.act(self.norm(self.conv(x)))
        y += self.side(x)
        return {"scores": self.head(y)}["scores"]


def in_import(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", dataclasses.replace(RULES["tanh"], function=lambda x: x * 0.9))
    find_rule.cache_clear()
    return r"act \(Tanh\), in its call of tanh\. The stage at fault is import\."


def in_a_pass(monkeypatch):
    """It shows only where batch norm is folded, and that happens only while nothing else reads the convolution."""
    real = fold_scales.along
    monkeypatch.setattr(fold_scales, "along", lambda scale, *where: real(scale * 1.05, *where))
    return r"norm \(BatchNorm2d\), in its call of batch_norm\. The stage at fault is the pass fold_scales\."


def in_a_kernel(monkeypatch):
    def text(*args, real=generate._Source.text):
        source, parts = real(*args)
        return source.replace("tcc_tanh_", "tcc_abs_"), parts

    monkeypatch.setattr(generate._Source, "text", text)
    return r"act \(Tanh\), in its call of tanh\. The stage at fault is code generation\."


@pytest.fixture
def model():
    torch.manual_seed(0)
    yield Block().eval(), torch.randn(1, 2, 3, 5)
    find_rule.cache_clear()


@pytest.mark.parametrize(
    ("plant", "form"),
    [
        (in_import, lambda model, x: model),
        (in_a_pass, lambda model, x: model),
        (in_a_kernel, lambda model, x: model),
        (in_a_pass, lambda model, x: torch.export.export(model, (x,))),
    ],
)
def test_a_planted_fault_is_traced(plant, form, model, monkeypatch):
    with pytest.raises(AssertionError, match=f"differs from eager.*\nThe first wrong layer is {plant(monkeypatch)}"):
        tcc.verify_model(form(*model), model[1], targets="c")


class Mixed(nn.Module):
    """Has state, a write through a view, several results of one call, and anchors that a target rewrites."""

    def __init__(self):
        super().__init__()
        self.conv, self.attention = nn.Conv2d(16, 16, 3, padding=1), nn.MultiheadAttention(16, 2, batch_first=True)
        self.act, self.total = nn.Tanh(), nn.Buffer(torch.ones(16))

    def forward(self, x):
        x = self.conv(x).flatten(2).mT
        x[:, 1] = self.total.add_(1)
        return self.act(self.attention(x, x, x)[0].topk(3).values).sum(1), x


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.Tanh()

    def forward(self, x):
        while bool(x.abs().sum() > 2):
            x = x * 0.5
        return self.act(x * 9) + 1


@pytest.mark.parametrize(("make", "shape"), [(Mixed, (1, 16, 8, 8)), (lambda: torch.jit.script(Looping()), (7,))])
def test_a_fault_is_traced_past_state_and_loops(make, shape, monkeypatch):
    with pytest.raises(AssertionError, match=in_a_kernel(monkeypatch)):
        tcc.verify_model(make(), torch.randn(shape), targets="c")


def test_the_command_line_traces_it_too(model, monkeypatch, tmp_path, cli):
    torch.jit.trace(*model).save(tmp_path / "model.pt")
    in_a_pass(monkeypatch)
    status, _, said = cli(f"verify '{tmp_path}/model.pt'")
    assert status == 1
    assert "first wrong layer is norm (BatchNorm2d)" in said and "the pass fold_scales" in said


def test_a_trace_that_differs_from_its_model_is_blamed():
    with pytest.raises(AssertionError, match="PyTorch itself gives other results"):
        tcc.verify_trace_model(lambda x: x + torch.jit.is_tracing(), torch.ones(3), "c")


class Gated(nn.Module):
    def forward(self, x):
        return x.tanh() if x.mean() > 1 else x.sigmoid()


def test_the_input_that_fails_is_the_one_that_is_diagnosed(model, monkeypatch):
    """The first input has a mean of about 0, so only a later one reaches the faulty branch."""
    in_import(monkeypatch)
    with pytest.raises(AssertionError, match="The stage at fault is import"):
        tcc.verify_script_model(Gated(), [(64,)], "c")
