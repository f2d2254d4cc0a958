"""The operators that ONNX Runtime adds to ONNX, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from ml_dtypes import int4, uint4

import tcc
from tcc.verify.onnx.engines import runtime_session
from tests.frontend.onnx.models import assert_close, floats, parse, through_interpreter


def node(text, *inputs, opset=21, outputs="y", own=False):
    """Each input is a constant, a shape of floats, or None. The first is given at the call instead."""
    arrays = [floats(*x, seed=n) if isinstance(x, tuple) else x for n, x in enumerate(inputs)]
    names = ["" if x is None else f"x{n}" for n, x in enumerate(arrays)]
    first = np.asarray(arrays[0])
    call = f"{'' if own else 'com.microsoft.'}{text}({', '.join(f'{chr(34)}{name}{chr(34)}' for name in names)})"
    model = parse(f"() => ({outputs.replace(', , , ', ', ')}) {{ {outputs} = {call} }}", opset)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in zip(names[1:], arrays[1:], strict=True) if name
    )
    code = onnx.helper.np_dtype_to_tensor_dtype(first.dtype)
    if text.startswith("GatherBlock"):
        model.graph.initializer.append(onnx.numpy_helper.from_array(first, "x0"))
        return pytest.param(model, {}, id=text)
    model.graph.input.append(onnx.helper.make_tensor_value_info("x0", code, first.shape))
    return pytest.param(model, {"x0": first}, id=text[:80])


def codes(*shape, dtype=np.uint8, low=0, high=256):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def weights(*shape):
    """Of seven bits, since ONNX Runtime's products of larger ones saturate on some processors."""
    return codes(*shape, dtype=np.int8, low=-64, high=64)


def steps(*shape):
    return np.abs(floats(*shape)) / 50 + np.float32(0.01)


def halved(case):
    model, feeds = case.values
    for x in model.graph.initializer:
        if x.data_type == x.FLOAT:
            x.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(x).astype(np.float16), x.name))
    if feeds["x0"].dtype == np.float32:
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
        feeds = {"x0": feeds["x0"].astype(np.float16)}
    return pytest.param(model, feeds, id=case.id)


i32, f32, u8 = np.int32, np.float32, np.uint8
X, IMAGE, ROW = (2, 3, 8), (1, 4, 5, 6), (8,)
FLAGS, PAST_FLAGS = i32([[1, 1, 0], [0, 1, 1]]), i32([[1, 1, 1, 0, 1], [0, 1, 1, 1, 1]])
IDS, TABLES = i32([[1, 4, 0], [2, 2, 3]]), ((5, 8), (4, 8), (2, 8))
QKV, ANGLES = ((2, 3, 64), (2, 3, 32), (2, 3, 32)), ((12, 8), (12, 8))
GQA, PRESENT = "GroupQueryAttention<num_heads=4, kv_num_heads=2", "y, k, v"


def cache(length):
    return (2, 2, length, 16), (2, 2, length, 16)


def decoding(options, *more, room=4):
    """One token for each of two rows that have cached 4 and 2."""
    inputs = (2, 1, 64), (2, 1, 32), (2, 1, 32), *cache(room), i32([4, 2]), i32(5)
    return node(f"{GQA}{options}>", *inputs, *more, outputs=PRESENT)


def gathering(options, data, *rest):
    return node(f"GatherBlockQuantized<block_size=16{options}>", data, np.array([[2, -1], [0, 2]]), *rest)


FLOATS = [
    node("Gelu", X),
    node("BiasGelu", X, ROW),
    node("FastGelu", X, ROW),
    node("QuickGelu", X),
    node("QuickGelu<alpha=1.0>", X),
    node("FusedMatMul<alpha=0.5, transA=1, transB=1>", (2, 4, 3), (5, 4)),
    node("FusedMatMul<transBatchA=1, transBatchB=1, transB=1>", (3, 2, 6, 4), (5, 2, 6, 4)),
    node('FusedGemm<activation="LeakyRelu", activation_alpha=0.2, transB=1, beta=0.5>', (3, 4), (5, 4), (5,)),
    node('FusedGemm<activation="HardSigmoid", activation_alpha=0.2, activation_beta=0.4>', (3, 4), (4, 5)),
    node('FusedGemm<activation="Selu", activation_alpha=1.2, activation_gamma=0.4>', (3, 4), (4, 5)),
    node('FusedConv<activation="Relu", pads=[1, 1, 1, 1]>', IMAGE, (4, 4, 3, 3), (4,), IMAGE),
    node('FusedConv<activation="Clip", activation_params=[-1.0, 0.5], group=2>', IMAGE, (6, 2, 2, 2)),
    node("LayerNormalization<axis=1>", X, (3, 8), (3, 8), opset=11, own=True),
    node("SimplifiedLayerNormalization<epsilon=0.1>", X, ROW, own=True),
    node("SkipLayerNormalization", X, X, ROW, ROW),
    node("SkipLayerNormalization<epsilon=0.1>", X, (3, 8), ROW, None, ROW, outputs="y, , , s"),
    node("SkipSimplifiedLayerNormalization<epsilon=0.1>", X, X, ROW, ROW, outputs="y, , , s"),
    node("EmbedLayerNormalization", IDS, FLAGS, *TABLES, ROW, ROW, FLAGS, outputs="y, m, s"),
    node("EmbedLayerNormalization", IDS, None, *TABLES[:2], None, ROW, ROW, None, i32([[3, 0, 1]]), outputs="y, m"),
    *(
        node("Attention<num_heads=2>", X, (8, 24), (24,), mask)
        for mask in (
            None,
            FLAGS,
            i32([2, 3]),
            i32([3, 2, 1, 0]),
            codes(2, 3, 3, dtype=i32, high=2) | np.eye(3, dtype=i32),
        )
    ),
    node("Attention<num_heads=2, unidirectional=1, mask_filter_value=-2.0>", X, (8, 24), (24,), FLAGS),
    node("Attention<num_heads=2, qkv_hidden_sizes=[4, 4, 6], scale=0.3>", X, (8, 14), (14,), None, None, (1, 2, 3, 3)),
    node("Attention<num_heads=2, unidirectional=1>", X, (8, 24), (24,), PAST_FLAGS, (2, 2, 2, 2, 4), outputs="y, p"),
    node("MultiHeadAttention<num_heads=2>", X, (2, 5, 8), (2, 5, 6), (22,), PAST_FLAGS, (2, 1, 3, 5)),
    node("MultiHeadAttention<num_heads=2>", X, (2, 2, 5, 4), (2, 2, 5, 4), (24,), i32([4, 2])),
    node("MultiHeadAttention<num_heads=2, unidirectional=1, scale=0.1>", X, X, X),
    node(
        "MultiHeadAttention<num_heads=2, unidirectional=1>",
        *(X, X, X, (24,), PAST_FLAGS, None, (2, 2, 2, 4), (2, 2, 2, 4)),
        outputs=PRESENT,
    ),
    node("RotaryEmbedding", QKV[0], np.array([5]), *ANGLES),
    node("RotaryEmbedding<interleaved=1>", (2, 2, 3, 16), IDS.astype(int), *ANGLES),
    node("RotaryEmbedding<num_heads=2, rotary_embedding_dim=16>", QKV[0], IDS.astype(int), *ANGLES),
    node(f"{GQA}>", *QKV, None, None, i32([2, 2]), i32(3), outputs=PRESENT),
    node(f"{GQA}, causal=0>", *QKV, None, None, i32([2, 2]), i32(3), outputs=PRESENT),
    node(f"{GQA}, do_rotary=1>", (2, 3, 128), None, None, *cache(0), i32([2, 2]), i32(3), *ANGLES, outputs=PRESENT),
    node(f"{GQA}>", *QKV, *cache(0), i32([2, 1]), i32(3), outputs=PRESENT),
    node(
        f"{GQA}, local_window_size=2, do_rotary=1>",
        *((1, 3, 128), None, None, (1, 2, 4, 16), (1, 2, 4, 16), i32([6]), i32(7), *ANGLES),
        outputs=PRESENT,
    ),
    decoding(", scale=0.4"),
    decoding(", do_rotary=1, rotary_interleaved=1", *ANGLES, room=9),
    decoding(", do_rotary=1", *ANGLES, np.array([[7], [1]])),
    decoding(", softcap=1.5", None, None, None, (2, 1, 1, 5)),
    decoding(", smooth_softmax=1"),
    decoding("", None, None, None, None, (4,)),
    node("MatMulNBits<K=32, N=2, block_size=16>", (3, 32), codes(2, 2, 8), steps(4)),
    node("MatMulNBits<K=64, N=5, block_size=32>", (2, 3, 64), codes(5, 2, 16), steps(5, 2), None, None, (5,)),
    node("MatMulNBits<K=40, N=3, block_size=16>", (3, 40), codes(3, 3, 8), steps(3, 3), codes(3, 2)),
    node("MatMulNBits<K=64, N=3, block_size=32>", (3, 64), codes(3, 2, 16), steps(3, 2), (3, 2)),
    node("MatMulNBits<K=64, N=3, block_size=32, bits=8>", (3, 64), codes(3, 2, 32), steps(3, 2) / 8, codes(3, 2)),
    node("MatMulNBits<K=64, N=3, block_size=32, bits=2>", (3, 64), codes(3, 2, 8), steps(3, 2)),
    *(
        node(f"MatMulBnb4<K=24, N=5, block_size=16, quant_type={kind}>", (3, 24), codes(60), steps(8) * 50)
        for kind in (0, 1)
    ),
    node(
        "QEmbedLayerNormalization",
        *(IDS, FLAGS, *(codes(*shape) for shape in TABLES), codes(8), codes(8, high=200), FLAGS),
        *(*steps(5), *codes(5)),
        outputs="y, m",
    ),
    gathering("", codes(3, 16), steps(3, 2)),
    gathering("", codes(3, 24), steps(3, 3), codes(3, 2)),
    gathering(", bits=8", codes(3, 32), steps(3, 2), codes(3, 2)),
    gathering("", codes(3, 40, dtype=int4, low=-8, high=8), steps(3, 3)),
    gathering(", gather_axis=1", codes(2, 20, dtype=uint4, high=16), steps(2, 2), codes(2, 2, dtype=uint4, high=16)),
    gathering(", gather_axis=1, quantize_axis=0", codes(20, 3, dtype=uint4, high=16), steps(2, 3)),
    node("DynamicQuantizeMatMul", X, weights(8, 5), steps(5), weights(5) // 8, (5,)),
    node("DynamicQuantizeMatMul", X, codes(8, 5), f32(0.01), u8(120)),
    node("MatMulIntegerToFloat", codes(*X), weights(8, 5), f32(0.02), steps(5), u8(9), None, (5,)),
    node(
        "QGemm<transB=1, alpha=0.5>",
        codes(3, 8),
        f32(0.02),
        u8(9),
        weights(5, 8),
        steps(5),
        weights(5) * 0,
        i32(IDS[:1, :1]),
    ),
    node(
        "QAttention<num_heads=2>",
        *(codes(*X), weights(8, 24), (24,), f32(0.005), steps(24), FLAGS, u8(130), weights(24) * 0),
    ),
    *(
        node(
            'DynamicQuantizeLSTM<hidden_size=3, direction="bidirectional">',
            *((4, 1, 5), weights(2, 5, 12), weights(2, 3, 12), (2, 24), None, (2, 1, 3), None, None),
            *(steps(*shape), weights(*shape) * 0, steps(*shape) / 2, weights(*shape) * 0),
            outputs="y, h, c",
        )
        for shape in ((2,), (2, 12))
    ),
    node("DequantizeLinear<axis=1>", codes(2, 3, dtype=np.int16), steps(3), np.int16([1, -5, 0])),
]
A, B, Y = (f32(0.021), u8(120)), (f32(0.013), u8(31)), (f32(0.037), u8(101))
CODES = [
    node("QuantizeLinear", X, f32(0.001), np.uint16(30000)),
    node("QLinearAdd", codes(4, 64), *A, codes(64), *B, *Y),
    node("QLinearAdd", codes(4, 64), f32(0.5), u8(100), codes(64), f32(0.5), u8(100), f32(1), u8(101)),
    node("QLinearAdd", weights(4, 64), A[0], np.int8(0), weights(4, 1), B[0], np.int8(-3), Y[0], np.int8(5)),
    node("QLinearMul", codes(4, 64), *A, codes(64), *B, *Y),
    node("QLinearSigmoid", codes(4, 64), *A, f32(1 / 256), u8(0)),
    node("QLinearLeakyRelu<alpha=0.2>", codes(4, 64), *A, *B),
    node("QLinearSoftmax<opset=13, axis=1>", codes(3, 5, 4), *A, f32(1 / 256), u8(0)),
    node("QLinearSoftmax<opset=11, axis=1>", codes(3, 2, 4), *A, f32(0.0045), u8(3)),
    node("QLinearAveragePool<kernel_shape=[2, 3], pads=[1, 1, 0, 1]>", codes(*IMAGE), *A, f32(0.01713), u8(90)),
    node("QLinearAveragePool<kernel_shape=[3, 3], channels_last=1, strides=[1, 2]>", codes(*IMAGE), *A, *B),
    node("QLinearGlobalAveragePool", codes(*IMAGE), *A, *B),
    node("QLinearGlobalAveragePool<channels_last=1>", codes(*IMAGE), *A, *B),
    node("NhwcMaxPool<kernel_shape=[2, 2], strides=[2, 2]>", codes(*IMAGE)),
    node("QLinearConv<channels_last=1>", codes(*IMAGE), *A, weights(3, 6, 2, 2), steps(3), np.int8(0), *Y),
    node("QLinearConcat<axis=1>", *Y, codes(2, 30), *A, codes(2, 9), *Y),
    node("QLinearWhere", floats(4, 16) > 0, codes(4, 16), *A, codes(16), *B, *Y),
    node("QGemm<transA=1>", codes(8, 3), *A, weights(8, 5), f32(0.01), np.int8(0), codes(5, dtype=i32), *Y),
]


def expected(model, feeds):
    return runtime_session(model, 1, optimize=False).run(None, feeds)


@pytest.mark.parametrize(("model", "feeds"), FLOATS + CODES)
def test_operator_matches_onnx_runtime(model, feeds):
    assert_close(through_interpreter(model, *feeds.values()), expected(model, feeds), 1e-4)


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        halved(node("SkipLayerNormalization", X, X, ROW, ROW, outputs="y, , , s")),
        halved(node("EmbedLayerNormalization", IDS, FLAGS, *TABLES, ROW, ROW, outputs="y, m")),
        halved(node("MatMulNBits<K=64, N=5, block_size=32>", (3, 64), codes(5, 2, 16), steps(5, 2))),
        halved(decoding(", do_rotary=1", *ANGLES)),
    ],
)
def test_float16_stays_float16(model, feeds):
    assert_close(through_interpreter(model, *feeds.values()), expected(model, feeds), 2e-2)


@pytest.mark.parametrize("packed", [3, 2])
def test_packed_heads_are_the_same_as_separate_ones(packed):
    """ONNX Runtime takes them only on a GPU."""
    q, k, v = (floats(2, 3, 2, 4, seed=n) for n in range(3))
    flat = [x.reshape(X) for x in (q, k, v)]
    inputs = [np.stack([q, k, v], 3)] if packed == 3 else [flat[0], np.stack([k, v], 3)]
    model, feeds = node("MultiHeadAttention<num_heads=2>", *inputs).values
    wanted = expected(*node("MultiHeadAttention<num_heads=2>", *flat).values)
    assert_close(through_interpreter(model, *feeds.values()), wanted)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (node("BeamSearch", X), "com.microsoft.BeamSearch, at y"),
        (node("Gelu<approximate=1>", X), r"Gelu \(with the attribute approximate\)"),
        (node("Attention<num_heads=2, do_rotary=1>", X, (8, 24)), "with do_rotary"),
        (node("Attention<num_heads=2, imagined=1>", X, (8, 24)), "imagined"),
        (node("MultiHeadAttention<num_heads=2>", X, X, X, *[None] * 5, i32([1])), "with the input 'x8'"),
        (node("MultiHeadAttention<num_heads=2>", X, X, X, outputs="y, k, v, s"), "with the output qk"),
        (node('FusedConv<activation="Imagined">', IMAGE, (4, 4, 1, 1)), "with the activation Imagined"),
        (node("RotaryEmbedding<scale=2.0>", QKV[0], np.array([5]), *ANGLES), "with a scale"),
        (decoding(", sliding_window_cache=1"), "with the attribute sliding_window_cache"),
        (decoding("", *[None] * 7, (16,), (16,)), "with the input 'x14'"),
        (node("MatMulNBits<K=32, N=2, block_size=16>", (3, 32), codes(2, 2, 8), steps(3)), "cannot import MatMulNBits"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_not_implemented_is_refused(case, message):
    with pytest.raises(tcc.TccError, match=message):
        tcc.compile(case.values[0])
