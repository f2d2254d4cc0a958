"""Named dimensions stay dynamic, and arithmetic on them folds away."""

import numpy as np
import pytest
from torch.export import Dim

import tcc
from tcc.frontend.onnx.importer import import_onnx
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.symbolic import substitute
from tcc.relay_ir.verifier import verify
from tests.frontend.onnx.models import assert_close, floats, parse, reference

WEIGHTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "back": [-1],
    "end": [2**63 - 1],
    "start": [-(2**63)],
    "half": np.float32([1.5]),
    "table": floats(200, 4),
    "kernel": floats(3, 3, 1),
}
SIZES = "s = Shape(x) b = Gather(s, zero) n = Gather(s, one) "
BODIES = {
    "heads": "t = Concat<axis=0>(b, n, two, back) y = Reshape(x, t)",
    "merged": "m = Mul(b, n) t = Concat<axis=0>(m, back) y = Reshape(x, t)",
    "product": "m = ReduceProd(s) y = Reshape(x, m)",
    "expand": "e = Equal(s, back) t = Where(e, one, s) y = Expand(half, t)",
    "positions": "p = Slice(table, zero, n) y = Add(x, p)",
    "range": "k = Squeeze(n) f = Squeeze(zero) d = Squeeze(two) r = Range(f, k, d) y = Gather<axis=1>(x, r)",
    "float range": "f = Cast<to=1>(n) k = Squeeze(f) d = Squeeze(half) y = Range(d, k, d)",
    "last": "y = Gather<axis=1>(x, back)",
    "first two": "y = Slice(x, zero, two, one)",
    "reversed": "y = Slice(x, back, start, one, back)",
    "all but one": "y = Slice(x, one, end, one)",
    "pad to even": "m = Mod(n, two) p = Concat<axis=0>(zero, m) y = Pad(x, p, , one)",
    "half rounded up": "m = Add(n, one) h = Div(m, two) y = Slice(x, zero, h, one)",
    "scaled": "f = Cast<to=1>(n) g = Mul(f, half) h = Floor(g) m = Cast<to=7>(h) y = Resize<axes=[1]>(x, , , m)",
    "as data": "f = Cast<to=1>(n) g = Sqrt(f) y = Div(x, g)",
    "same padding": "t = Transpose<perm=[0, 2, 1]>(x)"
    ' y = MaxPool<kernel_shape=[2], strides=[2], auto_pad="SAME_UPPER">(t)',
    "branch": "c = Less(n, two) y = If(c) <then_branch = g () => (z) { z = Neg(x) },"
    " else_branch = g () => (z) { z = Relu(x) }>",
}


def model_of(body):
    return parse(f"(float[batch, length, 4] x) => (float[] y) {{ {SIZES} {body} }}", **WEIGHTS)


@pytest.mark.parametrize("name", BODIES)
def test_one_import_serves_every_size(name):
    model = model_of(BODIES[name])
    program = import_onnx(model, {"x": (1, 6, 4)}, dynamic_shapes=True)
    verify(program.graph)
    for shape in [(1, 1), (3, 2), (2, 7)]:
        sizes = dict(zip(program.sizes, shape, strict=True))
        for condition in program.signature.conditions:
            assert condition.relation == ">=" and substitute(condition.dim, sizes) >= 0, condition.text
        x = floats(*shape, 4)
        assert_close(tuple(interpret(program.graph, [x])), reference(model, x))


def test_shape_arithmetic_leaves_nothing_to_compute():
    program = import_onnx(model_of(BODIES["heads"]), dynamic_shapes=True)
    assert [node.op.name for node in program.graph.nodes] == ["input", "reshape"]


def test_what_is_assumed_of_a_size_is_checked_at_the_call():
    model = model_of(BODIES["positions"])
    module = tcc.compile(model, floats(2, 6, 4), dynamic_shapes={"x": {1: "words"}})
    assert module.inputs[0].shape == (2, "words", 4)
    assert_close(module(x=floats(2, 200, 4)), reference(model, floats(2, 200, 4)))
    with pytest.raises(tcc.TccError, match="words <= 200"):
        module(floats(2, 201, 4))


def test_sizes_that_broadcast_together_must_agree():
    model = parse("(float[n] a, float[m] b) => (float[n] y) { y = Add(a, b) }")
    module = tcc.compile(model, dynamic_shapes=True)
    assert_close(module(floats(5), floats(5, seed=1)), [floats(5) + floats(5, seed=1)])
    with pytest.raises(tcc.TccError, match=r"n == m|m == n"):
        module(floats(5), floats(4))


def test_one_example_fixes_a_name_for_all_inputs():
    program = import_onnx(parse("(float[n, 2] a, float[n] b) => (float[n] y) { y = Neg(b) }"), {"a": (3, 2)})
    assert [x.shape for x in program.graph.inputs] == [(3, 2), (3,)]


def test_sizes_may_depend_on_data():
    model = parse(
        "(float[6] x) => (float[] y) { r = Relu(x) n = NonZero(r) g = Gather(x, n) s = Shape(g) y = Expand(half, s) }",
        **WEIGHTS,
    )
    module = tcc.compile(model)
    for x in (floats(6), abs(floats(6)), -abs(floats(6))):
        assert_close(module(x), reference(model, x))


def test_branch_on_a_size_that_depends_on_data_follows_it():
    model = parse(
        """(float[6] x) => (float[] y) {
            n = NonZero(x)  s = Size(n)  c = Greater(s, two)
            y = If(c) <then_branch = g () => (z) { z = Neg(x) }, else_branch = g () => (z) { z = Identity(half) }>
        }""",
        **WEIGHTS,
    )
    module = tcc.compile(model)
    assert_close(module(floats(6)), [-floats(6)])
    assert_close(module(np.zeros(6, np.float32)), [WEIGHTS["half"]])


JOINED = "(float[n] a, float[n] b) => (y) { y = Concat<axis=0>(a, b) }"


@pytest.mark.parametrize(
    ("examples", "dynamic_shapes", "sizes"),
    [
        ((3, 5), True, [(4, 6), (0, 2)]),
        ((3, 5), {"b": {0: "other"}}, [(3, 7)]),
        ((3, 3), {"a": {0: "one"}, "b": {0: "other"}}, [(2, 7)]),
        ((3, 5), {"b": {0: Dim("other", min=0, max=64)}}, [(3, 0), (3, 64)]),
    ],
)
def test_sizes_that_share_a_name_may_differ_and_a_cache_may_start_empty(examples, dynamic_shapes, sizes):
    module = tcc.compile(parse(JOINED), tuple(map(floats, examples)), dynamic_shapes=dynamic_shapes)
    for a, b in (map(floats, pair) for pair in sizes):
        assert_close(module(a, b), [np.concatenate([a, b])])
