"""Tensors in other files: read from the model's folder or the Hugging Face cache, from nowhere else, and only whole."""

import hashlib
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import tcc
from tests.frontend.onnx.models import assert_close, floats, parse, through_interpreter

X, W = floats(2, 3), floats(3, 4)


def make_external(tensor, **entries):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def save(path, location="weights", **entries):
    model = parse("(float[2, 3] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=W)
    make_external(model.graph.initializer[0], location=location, **entries)
    return write(path, model.SerializeToString())


def cached(repository, name, content, shared=False):
    """Lays a file out as the Hugging Face cache does."""
    digest = hashlib.sha256(content).hexdigest()
    blob = repository / "blobs" / digest
    link(blob, write(repository.parent / "blobs" / digest[:2] / digest, content)) if shared else write(blob, content)
    return link(repository / "snapshots" / "0a1b" / name, blob)


def assert_right(path):
    assert_close(through_interpreter(path, X), [X @ W])


@pytest.mark.parametrize("location", ["weights", "sub/../weights", "link"])
def test_data_in_the_models_folder(tmp_path, location):
    link(tmp_path / "link", write(tmp_path / "weights", bytes(8) + W.tobytes() + bytes(4)))
    (tmp_path / "sub").mkdir()
    assert_right(save(tmp_path / "model.onnx", location, offset=8, length=48))


@pytest.mark.parametrize("sub", ["", "onnx/"])
@pytest.mark.parametrize("shared", [(), ("data",), ("model",), ("model", "data")], ids=str)
def test_data_in_the_hub_cache(tmp_path, sub, shared, monkeypatch):
    repository = tmp_path / "hub" / "models--a--b"
    model = cached(repository, f"{sub}model.onnx", save(tmp_path / "plain").read_bytes(), "model" in shared)
    data = cached(repository, f"{sub}weights", W.tobytes(), "data" in shared)
    assert_right(model)
    link(tmp_path / "mine" / "weights", data)
    assert_right(link(tmp_path / "mine" / "model.onnx", model))
    monkeypatch.chdir(model.parent)
    assert_right(Path("model.onnx"))


def test_a_cached_model_compiles_and_verifies(tmp_path):
    model = cached(tmp_path / "models--a--b", "model.onnx", save(tmp_path / "plain").read_bytes())
    cached(tmp_path / "models--a--b", "weights", W.tobytes())
    assert_close(tcc.compile(model)(X), [X @ W])
    tcc.verify_model(model, X, targets="c")


@pytest.mark.parametrize("in_cache", [False, True])
@pytest.mark.parametrize("way", ["relative", "absolute", "null"])
def test_a_written_path_cannot_leave_the_folder(tmp_path, way, in_cache):
    blob = write(tmp_path / "blobs" / "other", W.tobytes())
    location = {"relative": "../../blobs/other", "absolute": blob, "null": "a\0b"}[way]
    model = save(tmp_path / "a" / "b" / "model.onnx", location)
    with pytest.raises(tcc.TccError, match="which is outside the model's folder"):
        tcc.compile(cached(tmp_path, "model.onnx", model.read_bytes()) if in_cache else model)


@pytest.mark.parametrize("target", ["private", "blobs/other"])
@pytest.mark.parametrize("model", ["plain", "link beside it", "link to the parent"])
def test_a_link_outside_a_cache_cannot_leave_the_folder(tmp_path, model, target):
    path = tmp_path / "folder" / "model.onnx"
    if model == "plain":
        save(path)
    else:
        link(path, save((path.parent if model == "link beside it" else tmp_path) / "real"))
    link(path.with_name("weights"), write(tmp_path / target, W.tobytes()))
    with pytest.raises(tcc.TccError, match=r"leads by a link to .*, outside the model's folder"):
        tcc.compile(path)


@pytest.mark.parametrize("target", ["token", "models--c--d/blobs/aa", "blobs/aa/aa11"])
def test_a_link_in_a_cache_reaches_only_its_repositorys_blobs(tmp_path, target):
    model = cached(tmp_path / "models--a--b", "model.onnx", save(tmp_path / "plain").read_bytes())
    link(model.with_name("weights"), write(tmp_path / target, W.tobytes()))
    with pytest.raises(tcc.TccError, match="leads by a link"):
        tcc.compile(model)


def test_a_blob_that_is_a_link_cannot_leave_the_cache(tmp_path):
    repository = tmp_path / "hub" / "models--a--b"
    model = cached(repository, "model.onnx", save(tmp_path / "plain").read_bytes())
    link(model.with_name("weights"), link(repository / "blobs" / "aa", write(tmp_path / "private", W.tobytes())))
    with pytest.raises(tcc.TccError, match="leads by a link"):
        tcc.compile(model)


def test_the_default_of_a_functions_attribute_is_read_from_the_models_folder_too(tmp_path, monkeypatch):
    function = """<domain: "local", opset_import: ["" : 21]>
        Times <w: tensor = float[1] {0}> (x) => (y) { k = Constant<value: tensor = @w>()  y = MatMul(x, k) }"""
    model = parse("(float[2, 3] x) => (y) { y = local.Times(x) }", functions=function)
    (default := model.functions[0].attribute_proto[0].t).CopyFrom(onnx.numpy_helper.from_array(W))
    make_external(default, location="weights")
    write(tmp_path / "folder" / "weights", W.tobytes())
    monkeypatch.chdir(write(tmp_path / "weights", bytes(48)).parent)
    assert_right(write(tmp_path / "folder" / "model.onnx", model.SerializeToString()))


@pytest.mark.parametrize("whole_file", [True, False])
def test_a_checksum_notices_a_changed_bit(tmp_path, whole_file):
    content = W.tobytes() + bytes(16)
    checksum = hashlib.sha1(content if whole_file else W.tobytes()).hexdigest()
    model = save(tmp_path / "model.onnx", length=48, checksum=checksum)
    write(tmp_path / "weights", content)
    assert_right(model)
    write(tmp_path / "weights", bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(tcc.TccError, match=r"'weights', which is damaged: .*checksum"):
        tcc.compile(model)


@pytest.mark.parametrize(
    ("size", "entries", "message"),
    [
        (20, {"length": 48}, "'weights', which is cut short: it has only 20 bytes"),
        (48, {"offset": 8, "length": 48}, "cut short"),
        (20, {}, "'w' is cut short or damaged"),
        (48, {"length": 44}, "'w' is cut short or damaged"),
        (48, {"offset": -1}, "offset or length is damaged"),
        (48, {"length": "9" * 5000}, "offset or length is damaged"),
        (48, {"location": "other"}, "'other', which is missing.\nCopy"),
        (48, {"location": "loop"}, "'loop', which is missing"),
        (48, {"location": "a" * 300}, "cannot be read"),
    ],
    ids=lambda x: str(x)[:24],
)
def test_damaged_or_missing_data(tmp_path, size, entries, message):
    write(tmp_path / "weights", bytes(size))
    link(tmp_path / "loop", tmp_path / "loop")
    with pytest.raises(tcc.TccError, match=message):
        tcc.compile(save(tmp_path / "model.onnx", **entries))


def test_cut_data_of_four_bits_is_not_filled_up(tmp_path):
    codes = np.ones(8, onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
    model = parse("(float s) => (y) { y = DequantizeLinear(w, s) }", w=codes)
    make_external(model.graph.initializer[0], location="weights")
    write(tmp_path / "weights", bytes(3))
    with pytest.raises(tcc.TccError, match="cut short"):
        tcc.compile(write(tmp_path / "model.onnx", model.SerializeToString()))


def test_model_loaded_without_its_external_data(tmp_path):
    with pytest.raises(tcc.TccError, match="Pass the path"):
        tcc.compile(onnx.load(save(tmp_path / "model.onnx"), load_external_data=False))
