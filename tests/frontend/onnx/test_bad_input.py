"""Each kind of bad file or bad model gets an error that names the cause and the remedy."""

import numpy as np
import pytest

import tcc
from tcc.frontend.onnx.importer import import_onnx
from tests.frontend.onnx.models import assert_close, floats, parse

LINEAR = "(float[2, 3] x) => (float[2, 4] y) { y = MatMul(x, w) }"


def test_file_cut_at_any_byte(tmp_path):
    content, path = parse(LINEAR, w=floats(3, 4)).SerializeToString(), tmp_path / "model.onnx"
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(tcc.TccError, match=r"cut short|not a whole ONNX model"):
            import_onnx(path)


def test_file_with_any_byte_changed_is_imported_or_refused(tmp_path):
    content, path = parse(LINEAR, w=floats(3, 4)).SerializeToString(), tmp_path / "model.onnx"
    refused = 0
    for at in range(len(content)):
        for change in (1, 0x80):
            path.write_bytes(content[:at] + bytes([content[at] ^ change]) + content[at + 1 :])
            try:
                import_onnx(path)
            except tcc.TccError:
                refused += 1
    assert refused > len(content) // 2


@pytest.mark.parametrize(("content", "message"), [(b"just some text\n", "not an ONNX model"), (None, "cannot read")])
def test_file_that_is_no_model(tmp_path, content, message):
    if content:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(tcc.TccError, match=message):
        tcc.compile(tmp_path / "model.onnx")


def test_all_unsupported_operators_are_listed_at_once():
    model = parse(
        """(float[2, 2] x, bool c) => (float y) {
            a = RegexFullMatch(x)  b = com.example.Fancy(x)  d = Imagined(x)
            y = If(c) <then_branch = g () => (z) { z = StringSplit(x) }, else_branch = g () => (z) { z = Neg(x) }>
        }"""
    )
    with pytest.raises(tcc.UnsupportedOpError) as caught:
        tcc.compile(model)
    assert caught.value.missing == {
        "RegexFullMatch": ["a"],
        "com.example.Fancy (of the unknown domain 'com.example')": ["b"],
        "Imagined (unknown in opset 21)": ["d"],
        "StringSplit": ["z"],
    }


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("(float[2] x) => (float[2] y) { y = Neg(x) }", 999, "opset 999.*\nUpgrade onnx"),
        ("(float[2] x) => (float[2] y) { y = Add(x, x) }", 6, "version_converter"),
        ("(float[2] x) => (float[2] y) { y = Gelu(x) }", 13, "Gelu .unknown in opset 13"),
        ("(float[batch, 2] x) => (float[] y) { y = Neg(x) }", 21, "'x'.*'batch'.\n.*--input-shapes.*dynamic_shapes"),
        ("(float[] x) => (float[] y) { y = Neg(x) }", 21, "no shape for input 'x'"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", 21, "strings"),
        ("(float[2] x) => (float[2] y) { y = Neg(z) }", 21, "reads 'z', which nothing defines"),
        ("(float[2] x) => (float[2] y) { y = Neg(t)  t = Add(x, y) }", 21, "depends on its own result"),
        ("(float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }", 21, "Add 'y'.*do not broadcast"),
        ("(float[2] x, int64[2] z) => (float[2] y) { y = Add(x, z) }", 21, r"Add 'y'.*float32\[2\], int64\[2\]"),
        ("(float[2] x) => (float[2] y) { y = Softmax<axis=1>(x) }", 21, "no axis 1"),
        ("(float[2] x) => (float[2] y) { y = Softmax<dim=0>(x) }", 21, "no attribute 'dim'"),
        ("(float[2] x) => (float[2] y) { y = Concat(x, x) }", 21, "needs the attribute 'axis'"),
        (
            "(float[4] x, int64[2] s) => (float[] y) { y = Unsqueeze(x, s) }",
            21,
            "Unsqueeze 'y' depends on the values of 's'",
        ),
    ],
)
def test_bad_model(text, opset, message):
    with pytest.raises(tcc.TccError, match=message):
        tcc.compile(parse(text, opset))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example_inputs": floats(5, 3)}, r"given the shape \[5, 3\], but the model declares \[2, 3\]"),
        ({"example_inputs": (floats(2, 3),) * 2}, "2 inputs were given.\nThe model's inputs are: x"),
        ({"example_inputs": {"z": floats(2, 3)}}, "no input named 'z'"),
        ({"dynamic_shapes": {"x": {0: "batch"}}}, "axis 0 of input 'x' cannot be dynamic"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tcc.TccError, match=message):
        tcc.compile(parse(LINEAR, w=floats(3, 4)), **options)


def test_index_out_of_range_is_an_error_at_the_call():
    module = tcc.compile(parse("(int64[2] i) => (float[2] y) { y = Gather(w, i) }", w=floats(3)))
    assert_close(module(np.array([-3, 2])), [floats(3)[[0, 2]]])
    for index in (3, -4):
        with pytest.raises(tcc.TccError, match="out of range"):
            module(np.array([0, index]))
