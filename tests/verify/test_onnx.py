"""ONNX models get PyTorch's tolerances, its float64 run and the first wrong layer."""

import numpy as np
import pytest

import tcc
from tcc.frontend.onnx import translation
from tcc.verify.onnx.reference import OnnxReference
from tcc.verify.trial import Trial
from tests.frontend.onnx.models import floats, parse


def test_float64_decides_when_the_engine_itself_is_inexact():
    header, x = "(float[50] x) => (float[50] y)", np.linspace(0, 1, 50, dtype=np.float32)
    model = parse(header + "{ s = Add(x, far)  y = Sub(s, far) }", far=np.float32(1e5))
    trial = Trial(OnnxReference(model, {"x": x}, is_made_up=False))
    shifted = header + "{ y = Add(x, error) }"
    assert trial.judge_example(tcc.compile(parse(shifted, error=np.float32(0)))) > 1e-3
    with pytest.raises(AssertionError, match="worst"):
        trial.judge_example(tcc.compile(parse(shifted, error=np.float32(0.05))))


def test_the_first_wrong_layer_is_named(monkeypatch):
    nodes = "a = Tanh(x)  side = Relu(x)  b = MatMul(a, w)  c = Sigmoid(side)  y = Add(b, c)"
    model, real = parse(f"(float[n, 4] x) => (float[n, 4] y) {{ {nodes} }}", w=floats(4, 4)), translation.to_array
    monkeypatch.setattr(translation, "to_array", lambda x: real(x) * 1.01)
    with pytest.raises(AssertionError, match=r"output 'y' differs.*\nThe first wrong layer is MatMul"):
        tcc.verify_model(model, targets="c")


def test_sequences_are_taken_and_returned():
    model = parse("(seq(float[2]) xs, float[2] x) => (seq(float[2]) ys) { t = Tanh(x)  ys = SequenceInsert(xs, t) }")
    tcc.verify_model(model, {"xs": [floats(2), floats(2, seed=1)], "x": floats(2)}, targets="c")
