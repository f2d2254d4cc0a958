"""Sizes that depend on the values of inputs, on the branch that is taken, and on how long a loop runs."""

import numpy as np
import pytest

import tcc
from tcc.targets import runnable_targets
from tcc.verify.onnx.engines import runtime_session
from tests.frontend.onnx.models import assert_close, floats, named, parse

WEIGHTS = {
    "zero": 0,
    "one": 1,
    "forty": 40,
    "yes": True,
    "top": np.float32(50),
    "half": np.float32(0.5),
    "first": [0],
    "second": [1],
    "back": [-2],
    "any": [-1],
    "wide": [2, 4],
    "narrow": [2, 2],
}
STEP = "body = b (int64 i, bool c, {}) => (bool again, {})"
MOST = 2**63 - 1
X, PAST = floats(4, 6), floats(3, 2)

# Each is a model and its calls.
FROM_VALUES = {
    "range": (
        """(int64[3] n) => (a, b, c) { t = ReduceSum<keepdims=0>(n)  a = Range(zero, t, one)  s = Gather(n, zero)
            b = Range(forty, t, s)  f = Cast<to=1>(t)  c = Range(half, f, half) }""",
        [([2, 1, 3],), ([-7, 0, 5],), ([9, 90, 0],)],
    ),
    "slice": (
        """(float[4, 6] x, int64[1] s, int64[1] e) => (a, b, c) { a = Slice(x, s, e, second)
            b = Slice(x, e, s, first, back)  c = Slice(x, first, e) }""",
        [(X, [s], [e]) for s, e in ((1, 3), (-5, MOST), (4, 2), (-MOST, -1), (0, 0))],
    ),
    "reshape": (
        """(float[4, 6] x, int64[3] s) => (a, b) { a = Reshape(x, s)  t = Slice(s, second, any)
            u = Concat<axis=0>(any, t)  r = Reshape(x, u)  b = Softmax(r) }""",
        [(X, s) for s in ([2, 3, 4], [0, 2, -1], [-1, 24, 1])],
    ),
    "expand, fill and tile": (
        """(float[4, 6] x, int64[2] s) => (a, b, c) { m = ReduceMax<keepdims=1>(x, first)  e = Expand(m, s)
            b = ConstantOfShape<value = float[1] {2}>(s)  a = Mul(e, b)  c = Tile(x, s) }""",
        [(X, s) for s in ([3, 6], [2, 1], [0, 6])],
    ),
    "top k of at most n": (
        """(float[4, 6] x, int64[1] k) => (a, b) { n = Shape<start=1>(x)  m = Min(k, n)  a, b = TopK(x, m) }""",
        [(X, [k]) for k in (1, 4, 100)],
    ),
    "pad": (
        """(float[4, 6] x, int64[4] p) => (a, b) { a = Pad(x, p)  q = Abs(p)  b = Pad<mode="reflect">(x, q) }""",
        [(X, p) for p in ([0, 1, 2, 3], [-1, 2, 1, -3], [0, 0, 0, 0])],
    ),
    "a slice of one row broadcasts": (
        """(float[4, 6] x, int64[1] s) => (y) { e = Add(s, one)  r = Slice(x, s, e)  y = Add(x, r) }""",
        [(X, [0]), (X, [3])],
    ),
}
CONTROL = {
    "branches of different sizes": (
        """(bool cached, float[3, 2] past, float[1, 2] x) => (y) {
            z = If(cached) <then_branch = a () => (p) { p = Concat<axis=0>(past, x) },
                            else_branch = b () => (q) { q = Identity(x) }>  y = Softmax<axis=0>(z) }""",
        [(taken, PAST, floats(1, 2)) for taken in (True, False, True)],
    ),
    "a branch measures": (
        """(bool c, float[4, 6] x) => (y) { y = If(c) <then_branch = a () => (p) { r = Relu(x)  p = NonZero(r) },
            else_branch = b () => (q) { q = Constant<value = int64[1, 1] {7}>() }> }""",
        [(True, X), (False, X), (True, -abs(X))],
    ),
    "rows until data says stop": (
        f"""(float x) => (last, rows) {{ last, rows = Loop("", yes, x) <{STEP.format("float v", "w, row")} {{
            w = Add(v, half)  again = Less(w, top)  row = Neg(w) }}> }}""",
        [(np.float32(x),) for x in (1, 49, 42, -400)],
    ),
    "rows for a count from data": (
        f"""(int64 n, float[3, 2] x) => (last, rows) {{ last, rows = Loop(n, yes, x) <
            {STEP.format("float[3, 2] v", "w, float[3, 2] row")} {{
            w = Sin(v)  again = Identity(c)  row = Identity(v) }}> }}""",
        [(n, PAST) for n in (3, 0, 20)],
    ),
    "rows of no rounds": (
        f"""(float x) => (last, rows) {{ last, rows = Loop(zero, yes, x) <{STEP.format("float v", "w, float row")} {{
            w = Sin(v)  again = Less(i, forty)  row = Identity(w) }}> }}""",
        [(np.float32(1),)],
    ),
    "a tensor grows and is read": (
        f"""(float[3, 2] x) => (y) {{ y = Loop(forty, yes, x) <{STEP.format("float[a, 2] v", "w")} {{
            a = Abs(v)  s = ReduceSum(a, first)  w = Concat<axis=0>(s, v)  m = ReduceMax<keepdims=0>(s)
            again = Less(m, top) }}> }}""",
        [(PAST * scale,) for scale in (1, 100, 0)],
    ),
    "a sequence of uneven pieces": (
        f"""(float[3, 2] x, int64 n) => (a, b, last) {{ none = SequenceEmpty<dtype=1>()
            s, t = Loop(n, yes, none, none) <{STEP.format("seq(float[]) u, seq(float[]) v", "p, q")} {{
                e = Add(i, second)  r = Slice(x, first, e)  p = SequenceInsert(u, r)  k = Transpose(r)
                q = SequenceInsert(v, k)  again = Identity(c) }}>
            a = ConcatFromSequence<axis=0>(s)  b = ConcatFromSequence<axis=1>(t)
            l = Neg(one)  last = SequenceAt(s, l) }}""",
        [(PAST, n) for n in (1, 5)],
    ),
}


def assert_follows(text, calls, **options):
    model = parse(text, **WEIGHTS)
    module, session = tcc.compile(model, **options), runtime_session(model, 1)
    for inputs in calls:
        assert_close(module(*map(np.asarray, inputs)), session.run(None, named(model, inputs)))
    return module


@pytest.mark.parametrize("name", FROM_VALUES | CONTROL)
def test_sizes_follow_the_data(name):
    assert_follows(*(FROM_VALUES | CONTROL)[name])


@pytest.mark.skipif("cuda-sim" not in runnable_targets(), reason="needs a C++ compiler")
@pytest.mark.parametrize("name", ["branches of different sizes", "rows until data says stop"])
def test_memory_changes_hands_on_cuda(name):
    assert_follows(*CONTROL[name], target="cuda-sim")


def test_loops_follow_a_dynamic_length():
    text = f"""(float[t] x, int64[t] counts) => (rows, repeated) {{ n = Size(x)  none = SequenceEmpty<dtype=1>()
        parts = SplitToSequence(x)
        s, rows = Loop("", yes, none) <{STEP.format("seq(float[]) u", "p, row")} {{ row = Gather(x, i)
            part = SequenceAt(parts, i)  k = Gather(counts, i)  shape = Unsqueeze(k, first)  e = Expand(part, shape)
            p = SequenceInsert(u, e)  next = Add(i, one)  again = Less(next, n) }}>
        repeated = ConcatFromSequence<axis=0>(s) }}"""
    assert_follows(text, [(floats(n), np.arange(n) % 3 + 1) for n in (1, 6, 40)], dynamic_shapes=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_branch_that_does_not_fit_is_an_error_only_if_it_is_taken(dynamic):
    text = """(float[n] x, bool c) => (y) { y = If(c) <
        then_branch = t () => (p) { u = Reshape(x, wide)  p = ReduceMax<keepdims=0>(u, second) },
        else_branch = e () => (q) { v = Reshape(x, narrow)  q = ReduceMax<keepdims=0>(v, second) }> }"""
    example = {"x": floats(8), "c": np.array(True)}
    module = assert_follows(text, [(floats(8), True)], example_inputs=example, dynamic_shapes=dynamic or None)
    with pytest.raises(RuntimeError, match=r"does not fit.*Reshape"):
        module(floats(8), np.array(False))
    with pytest.raises(tcc.TccError):
        module(floats(6), np.array(True))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("reshape", (X, [5, 2, 2])), ("reshape", (X, [-1, -1, 24])), ("expand, fill and tile", (X, [2, 3]))],
)
def test_values_that_make_no_shape_are_an_error(name, inputs):
    module = assert_follows(*FROM_VALUES[name])
    with pytest.raises(IndexError):
        module(*map(np.asarray, inputs))
