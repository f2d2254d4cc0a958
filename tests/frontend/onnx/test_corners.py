"""Corners where the specification's text decides: attributes that are left out, and what older opsets say."""

import numpy as np
import pytest

import tcc
from tests.frontend.onnx.models import assert_close, floats, parse, reference, through_interpreter


def test_pads_that_are_left_out_are_zeros():
    pool = "AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1"
    model = parse(f"(float[1, 1, 5] x) => (y, z) {{ y = {pool}>(x)  z = {pool}, pads=[0, 0]>(x) }}", 19)
    results = tcc.compile(model)(np.float32([[[1, 3, 5, 7, 9]]]))
    assert [y.tolist() for y in results] == [[[[2, 6, 9]]]] * 2


def test_a_dilated_window_that_hangs_over_the_edge_averages_only_what_it_covers():
    options = "kernel_shape=[3, 3], strides=[3, 3], dilations=[2, 2], ceil_mode=1, count_include_pad=1"
    model, x = parse(f"(float[1, 1, 9, 9] x) => (y) {{ y = AveragePool<{options}>(x) }}"), floats(1, 1, 9, 9)
    expected = [[x[0, 0, i : i + 5 : 2, j : j + 5 : 2].mean() for j in (0, 3, 6)] for i in (0, 3, 6)]
    assert_close(through_interpreter(model, x), [np.float32([[expected]])])


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
@pytest.mark.parametrize("grown", ["Sin(v)", "Concat<axis=0>(v, v)"], ids=["in_code", "unrolled"])
def test_a_loops_counter_and_condition_have_the_rank_that_its_body_declares(shape, grown):
    axes = list(shape) or ""
    body = f"""b (int64{axes} i, bool{axes} c, v) => (again, w, row, flag) {{
        w = {grown}  again = Identity(c)  row = Identity(i)  flag = Identity(c) }}"""
    model = parse(f"(float[1] x) => (k, rows, flags) {{ k, rows, flags = Loop(n, go, x) <body={body}> }}", n=3, go=True)
    _, rows, flags = tcc.compile(model)(np.ones(1, np.float32))
    np.testing.assert_array_equal(rows, np.arange(3).reshape(3, *shape), strict=True)
    np.testing.assert_array_equal(flags, np.ones((3, *shape), bool), strict=True)


def test_an_open_loops_counter_has_the_rank_that_its_body_declares():
    body = "b (int64[1] i, bool[1] c, v) => (again, w) { t = Concat<axis=0>(i, i)  w = Add(v, t)  again = Identity(c) }"
    model = parse(f'(int64[2] x, int64 n) => (y) {{ y = Loop(n, "", x) <body={body}> }}')
    assert tcc.compile(model)(np.array([0, 10]), np.array(4)).tolist() == [6, 16]


@pytest.mark.parametrize(("opset", "dtype"), [(7, np.float32), (9, np.float32), (10, bool), (13, bool)])
def test_dropouts_mask_has_the_type_of_its_opset(opset, dtype):
    model = parse("(float[3] x) => (y, mask) { y, mask = Dropout(x) }", opset)
    np.testing.assert_array_equal(tcc.compile(model)(np.ones(3, np.float32))[1], np.ones(3, dtype), strict=True)


@pytest.mark.parametrize(
    ("opset", "index", "row"),
    [(9, np.int64(-1), [0, 0, 0]), (11, np.int64(-1), [0, 0, 1]), (11, np.uint64(2**64 - 1), [0, 0, 0])],
)
def test_one_hot_counts_from_the_end_only_where_the_specification_does(opset, index, row):
    model = parse(f"({index.dtype}[1] i) => (y) {{ y = OneHot(i, depth, values) }}", opset, depth=3, values=[0, 1])
    assert through_interpreter(model, np.array([index]))[0].tolist() == [row]


@pytest.mark.parametrize("corners", ["half_pixel", "output_half_pixel"])
def test_roi_align_takes_the_largest_of_as_many_samples_as_each_box_needs(corners):
    options = f'mode="max", output_height=2, output_width=3, coordinate_transformation_mode="{corners}"'
    model = parse(f"(float[2, 2, 8, 9] x, float[4, 4] r) => (y) {{ y = RoiAlign<{options}>(x, r, i) }}", i=[1, 0, 1, 0])
    module = tcc.compile(model)
    boxes = np.float32([[1, 1, 6, 7], [2.2, 3, 2.9, 3.5], [-9, -30, 5, 40], [0, 0, 8, 2]])
    for x, r in ((floats(2, 2, 8, 9), boxes), (-np.abs(floats(2, 2, 8, 9)), boxes / 2)):
        assert_close(module(x, r), reference(model, x, r))


def test_nodes_may_come_in_any_order():
    branch = "g () => (p) { p = Neg(q)  q = Mul(t, t) }"
    other = "g () => (y) { y = Identity(x) }"  # its own y, not the outer one
    nodes = f"y = Add(u, x)  u = If(c) <then_branch={branch}, else_branch={other}>  t = Abs(x)"
    model, x = parse(f"(float[3] x, bool c) => (y) {{ {nodes} }}"), floats(3)
    before = model.SerializeToString()
    assert_close(through_interpreter(model, x, np.array(True)), [x - x * x])
    assert model.SerializeToString() == before
