"""The command line as a user meets it: files in, files out, one clear error, and the right exit status."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import tcc


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)

    def forward(self, ids, scale):
        hidden = nn.functional.hardswish(self.table(ids) * scale)
        return hidden, hidden.sum(-1)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.ldl_factor_ex(x)[0]


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Works in a folder that holds the model as model.pt, with good and bad files beside it."""
    monkeypatch.chdir(tmp_path)
    tagger, args = Tagger().eval(), (torch.tensor([[4, 0, 2]]), torch.randn(4))
    torch.jit.trace(tagger, args).save("model.pt")
    torch.jit.script(tagger).save("scripted.PT")
    torch.jit.trace(Spectrum(), torch.eye(2)).save("spectrum.pt")
    torch.save(tagger.state_dict(), "checkpoint.pth")
    Path("cut.pt").write_bytes(Path("model.pt").read_bytes()[:500])
    np.save("ids.npy", args[0].numpy())
    np.save("scale.npy", args[1].numpy())
    np.savez("both.npz", scale=args[1].numpy(), ids=args[0].numpy())
    np.savez("misnamed.npz", gain=args[1].numpy(), tokens=args[0].numpy())
    np.save("long.npy", np.zeros(9, np.float32))
    np.save("double.npy", np.zeros(4))
    return tagger


@pytest.mark.parametrize("inputs", ["ids.npy scale.npy", "both.npz"])
def test_convert_then_run_gives_the_models_results(inputs, model, cli):
    status, out, err = cli("convert model.pt")
    assert (status, err) == (0, "")
    assert "input ids: int64 (1, 3)" in out
    assert cli(f"run model.tcc {inputs} -o results.npz")[0] == 0
    expected = model(torch.from_numpy(np.load("ids.npy")), torch.from_numpy(np.load("scale.npy")))
    torch.testing.assert_close(tuple(map(torch.from_numpy, np.load("results.npz").values())), expected)


@pytest.mark.parametrize(
    ("file", "shapes"),
    [("scripted.PT", "scale:(4,) ids: [2, 7]:int64"), ("scripted.PT", "[2,7]:long [4]"), ("model.pt", "ids:[2,7]")],
)
def test_input_shapes_set_what_the_module_takes(file, shapes, model, cli):
    assert cli(f"convert {file} -o '[bold]é out' --input-shapes '{shapes}'")[1].startswith("wrote [bold]é out")
    inputs = tcc.load("[bold]é out").inputs
    assert [(spec.dtype, spec.shape) for spec in inputs] == [("int64", (2, 7)), ("float32", (4,))]
    assert cli(f"verify '[bold]é out' {file}")[0] == 0


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("verify model.pt", "matches eager"),
        ("verify model.tcc", "match their checksums"),
        ("verify model.tcc model.pt", "matches eager"),
        ("run model.pt", "float32 (1, 3, 4)"),
        ("bench model.tcc --seconds 0.01 --threads 1", "ms median"),
        ("bench model.tcc --seconds 0.01 --threads 3", "3 contexts of 1 thread: "),
        ("bench model.pt --seconds 0.01 --threads 4 --contexts 2", "2 contexts of 2 threads: "),
        ("bench model.pt --seconds 0.01", "the speed of eager"),
        ("bench model.tcc --seconds 0.01 --profile", "GFLOP/s"),
        ("inspect model.tcc", "input scale: float32 (4,)"),
        ("inspect model.tcc --ir", "graph(%ids"),
        ("inspect model.pt --source", "tcc_the_model"),
        ("doctor", "built and ran"),
        ("ops hardswish", "hardswish"),
        ("--version", tcc.__version__),
    ],
)
def test_commands_succeed(line, printed, model, cli):
    cli("convert model.pt")
    status, out, _ = cli(line)
    assert (status, printed in out) == (0, True)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("convert '[/missing].pt'", 1, "'[/missing].pt': No such file"),
        ("convert cut.pt", 1, "cut short"),
        ("convert checkpoint.pth", 1, "checkpoint"),
        ("convert scripted.PT", 1, "--input-shapes"),
        ("convert spectrum.pt", 1, "ldl_factor_ex"),
        ("convert model.pt --target tpu", 1, "tpu"),
        ("convert model.pt --input-shapes 'ids:[1,3] gain:[4]'", 1, "no input named 'gain'"),
        ("convert model.pt --input-shapes 'ids:[/1,3'", 2, "name:[sizes]:dtype"),
        ("convert model.pt --cpu z80", 1, "x86-64-v3"),
        ("convert model.pt -o ids.npy", 1, "is a file"),
        ("bench model.tcc --cpu native", 2, "already built"),
        ("verify model.tcc --precision int8", 2, "already built"),
        ("verify model.tcc model.pt --target cuda-sim", 2, "already built"),
        ("verify model.pt --precision bf16 --atol 1", 2, "use --rtol"),
        ("verify model.pt --keep-float32 table", 2, "--precision"),
        ("convert", 2, "Missing argument"),
        ("run missing.tcc", 1, "does not exist"),
        ("run model.tcc ids.npy", 1, "takes 2 inputs"),
        ("run model.tcc misnamed.npz", 1, "(gain, tokens)"),
        ("run model.tcc ids.npy long.npy", 1, "(9,)"),
        ("run model.tcc ids.npy double.npy", 1, "float64"),
        ("run model.tcc ids.npy cut.pt", 1, "numpy.save"),
        ("run model.tcc ids.npy missing.npy", 1, "No such file"),
        ("run model.tcc both.npz -o out.npy", 1, "Name a .npz file"),
        ("run model.tcc both.npz -o nowhere/out.npz", 1, "cannot write 'nowhere/out.npz'"),
        ("run model.tcc both.npz -o out.txt", 2, ".npy or .npz"),
        ("bench model.tcc --threads 0", 2, "--threads"),
    ],
)
def test_bad_input_gets_one_error(line, status, message, model, cli):
    if "model.tcc" in line:
        cli("convert model.pt")
    found, _, err = cli(line)
    assert (found, message in err, "Traceback" in err) == (status, True, False), err


def test_names_in_input_shapes_are_dynamic_sizes(model, cli):
    assert "int64 ('batch', 'length')" in cli("convert model.pt --input-shapes 'ids:[batch=5,length=6]'")[1]
    ids, scale = torch.randint(5, (3, 2)), torch.randn(4)
    torch.testing.assert_close(tcc.load("model.tcc")(ids, scale), model(ids, scale))
    assert "(5, 6, 4)" in cli("run model.tcc")[1]


def test_a_saved_export_with_mixed_arguments_is_verified(model, cli):
    shapes = {"ids": {1: torch.export.Dim("length", max=9)}, "scale": None}
    program = torch.export.export(model, (torch.tensor([[4, 0, 2]]),), {"scale": torch.randn(4)}, dynamic_shapes=shapes)
    torch.export.save(program, "model.pt2")
    cli("convert model.pt2")
    status, out, err = cli("verify model.tcc model.pt2")
    assert (status, "matches eager" in out) == (0, True), err


@pytest.mark.parametrize("package", ["onnx", "typer"])
def test_a_missing_package_is_named(package):
    script = f"import sys; sys.modules['{package}'] = None; from tcc.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "ops", "--onnx"], capture_output=True, text=True)
    assert (result.returncode, f"the Python package '{package}'" in result.stderr) == (1, True), result.stderr


def test_the_cache_is_shown_and_cleared(model, cli, monkeypatch):
    monkeypatch.setenv("TCC_CACHE_DIR", "own-cache")
    cli("convert model.pt")
    assert ("own-cache: 2 files" in cli("cache")[1], ": 0 files" in cli("cache --clear")[1]) == (True, True)


def test_a_folder_that_tcc_did_not_write_is_never_replaced(model, cli):
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("keep")
    assert cli("convert model.pt -o notes")[0] == 1
    assert [path.name for path in Path("notes").iterdir()] == ["mine.txt"]


def test_a_missing_c_compiler_is_named(model, cli, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TCC_CACHE_DIR", "empty-cache")
    status, _, err = cli("convert model.pt")
    assert (status, "no-such-compiler" in err, "CC" in err) == (1, True, True)


@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [("kill -INT $PPID", 130, "interrupted"), ("echo 'as: No space left on device' >&2", 1, "Free some space")],
    ids=["ctrl_c", "full_disk"],
)
def test_a_build_that_is_cut_short_leaves_the_previous_module(mishap, status, message, model, cli, monkeypatch):
    cli("convert model.pt")
    Path("cc.sh").write_text(f'case "$*" in *-c*model.c*) {mishap}; exit 1;; esac; exec cc "$@"')
    monkeypatch.setenv("CC", "sh cc.sh")
    monkeypatch.setenv("TCC_CACHE_DIR", "cache")
    # A suite that is started in the background inherits an ignored SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        found, _, err = cli("convert model.pt")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (found, message in err) == (status, True), err
    assert cli("verify model.tcc model.pt")[0] == 0


def test_verify_fails_on_another_models_weights(model, cli):
    cli("convert model.pt")
    torch.jit.script(Tagger()).save("other.pt")
    status, _, err = cli("verify model.tcc other.pt")
    assert (status, "The worst is at" in err) == (1, True)


def test_verify_fails_on_altered_files(model, cli):
    cli("convert model.pt")
    largest = max(Path("model.tcc").iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    assert cli("verify model.tcc")[0] == 1


def test_shapes_that_the_model_refuses_get_one_error_and_no_log_of_torchs(model):
    command = [sys.executable, "-m", "tcc", "convert", "model.pt", "--input-shapes", "scale:[5]"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.startswith("error: the model fails")) == (1, True), result.stderr


def test_help_imports_no_torch():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "tcc", "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "convert" in result.stdout) == (0, True)
    assert "typer" in imported
    assert not imported & {"torch", "tcc.compiler"}


def test_convert_replaces_only_the_module_of_the_same_file(model, cli):
    Path("model.pt2").write_bytes(Path("model.pt").read_bytes())
    assert [cli("convert model.pt")[0], cli("convert ./model.pt")[0]] == [0, 0]
    status, _, err = cli("convert model.pt2")
    assert (status, "converted from 'model.pt'" in err) == (1, True)
    assert cli("convert model.pt2 -o model.tcc")[0] == 0
    tcc.compile("model.pt").save("model.tcc")  # which records no file
    status, _, err = cli("convert model.pt2")
    assert (status, "may have been made from 'model.pt'" in err) == (1, True)
    Path("model.pt").unlink()
    assert cli("convert model.pt2")[0] == 0


def test_a_private_model_file_gives_a_private_module(model, cli):
    Path("model.pt").chmod(0o600)
    assert cli("convert model.pt")[0] == 0
    assert Path("model.tcc").stat().st_mode & 0o077 == 0
    tcc.load("model.tcc").save("copy.tcc")
    assert Path("copy.tcc").stat().st_mode & 0o077 == 0


def test_private_external_data_gives_a_private_module(model, cli):
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) {y = Add(x, w)}'
    graph = onnx.parser.parse_model(text)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "f4"), "w"))
    onnx.save(graph, "add.onnx", save_as_external_data=True, location="add.data", size_threshold=0)
    Path("add.data").chmod(0o600)
    assert cli("convert add.onnx")[0] == 0
    assert Path("add.tcc").stat().st_mode & 0o077 == 0


def test_a_module_stays_its_files_whatever_the_suffix(model, cli):
    Path("model.bin").write_bytes(Path("model.pt").read_bytes())
    assert cli("convert model.bin")[0] == 0
    tcc.load("model.tcc").save("model.tcc")
    assert "converted from 'model.bin'" in cli("convert model.pt")[2]
    tcc.compile("model.bin").save("model.tcc")
    assert "made from 'model.bin'" in cli("convert model.pt")[2]


def test_an_export_that_lacks_its_end_is_called_cut_short(model, cli):
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), "cut.pt2")
    Path("cut.pt2").write_bytes(Path("cut.pt2").read_bytes()[:-100])
    assert "cut short" in cli("convert cut.pt2")[2]
