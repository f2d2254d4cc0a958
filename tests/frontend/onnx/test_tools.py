"""Whole models as ONNX Runtime's quantiser, optimiser and model builder write them."""

import numpy as np
import onnx
import pytest
from ml_dtypes import uint4
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions, quantization

import tcc
from tcc.frontend.onnx import translation
from tcc.verify.onnx.engines import runtime_session
from tests.frontend.onnx.models import assert_close, floats, parse
from tests.frontend.onnx.test_microsoft import codes, steps
from tests.precision.test_quantized_models import integer_products

TARGETS = ["c", "cuda-sim"]


def image_model():
    nodes = """
        c = Conv<pads=[1, 1, 1, 1]>(x, w, b)  a = LeakyRelu(c)  s = Sigmoid(a)  m = Mul(a, s)  r = Add(m, x)
        j = Concat<axis=1>(r, a)  p = AveragePool<kernel_shape=[2, 2]>(j)  g = GlobalAveragePool(p)  f = Flatten(g)
        y = Gemm<transB=1>(f, v, b)"""
    text = f"(float[2, 4, 6, 6] x) => (float[2, 4] y) {{ {nodes} }}"
    return parse(text, 17, w=floats(4, 4, 3, 3) / 4, b=floats(4), v=floats(4, 8))


def sequence_model():
    nodes = "h = MatMul(x, w)  a = Add(h, b)  t = Tanh(a)  y = MatMul(t, v)"
    text = f"(float[9, 40, 32] x) => (float[9, 40, 8] y) {{ {nodes} }}"
    return parse(text, 17, w=floats(32, 64) / 6, b=floats(64), v=floats(64, 8))


def recurrent_model():
    text = "(float[6, 1, 16] x) => (float[6, 1, 1, 8] y) { y = LSTM<hidden_size=8>(x, w, r) }"
    return parse(text, 17, w=floats(1, 32, 16) / 4, r=floats(1, 32, 8) / 3)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": floats(2, 4, 6, 6, seed=n) * 2} for n in range(4))

    def get_next(self):
        return next(self.feeds, None)


def static(model, path):
    types = {"activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(model, path, Calibration(), quantization.QuantFormat.QOperator, **types)


def dynamic(model, path):
    quantization.quantize_dynamic(model, path.with_name("plain"), per_channel=True)
    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    InferenceSession(path.with_name("plain"), options)


@pytest.mark.parametrize(
    ("model", "tool", "holds"),
    [
        (image_model, static, {"QLinearAdd", "QLinearConcat", "QLinearGlobalAveragePool", "QGemm"}),
        (sequence_model, dynamic, {"DynamicQuantizeMatMul"}),
        (recurrent_model, dynamic, {"DynamicQuantizeLSTM"}),
    ],
    ids=["static", "dynamic", "recurrent"],
)
def test_a_quantised_model_verifies_and_takes_the_integer_kernels(model, tool, holds, tmp_path):
    runtime_session(model(), 1)  # which turns telemetry off
    tool(model(), path := tmp_path / "model.onnx")
    assert holds <= {node.op_type for node in onnx.load(path).graph.node}
    tcc.verify_model(path, targets="c")
    assert integer_products(tcc.compile(path)) == 2


@pytest.mark.parametrize(("depth", "block", "zeros"), [(64, 32, ""), (72, 16, ", zeros")])
def test_four_bits_in_qdq_form_take_their_kernels(depth, block, zeros):
    nodes = f"w = DequantizeLinear<axis=0, block_size={block}>(codes, steps{zeros})  y = MatMul(x, w)"
    count, x = -(-depth // block), floats(2, 7, depth)
    weights = {"codes": codes(depth, 20, dtype=uint4, high=16), "zeros": codes(count, 20, dtype=uint4, high=16)}
    model = parse(f"(float[2, 7, {depth}] x) => (y) {{ {nodes} }}", steps=steps(count, 20), **weights)
    module = tcc.compile(model)
    assert "matmul_int4" in module.ir
    assert_close(module(x), runtime_session(model, 1, optimize=False).run(None, {"x": x}), 1e-4)


def decoder():
    """One layer, as the model builder lays it out."""
    product = "com.microsoft.MatMulNBits<K=64, block_size=32"
    nodes = f"""
        sums = ReduceSum(mask, one)  ends = Sub(sums, one)  last = Cast<to=6>(ends)
        shape = Shape(mask)  length = Gather(shape, second)  total = Cast<to=6>(length)
        x = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, table_steps)
        n = SimplifiedLayerNormalization(x, gain)
        qkv = {product}, N=128>(n, w, w_steps)
        a, k, v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
            qkv, , , keys, values, last, total, cos, sin)
        m = com.microsoft.SkipSimplifiedLayerNormalization(x, a, gain)
        y = {product}, N=20>(m, head, head_steps)"""
    caches = "float[batch, 2, past, 16] keys, float[batch, 2, past, 16] values"
    angles = np.arange(300, dtype=np.float32)[:, None] * floats(8)
    return parse(
        f"(int64[batch, count] ids, int64[batch, total] mask, {caches}) => (y, k, v) {{ {nodes} }}",
        table=codes(20, 32),
        table_steps=steps(20, 2),
        w=codes(128, 2, 16),
        w_steps=steps(128, 2),
        head=codes(20, 2, 16),
        head_steps=steps(20, 2),
        cos=np.cos(angles),
        sin=np.sin(angles),
        gain=floats(64),
        one=[1],
        second=1,
    )


@pytest.mark.parametrize("target", TARGETS)
def test_one_build_of_a_decoder_reads_a_prompt_and_goes_on(target):
    module, session = tcc.compile(decoder(), dynamic_shapes=True, target=target), runtime_session(decoder(), 1)
    assert target != "c" or module.ir.count("matmul_int4(") == 2
    keys = values = np.zeros((2, 2, 0, 16), np.float32)
    for count in (5, 1, 1):
        ids, mask = codes(2, count, dtype=np.int64, high=20), np.ones((2, keys.shape[2] + count), np.int64)
        feeds = {"ids": ids, "mask": mask, "keys": keys, "values": values}
        _, keys, values = results = module(**feeds)
        assert_close(results, session.run(None, feeds), 1e-4)


def test_a_model_that_allows_rounded_activations_may_err_as_onnx_runtime_does_and_no_more(monkeypatch):
    product = "com.microsoft.MatMulNBits<K=64, N=24, block_size=32, accuracy_level=4>(x, w, s)"
    model = parse(f"(float[9, 64] x) => (y) {{ y = {product} }}", w=codes(24, 2, 16), s=steps(24, 2))
    tcc.verify_model(model, targets="c")
    real = translation.to_array
    monkeypatch.setattr(translation, "to_array", lambda x: real(x) * np.float32(1.05) if x.name == "s" else real(x))
    with pytest.raises(AssertionError, match="output 'y' differs"):
        tcc.verify_model(model, targets="c")


@pytest.mark.parametrize("target", TARGETS)
def test_an_encoder_at_any_length(target):
    nodes = """
        x, ends = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, gain, mask)
        a = com.microsoft.Attention<num_heads=2>(x, w, b, ends)
        n = com.microsoft.SkipLayerNormalization(a, x, gain, gain)  y = com.microsoft.BiasGelu(n, gain)"""
    weights = {"words": floats(9, 16), "places": floats(40, 16), "w": floats(16, 48) / 4, "b": floats(48)}
    model = parse(f"(int32[batch, n] ids, int32[batch, n] mask) => (y) {{ {nodes} }}", 11, gain=floats(16), **weights)
    module = tcc.compile(model, [np.ones((2, 8), np.int32)] * 2, dynamic_shapes=True, target=target)
    for batch, length in ((1, 1), (3, 19)):
        mask = np.int32(np.arange(length) < length - 4 * np.arange(batch)[:, None])
        feeds = {"ids": codes(batch, length, dtype=np.int32, high=9), "mask": mask}
        assert_close(module(**feeds), runtime_session(model, 1).run(None, feeds), 1e-4)


def test_four_bits_serve_few_rows_and_many():
    product = "com.microsoft.MatMulNBits<K=72, N=37, block_size=32>(x, w, s, z, , b)"
    weights = {"w": codes(37, 3, 16), "s": steps(37, 3), "z": codes(37, 2), "b": floats(37)}
    model = parse(f"(float[n, 72] x) => (y) {{ y = {product} }}", **weights)
    module, session = tcc.compile(model, floats(8, 72), dynamic_shapes=True, threads=2), runtime_session(model, 1)
    for x in (floats(rows, 72) for rows in (1, 11, 12, 13, 401)):
        assert_close(module(x), session.run(None, {"x": x}), 1e-4)
