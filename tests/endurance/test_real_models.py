"""Whole models at full size, for `make sanitize` and `make soak`."""

import os
import platform
import re
import shutil
import subprocess

import pytest
import torch

import tcc
from benchmarks.models import MODELS
from tcc.saved.standalone import save_standalone

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_large", "minilm"])
def test_a_model_agrees_with_eager(name):
    tcc.verify_model(*MODELS[name](), targets="c")


@pytest.mark.parametrize(
    ("cpu", "prefix", "emulator"),
    [("native", "", ""), ("aarch64", "aarch64-linux-gnu-", "qemu-aarch64 -L /usr/aarch64-linux-gnu")],
    ids=["native", "aarch64"],
)
def test_resnet_checks_itself_after_a_move_with_no_python(cpu, prefix, emulator, tmp_path, monkeypatch):
    tools = ["make", "sh", f"{prefix}gcc", f"{prefix}as", f"{prefix}ld", *emulator.split()[:1]]
    if platform.machine() != "x86_64" or not all(map(shutil.which, tools)):
        pytest.skip(f"needs an x86-64 machine with {tools}")
    (path := tmp_path / "bin").mkdir()
    for tool in tools:
        (path / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("CC", f"{prefix}gcc")
    model, inputs = MODELS["resnet18"]()
    with torch.no_grad():
        save_standalone(tcc.compile(model, inputs, cpu=cpu).bundle, tmp_path / "first", inputs, {}, model(*inputs))
    folder = (tmp_path / "first").rename(tmp_path / "à côté")
    settings = {"PATH": str(path), "CC": os.environ["CC"], "RUN": emulator}
    subprocess.run(["make", "check", "libmodel.so"], cwd=folder, env=settings, check=True)
    for library in folder.glob("*.so"):
        needed = re.findall(r"NEEDED.*\[([a-z]+)", subprocess.check_output(["readelf", "-d", library], text=True))
        print(library.name, library.stat().st_size, needed)
        assert library.stat().st_size < 10**6
        assert "libc" in needed and set(needed) <= {"libc", "libm", "libpthread", "ld"}
