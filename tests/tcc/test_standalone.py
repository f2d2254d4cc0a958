"""A standalone folder rebuilds and checks itself with only make and a C compiler, here or for another machine."""

import platform
import shutil
import subprocess

import pytest
import torch
from torch import nn

import tcc
from tcc.saved.standalone import save_standalone

ARM = {"CC": "aarch64-linux-gnu-gcc", "RUN": "qemu-aarch64 -L /usr/aarch64-linux-gnu"}
CLANG_FOR_ARM = {"CC": "clang --target=aarch64-linux-gnu"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 10, 3), nn.Hardswish(), nn.Flatten(), nn.Linear(250, 7), nn.GELU())

    def forward(self, image):
        y = self.layers(image)
        rounded = torch.stack([each(image * 3) for each in (torch.round, torch.floor, torch.ceil, torch.trunc)])
        functions = torch.stack([each(image) for each in (torch.sin, torch.exp, torch.tanh, torch.erf)])
        halves = {"rounded": rounded, "functions": functions, "root": image.double().abs().sqrt().floor()}
        halves |= {"half": (y / 999).half().t(), "brain": y.bfloat16()}
        return {'odd */ "name"\n??/ é': y.softmax(1), "best": y.argmax(1), "corner": image[:, 1, 2:], **halves}


def save(folder, error=0.0, **options):
    torch.manual_seed(0)
    model, image = Net(), torch.randn(2, 3, 7, 7).contiguous(memory_format=torch.channels_last)
    expected = model(image)
    expected["half"] = expected["half"] + error
    save_standalone(tcc.compile(model, image, **options).bundle, folder, [image], {}, expected)


def check(folder, **settings):
    command = ["make", "-s", "check", "libmodel.so", *(f"{name}={value}" for name, value in settings.items())]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_make_check_passes_after_a_move_and_fails_on_a_wrong_answer(tmp_path):
    save(tmp_path / "first")
    folder = (tmp_path / "first").rename(tmp_path / "à côté")
    status, said = check(folder)
    assert (status, said.endswith("match the original model's\n")) == (0, True), said
    save(folder, error=1e-4)
    status, said = check(folder)
    assert (status, "WRONG" in said) == (2, True), said
    (folder / "weights.bin").write_bytes((folder / "weights.bin").read_bytes()[:-1] + b"?")
    status, said = check(folder)
    assert (status, "weights.bin: is damaged" in said) == (2, True), said


class Logarithm(nn.Module):
    def forward(self, x):
        return x.log().sum(1)


@pytest.mark.parametrize("option", ["", "--real-sample"])
def test_the_files_example_input_is_shipped_only_on_request(option, cli, tmp_path):
    private = torch.rand(2, 40) + 1
    torch.export.save(torch.export.export(Logarithm(), (private,)), tmp_path / "m.pt2")
    assert cli(f"convert {tmp_path}/m.pt2 --standalone {option}")[0] == 0
    folder = tmp_path / "m.tcc"
    assert any(private[0].numpy().tobytes() in file.read_bytes() for file in folder.iterdir()) == bool(option)
    assert torch.frombuffer(bytearray((folder / "sample.bin").read_bytes()), dtype=torch.float32).isfinite().all()
    status, said = check(folder)
    assert status == 0, said


def test_an_edited_example_still_loads_and_is_never_replaced(tmp_path):
    save(tmp_path)
    (tmp_path / "example.c").write_text("mine")
    with pytest.raises(tcc.TccError, match=r"example\.c"):
        tcc.load(tmp_path).save(tmp_path)


@pytest.mark.parametrize(
    ("cpu", "settings"),
    [("native", {"CC": "clang"}), ("x86-64-v2", {}), ("aarch64", ARM), ("aarch64", ARM | CLANG_FOR_ARM)],
)
def test_other_compilers_and_cpus_give_the_same_answers(cpu, settings, tmp_path, monkeypatch):
    if platform.machine() != "x86_64" or not all(shutil.which(tool.split()[0]) for tool in settings.values()):
        pytest.skip(f"needs an x86-64 machine with {list(settings.values())}")
    monkeypatch.setenv("CC", settings.get("CC", ""))
    save(tmp_path, cpu=cpu)
    status, said = check(tmp_path, **settings or {"CC": "cc"})
    assert status == 0, said
