"""`torch.compile` with tcc as its back end."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tcc import UnsupportedOpError, compiler


@pytest.fixture(autouse=True)
def modules(monkeypatch):
    """Those that the back end has built."""
    torch.compiler.reset()
    torch.manual_seed(0)
    built, compile = [], compiler.compile_captured
    monkeypatch.setattr(compiler, "compile_captured", lambda *a, **k: built.append(compile(*a, **k)) or built[-1])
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


class Blocks(nn.Module):
    """Smooth but for one clamp, so that no gradient hangs on rounding."""

    def __init__(self):
        super().__init__()

        def layer(inputs, outputs, size, stride=1, groups=1):
            conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs))

        self.stem = nn.Sequential(layer(3, 32, 3), nn.ReLU6(inplace=True))
        self.branch = nn.Sequential(layer(32, 32, 3), nn.SiLU(), layer(32, 32, 3, 2, groups=32), nn.Tanh())
        self.shortcut = layer(32, 32, 1, 2)

    def forward(self, x):
        x = self.stem(x)
        x = self.branch(x) + self.shortcut(x)
        return x.view(x.shape[0], 8, -1).softmax(1)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_saved_activations_keep_their_layout(dynamic, modules):
    ours, eager = copy.deepcopy(model := Blocks()), model
    compiled, saved = torch.compile(ours, backend="tcc", dynamic=dynamic, options={"fallback": False}), []
    for shape in [(2, 3, 17, 14), (5, 3, 17, 14)][: 1 + dynamic]:
        batches = [torch.randn(shape, requires_grad=True) for _ in range(2)]
        found = []
        for run, model in ((compiled, ours), (eager, eager)):
            with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
                loss = run(batches[0]).square().sum() + run(batches[1]).sin().sum()  # both are live at once
            found.append((loss, torch.autograd.grad(loss, [*batches, *model.parameters()]), model.state_dict()))
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert any(x.dim() == 4 and x.shape[1] == 32 and x.stride(1) == 1 and x.stride(3) == 32 for x in saved)


@pytest.mark.parametrize(
    ("inplace", "dtype"),
    [(False, torch.float32), (True, torch.float32), pytest.param(False, torch.bfloat16, marks=pytest.mark.slow)],
)
def test_a_clamp_passes_gradients_only_between_its_limits(inplace, dtype):
    def clamped(x):
        return F.hardtanh(x * 2, -0.7, 0.7, inplace).square().sum()

    x = torch.tensor([-3, -0.5, -0.25, 0.125, 0.5, 4], dtype=dtype, requires_grad=True)
    runs = torch.compile(clamped, backend="tcc", options={"fallback": False}), clamped
    torch.testing.assert_close(*(torch.autograd.grad(run(x), x) for run in runs))


def partly_supported(x, total):
    total += x.sum()
    values = torch.linalg.eigvals(x @ x.T).real.sort().values
    return (values * 2).tanh().sum() + x.to_sparse().to_dense().sin(), total


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_missing_operator_is_left_to_pytorch(dynamic, caplog, modules):
    compiled = torch.compile(partly_supported, backend="tcc", dynamic=dynamic)
    for rows in (3, 4)[: 1 + dynamic]:
        x = (torch.randn(rows, 5) / 3).requires_grad_(not dynamic)
        got, wanted = compiled(x, torch.ones(())), partly_supported(x, torch.ones(()))
        torch.testing.assert_close(got, wanted)
        if x.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(each[0].sum(), x) for each in (got, wanted)))
    assert "leaves to PyTorch: aten::" in caplog.text
    assert any("tanh" in kernel.name for module in modules for kernel in module.kernels)


def test_an_option_makes_a_missing_operator_an_error():
    compiled = torch.compile(lambda x: torch.linalg.eigvals(x), backend="tcc", options={"fallback": False})
    with pytest.raises(UnsupportedOpError, match="linalg_eig"):
        compiled(torch.eye(2))


def test_checkpointed_dropout_keeps_its_mask():
    def forward(x):
        return torch.utils.checkpoint.checkpoint(lambda t: torch.dropout(t.exp(), 0.5, True), x, use_reentrant=False)

    x = torch.randn(200, requires_grad=True)
    y = torch.compile(forward, backend="tcc", options={"fallback": False})(x)
    assert 50 < (y == 0).sum() < 150
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_window_onto_storage_stays_in_place_around_a_missing_operator():
    def windowed(x):
        rest = (x * 2)[1:]
        return torch.linalg.eigvals(rest).real.sum() + rest.as_strided((2,), (1,), 4)

    x = torch.randn(4, 3)
    torch.testing.assert_close(torch.compile(windowed, backend="tcc")(x), windowed(x))
