"""`tcc inspect` shows what the compiler did, and users' names stay text in all that it writes."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import tcc
from tcc.cli.insides import Insides
from tcc.compiler import capture_model

X = torch.randn(1, 4, 6, 6)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = {"a": nn.Conv2d(4, 4, 1), "norm": nn.BatchNorm2d(4), "act": nn.ReLU(), "b": nn.Conv2d(4, 4, 1)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    torch.jit.trace(model.eval(), X).save("model.pt")


@pytest.mark.parametrize(
    ("options", "shown", "hidden"),
    [
        ("--passes", "fold_constants.2", "graph("),
        ("--after import", "sqrt(", "packing="),
        ("--after fold_constants", "conv(", "sqrt("),
        ("--after prepare", "packing=", "dilation=("),
        ("--passes --precision bf16", "lower_precision", "graph("),
        ("--after lower_precision --precision int8 --keep-float32 a", "int8[4, 4, 1, 1]", "bfloat16"),
        ("--why a act", "are fused, in #", "stores"),
        ("--why b act", "the reader is another anchor", "are fused"),
        ("--fusion", "stores float32[1, 4, 6, 6] for #", "graph("),
    ],
)
def test_passes_and_fusion_are_shown(options, shown, hidden, model, cli):
    status, out, err = cli(f"inspect model.pt {options}")
    assert (status, shown in out, hidden in out) == (0, True, False), out + err


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("model.pt --after fusing", 1, "Choose one of: import, simplify"),
        ("model.pt --why a c", 1, "no kernel computes a layer named 'c'"),
        ("model.pt --picture graph.doc", 2, ".svg"),
        ("model.pt --picture nowhere/graph.dot", 1, "cannot write"),
        ("model.pt --fusion --precision int3", 1, "no precision 'int3'"),
        (". --precision int8", 2, "already built"),
        (". --no-winograd", 2, "--no-winograd"),
        (". --input-shapes [1]", 2, "--input-shapes"),
        (". --fusion", 2, "model file"),
    ],
)
def test_bad_input_gets_one_error(line, status, message, model, cli):
    found, _, err = cli(f"inspect {line}")
    assert (found, message in err) == (status, True), err


@pytest.mark.parametrize("precision", [None, "int8"])
def test_the_picture_has_a_box_for_each_kernel(precision, model, cli):
    assert cli("inspect model.pt --picture graph.dot" + (f" --precision {precision}" if precision else ""))[0] == 0
    kernels = tcc.compile("model.pt", precision=precision).kernels
    assert Path("graph.dot").read_text().count("subgraph cluster") == len(kernels)


def test_odd_names_stay_text_in_source_and_pictures(tmp_path):
    name = '"]; */ \\N <b>&lt; é\n#error ??/\\'
    model = nn.Sequential()
    model.add_module(name, nn.Linear(6, 2))
    torch.testing.assert_close(tcc.compile(model, X)(X), model(X))
    if not shutil.which("dot"):
        pytest.skip("needs Graphviz")
    Insides(capture_model(model, X, None)[0]).show(False, None, False, None, tmp_path / "graph.svg")
    texts = [each.text for each in ElementTree.parse(tmp_path / "graph.svg").findall(".//{*}text")]
    assert f"{' '.join(name.split())} (Linear)" in texts
