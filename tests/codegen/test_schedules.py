"""The special paths of the pointwise and serial schedules, each at sizes that leave a tail."""

import platform
import shutil

import pytest
import torch

import tcc
from tcc.codegen.c.machine import CPUS, missing_features
from tests.frontend.agreement import assert_agrees
from tests.sweeps.graphs import WIDE, compiler

DTYPES = [torch.float32, torch.float64, torch.float16, torch.int16, torch.int8, torch.uint8, torch.bool]


def numbers(shape, dtype):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 50).long().to(dtype)


def check(model, *inputs):
    assert_agrees(tcc.compile(model, inputs), model, inputs, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_shuffled_loads_and_conversions(dtype):
    def model(x):
        repeats = [x.repeat_interleave(times, 1) for times in (2, 3, 4)]
        casts = [x.int() + 1, x.float() + 1, (x.int() * 3).to(dtype), x != 0]
        return x[:, ::2].clone(), x[:, 1::2].clone(), x.flip(1), x.t().contiguous(), *repeats, *casts

    check(model, numbers((75, 83), dtype))


def test_large_transposes():
    check(
        lambda x: (x.permute(0, 2, 1).contiguous(), x.permute(2, 1, 0).contiguous() + 1),
        numbers((2, 301, 517), torch.float32),
    )


def test_positions_are_narrowed_only_where_they_fit():
    def model(x):
        at = torch.arange(len(x))
        return at * 2**26 + x, (at * 2**40).float(), at - 2**31 < x, x.long() * x.long(), (at * 3 - 7) * (x > 0)

    check(model, numbers(67, torch.int32) * 2**20)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.uint8], ids=str)
def test_sort_and_top_k(dtype):
    def model(x):
        tops = [x.topk(k, largest=largest)[0] for k in (0, 1, 7, 300, 2900) for largest in (True, False)]
        values, positions = x.sort(stable=True, descending=True)
        return values, positions, *x[:, :19].sort(stable=True), x.sort(stable=True)[1][:, :9].clone(), *tops

    noise = torch.randn(3001, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rows = [noise * 40, noise.round(), noise.sort()[0] * 40, -noise.sort()[0] * 40, noise * 0, (noise * 9).exp()]
    x = torch.stack(rows).to(dtype) if dtype.is_floating_point else torch.stack(rows).long().to(dtype)
    if dtype.is_floating_point:
        x[0, ::500], x[0, 1::500] = torch.nan, -torch.inf
    check(model, x)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, at: x[:1][at],
        lambda x, at: x[0].expand(3, -1)[at],
        lambda x, at: torch.ones(3)[at],
        lambda x, at: x[:1].index_add(0, at, x[:2]),
    ],
)
def test_an_index_is_checked_even_where_no_address_depends_on_it(model):
    x, valid = numbers((3, 9), torch.float32), torch.tensor([0, 0])
    module = tcc.compile(model, (x, valid))
    assert module(x, valid).equal(model(x, valid))
    with pytest.raises(IndexError):
        module(x, torch.tensor([0, 3]))


@pytest.mark.parametrize(
    ("left", "right"), [((3, 1, 37), (3, 37, 21)), ((1, 70), (70, 9)), ((5, 20_000), (20_000, 19))]
)
def test_products_with_one_row_or_great_depth(left, right):
    a, b = (numbers(shape, torch.float32) % 3 for shape in (left, right))
    check(lambda a, b, turned: (a @ b, a @ turned.mT), a, b, b.mT.contiguous())


def test_a_row_that_is_reduced_and_stored_is_computed_once():
    def model(x):
        return (x / 4).softmax(-1), x.softmax(0)

    x = numbers((21, 83), torch.float32) / 10
    assert_agrees(tcc.compile(model, x), model, (x,))
    assert "kept" in tcc.compile(lambda x: x.softmax(-1), x).source


@pytest.mark.skipif(bool(missing_features(WIDE.features)), reason="needs AVX2")
def test_float16_converts_on_the_portable_path():
    x = numbers(130, torch.float16)
    assert compiler(WIDE.name)(lambda x: 1 - x, (x,))(x).equal(1 - x)


@pytest.mark.parametrize(("cc", "cpu"), [("clang", None), ("clang", "x86-64-v4"), ("gcc", "x86-64-v4")])
def test_the_special_paths_build_with_each_compiler(cc, cpu, monkeypatch):
    if not shutil.which(cc) or (cpu and platform.machine() != "x86_64"):
        pytest.skip(f"needs {cc} for {cpu or 'this machine'}")
    monkeypatch.setenv("CC", cc)

    def model(x, half, byte):
        exact = x.t().contiguous(), half[:, ::2] * 2, half.repeat_interleave(2, 1), byte + 0.5, (x * 9).byte()
        return (
            *exact,
            x.pow(x).lgamma(),
            x.softmax(1),
            x.argmax(1),
            torch.randint(5, (37,)) < 5,
            torch.randperm(9).sum(),
        )

    x = torch.rand(37, 45, generator=torch.Generator().manual_seed(0))
    inputs = x, x.half(), (x * 200).byte()
    module = tcc.compile(model, inputs, cpu=cpu)
    if not (cpu and missing_features(CPUS[cpu].features)):
        assert_agrees(module, model, inputs)
