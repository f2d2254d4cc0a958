"""Integers keep their range and their last bit. Expected values are Python's, from the specification's formulas."""

import math
from fractions import Fraction

import numpy as np
import onnx
import pytest

import tcc
from tests.frontend.onnx.models import parse, through_interpreter

TYPES = ("int32", "uint32", "int64", "uint64")


def large(dtype, seed=0):
    """Rows of 19, so that vectors have a tail: the extremes, small numbers, and any."""
    info, dice = np.iinfo(dtype), np.random.default_rng(seed)
    rows = dice.integers(info.min, info.max, (8, 19), dtype, endpoint=True)
    rows[0], rows[1], rows[2], rows[3] = info.max, info.min, info.max // 2 + 2, dice.integers(max(info.min, -9), 3, 19)
    return rows


def exact(function, *arrays):
    return np.frompyfunc(function, len(arrays), 1)(*(np.asarray(x).astype(object) for x in arrays))


def by_row(function, x):
    return [[function(row)] for row in x.tolist()]


def held(numbers, dtype):
    return exact(lambda n: min(max(n, np.iinfo(dtype).min), np.iinfo(dtype).max), numbers)


def cases(dtype):
    """Each is a node, its inputs, its constants and its result."""
    x, z, info = large(dtype), large(dtype, 1)[::-1], np.iinfo(dtype)
    part, rows, odd = x // 32, {"axes": [1]}, z | 1
    yield "ReduceMean", [x], rows, by_row(lambda row: int(Fraction(sum(row), 19)), x)
    yield "ReduceSum", [part], rows, by_row(sum, part)
    yield "ReduceL1", [part], rows, by_row(lambda row: sum(map(abs, row)), part)
    yield "ReduceMax", [x], rows, by_row(max, x)
    yield "ReduceMin", [x], rows, by_row(min, x)
    sides = np.array([[3, 4, 0]] * 30 + [[2, 3, 6]] * 30, dtype) * (x[4:].ravel()[:60, None] >> max(info.bits - 41, 3))
    yield "ReduceL2", [sides], rows, by_row(lambda row: math.isqrt(sum(n * n for n in row)), sides)
    yield "ReduceL2", [x[2:3, :1]], rows, x[2:3, :1]
    yield "ReduceLogSumExp", [x[1:3]], rows, [[info.min + (3 if info.min else 2)], [info.max // 2 + 4]]
    yield "CumSum", [part], {"axis": 1}, np.cumsum(part.astype(object), 1)
    yield "ArgMax<axis=1, keepdims=0>", [x], {}, [row.index(max(row)) for row in x.tolist()]
    yield "Clip", [x], {"low": x[2, 0] - 2, "high": x[0, 0] - 2}, np.clip(x, x[2, 0] - 2, x[0, 0] - 2)
    yield "Mod", [x, odd], {}, exact(lambda a, b: a % b, x, odd)
    yield "Div", [part, odd >> 9 | 1], {}, exact(lambda a, b: int(Fraction(a, b)), part, odd >> 9 | 1)
    for bias in (1, Fraction(3, 2)):
        expected = exact(lambda n, bias=bias: int(n + bias if n < -1.5 else n - bias if n > 1.5 else 0), x)
        yield f"Shrink<lambd=1.5, bias={float(bias)}>", [x], {}, expected
    yield "Less", [x, x ^ 1], {}, x < x ^ 1
    for target in ("FLOAT", "DOUBLE", "INT16", "UINT64", "INT64"):
        code = getattr(onnx.TensorProto, target)
        yield f"Cast<to={code}>", [x], {}, x.astype(onnx.helper.tensor_dtype_to_np_dtype(code))
    for source in (np.float32, np.float64):
        real = (x // 8 * 7).astype(source)
        yield f"Cast<to={onnx.helper.np_dtype_to_tensor_dtype(x.dtype)}>", [real], {}, exact(int, real)

    ones = np.eye(19, 3, dtype=dtype) * 2 + np.eye(19, 3, -1, dtype)
    yield "MatMul", [part, ones], {}, part.astype(object) @ ones.astype(object)
    a = x if info.bits == 32 else x // 4  # three times it still fits in 64 bits
    expected = exact(lambda y, c: int(Fraction(y + c, 4)), a.astype(object) @ ones.astype(object), z[:, :3])
    yield "Gemm<alpha=0.25, beta=0.25>", [a, ones, z[:, :3]], {}, expected
    expected = exact(lambda *group: sum(group) // 3, x[0], x[4], z[0])
    yield 'ScatterND<reduction="mean">', [x[:1], np.zeros((2, 1), np.int64), np.stack([x[4], z[0]])], {}, [expected]

    resize = 'Resize<mode="{}", coordinate_transformation_mode="asymmetric">'
    size = {"roi": np.float32([]), "scales": np.float32([1, 2])}
    edged = np.pad(x, [(0, 0), (1, 2)], "edge").astype(object)
    before, left, right, after = (edged[:, n : n + 19] for n in range(4))
    for mode, between in (("linear", 16 * (left + right)), ("cubic", 19 * (left + right) - 3 * (before + after))):
        middles = held(exact(lambda n: round(Fraction(n, 32)), between), dtype)
        yield resize.format(mode), [x], size, np.stack([left, middles], 2).reshape(8, 38)
    yield resize.format("linear"), [x], size | {"scales": np.float32([1, 1])}, x
    corners = np.float32([[[[-1, -1], [1, 1], [-1, 1]]]])
    for mode in ("nearest", "linear"):
        node = f'GridSample<mode="{mode}", align_corners=1>'
        yield node, [x[None, None], corners], {}, [[[[x[0, 0], x[7, 18], x[7, 0]]]]]

    if info.min:
        base, most = np.array([3, -3, 0, -1, 1], dtype), 19 if info.bits == 32 else 39
        for kind in (np.float32, np.float64, np.uint8, np.int64):
            yield "Pow", [base], {"power": kind(most)}, exact(pow, base, most)
            yield "Pow", [base, np.full(5, most, kind)], {}, exact(pow, base, most)
        yield "Pow", [base[2:], np.full(3, 2**32)], {}, [0, 1, 1]
        yield "Pow", [np.array([16, 2], dtype), np.float32([0.5, 2.5])], {}, [4, 5]
        yield "Pow", [np.float32([-1, -1, 0]), np.array([info.max, info.max - 1, 5], dtype)], {}, [-1, 1, 0]
        yield "Pow", [np.float32([-1])], {"power": x[0, 0]}, [-1]
        ends = {"start": x[1, 0], "limit": x[0, 0], "delta": x[2, 0]}
        yield "Range", [], ends, list(range(*map(int, ends.values())))
        yield "Mod", [x[1], np.full(19, -1, dtype)], {}, [0] * 19


def as_one_model(table):
    graph, inputs, weights = [], {}, {}
    for n, (node, given, constants, _) in enumerate(table):
        given = {f"x{n}_{k}": np.ascontiguousarray(x) for k, x in enumerate(given)}
        constants = {f"{name}{n}": x for name, x in constants.items()}
        graph.append(f"y{n} = {node}({', '.join([*given, *constants])})")
        inputs, weights = inputs | given, weights | constants
    kinds = {"float32": "float", "float64": "double"}
    ports = ", ".join(f"{kinds.get(x.dtype.name, x.dtype)}{list(x.shape)} {name}" for name, x in inputs.items())
    results = ", ".join(f"y{n}" for n in range(len(table)))
    return parse(f"({ports}) => ({results}) {{ {' '.join(graph)} }}", **weights), list(inputs.values())


@pytest.mark.parametrize(
    ("dtype", "engine"),
    [*((dtype, engine) for dtype in TYPES for engine in ("interpreter", "c")), ("int64", "cuda-sim")],
)
def test_integer_results_are_exact(dtype, engine):
    table = list(cases(dtype))
    model, inputs = as_one_model(table)
    interpreted = engine == "interpreter"
    results = through_interpreter(model, *inputs) if interpreted else tcc.compile(model, target=engine)(*inputs)
    wrong = {
        f"{n}: {node}": (y.tolist(), expected)
        for n, ((node, _, _, expected), y) in enumerate(zip(table, results, strict=True))
        if y.tolist() != np.array(expected, object).tolist()
    }
    assert wrong == {}


def test_an_axis_longer_than_float32_counts_keeps_its_length():
    model = parse("(uint8[16777217, 1] x) => (y) { t = Resize(x, , s)  y = Shape(t) }", s=np.float32([1, 2]))
    assert through_interpreter(model, np.zeros((2**24 + 1, 1), np.uint8))[0].tolist() == [2**24 + 1, 2]


def test_a_slice_that_ends_at_the_largest_int32_is_not_taken_for_endless_beyond_it():
    model = parse("(uint8[n] x) => (y) { t = Slice(x, s, e)  y = Shape(t) }", s=[0], e=[2**31 - 1])
    module = tcc.compile(model, dynamic_shapes=True)
    assert module(np.zeros(5, np.uint8)).tolist() == [5]
    assert not module.accepts(np.broadcast_to(np.uint8(0), 2**31 + 5))


@pytest.mark.parametrize("ends", [(2**63 - 1, -(2**63), -(2**63)), (1, 2**63 - 1, 2**63 - 1)], ids=["down", "up"])
def test_a_dynamic_axis_is_sliced_by_the_largest_step(ends):
    model = parse("(int64[n] x) => (y) { y = Slice(x, s, e, a, k) }", s=ends[:1], e=ends[1:2], a=[0], k=ends[2:])
    module = tcc.compile(model, dynamic_shapes=True)
    for length in (1, 6):
        assert module(np.arange(length)).tolist() == list(range(length))[slice(*ends)]


def cast_and_back(factor, code):
    nodes = f"n = Size(x)  t = Mul(n, k)  narrow = Cast<to={code}>(t)  y = Cast<to=7>(narrow)"
    return parse(f"(float[n] x) => (y) {{ {nodes} }}", k=factor)


@pytest.mark.parametrize(("factor", "dtype"), [(2**30, np.int32), (-1, np.uint32)])
def test_a_cast_of_a_dynamic_size_drops_its_high_bits(factor, dtype):
    model = cast_and_back(factor, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    module = tcc.compile(model, np.zeros(6, np.float32), dynamic_shapes=True)
    for length in (1, 6, 7):
        assert module(np.zeros(length, np.float32)) == np.int64(length * factor).astype(dtype)


def test_that_a_dynamic_size_survives_a_cast_is_checked_at_the_call():
    module = tcc.compile(cast_and_back(2**28, onnx.TensorProto.INT32), dynamic_shapes=True)
    assert module(np.zeros(7, np.float32)) == 7 * 2**28
    with pytest.raises(tcc.TccError, match="<= 2147483647, but n is 8"):
        module(np.zeros(8, np.float32))


def test_a_count_that_a_branch_computes_may_be_cast():
    side = "g () => (k) { at = NonZero(x)  n = Size(at)  k = Cast<to=6>(n) }"
    other = "g () => (k) { k = Constant<value = int32 {-1}>() }"
    model = parse(f"(float[n] x, bool c) => (y) {{ y = If(c) <then_branch = {side}, else_branch = {other}> }}")
    module = tcc.compile(model, dynamic_shapes=True)
    assert [module(np.float32([1, 0, 2]), np.array(taken)) for taken in (True, False)] == [2, -1]
