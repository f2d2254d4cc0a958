"""Models that arrive quantised give their own results, from the integer kernels."""

import numpy as np
import onnx
import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from torch import nn

import tcc

ops = torch.ops.quantized_decomposed

QDQ = """
    q = QuantizeLinear(x, step, zero)
    d = DequantizeLinear(q, step, zero)
    kernel = DequantizeLinear<axis = 0>(k, k_steps)
    c = Conv<pads = [1, 1, 1, 1]>(d, kernel)
    q2 = QuantizeLinear(c, wide_step, zero)
    d2 = DequantizeLinear(q2, wide_step, zero)
    flat = Flatten(d2)
    matrix = DequantizeLinear<axis = 0>(m, m_steps)
    y = Gemm<transB = 1>(flat, matrix)
"""
OPERATORS = """
    q = QuantizeLinear(x, step, zero)
    c = QLinearConv<pads = [1, 1, 1, 1]>(q, step, zero, k, step, no_zero, wide_step, zero)
    flat = Flatten(c)
    matrix = Transpose(m)
    sums = MatMulInteger(flat, matrix, zero)
    y = Cast<to = 1>(sums)
"""


def integer_products(module):
    """Their number, if there is none in floating point."""
    kinds = [line.split()[1] for line in module.ir.splitlines() if " = conv(" in line or " = matmul(" in line]
    assert "tcc_dot_" in module.source
    assert all(kind.startswith("int32") for kind in kinds)
    return len(kinds)


@pytest.mark.parametrize("body", [QDQ, OPERATORS], ids=["QDQ", "operators"])
def test_onnx_models_are_exact(body):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> model (float[2, 6, 5, 5] x) => (float[2, 3] y) {{ {body} }}'
    )
    # With powers of two for scales, the reference's float32 arithmetic is exact too.
    arrays = {
        "step": np.float32(2**-5),
        "wide_step": np.float32(1),
        "zero": np.uint8(117),
        "no_zero": np.int8(0),
        "k": random.integers(-128, 128, (4, 6, 3, 3), np.int8),
        "k_steps": np.float32([2**-4, 2**-5, 2**-6, 2**-7]),
        "m": random.integers(-128, 128, (3, 100), np.int8),
        "m_steps": np.float32([1, 0.5, 0.25]),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items())
    x = random.standard_normal((2, 6, 5, 5), np.float32)
    module = tcc.compile(model)
    assert integer_products(module) == 2
    np.testing.assert_array_equal(module(x), ReferenceEvaluator(model).run(None, {"x": x})[0])


class Decomposed(nn.Module):
    """A convolution with static scales, and a linear layer with dynamic ones."""

    def __init__(self):
        super().__init__()
        self.kernel = nn.Buffer(torch.randint(-127, 128, (8, 3, 3, 3), dtype=torch.int8))
        self.matrix, self.ones = nn.Buffer(torch.randn(5, 32)), nn.Buffer(torch.ones(5, dtype=torch.int64))
        self.scales, self.zeros = nn.Buffer(2.0 ** -torch.arange(4, 12)), nn.Buffer(torch.zeros(8, dtype=torch.int64))

    def forward(self, x):
        limits = -128, 127, torch.int8
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 2**-5, -9, *limits), 2**-5, -9, *limits)
        x = F.conv2d(x, ops.dequantize_per_channel(self.kernel, self.scales, self.zeros, 0, *limits), stride=2)
        x = x.flatten(1)
        scale, zero = ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        x = ops.dequantize_per_tensor.tensor(
            ops.quantize_per_tensor.tensor(x, scale, zero, *limits), scale, zero, *limits
        )
        by_row = self.scales[:5].double(), self.ones, 0, *limits
        return F.linear(x, ops.dequantize_per_channel(ops.quantize_per_channel(self.matrix, *by_row), *by_row))


def test_pytorchs_decomposed_operators_match_eager(tmp_path):
    torch.manual_seed(0)
    model, x = Decomposed(), torch.randn(3, 3, 5, 5)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    module = tcc.compile(tmp_path / "model.pt2")
    assert integer_products(module) == 2
    torch.testing.assert_close(module(x), model(x), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_symmetric_parameters_match_eager(dtype):
    def choose(x):
        return ops.choose_qparams_symmetric.tensor(x, torch.iinfo(dtype).min, torch.iinfo(dtype).max, 1e-7, dtype)

    tcc.verify_model(choose, torch.linspace(-3, 2, 9), targets="c")


def test_a_scale_that_varies_along_the_sum_stays_in_floating_point():
    def product(x, w):
        scales = torch.linspace(1, 2, 6)
        return (x.int().float() * scales) @ (w.int().float() * 0.5)

    codes = torch.randint(-128, 128, (2, 6, 6), dtype=torch.int8)
    tcc.verify_model(product, tuple(codes), targets="c")
