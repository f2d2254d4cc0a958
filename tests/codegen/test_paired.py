"""Products in pairs match eager, and are kept from the rows and weights that they would get wrong."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import tcc
from tcc.codegen.c.machine import find_cpu
from tcc.codegen.c.schedules.paired.schedule import Pairing
from tcc.codegen.options import Options

ROWS, DEPTH, COLUMNS = 67, 203, 150


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + seed))


def compile_paired(model, x, scales_first=True, **options):
    """As for a CPU on which pairs cost nothing."""

    def pick(choices):
        return replace(choices[0], scales_first=scales_first) if isinstance(choices[0], Pairing) else choices[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tcc.targets.find_cpu", lambda name: replace(find_cpu(name), has_adders=True))
        patch.setattr("tcc.targets.Options", partial(Options, pick=pick))
        for cost in ("_PAIRED", "_SCALING", "_PASSING_ON", "_JUDGING", "_FINISHING"):
            patch.setattr(f"tcc.codegen.c.choices.paired.{cost}", 0)
        return tcc.compile(model, x, **options)


def count_paired(module):
    return sum(kernel.configuration.startswith("pairs") for kernel in module.kernels)


def assert_rounds_little(actual, product, x, w):
    """Each result may be off in proportion to its own terms alone."""
    expected, size = product(x.double(), w.double()), product(x.double() ** 2, w.double() ** 2).sqrt()
    finite = expected.float().isfinite()
    assert torch.equal(actual[~finite].nan_to_num(7), expected.float()[~finite].nan_to_num(7))
    assert ((actual - expected).abs() <= 1e-5 * size + 1e-44)[finite].all()


def uneven_columns():
    w = randn(DEPTH, COLUMNS) * torch.logspace(-8, 2, COLUMNS)
    w[:, 5] = 0
    return w


@pytest.fixture(scope="module")
def dynamic():
    w = uneven_columns()
    return compile_paired(lambda x: x @ w, randn(ROWS, DEPTH), dynamic_shapes=[{0: Dim("rows")}]), w


@pytest.mark.parametrize(("scales_first", "cpu"), [(True, None), (False, None), (True, "x86-64-v2")])
def test_layers_match_eager(scales_first, cpu):
    layers = [
        (torch.matmul, randn(2, 31, 1100).relu(), randn(1100, 70) / 30),
        (partial(F.conv2d, stride=2, padding=1), randn(1, 37, 17, 14).abs(), randn(130, 37, 3, 3).abs()),
        (F.conv2d, randn(1, 96, 9, 7) * 1e6, randn(192, 96, 1, 1) * 1e-3),
    ]
    inputs = tuple(x for _, x, _ in layers)

    def model(*xs):
        return [product(x, w) for x, (product, _, w) in zip(xs, layers, strict=True)]

    module = compile_paired(model, inputs, scales_first, cpu=cpu)
    assert count_paired(module) == len(layers)
    for threads in (1, 16):
        results = module.context(threads=threads)(*inputs)
        assert_rounds_little(results[0], *layers[0])
        assert_rounds_little(results[2], *layers[2])
        torch.testing.assert_close(results[1], model(*inputs)[1], rtol=2e-6, atol=0)


@pytest.mark.parametrize("rows", [0, 1, 7, ROWS, 200])
def test_any_number_of_rows(dynamic, rows):
    (module, w), x = dynamic, randn(rows, DEPTH)
    assert count_paired(module) == 1
    assert_rounds_little(module(x), torch.matmul, x, w)


@pytest.mark.parametrize("at", [[3], [100], [DEPTH - 1], [2, 66], [2, 50, 98, 146]], ids=str)
@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, 1e4, 1e30])
def test_an_outlier_stays_in_its_own_terms(dynamic, at, number):
    (module, w), x = dynamic, randn(ROWS, DEPTH)
    x[8, at] = x[-1, at] = number
    assert_rounds_little(module(x), torch.matmul, x, w)


def test_numbers_in_step_with_the_signs_round_as_others_do():
    w, x = randn(960, 96), (1 + randn(ROWS, 960) / 10) * (torch.arange(960) % 2)
    module, expected = compile_paired(lambda x: x @ w, x), x.double() @ w.double()
    assert count_paired(module) == 1
    assert (module(x) - expected).norm() < 1e-6 * expected.norm()


def test_rows_of_any_size(dynamic):
    sizes = torch.tensor([0, 1e-42, 1e-30, 1e-20, 1e-12, 1e-9, 1, 1e9, 1e12, 1e20, 1e33])
    module, w = dynamic
    for each in (sizes.repeat_interleave(12), sizes.repeat(5), sizes[5:8].repeat(9)):
        x = randn(len(each), DEPTH) * each[:, None]
        expected, size = x.double() @ w.double(), (x.double() ** 2 @ w.double() ** 2).sqrt()
        assert ((module(x) - expected).abs() <= 1e-5 * size + DEPTH * 1.5e-45 * (size > 0)).all()


def test_weights_that_pairs_would_blur_are_multiplied_plainly():
    dense = randn(192, 192)
    with_nan, with_tiny = dense.clone(), dense.clone()
    with_nan[7, 9], with_tiny[:, -1] = math.nan, dense[:, -1] * 1e-30
    weights = [
        torch.eye(192) + dense / 1000,
        dense * (randn(192, 192, seed=1) > -1),
        dense.tril(),
        (dense.sign() + dense / 9) * torch.where(torch.arange(192) % 5 == 0, 0.02, 1)[:, None],
        (1 + dense / 9) * torch.where((torch.arange(192) % 2 == 0) & (torch.arange(192) < 64), -1, 1)[:, None],
        dense.sign(),
        dense * 1e12,
        with_nan,
        with_tiny,
    ]
    module = compile_paired(lambda x: [x @ w for w in weights], x := randn(ROWS, 192))
    assert count_paired(module) == 0
    for actual, w in zip(module(x), weights, strict=True):
        assert_rounds_little(actual, torch.matmul, x, w)


def test_they_are_off_without_winograd():
    w = uneven_columns()
    assert count_paired(compile_paired(lambda x: x @ w, randn(ROWS, DEPTH), winograd=False)) == 0


def test_a_weight_is_stored_once():
    table, w = randn(300, 192), randn(192, 192)
    model, ids = lambda ids: (F.embedding(ids, table) @ w).tanh() @ w @ table.T, torch.arange(ROWS)
    module = compile_paired(model, ids)
    assert count_paired(module) == 2
    assert module.weights_bytes < 1.2 * (table.nbytes + w.nbytes)
    torch.testing.assert_close(module(ids), model(ids), rtol=1e-3, atol=2e-2)
