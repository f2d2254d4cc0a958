"""Quantisation and the small element types, in generated code."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tcc
from tcc import onnx_backend
from tests.frontend.onnx.models import assert_close, floats, parse, reference, through_interpreter


@pytest.fixture(scope="module")
def dynamic_quantize():
    model = parse("(float[n] x) => (uint8[n] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }")
    return model, tcc.compile(model, floats(20000), dynamic_shapes=True)


@pytest.mark.parametrize(
    ("x", "codes", "scale", "zero_point"),
    [
        pytest.param([0, 0, 0], [0, 0, 0], 1, 0, id="all zero"),
        pytest.param([0.5, 1.5, 2.5, 3.5, 255], [0, 2, 2, 4, 255], 1, 0, id="ties round to even"),
        pytest.param([255, 510], [128, 255], 2, 0, id="the range reaches down to zero"),
        pytest.param([-510, -2], [0, 254], 2, 255, id="the range reaches up to zero"),
        pytest.param([-2.5, 252.5], [0, 254], 1, 2, id="the zero point rounds to even"),
    ],
)
def test_dynamic_quantize_follows_the_specification(dynamic_quantize, x, codes, scale, zero_point):
    expected = np.uint8(codes), np.float32(scale), np.uint8(zero_point)
    assert_close(dynamic_quantize[1](np.float32(x)), expected, 0)


@pytest.mark.parametrize("length", [1, 17, 4097, 65535])
def test_dynamic_quantize_is_exact_at_any_length(dynamic_quantize, length):
    model, module = dynamic_quantize
    assert_close(module(floats(length)), reference(model, floats(length)), 0)


def test_integer_products_do_not_saturate():
    model = parse(
        "(uint8[3, 70] a, uint8[3] p) => (int32[3, 5] y) { y = MatMulInteger(a, b, p, q) }",
        b=np.full((70, 5), -128, np.int8),
        q=np.int8([127, 0, 1, -128, 5]),
    )
    a, p = np.full((3, 70), 255, np.uint8), np.uint8([0, 255, 7])
    expected = 70 * np.outer(255 - p.astype(np.int32), -128 - np.int32([127, 0, 1, -128, 5]))
    assert_close(tcc.compile(model)(a, p), [expected], 0)


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
)
def test_every_float16_rounds_to_a_small_float_as_ml_dtypes_does(name):
    format = np.dtype(getattr(ml_dtypes, name))
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)]
    to = f"to={onnx.helper.np_dtype_to_tensor_dtype(format)}, saturate={int(name.startswith('float4'))}"
    model = parse(f"(float16[n] x) => (float[n] y) {{ t = Cast<{to}>(x) y = Cast<to=1>(t) }}", 23)
    (y,) = through_interpreter(model, x)
    np.testing.assert_array_equal(y, x.astype(np.float32).astype(format).astype(np.float32))


def test_four_bit_weights_are_dequantised_by_blocks():
    codes, scales = np.arange(-8, 7).reshape(5, 3), floats(3, 3)
    model = parse(
        "(float[2, 5] x) => (float[2, 3] y) { w = DequantizeLinear<axis=0, block_size=2>(q, s) y = MatMul(x, w) }",
        q=codes.astype(ml_dtypes.int4),
        s=scales,
    )
    expected = floats(2, 5) @ (codes.astype(np.float32) * scales.repeat(2, 0)[:5])
    assert_close(tuple(onnx_backend.run_model(model, [floats(2, 5)])), [expected])
