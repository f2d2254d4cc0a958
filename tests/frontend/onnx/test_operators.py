"""Attributes and edge cases that the node tests leave out, against ONNX Runtime."""

import numpy as np
import pytest

from tcc.verify.onnx.engines import runtime_session
from tests.frontend.onnx.models import assert_close, made_up, named, parse, through_interpreter


def node(text, *shapes, opset=21, outputs="float[] y", **weights):
    inputs = ", ".join(f"float{list(shape) or ''} {name}" for name, shape in zip("abcdefgh", shapes, strict=False))
    return pytest.param(parse(f"({inputs}) => ({outputs}) {{ {text} }}", opset, **weights), id=text[:90])


def resize(attributes, **size):
    inputs = "a, , s" if "s" in size else "a, , , n"
    return node(f"y = Resize<{attributes}>({inputs})", (1, 2, 7, 10), **size)


IMAGE, LENGTHS = (2, 4, 7, 6), np.int32([2, 4, 1])
BOXES, TENTH = np.float32([[0.3, 1.2, 5.5, 6.1], [-2, 2, 3, 9]]), np.float32([0.1])
CASES = [
    node("y = Softmax<axis=1>(a)", (2, 3, 4), opset=11),
    node("y = LogSoftmax(a)", (2, 3, 4), opset=12),
    node("y = Hardmax<axis=-2>(a)", (2, 3, 4), opset=11),
    node("y = ReduceL2<axes=[0, -1], keepdims=0>(a)", (2, 3, 4), opset=11),
    node("y, z = Split<axis=1, split=[1, 2]>(a)", (2, 3), opset=11, outputs="float[] y, float[] z"),
    node("t = Unsqueeze<axes=[-1, 0]>(a) y = Squeeze<axes=[0]>(t)", (2, 3), opset=11),
    node("y = Clip<min=-0.5>(a)", (9,), opset=9),
    node("y = Slice(a, s, e, x, t)", (5, 6), s=[-100, 100], e=[4, -100], x=[0, -1], t=[3, -4]),
    node("y = Slice(a, s, e)", (5,), s=[4], e=[2]),
    node("y = Pad(a, p)", (4, 5), p=[-1, 2, 1, -3]),
    node('y = Pad<mode="reflect">(a, p)', (4, 5), p=[3, -1, 2, 2]),
    node('y = Pad<mode="wrap">(a, p)', (4, 5), p=[3, 1, 2, 2]),
    node("y = Tile(a, r)", (2, 3), r=[0, 2]),
    node("y = Gather<axis=1>(a, i)", (2, 3, 4), i=[[-1]]),
    *(node(f"y = Gather(a, i) # {i}\n", (7, 2), i=i) for i in ([[1, 3], [5, 6]], [0, 3, 6], [-3, -1], [-1, 0], [2, 2])),
    node("y = GatherElements<axis=1>(a, i)", (3, 4), i=[[-1, 0]]),
    node("y = GatherND<batch_dims=1>(a, i)", (2, 3, 4, 2), i=[[[[0, -1], [2, 1]]], [[[1, 1], [-3, 0]]]]),
    node('y = ScatterND<reduction="add">(a, i, b)', (3, 4, 2), (3, 2), i=[[0, -1], [0, 3], [2, 1]]),
    node("y = Pow(a, p)", (5,), p=np.float32([[2]])),
    node("y = Gemm<transA=1, alpha=0.5, beta=2.0>(a, b, c)", (3, 4), (3, 5), (4, 1)),
    node('y = Einsum<equation="bhid,bhjd,hj->ibj">(a, b, c)', (2, 3, 4, 5), (2, 3, 6, 5), (3, 6)),
    node('y = Einsum<equation="...iik,kB->...iB">(a, b)', (2, 3, 3, 4), (4, 5)),
    node('y = Einsum<equation="...ij,...jk->k...">(a, b)', (2, 1, 3, 4), (1, 5, 4, 6)),
    node('y = Conv<group=2, strides=[2, 3], auto_pad="SAME_UPPER">(a, b, c)', IMAGE, (6, 2, 2, 4), (6,)),
    node("y = Conv<dilations=[2, 1], pads=[0, 1, 2, 0]>(a, b)", IMAGE, (3, 4, 3, 2)),
    node('y = ConvTranspose<group=2, strides=[2, 3], auto_pad="SAME_LOWER">(a, b)', IMAGE, (4, 3, 3, 4)),
    node("y = ConvTranspose<strides=[2, 2], output_shape=[14, 12]>(a, b)", IMAGE, (4, 3, 3, 3)),
    node("y = ConvTranspose<strides=[3, 2], pads=[1, 0, 2, 1], output_padding=[2, 1]>(a, b)", IMAGE, (4, 1, 2, 3)),
    node(
        "y, i = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1, storage_order=1>(a)",
        IMAGE,
        outputs="float[] y, int64[] i",
    ),
    node(
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1>(a)",
        IMAGE,
    ),
    node('y = AveragePool<kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER">(a)', IMAGE),
    node("y = LRN<size=3, alpha=0.5>(a)", IMAGE),
    node("y = GroupNormalization<num_groups=2>(a, b, c)", IMAGE, (4,), (4,)),
    resize('mode="nearest"', s=np.float32([1, 1, 3, 2])),
    resize('nearest_mode="round_prefer_ceil"', s=np.float32([1, 1, 2, 4])),
    resize('nearest_mode="floor", coordinate_transformation_mode="asymmetric"', s=np.float32([1, 1, 1.1, 1.3])),
    resize('nearest_mode="floor", coordinate_transformation_mode="asymmetric"', n=[1, 2, 21, 4]),
    resize('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"', n=[1, 2, 1, 13]),
    resize('mode="cubic", exclude_outside=1', n=[1, 2, 9, 4]),
    resize('mode="linear", antialias=1, exclude_outside=1', n=[1, 2, 9, 3]),
    *(
        node(
            f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(a, b)',
            IMAGE,
            (2, 3, 5, 2),
        )
        for mode, padding, corners in [("linear", "reflection", 0), ("nearest", "border", 1), ("cubic", "zeros", 0)]
    ),
    node(
        'y, h, m = LSTM<hidden_size=5, direction="bidirectional">(a, b, c, d, n, e, f, g)',
        *[(4, 3, 2), (2, 20, 2), (2, 20, 5), (2, 40), (2, 3, 5), (2, 3, 5), (2, 15)],
        outputs="float[] y, float[] h, float[] m",
        n=LENGTHS,
    ),
    node("y = LSTM<hidden_size=5, input_forget=1, clip=0.7>(a, b, c)", (4, 3, 2), (1, 20, 2), (1, 20, 5)),
    *(
        node(
            f'y, h = GRU<hidden_size=5, direction="reverse", linear_before_reset={first}>(a, b, c, d, n)',
            *[(4, 3, 2), (1, 15, 2), (1, 15, 5), (1, 30)],
            outputs="float[] y, float[] h",
            n=LENGTHS,
        )
        for first in (0, 1)
    ),
    node(
        'y = RNN<hidden_size=5, activations=["LeakyRelu"], activation_alpha=[0.3]>(a, b, c)',
        *[(4, 3, 2), (1, 5, 2), (1, 5, 5)],
    ),
    *(
        node(f"y = RoiAlign<output_height=2, output_width=3{more}>(a, r, i)", IMAGE, r=BOXES, i=[1, 0])
        for more in ("", ', sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"')
    ),
    node("r = Round(a) y, f, i, c = Unique<axis=1, sorted=0>(r)", (2, 30), outputs="y, f, i, c"),
    node("r = Floor(a) n = NonZero(r) i = Transpose(n) y = GatherND(a, i)", (3, 4, 5)),
    node("y = NonMaxSuppression(a, b, m, o, s)", (2, 30, 4), (2, 3, 30), outputs="y", m=[6], o=TENTH, s=TENTH),
    *(
        node(f'y = Resize<mode="{mode}">(a, s) # {s}\n', IMAGE, opset=10, s=np.float32([1, 1, *s]))
        for mode in ("nearest", "linear")
        for s in ((2, 3), (0.6, 1.7), (0.5, 0.34))
    ),
    node('y = Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 1.5]>(a)', IMAGE, opset=7),
    node("y = Upsample(a, s)", IMAGE, opset=9, s=np.float32([1, 1, 2.5, 2])),
    node("y = Pad<pads=[1, 0, 0, 2], value=1.5>(a)", (2, 3), opset=7),
    node("y = Slice<starts=[1], ends=[-1], axes=[1]>(a)", (2, 5), opset=7),
    node("y, i = TopK<k=2>(a)", (2, 5), opset=7, outputs="float[] y, int64[] i"),
    node("y = Scatter<axis=1>(a, i, b)", (2, 4), (2, 1), opset=9, i=[[3], [0]]),
    node("v = Abs(e) y = BatchNormalization<spatial=0>(a, b, c, d, v)", (2, 3, 4), *[(3, 4)] * 4, opset=7),
    node("y = ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]>(a)", IMAGE, opset=7),
    node("y = Crop<border=[1, 2, 2, 1]>(a)", IMAGE, opset=7),
    node("y = Crop<border=[1, 2, 0, 0], scale=[3, 2]>(a)", IMAGE, opset=7),
    node("t = Affine<alpha=2.0, beta=0.5>(a) y = ThresholdedRelu<alpha=0.3>(t)", (9,), opset=7),
    node("t = ScaledTanh<alpha=2.0, beta=0.5>(a) y = ParametricSoftplus<alpha=0.3, beta=2.0>(t)", (9,), opset=7),
    node("t = Scale<scale=2.0>(a) y = DynamicSlice(t, s, e)", (9,), opset=9, s=[2], e=[-1]),
    *(
        node(f"y = MeanVarianceNormalization<{attributes}>(a)", IMAGE, opset=8)
        for attributes in ("across_channels=0", "across_channels=1, normalize_variance=0")
    ),
    node(
        "y = MaxRoiPool<pooled_shape=[2, 3], spatial_scale=0.5>(a, r)",
        IMAGE,
        r=np.float32([[1, 1, 3, 9, 12], [0, -5, 4, 3, 30], [0, 40, 40, 50, 50]]),
    ),
    *(
        node(
            f"""s, y = Scan<num_scan_inputs=2, directions=[0, 1], body=g (float[2] t, float[2] u, float[2] v) =>
                (float[2] w, float[2] r) {{ w = Add(t, u)  r = Mul(w, v) }}>({lengths}, a, b, c)""",
            *[(3, 2), (3, 4, 2), (3, 4, 2)],
            opset=8,
            outputs="float[] s, float[] y",
            n=[2, 4, 1],
        )
        for lengths in ('""', "n")
    ),
    node("y = STFT(a, hop, b)", (2, 40), (8,), hop=3),
    node("y = Det(a)", (3, 5, 5)),
    node(
        "y = DeformConv<group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 0]>(a, b, c, d, e)",
        *[IMAGE, (6, 2, 3, 2), (2, 24, 4, 5), (6,), (2, 12, 4, 5)],
    ),
    node("y = CumSum<reverse=1, exclusive=1>(a, x)", (3, 4), x=0),
    node("y, i = TopK<axis=0, largest=0>(a, k)", (5, 3), outputs="float[] y, int64[] i", k=[2]),
    node(
        "s = SplitToSequence<axis=1>(a, n) t = SequenceErase(s, i) y = ConcatFromSequence<axis=1>(t)", (2, 7), n=3, i=-2
    ),
]


@pytest.mark.parametrize("model", CASES)
def test_operator_matches_onnx_runtime(model):
    inputs = made_up(model)
    expected = runtime_session(model, 1, optimize=False).run(None, named(model, inputs))
    assert_close(through_interpreter(model, *inputs), expected, 1e-4)
