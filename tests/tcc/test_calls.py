"""A module is called as its model was, whatever the tensors' kind and strides, and refuses a wrong call clearly."""

import collections
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import tcc
from tcc.compiler import compile_program
from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Graph, placeholder
from tcc.relay_ir.program import Entry, Result, Role, Signature, Slot
from tcc.verify.pytorch.reference import assert_agrees

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    values: torch.Tensor
    label: str

    def __post_init__(self):
        self.values = self.values * 2


def affine(x, shift, scale=2, mode="add"):
    return x * scale + shift


def bump(x, y):
    return x.add_(y), x[1:], x.t()[::2], x.sum()


@pytest.fixture(scope="module")
def static():
    return tcc.compile(affine, (torch.ones(2, 3), torch.ones(3)))


@pytest.fixture(scope="module")
def dynamic():
    n = Dim("n", min=2, max=9)
    shapes = {0: n}, {0: n}, {0: 2 * n}
    examples = torch.ones(4, 3), torch.ones(4, 1), torch.ones(8)
    return tcc.compile(lambda a, b, c: (a * b, c + 1), examples, dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def bumper():
    return tcc.compile(bump, (torch.ones(3, 4), torch.ones(3, 4)))


X, SHIFT = torch.arange(6.0).view(2, 3), torch.tensor([1.0, -2.0, 0.5])
RIGHT_CALLS = {
    "by_name": lambda m: m(shift=SHIFT, x=X),
    "with_defaults": lambda m: m(X, SHIFT, 2, mode="add"),
    "transposed": lambda m: m(X.t().contiguous().t(), SHIFT),
    "gaps": lambda m: m(X.repeat_interleave(2, 1)[:, ::2], SHIFT),
    "needs_grad": lambda m: m(nn.Parameter(X), SHIFT),
    "negated_view": lambda m: m(X, torch.complex(SHIFT, -SHIFT).conj().imag),
    "mixed_kinds": lambda m: m(X.numpy(), SHIFT),
    "numpy": lambda m: torch.from_numpy(m(X.numpy(), SHIFT.numpy())),
    "reversed": lambda m: torch.from_numpy(m(X.flip(1).numpy()[:, ::-1], SHIFT.numpy())),
    "big_endian": lambda m: torch.from_numpy(m(X.numpy().astype(">f4"), SHIFT.numpy())),
    "unaligned": lambda m: torch.from_numpy(m(X.numpy(), np.frombuffer(b"." + SHIFT.numpy().tobytes(), "f4", 3, 1))),
    "flat": lambda m: m.run(X, SHIFT)[0],
}
WRONG_CALLS = {
    "too_few": (lambda m: m(X), r"takes 2 arguments \(x, shift\), but 'shift' is missing"),
    "too_many": (lambda m: m(X, SHIFT, 2, "add", X), "5 were given by position"),
    "twice": (lambda m: m(X, SHIFT, x=X), "'x' was given twice"),
    "unknown": (lambda m: m(X, SHIFT, gain=1), "'gain' was given"),
    "flat_count": (lambda m: m.run(X), r"takes 2 tensors \(x, shift\), but was given 1"),
    "shape": (lambda m: m(X[:1], SHIFT), r"'x' has shape \(1, 3\), but .* \(2, 3\)\.\n.*dynamic first dimension"),
    "rank": (lambda m: m(X, SHIFT[None]), r"'shift' has shape \(1, 3\)"),
    "dtype": (lambda m: m(X.double(), SHIFT), "'x' has dtype float64, but .* float32"),
    "numpy_dtype": (lambda m: m(np.zeros((2, 3)), SHIFT.numpy()), "'x' has dtype float64"),
    "device": (lambda m: m(X.to("meta"), SHIFT), "'x' is on the device meta"),
    "sparse": (lambda m: m(X.to_sparse(), SHIFT), "sparse"),
    "not_a_tensor": (lambda m: m(X, [1.0, 2.0, 3.0]), "'shift' is of type list"),
    "constant": (lambda m: m(X, SHIFT, 3), "'scale' is 3, but .* for 2"),
    "constant_type": (lambda m: m(X, SHIFT, 2.0), "'scale' is 2.0"),
    "out_shape": (lambda m: m.run(X, SHIFT, out=[torch.empty(3)]), r"`out` has float32 \(3,\)"),
    "out_is_input": (lambda m: m.run(X, SHIFT, out=[X]), "shares memory"),
}


@pytest.mark.parametrize("name", RIGHT_CALLS)
def test_ordinary_variation_gives_the_models_result(name, static):
    assert_close(RIGHT_CALLS[name](static), affine(X, SHIFT))


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_a_wrong_call_is_refused_before_any_code_runs(name, static):
    call, message = WRONG_CALLS[name]
    static(X, SHIFT)
    with pytest.raises(tcc.TccError, match=message):
        call(static)


def test_results_belong_to_the_caller(static):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: static(X + n, SHIFT), range(200)))
    assert_close(results, [affine(X + n, SHIFT) for n in range(200)])


@pytest.mark.parametrize("out", [torch.empty(2, 3), torch.empty(3, 2).t()], ids=["direct", "copied"])
def test_a_call_writes_into_the_callers_tensors(out, static):
    assert static.run(X, SHIFT, out=[out])[0] is out
    assert_close(out, affine(X, SHIFT))


def test_one_build_takes_each_size_in_its_range(dynamic):
    assert [spec.shape for spec in dynamic.inputs] == [("n", 3), ("n", 1), ("2*n",)]
    for n in (2, 9, 5):
        a, b, c = torch.randn(n, 3), torch.randn(n, 1), torch.randn(2 * n)
        assert_close(dynamic(a, b, c), (a * b, c + 1))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((10, 10, 20), r"'a' has shape \(10, 3\).* n from 2 to 9"),
        ((1, 1, 2), "n from 2 to 9"),
        ((4, 5, 8), r"'b' has shape \(5, 1\).*\n.*n is 4 in input 'a'"),
        ((4, 4, 9), r"'c' has shape \(9,\).*2\*n is 8"),
    ],
)
def test_sizes_out_of_range_or_in_disagreement_are_refused(sizes, message, dynamic):
    with pytest.raises(tcc.TccError, match=message):
        dynamic(torch.ones(sizes[0], 3), torch.ones(sizes[1], 1), torch.ones(sizes[2]))


def test_a_branch_on_a_size_is_checked_at_the_call():
    module = tcc.compile(lambda x: x + 1 if x.shape[0] % 3 else x, torch.ones(4), dynamic_shapes=({0: Dim("n")},))
    assert_close(module(torch.zeros(5)), torch.ones(5))
    with pytest.raises(tcc.TccError, match="n is 6 in input 'x'"):
        module(torch.ones(6))


@pytest.mark.parametrize("as_given", [lambda x: x, torch.Tensor.numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize("window", [lambda x: x.view(-1)[5:17].view(3, 4), lambda x: x[1::2, 2:5].t()])
def test_writes_reach_the_input_and_views_share_its_storage(window, as_given, bumper):
    def observe(function, convert):
        storage = torch.arange(48.0).view(8, 6)
        x = convert(window(storage))
        results = function(x, convert(torch.ones(3, 4)))
        assert results[0] is x
        storage *= 2
        return storage, [torch.as_tensor(result) for result in results]

    assert_close(observe(bumper, as_given), observe(bump, lambda x: x))


def test_an_input_that_cannot_take_the_write_is_refused(bumper):
    x = torch.ones(4, 4)
    with pytest.raises(tcc.TccError, match="'x', which shares memory with 'y'"):
        bumper(x[1:], x[:3])
    with pytest.raises(tcc.TccError, match="read-only or broadcast"):
        bumper(x[0].expand(3, 4), torch.ones(3, 4))
    assert_close(x, torch.ones(4, 4))


def test_autograd_learns_of_a_write(bumper):
    x, weight = torch.ones(3, 4), torch.ones(3, 4, requires_grad=True)
    loss = (x * weight).sum()
    bumper(x, torch.ones(3, 4))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_results_that_are_windows_of_one_tensor_share_it():
    def model(x):
        y = x + 1
        return y, *y.unbind(1), x * 1

    x = torch.zeros(2, 2)
    for kind in (x, x.numpy()):
        whole, left, right, fresh = tcc.compile(model, x)(kind)
        right += 4
        fresh += 1
        assert (whole.tolist(), left.tolist(), x.sum()) == ([[1, 5], [1, 5]], [1, 1], 0)


def test_structures_come_back_as_the_models_own():
    def model(pair, options, *, scores):
        ordered = collections.OrderedDict(b=pair.low, a=[None, float("inf"), "text"])
        return Pair(pair.low + options["gain"][0], 3), Scores(scores.values, "ok"), ordered, pair.high.max(0)

    inputs = {"pair": Pair(X, X * 2), "options": {"gain": [SHIFT, 1.5], 7: None}, "scores": Scores(SHIFT, "in")}
    module = tcc.compile(model, inputs)
    actual, expected = module(**inputs), model(**inputs)
    assert list(map(type, actual)) == list(map(type, expected))
    assert_close((actual[0], actual[1].values, actual[3]), (expected[0], expected[1].values, expected[3]))
    assert list(actual[2].items())[1] == ("a", [None, float("inf"), "text"])
    with pytest.raises(tcc.TccError, match=r"options\['gain'\]' is a list of 1, but .* of 2"):
        module(**inputs | {"options": {"gain": [SHIFT], 7: None}})


def test_bfloat16_arrays_go_in_and_come_out():
    x = X.bfloat16() / 3
    module = tcc.compile(lambda x: (x + x, x[:, 1]), x)
    results = module(np.asfortranarray(x.float().numpy().astype(ml_dtypes.bfloat16)))
    assert [(y.dtype.name, y.astype(float).tolist()) for y in results] == [
        ("bfloat16", y.tolist()) for y in (x + x, x[:, 1])
    ]


def test_a_function_may_have_no_inputs_and_return_a_number():
    assert_agrees(tcc.compile(lambda: (torch.arange(3) * 2, 5)), lambda: (torch.arange(3) * 2, 5), (), {})


def test_training_mode_warns_and_keeps_its_state_in_the_module():
    model = nn.BatchNorm1d(3)
    with pytest.warns(UserWarning, match=r"model.eval\(\)"):
        module = tcc.compile(model, X)
    actual = module(X)
    assert model.num_batches_tracked == 0
    assert_close(actual, model(X))


def test_a_seed_is_drawn_from_torchs_generator_for_each_call():
    seed = placeholder("seed", INT64, [1])
    signature = Signature({}, (), {}, (Result("seed", INT64, (1,), (1,), 0, 0),), Slot(0))
    module = compile_program(Entry(Graph((seed,), (seed + 1,)), signature, (Role.SEED,), (Role.BUFFER,)))
    torch.manual_seed(1)
    first, second = module(), module()
    torch.manual_seed(1)
    assert module() == first != second


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tpu"}, "no target 'tpu'"),
        ({"precision": "int3"}, "int3"),
        ({"cpu": "z80"}, "x86-64-v3"),
        ({"threads": 0}, "threads is 0"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(tcc.TccError, match=message):
        tcc.compile(torch.tanh, X, **options)
