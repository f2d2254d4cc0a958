"""If, Loop, Scan, recurrent layers and functions, in generated code."""

import numpy as np
import pytest

import tcc
from tcc.frontend.onnx.importer import import_onnx
from tcc.verify.onnx.engines import runtime_session
from tests.frontend.onnx.models import assert_close, floats, named, parse, through_interpreter

BRANCH = """(float[3] x, float[3] w) => (float[3] y) {
    s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)  t = Exp(w)
    y = If(c) <then_branch = g () => (float[3] z) { z = Mul(x, t) },
               else_branch = g () => (float[3] z) { z = Identity(t) }>
}"""
WHILE = """(int64 most, float[3] x) => (float[3] y, int64 rounds) {
    y, rounds = Loop(most, yes, x, none) <
      body = g (int64 i, bool c, float[3] v, int64 n) => (bool d, float[3] u, int64 m) {
        a = Abs(x)  u = Add(v, a)  s = ReduceMax<keepdims=0>(u)  d = Less(s, limit)  m = Add(i, one)
    }>
}"""
NESTED = """(float[n, 3] x) => (float[3] total, float[3, n] y) {
    total, y = Scan(first, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
        body = g (float[3] sum, float[3] row) => (float[3] new, float[3] out) {
            s = ReduceSum<keepdims=0>(row)  c = Greater(s, zero)
            new = If(c) <then_branch = g () => (float[3] z) { z = Add(sum, row) },
                         else_branch = g () => (float[3] z) { m = ReduceMax<keepdims=0>(x)  z = Mul(sum, m) }>
            out = Neg(new)
    }>
}"""
GROWING = """(float[2] x) => (float[] y) {
    y = Loop(three, yes, x) <body = g (int64 i, bool c, float[] v) => (bool d, float[] u) {
        d = Identity(c)  e = Exp(x)  u = Concat<axis=0>(v, e)
    }>
}"""
WEIGHTS = {
    "zero": np.float32(0),
    "limit": np.float32(9),
    "first": floats(3),
    "yes": True,
    "none": 0,
    "one": 1,
    "three": 3,
}


def expected(model, *inputs):
    return runtime_session(model, 1).run(None, named(model, inputs))


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        pytest.param(BRANCH, [(floats(3), floats(3, seed=1)), (-floats(3), floats(3, seed=1))], id="if"),
        pytest.param(WHILE, [(np.array(most), floats(3)) for most in (0, 2, 1000)], id="loop"),
        pytest.param(NESTED, [(floats(length, 3),) for length in (1, 6)], id="if inside scan"),
        pytest.param(GROWING, [(floats(2),)], id="loop whose shapes change"),
    ],
)
def test_one_module_follows_the_data(text, calls):
    model = parse(text, **WEIGHTS)
    module = tcc.compile(model, dynamic_shapes=True)
    for inputs in calls:
        assert_close(module(*inputs), expected(model, *inputs))


def lstm():
    return parse(
        "(float[n, 2, 3] x) => (float[] y, float[] h)"
        '{ y, h = LSTM<hidden_size=4, direction="bidirectional">(x, w, r) }',
        w=floats(2, 16, 3),
        r=floats(2, 16, 4),
    )


def test_recurrent_layer_takes_any_length():
    module = tcc.compile(lstm(), dynamic_shapes=True)
    for length in (1, 9):
        assert_close(module(floats(length, 2, 3)), expected(lstm(), floats(length, 2, 3)))


def test_recurrent_layer_is_not_unrolled():
    short, long = (import_onnx(lstm(), {"x": (length, 2, 3)}).graph for length in (3, 300))
    assert len(short.nodes) == len(long.nodes)


def test_functions_take_attributes_defaults_and_missing_inputs():
    functions = """
        <domain: "local", opset_import: ["" : 21]>
        Leaky <slope: float = 0.5> (x, top) => (y) { t = LeakyRelu<alpha: float = @slope>(x)  y = Clip(t, , top) }
        <domain: "local", opset_import: ["" : 21, "local" : 1]>
        Twice <first> (x, top) => (y) { t = local.Leaky<slope: float = @first>(x, top)  y = local.Leaky(t) }
    """
    model = parse(
        "(float[9] x) => (float[9] y) { y = local.Twice<first=0.25>(x, m) }", 21, functions, m=np.float32(0.5)
    )
    x = floats(9)
    assert_close(through_interpreter(model, x), [np.where(x > 0, np.minimum(x, 0.5), x / 8)])
