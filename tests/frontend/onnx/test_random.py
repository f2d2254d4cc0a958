"""Random operators have ONNX's distributions, and draw anew in each node, round and call."""

import numpy as np
import pytest

import tcc
from tests.frontend.onnx.models import parse

COUNT = 20000
CHANCES = np.float32([0.1, 0.6, 0.3])
# Each with its type, mean and standard deviation. x is all 0.25.
DRAWS = [
    (f"RandomNormal<shape=[{COUNT}], mean=2.0, scale=3.0>()", np.float32, 2, 3),
    ("RandomNormalLike<dtype=11>(x)", np.float64, 0, 1),
    (f"RandomUniform<shape=[{COUNT}], low=-1.0, high=5.0, dtype=10>()", np.float16, 2, 3**0.5),
    ("RandomUniformLike(x)", np.float32, 0.5, 12**-0.5),
    ("Bernoulli<dtype=6>(x)", np.int32, 0.25, 3**0.5 / 4),
    (f"Multinomial<sample_size={COUNT}>(logits)", np.int32, 1.2, 0.6),
    ("Dropout(x, ratio, on)", np.float32, 0.25, 0.125),
]


def test_distributions():
    nodes = " ".join(f"y{n} = {text}" for n, (text, *_) in enumerate(DRAWS))
    text = f"(float[n] x) => ({', '.join(f'y{n}' for n in range(len(DRAWS)))}) {{ {nodes} }}"
    model = parse(text, logits=np.log(CHANCES)[None] + 7, ratio=np.float32(0.2), on=True)
    results = tcc.compile(model, dynamic_shapes=True)(np.full(COUNT, 0.25, np.float32))
    for y, (name, dtype, mean, deviation) in zip(results, DRAWS, strict=True):
        assert y.dtype == dtype and y.size == COUNT, name
        assert y.mean(dtype=float) == pytest.approx(mean, abs=7 * deviation / COUNT**0.5), name
        assert y.std(dtype=float) == pytest.approx(deviation, rel=0.05), name


@pytest.mark.parametrize("seed", ["", ", seed=3.0"])
def test_no_draw_repeats_and_a_seed_fixes_the_run(seed):
    draw = f"RandomUniform<shape=[2], dtype=11{seed}>()"
    body = f"b (int64 i, bool c) => (again, row) {{ again = Identity(c)  row = {draw} }}"
    other = draw.replace("3.0", "4.0")
    module = tcc.compile(
        parse(f'() => (a, b, rows) {{ a = {draw}  b = {other}  rows = Loop(n, "") <body={body}> }}', n=3)
    )
    first, second = (np.hstack([y.ravel() for _ in range(3) for y in run()]) for run in (module, module.context()))
    assert len(set(first)) == first.size == 30
    assert np.array_equal(first, second) == bool(seed)


def test_a_scan_that_draws_is_refused():
    body = "b (float t) => (row) { row = RandomNormalLike(t) }"
    with pytest.raises(tcc.UnsupportedOpError, match="inside a Scan"):
        tcc.compile(parse(f"(float[3] x) => (y) {{ y = Scan<num_scan_inputs=1, body={body}>(x) }}"))
