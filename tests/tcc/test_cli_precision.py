"""Lower precision on the command line: calibration files, and the report of `tcc verify`."""

import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import tcc


@pytest.fixture
def model(tmp_path, monkeypatch):
    """In `spiky`, one huge weight on an input that is always zero leaves few codes for the others."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    layers = OrderedDict(first=nn.Linear(16, 16), relu=nn.ReLU(), spiky=nn.Linear(16, 16), last=nn.Linear(16, 10))
    layers["first"].bias.data[0], layers["spiky"].weight.data[:, 0] = -100, 10
    torch.jit.trace(model := nn.Sequential(layers), torch.randn(2, 16)).save("model.pt")
    np.savez("data.npz", torch.randn(12, 16).numpy())
    return model


def test_convert_takes_calibration_and_verify_measures_the_module(model, cli):
    status, out, _ = cli("convert model.pt --precision int8 --calibration data.npz --keep-float32 spiky")
    assert not status and " in int8" in out
    module, x = tcc.load("model.tcc"), torch.from_numpy(np.load("data.npz")["arr_0"])
    actual, expected = torch.cat([module(batch) for batch in x.split(2)]), model(x).detach()
    status, report, _ = cli("verify model.tcc model.pt --samples data.npz")
    assert not status
    error, cosine, top1 = map(float, re.search(r"error (\S+), cosine (\S+), top-1 agreement (\S+)%", report).groups())
    assert 0.02 > error == pytest.approx(float((actual - expected).norm() / expected.norm()), rel=0.01)
    assert cosine == pytest.approx(torch.cosine_similarity(actual.flatten(), expected.flatten(), 0).item(), abs=2e-6)
    assert top1 == pytest.approx(100 * (actual.argmax(1) == expected.argmax(1)).float().mean().item(), abs=0.1)


def test_a_lowered_module_is_measured_at_its_own_shapes(model, cli):
    cli("convert model.pt --precision bf16 --input-shapes [3,16]")
    status, out, err = cli("verify model.tcc model.pt --rtol 0.05")
    assert (status, "bf16 against float32" in out) == (0, True), err


def test_verify_names_the_worst_layer_and_fails_beyond_the_tolerance(model, cli):
    status, out, err = cli("verify model.pt --precision int8 --rtol 0.001")
    assert re.search(r"alone is lowered:\n +\S+ +spiky", out)
    assert status == 1 and "--keep-float32" in err


@pytest.mark.parametrize(
    ("shape", "message"),
    [((0, 2, 16), "is empty"), ((3, 16), "join whole batches"), ((4, 2, 15), "sample 1 does not suit"), ((), "Stack")],
)
def test_a_bad_calibration_file_is_explained(shape, message, model, cli):
    np.savez("bad.npz", np.zeros(shape, np.float32))
    status, _, err = cli("convert model.pt --precision int8 --calibration bad.npz")
    assert status == 1 and message in err
