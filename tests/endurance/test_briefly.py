"""Short runs of the fuzzer, the soak trials and the large graphs, and the bounds beyond which a model is refused."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tcc
from benchmarks import graph_size
from tcc.input_shapes import parse_input_shapes
from tcc.relay_ir import limits

X = torch.randn(3)


@pytest.mark.parametrize("command", ["fuzz --cases 100", "soak calls=2000 loads=50 crowd=4 kills=1 huge=4096"])
def test_a_short_run_passes(command):
    line = [sys.executable, "-m", *f"tests.endurance.{command}".split()]
    result = subprocess.run(line, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("name", "count"), [("chain", 1200), ("views", 1200), ("shuffles", 200), ("hourglass", 300)])
def test_a_long_graph_needs_no_deep_stack(name, count):
    graph_size.compile_and_check(name, count)


def nested(x, depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), x)


def endless(x):
    while True:
        x = x + 1


def test_a_model_at_the_bounds_is_right():
    def function(x):
        while isinstance(x, list):
            (x,) = x
        return nested((x.transpose(0, -1) + x.amax(-1, keepdim=True)).softmax(0), limits.DEEPEST_NESTING)

    inputs = (nested(torch.randn(2, *[1] * (limits.MOST_AXES - 3), 3, 2), limits.DEEPEST_NESTING),)
    torch.testing.assert_close(tcc.compile(function, inputs)(*inputs), function(*inputs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tcc.compile(lambda x: x.reshape(3, *[1] * 32) + 1, X), "has 33 axes"),
        (lambda: parse_input_shapes(str([1] * 33)), "has 33 axes"),
        (lambda: tcc.compile(lambda x: nested(x, 5000), X), "nested more than 32"),
        (lambda: tcc.compile(lambda x: X, (nested(X, 5000),)), "nested more than 32"),
        (lambda: tcc.compile(endless, X), "more than 300 operators"),
    ],
)
def test_a_model_beyond_the_bounds_is_refused(call, message, monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 300)
    with pytest.raises(tcc.TccError, match=message):
        call()
