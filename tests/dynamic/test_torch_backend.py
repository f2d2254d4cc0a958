"""`torch.compile` with tcc as its back end."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tcc import compiler


@pytest.fixture(autouse=True)
def modules(monkeypatch):
    """Those that the back end has built."""
    torch.compiler.reset()
    torch.manual_seed(0)
    built, compile = [], compiler.compile
    monkeypatch.setattr(compiler, "compile", lambda *a, **k: built.append(compile(*a, **k)) or built[-1])
    return built


def test_inference_sees_parameters_change(modules, target):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    compiled, x = torch.compile(model, backend="tcc", options={"target": target}), torch.randn(3, 8)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
        model[0].weight.mul_(2)
        model[2].bias = nn.Parameter(torch.ones(4))
        torch.testing.assert_close(compiled(x), model(x))
    assert len(modules) == 1


def test_one_module_serves_dynamic_sizes(modules):
    def model(x, counter):
        counter += 1
        return x.reshape(x.shape[0], -1).softmax(1) * x.shape[0]

    compiled, counter = torch.compile(model, backend="tcc", dynamic=True), torch.zeros(())
    for shape in [(3, 4, 5), (7, 2, 9), (2, 6, 4)]:
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x, counter), model(x, torch.zeros(())))
    assert (len(modules), counter.item()) == (1, 3)


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="no option 'speed'"):
        torch.compile(torch.sin, backend="tcc", options={"speed": 3})(torch.ones(2))


class Upsampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.up = nn.Conv2d(8, 2, 3, padding=1)

    def forward(self, x):
        return self.up(F.interpolate(self.down(x), scale_factor=2, mode="bilinear"))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 16), nn.Linear(16, 11)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

    def forward(self, ids):
        return self.head(self.layer(self.embed(ids))).transpose(1, 2)


@pytest.mark.parametrize(
    ("network", "batch"),
    [
        (Upsampler, lambda: (torch.randn(2, 3, 8, 8), torch.randint(2, (2, 8, 8)))),
        (Transformer, lambda: (ids := torch.randint(11, (4, 6)), ids)),
    ],
)
def test_training_follows_eager(network, batch, modules, target):
    eager, (x, labels) = network(), batch()
    ours = copy.deepcopy(eager)
    compiled = torch.compile(ours, backend="tcc", options={"target": target})
    runs = [(model, torch.optim.SGD(model.parameters(), 0.2)) for model in (compiled, eager)]
    curve = []
    for _ in range(10):
        losses = []
        for model, optimizer in runs:
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(x), labels))
            losses[-1].backward()
            optimizer.step()
        gradients = [[parameter.grad for parameter in model.parameters()] for model in (ours, eager)]
        torch.testing.assert_close([losses[0], gradients[0]], [losses[1], gradients[1]], rtol=1e-3, atol=1e-5)
        curve.append(losses[0].item())
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-5)
    assert curve[-1] < curve[0]
    assert len(modules) == 2
