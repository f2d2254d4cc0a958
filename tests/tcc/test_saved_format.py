"""A module that an earlier release saved still opens and runs. Never make an archive in `saved` again: add one."""

import gzip
import pickle
import platform
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import tcc
from tcc.saved.reading import VERSION, check_checksums

SAVED = Path(__file__).with_name("saved")
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the libraries are for x86-64 with glibc 2.34")


class Counter(nn.Module):
    """Uses much of the manifest: a dynamic size, a constant argument, state, a write, a view and a nested result."""

    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(4, 3), nn.Buffer(torch.zeros(()))
        self.layer.load_state_dict({"weight": torch.linspace(-1, 1, 12).reshape(3, 4), "bias": torch.arange(3.0)})

    def forward(self, x, scale=2):
        y = nn.functional.hardswish(self.layer(x.mul_(scale))) + self.calls.add_(1)
        return {"y": y, "rest": (x[:, 1:], y.argmax(1))}


def save_this_version():
    """As a folder, and after one call as a pickle."""
    shapes = {"x": {0: torch.export.Dim("batch")}, "scale": None}
    module = tcc.compile(Counter(), (torch.ones(5, 4), 2), dynamic_shapes=shapes, cpu="x86-64-v2")
    module(torch.ones(5, 4), 2)
    (SAVED / f"version-{VERSION}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(module)))
    with tempfile.TemporaryDirectory() as folder:
        module.save(folder)
        shutil.make_archive(str(SAVED / f"version-{VERSION}"), "zip", folder)


def check_calls(module, model):
    for batch in (5, 2):
        x = torch.linspace(-3, 3, batch * 4).reshape(batch, 4)
        torch.testing.assert_close((module(ours := x.clone(), 2), ours), (model(x), x))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_of_a_pickle_goes_on_from_its_state(version):
    module, model = pickle.loads(gzip.decompress((SAVED / f"version-{version}.pickle.gz").read_bytes())), Counter()
    model(torch.ones(5, 4))
    check_calls(module, model)
    check_calls(pickle.loads(pickle.dumps(module)), model)
    module.reset()
    check_calls(module, Counter())


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_of_the_format_opens_and_runs(version, tmp_path):
    shutil.unpack_archive(SAVED / f"version-{version}.zip", tmp_path)
    check_checksums(tmp_path)
    module, model = tcc.load(tmp_path), Counter()
    assert module.inputs == [("x", "float32", ("batch", 4))] and module.kernels and module.source
    assert (module.device_type, module.arch, module.precision) == ("cpu", None, None)
    check_calls(module, model)
    module.save(tmp_path)
    assert tcc.load(tmp_path).source == module.source
    check_calls(tcc.load(tmp_path), Counter())
    shutil.unpack_archive(SAVED / f"version-{version}.zip", tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(module.weights_bytes))
    with pytest.raises(tcc.TccError, match=r"weights\.bin does not match"):
        tcc.load(tmp_path)
