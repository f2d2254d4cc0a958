"""The warning about training mode follows what the model runs, whatever its form."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tcc import TccError
from tcc.compiler import capture_model


class Calls(nn.Module):
    def __init__(self, call, layer=None):
        super().__init__()
        self.call, self.layer = call, layer

    def forward(self, x):
        return self.call(self, x)


def warns(model, x):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        capture_model(model, x, None)
    return any("training mode" in str(each.message) for each in seen)


LAYERS = {
    "dropout": (nn.Dropout, True),
    "batch norm": (lambda: nn.BatchNorm1d(3), True),
    "no dropout": (lambda: nn.Dropout(0.0), False),
    "no statistics": (lambda: nn.BatchNorm1d(3, track_running_stats=False), False),
    "relu": (nn.ReLU, False),
}
FORMS = {
    "plain": lambda model, x: model,
    "lambda": lambda model, x: lambda y: model(y),
    "traced": lambda model, x: torch.jit.trace(model, x, check_trace=False).eval(),
    "scripted": lambda model, x: torch.jit.script(model),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "exported": lambda model, x: torch.export.export(model, (x,)),
}


@pytest.mark.parametrize("mode", [False, True])
@pytest.mark.parametrize(("layer", "depends_on_mode"), LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_training_mode_is_noticed_where_it_matters(form, layer, depends_on_mode, mode):
    x = torch.randn(2, 3)
    assert warns(form(nn.Sequential(layer()).train(mode), x), x) == (mode and depends_on_mode)


CALLS = {
    "a function": (lambda: Calls(lambda m, x: F.dropout(x, 0.5, m.training)), True),
    "in place": (lambda: nn.Sequential(nn.ReLU(), nn.Dropout1d(inplace=True)), True),
    "with gradients on": (lambda: Calls(torch.enable_grad()(lambda m, x: m.layer(x)), nn.Dropout()), True),
    "attention": (lambda: Calls(lambda m, x: m.layer(x, x, x), nn.MultiheadAttention(4, 2, 0.5)), True),
    "instance norm with statistics": (lambda: nn.InstanceNorm1d(3, track_running_stats=True), True),
    "instance norm": (lambda: nn.InstanceNorm1d(3), False),
    "a layer that is never called": (lambda: Calls(lambda m, x: x + 1, nn.Dropout()), False),
    "an RNN with no dropout": (lambda: nn.GRU(4, 2, 2), False),
}


@pytest.mark.parametrize("mode", [False, True])
@pytest.mark.parametrize(("make", "depends_on_mode"), CALLS.values(), ids=CALLS)
def test_only_what_runs_counts(make, depends_on_mode, mode):
    assert warns(make().train(mode), torch.randn(2, 3, 4)) == (mode and depends_on_mode)


@pytest.mark.parametrize(
    "make", [nn.RReLU, lambda: nn.GRU(4, 2, 2, dropout=0.5), lambda: nn.TransformerEncoderLayer(4, 2, 4)]
)
def test_a_refusal_that_the_mode_causes_comes_with_the_warning(make):
    with pytest.warns(UserWarning, match="training mode"), pytest.raises(TccError, match=r"dropout|rrelu"):
        capture_model(make(), torch.randn(2, 3, 4), None)


def test_the_back_end_trains_without_a_warning():
    model, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", ".*training mode")
        torch.testing.assert_close(torch.compile(model, backend="tcc")(x), model(x))
