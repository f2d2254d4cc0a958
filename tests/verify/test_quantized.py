"""A quantised model passes when a value on a boundary rounds the other way, and fails when anything else differs."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed

import tcc
from tcc.frontend.aten.table import RULES
from tcc.frontend.onnx import translation
from tcc.frontend.pytorch.quantized.operators import OPERATORS
from tcc.frontend.pytorch.tracing.operands import find_rule
from tests.frontend.onnx.models import floats, parse
from tests.precision.test_torch_quantized import IMAGE, STATIC

# Each lies on a boundary between steps of 1/8, but for the last, which gives a dynamic quantiser that step.
X = np.append((np.arange(63, dtype=np.float32) + 0.5) / 8, np.float32(255 / 8)).reshape(4, 16)
ONNX = {
    "static": "q = QuantizeLinear(h, step, zero)  d = DequantizeLinear(q, step, zero)",
    "dynamic": "q, s, z = DynamicQuantizeLinear(h)  d = DequantizeLinear(q, s, z)",
    "requantized": """
        p = QuantizeLinear(x, half, zero)
        q = QLinearMatMul(p, half, zero, eye, one, zero, wide, zero)
        d = DequantizeLinear(q, step, zero)
    """,
}


def onnx_model(form):
    scales = {name: np.float32(x) for name, x in {"step": 1 / 8, "wide": 1 / 8, "half": 1 / 16, "one": 1}.items()}
    text = f"(float[4, 16] x) => (float[4, 3] y) {{ h = Mul(x, gain)  {ONNX[form]}  y = MatMul(d, w) }}"
    return parse(
        text, gain=np.ones_like(X), w=floats(16, 3), zero=np.uint8(0), eye=np.eye(16, dtype=np.uint8), **scales
    )


def plant_in_onnx(monkeypatch, error, w=1):
    """Every build errs by this much before it quantises, and may scale the weights after that."""
    factors, real = {"gain": np.where(X < 4, 1 + error, 1), "wide": 1 + error, "w": w}, translation.to_array
    monkeypatch.setattr(translation, "to_array", lambda x: np.asarray(real(x) * factors.get(x.name, 1), real(x).dtype))


@pytest.mark.parametrize("form", ONNX)
def test_onnx_may_round_a_boundary_the_other_way(form, monkeypatch):
    plain = tcc.compile(onnx_model(form))(X)
    plant_in_onnx(monkeypatch, 1e-6)
    assert np.abs(tcc.compile(onnx_model(form))(X) - plain).max() > 0.01
    tcc.verify_model(onnx_model(form), X, targets="c")


@pytest.mark.parametrize("form", ONNX)
@pytest.mark.parametrize(("error", "w", "part"), [(1e-2, 1, "the quantiser 'q'"), (1e-6, 1.001, "output 'y'")])
def test_onnx_that_is_wrong_before_or_after_a_quantiser_fails(form, error, w, part, monkeypatch):
    plant_in_onnx(monkeypatch, error, w)
    with pytest.raises(AssertionError, match=f"{part} differs"):
        tcc.verify_model(onnx_model(form), X, targets="c")


def decomposed(x):
    ops, parameters = torch.ops.quantized_decomposed, (1 / 8, 0, 0, 255, torch.uint8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x.neg(), *parameters), *parameters).cumsum(1)


def faked(x):
    return torch.fake_quantize_per_tensor_affine(x.neg(), 1 / 8, 0, 0, 255).cumsum(1)


def in_layers(x):
    codes = torch.quantize_per_tensor(x.neg(), 1 / 8, 0, torch.quint8)
    return torch.ops.quantized.add(codes, codes.flip(0), 0.3711, 3).dequantize().cumsum(1)


@pytest.fixture
def plant_in_pytorch(monkeypatch):
    def plant(error):
        monkeypatch.setitem(RULES, "neg", dataclasses.replace(RULES["neg"], function=lambda x: x * -(1 + error)))
        find_rule.cache_clear()

    yield plant
    find_rule.cache_clear()


@pytest.mark.parametrize("form", [lambda f, x: f, torch.jit.trace], ids=["plain", "traced"])
@pytest.mark.parametrize("model", [decomposed, faked, in_layers])
def test_pytorch_is_judged_in_the_same_way(model, form, plant_in_pytorch):
    x = -torch.from_numpy(X)
    plant_in_pytorch(1e-6)
    assert (tcc.compile(model, x)(x) - model(x)).abs().max() > 0.1
    tcc.verify_model(form(model, x), x, targets="c")
    plant_in_pytorch(1e-2)
    with pytest.raises(AssertionError, match=r"the quantiser 1 .* differs"):
        tcc.verify_model(form(model, x), x, targets="c")


def test_a_dynamic_layer_is_judged_by_the_codes_of_its_input(plant_in_pytorch):
    layer = torch.ao.nn.quantized.dynamic.Linear(16, 4)
    layer.set_weight_bias(torch.quantize_per_tensor(torch.from_numpy(floats(4, 16)), 0.05, 0, torch.qint8), None)
    x, top = -torch.from_numpy(X), torch.tensor(127 / 8)

    def model(x):
        return layer(x.neg().minimum(top))

    plant_in_pytorch(1e-6)
    assert (tcc.compile(model, x)(x) - model(x)).abs().max() > 0.1
    tcc.verify_model(model, x, targets="c")
    plant_in_pytorch(1e-2)
    with pytest.raises(AssertionError, match=r"the quantiser 1 \(linear_dynamic\) differs"):
        tcc.verify_model(model, x, targets="c")


def test_a_quantised_mean_may_round_its_ties_either_way():
    def model(x):
        return torch.quantize_per_tensor(x, 0.0313, 121, torch.quint8).mean(0).dequantize()

    x = torch.from_numpy(floats(2, 200))
    assert not tcc.compile(model, x)(x).equal(model(x))
    tcc.verify_model(model, x, targets="c")


def test_a_static_model_verifies_where_eagers_products_saturate():
    torch.manual_seed(0)
    model = STATIC["eager mode"]()
    tcc.verify_model(model, torch.randn(IMAGE) * 4, targets="c")


def test_a_quantised_layer_that_is_one_step_off_throughout_fails(monkeypatch):
    real = OPERATORS["quantized::add.default"]
    monkeypatch.setitem(OPERATORS, "quantized::add.default", lambda a, b, scale, zero: real(a, b, scale, zero + 1))
    monkeypatch.setitem(OPERATORS, "dequantize.self", lambda x: (x.float() - 3) * 0.3711)
    with pytest.raises(AssertionError, match=r"the quantiser 3 \(add\) differs"):
        tcc.verify_model(in_layers, -torch.from_numpy(X), targets="c")


@pytest.mark.published
def test_published_minilm_verifies():
    from huggingface_hub import hf_hub_download

    tcc.verify_model(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), targets="c")


@pytest.mark.parametrize("head", ["if x.sum() < 0", "while x.sum() < -99"])
def test_a_quantiser_in_a_region_leaves_the_tolerance_to_decide(head, plant_in_pytorch):
    model = torch.jit.CompilationUnit(f"def f(x):\n    {head}:\n        x = (x / 2).round()\n    return x.neg()\n").f
    plant_in_pytorch(1e-2)
    with pytest.raises(AssertionError, match="output differs from eager"):
        tcc.verify_model(model, -torch.from_numpy(X), targets="c")
