"""A model file is known by its content, whatever its name."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from typer.testing import CliRunner

import tcc
from tcc.cli.commands import app
from tcc.frontend.onnx import is_onnx
from tests.frontend.onnx.models import floats, parse

MODEL = parse("(float[4] x) => (float[4] y) { y = Relu(x) }")
CONTENT = MODEL.SerializeToString()


def saved_as(kind, path):
    with path.open("wb") as file:
        if kind == "onnx":
            file.write(CONTENT)
        elif kind == "script":
            torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(4)), file)
        else:
            torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(4),)), file)
    return path


@pytest.mark.parametrize(
    ("kind", "name"), [("onnx", "model"), ("onnx", "model.pt"), ("script", "model.onnx"), ("export", "model.onnx")]
)
def test_a_file_of_any_name_is_compiled_verified_and_converted(tmp_path, kind, name):
    path, x = saved_as(kind, tmp_path / name), floats(4)
    np.testing.assert_array_equal(tcc.compile(path, x)(x), np.maximum(x, 0))
    tcc.verify_model(str(path), torch.from_numpy(x), targets="c")
    for line in (["convert", path, "--input-shapes", "[4]"], ["verify", tmp_path / "model.tcc", path]):
        result = CliRunner().invoke(app, list(map(str, line)))
        assert result.exit_code == 0, result.output
    np.testing.assert_array_equal(tcc.load(tmp_path / "model.tcc")(x), np.maximum(x, 0))


def test_fields_may_come_in_any_order(tmp_path):
    first = onnx.ModelProto(doc_string="a" * 70000, model_version=-1, opset_import=MODEL.opset_import)
    first.metadata_props.add(key="a", value="b")
    first.functions.add(name="unused")
    (tmp_path / "model").write_bytes(first.SerializeToString() + CONTENT)
    assert is_onnx(tmp_path / "model")


def test_a_cut_file_with_no_suffix_is_called_cut(tmp_path):
    (tmp_path / "model").write_bytes(CONTENT[:20])
    with pytest.raises(tcc.TccError, match="cut short, or is not an ONNX model"):
        tcc.compile(tmp_path / "model")


@pytest.mark.parametrize(
    "content",
    [b"", b"some text", b"\x12" + b"\xff" * 20, onnx.numpy_helper.from_array(floats(4)).SerializeToString()],
    ids=["empty", "text", "endless", "tensor"],
)
def test_other_files_are_not_taken_for_models(tmp_path, content):
    (tmp_path / "model.pb").write_bytes(content)
    assert not is_onnx(tmp_path / "model.pb")


def test_a_pickle_named_as_onnx_is_called_a_checkpoint(tmp_path):
    (tmp_path / "model.onnx").write_bytes(pickle.dumps({"weight": 1}))
    with pytest.raises(tcc.TccError, match="checkpoint"):
        tcc.compile(tmp_path / "model.onnx")
