"""Small models of the kinds that speech has, in which the data decides a length or a branch. On both targets."""

import numpy as np
import pytest

import tcc
from tcc.verify.onnx.engines import runtime_session
from tests.frontend.onnx.models import assert_close, floats, parse

# Each phoneme is repeated for its duration, as in VITS and StyleTTS.
ALIGNED = """
    e = Gather(table, ids)  t = Transpose<perm=[0, 2, 1]>(e)
    logs = ReduceMean<axes=[1], keepdims=0>(t)  real = Exp(logs)  long = Mul(real, pace)  whole = Ceil(long)
    counts = Cast<to=7>(whole)  ends = CumSum(counts, one)  starts = Sub(ends, counts)
    total = ReduceMax<keepdims=0>(ends)  at = Range(zero, total, one)
    first = Unsqueeze(starts, two)  last = Unsqueeze(ends, two)
    after = GreaterOrEqual(at, first)  before = Less(at, last)  within = And(after, before)
    path = Cast<to=1>(within)  frames = MatMul(t, path)"""
BY_FLOW = f"""{ALIGNED}
    noise = RandomNormalLike(frames)  quiet = Mul(noise, loudness)  z = Add(frames, quiet)
    up = ConvTranspose<strides=[4], pads=[2, 2]>(z, w)  a = LeakyRelu(up)  y = Tanh(a)"""
BY_SOURCE = f"""{ALIGNED}
    pitch = Resize<mode="linear">(frames, , times)  turns = Div(pitch, rate)  angles = CumSum(turns, axis)
    sines = Sin(angles)
    source = ReduceMean<axes=[1], keepdims=0>(sines)  y = STFT(source, hop, window)"""
SYNTHESISER = {
    "table": floats(9, 4),
    "w": floats(4, 1, 8),
    "window": floats(6),
    "times": np.float32([1, 1, 6]),
    "hop": 3,
    "zero": 0,
    "one": 1,
    "two": [2],
    "axis": 2,
    "pace": np.float32(2),
    "rate": np.float32(16),
}
SPOKEN = [{"ids": np.arange(n)[None] * 5 % 9, "loudness": np.float32([0])} for n in (5, 2, 11)]


def side(name, kernel):
    return f"""{name} () => (out) {{ c = Conv<strides=[4]>(x, {kernel})  m = ReduceMean<axes=[2], keepdims=0>(c)
        s = Add(m, state)  out = Tanh(s) }}"""


DETECTOR = f"fast = Equal(rate, full)  y = If(fast) <then_branch={side('a', 'w')}, else_branch={side('b', 'v')}>"
HEARD = [
    {"x": floats(batch, 1, rate // 400), "state": floats(batch, 4), "rate": np.array(rate)}
    for batch, rate in ((2, 16000), (1, 8000), (3, 16000))
]
MODELS = {
    "flow": (f"(int64[1, n] ids, float[1] loudness) => (y) {{ {BY_FLOW} }}", SYNTHESISER, SPOKEN),
    "source": (f"(int64[1, n] ids, float[1] loudness) => (y) {{ {BY_SOURCE} }}", SYNTHESISER, SPOKEN),
    "detector": (
        f"(float[b, 1, n] x, float[b, 4] state, int64 rate) => (y) {{ {DETECTOR} }}",
        {"w": floats(4, 1, 32), "v": floats(4, 1, 16), "full": 16000},
        HEARD,
    ),
}


@pytest.mark.parametrize("target", ["c", "cuda-sim"])
@pytest.mark.parametrize("name", MODELS)
def test_model_matches_onnx_runtime_at_other_lengths(name, target):
    text, weights, (example, *others) = MODELS[name]
    model = parse(text, 17, **weights)
    module, session = tcc.compile(model, example, dynamic_shapes=True, target=target), runtime_session(model, 1)
    for feeds in others:
        assert_close(module(**feeds), session.run(None, feeds), 1e-4)


def test_every_bin_of_a_constant_frame_has_a_phase():
    nodes = "s = STFT(x, hop, window)  re, im = Split<axis=3, num_outputs=2>(s)  q = Div(im, re)  phase = Atan(q)"
    window = np.float32(np.sin(np.arange(20) * np.pi / 20) ** 2)
    model = parse(f"(float[4, 40, 1] x) => (s, phase) {{ {nodes} }}", hop=5, window=window)
    x = np.float32([0.5, -0.25, 0.3, 1]).repeat(40).reshape(4, 40, 1)
    spectrum, phase = tcc.compile(model)(x)
    expected = np.fft.rfft(x[:, None, :20, 0].repeat(5, 1) * window)
    np.testing.assert_allclose(spectrum[..., 0] + 1j * spectrum[..., 1], expected, atol=1e-6)
    assert np.isfinite(phase).all()
