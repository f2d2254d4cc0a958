"""One row for each operator or corner that PyTorch's own database does not reach. Eager gives every expected value.

Many rows are compiled as one function, since a build for each would take far longer.
"""

import copy
import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.export import Dim

import tcc
from tcc.compiler import compile_program
from tests.frontend.agreement import Interpreted, assert_agrees, assert_same_call

NAN, INF = math.nan, math.inf


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def integers(end, *shape):
    return torch.randint(end, shape, generator=torch.Generator().manual_seed(sum(shape)))


def gradient(function):
    """The function's backward pass, as a function of its inputs."""

    def backward(*inputs):
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
            result = function(*inputs)
            seed = torch.arange(result.numel()).cos().view(result.shape)
            return [x.clone() for x in torch.autograd.grad(result, [x for x in inputs if x.requires_grad], seed)]

    return backward


def resized(mode, factors, **options):
    return lambda x: [F.interpolate(x, scale_factor=factor, mode=mode, **options) for factor in factors]


def indexed(x, at):
    y = x.clone()
    y[at] = 7
    y[1:, at + 1][0].neg_()
    return x[at] * 2, x[:, at] * 2, y


def put_by_mask(x, mask, rows):
    return x.index_put((mask,), rows), x.index_put((mask,), rows[0], accumulate=True)


ROUGH = torch.tensor([[3, NAN, -INF, 3, 0, INF, -1, NAN], [1, 1, 5, -2, 5, 5, 0, -2]])
WIDE = torch.cat([-torch.logspace(-3, 1.9, 40), torch.logspace(-6, 1.9, 60), torch.zeros(1)]).double()
BOXES = torch.tensor([[0, 1, 2, 9, 7], [1, -30, -4, 50, 60], [1, 5, 5, 5.2, 5.1], [0, 10.5, 3, 30, 12]])
FRACTIONS = [(1.19, 2.19), (2.014, 1.014), (3, 0.6)]

ROWS = {
    "nearest, small": (resized("nearest", FRACTIONS), randn(1, 4, 5, 5)),
    "nearest, large": (resized("nearest", FRACTIONS), randn(1, 4, 70, 70)),
    "nearest, channels last": (resized("nearest", FRACTIONS), randn(1, 70, 70, 4).permute(0, 3, 1, 2)),
    "nearest, 1-d": (resized("nearest", [1.19, 2.19, 3, 7]), randn(1, 2, 5)),
    "nearest, bytes": (resized("nearest-exact", FRACTIONS), integers(255, 1, 2, 5, 5).byte()),
    "bilinear, size kept": (resized("bilinear", [*FRACTIONS, 1.1]), randn(1, 2, 5, 5)),
    "bicubic, size kept": (resized("bicubic", [*FRACTIONS, 1.1]), randn(1, 2, 5, 5)),
    "antialiased bilinear": (resized("bilinear", [*FRACTIONS, 0.15, 1.01], antialias=True), randn(1, 2, 20, 31)),
    "antialiased bicubic": (resized("bicubic", [0.3, 1.5], antialias=True, align_corners=True), randn(1, 2, 20, 31)),
    "nearest backward": (gradient(lambda x: F.interpolate(x, scale_factor=(2.19, 1.7))), randn(1, 2, 5, 6)),
    "bicubic backward": (gradient(lambda x: F.interpolate(x, scale_factor=1.1, mode="bicubic")), randn(1, 2, 5, 6)),
    "antialiased backward": (
        gradient(lambda x: F.interpolate(x, scale_factor=(0.4, 1.05), mode="bilinear", antialias=True)),
        randn(1, 2, 11, 6),
    ),
    "unfold backward, many windows": (gradient(lambda x: x.unfold(0, 9, 1)), randn(20, 3)),
    "unfold backward, gaps": (gradient(lambda x: x.unfold(1, 2, 5)), randn(3, 14)),
    "fold": (lambda x: F.fold(x, (7, 8), (2, 3), dilation=2, padding=1, stride=(1, 2)), randn(2, 12, 21)),
    "convolution backward": (
        gradient(lambda x, w, b: F.conv2d(x, w, b, (2, 3), (1, 0), (1, 2), 2)),
        *(randn(2, 4, 8, 10), randn(6, 2, 3, 2), randn(6)),
    ),
    "attention backward": (
        gradient(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)),
        *(randn(2, 4, 5, 8), randn(2, 2, 6, 8), randn(2, 2, 6, 8) + 1),
    ),
    "sort": (lambda x: (x.sort(stable=True), x.sort(descending=True, stable=True), x.topk(3).values), ROUGH),
    "medians": (lambda x: (x.median(1).values, x.nanmedian(1).values, x.median(), x[1].mode().values), ROUGH),
    "running extremes": (lambda x: (x.cummax(1), x.cummin(1), x.argmax(1), x.min(0)), ROUGH),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), torch.tensor([-INF, -INF, -900, -899, 0, 900, -5, INF, 1])),
    "isin, many": (lambda x, tests: torch.isin(x, tests), ROUGH, torch.cat([ROUGH[0], torch.arange(4.0, 50)])),
    "searchsorted": (lambda x: torch.searchsorted(torch.arange(-2.0, 4), x, right=True), ROUGH),
    "repeat_interleave": (lambda x, n: x.repeat_interleave(n, 0, output_size=5), randn(3, 2), torch.tensor([2, 0, 3])),
    "0-d index": (indexed, randn(4, 4), torch.tensor(-2)),
    "put by mask": (put_by_mask, randn(4, 3), torch.tensor([True, False, True, False]), randn(2, 3)),
    "a list of tensors": (
        lambda x, n: (torch.tensor([[x[0], 2], [n, x[2:]]]), torch.as_tensor((n, 1))),
        randn(3),
        integers(9),
    ),
    "fake quantisation": (
        lambda x, scale, zero: (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
            torch.fake_quantize_per_tensor_affine(x, scale[:1], zero[:1], -8, 7),
            torch.fake_quantize_per_channel_affine(x, scale, zero, 0, -8, 7),
        ),
        *(randn(2, 9), torch.tensor([0.25, 0.03]), torch.tensor([0, -2]).int()),
    ),
    "unique, last axis": (lambda x: (x.unique_consecutive(dim=-1), x.unique(dim=-1)), integers(2, 2, 9)),
    "shifts": (
        lambda x, n: (x << n, x >> n),
        torch.tensor([5, -5, 5, -5, 5]).char(),
        torch.tensor([1, 2, 8, 9, -1]).char(),
    ),
    "gamma functions": (lambda x: (x.digamma(), x.polygamma(1), x.polygamma(4), torch.special.zeta(2.5, x)), WIDE),
    "incomplete gamma": (lambda x: (torch.igamma(x[:, None], x), torch.igammac(x[:, None], x)), WIDE[38::3]),
    "error functions": (
        lambda x: (
            x.tanh().erfinv(),
            torch.special.ndtri(x.sigmoid()),
            torch.special.erfcx(x),
            torch.special.log_ndtr(x),
        ),
        WIDE,
    ),
    "modified Bessel": (lambda x: (x.i0(), torch.special.i1e(x), torch.special.modified_bessel_k1(x)), WIDE),
    "Bessel": (
        lambda x: (torch.special.bessel_j1(x), torch.special.bessel_y0(x), torch.special.airy_ai(x / 4)),
        WIDE.float(),
    ),
    "polynomials": (
        lambda x: (torch.special.legendre_polynomial_p(x, 5), torch.special.hermite_polynomial_h(x, 4)),
        WIDE,
    ),
    "frexp": (torch.frexp, torch.tensor([0, -0.75, 5e-324, 1e308, INF], dtype=torch.float64)),
    **{
        f"roi_align, {ratio} samples": (
            lambda x, boxes, ratio=ratio: [torchvision.ops.roi_align(x, boxes, (2, 3), 0.8, ratio, a) for a in (0, 1)],
            *(randn(2, 3, 9, 11), BOXES),
        )
        for ratio in (2, -1)
    },
    "foreach": (
        lambda a, b: torch._foreach_mul(torch._foreach_add_([a, b], [b * 2, a * 3]) or [a, b], 2),
        randn(3),
        randn(3) + 1,
    ),
}


def run_rows(names):
    """For each row, its call on the interpreter and in C: what it returns, and its inputs afterwards."""

    def together(inputs):
        return [ROWS[name][0](*given) for name, given in zip(names, inputs, strict=True)]

    def fresh_inputs():
        return [copy.deepcopy(ROWS[name][1:]) for name in names]

    interpreted = Interpreted(together, (fresh_inputs(),))
    engines = (interpreted, fresh_inputs()), (compile_program(interpreted.program), fresh_inputs())
    calls = [zip(engine(inputs), inputs, strict=True) for engine, inputs in engines]
    return dict(zip(names, zip(*calls, strict=True), strict=True))


@cache
def run_all_rows():
    """None if that fails. Each row is then built alone, so that the one at fault is named."""
    try:
        return run_rows(list(ROWS))
    except Exception:
        return None


@pytest.mark.parametrize("name", ROWS)
def test_operator_matches_eager(name):
    function, *inputs = ROWS[name]
    on_interpreter, in_c = (run_all_rows() or run_rows([name]))[name]
    assert_same_call(on_interpreter, function, inputs)
    assert_same_call(in_c, function, inputs)


def test_the_rows_compile_as_one_function():
    assert run_all_rows() or run_rows(list(ROWS))


# The reductions, processing and neural-network operations that tinygrad's Tensor documents, as PyTorch spells them.
EVERYDAY = {
    "reductions": lambda x: (
        *(x.sum(1), x.prod(2), x.max(), x.min(1), (x > 2).any(0), (x < 2).all(), x.isclose(x.round(), atol=0.3)),
        *(x.mean(3), x.var(1), x.std(), torch.std_mean(x, 2), x.softmax(1), x.log_softmax(3), x.logsumexp(2)),
        *(x.logcumsumexp(3), x.argmax(), x.argmin(1)),
    ),
    "windows": lambda x: (
        *(F.avg_pool2d(x, 2), F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
        *(F.conv2d(x, x[:, :, :3, :3]), F.conv_transpose2d(x[:, :2], x[:, :, :3, :3], stride=2)),
        F.interpolate(x, (5, 9), mode="bilinear"),
    ),
    "processing": lambda x: (
        *(x.flatten().dot(x.flatten()), x @ x.mT, torch.einsum("abij,acjk->bcik", x, x), x.cumsum(2), x.cummax(3)),
        *(x.triu(1), x.tril(), x.scatter(3, x.argsort(3), x), x.scatter_reduce(1, (x > 0).long(), x, "mean")),
        *(x.sort(2), x.topk(2)),
    ),
    "layers": lambda x: (
        *(F.linear(x, x[0, 0], x[0, 0, 0]), F.layer_norm(x, [6]), F.batch_norm(x, None, None, training=True)),
        *(F.dropout(x + 1, training=False), F.one_hot(x.argmax(3), 6)),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], x[0, 0] > 0, enable_gqa=True),
    ),
    "losses": lambda x: (
        *(F.binary_cross_entropy(x.sigmoid(), (x > 1).float()), F.binary_cross_entropy_with_logits(x, x.cos().abs())),
        *(F.cross_entropy(x, x.argmin(1), ignore_index=1, label_smoothing=0.1), F.cross_entropy(x, x.softmax(1))),
        F.nll_loss(x, x.argmax(1), x[0, :, 0, 0].abs()),
    ),
}


@pytest.mark.parametrize("function", EVERYDAY.values(), ids=EVERYDAY)
def test_everyday_operators_match_eager_in_c(function):
    assert_agrees(tcc.compile(function, torch.zeros(2, 4, 6, 6)), function, (randn(2, 4, 6, 6),), rtol=1e-4, atol=1e-4)


def test_bytes_are_read_as_other_types_in_c():
    def function(x):
        small = x.view(torch.uint8)
        return (
            small + 1,
            x.view(torch.int64) + 1,
            x.view(torch.int16) + 1,
            (small & 1).view(torch.bool).view(torch.int32),
        )

    assert_agrees(tcc.compile(function, torch.zeros(3, 22)), function, (randn(3, 22),))


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
    "projected lstm": lambda: nn.LSTM(3, 4, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2),
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
}


def test_a_recurrent_layer_is_a_loop_over_any_length():
    layers = {name: make().eval() for name, make in RECURRENT.items()}

    def together(x):
        return {name: layer(x) for name, layer in layers.items()}

    compiled = tcc.compile(together, randn(5, 2, 3), dynamic_shapes=[{0: Dim("first"), 1: Dim("second")}])
    for shape in [(1, 1, 3), (7, 4, 3)]:
        with torch.no_grad():
            torch.testing.assert_close(compiled(randn(*shape)), together(randn(*shape)), rtol=1e-4, atol=1e-5)


OUT_OF_RANGE = {
    "index": lambda x, at: x[at],
    "gather": lambda x, at: x.gather(1, at[None]),
    "embedding": lambda x, at: F.embedding(at, x),
    "index_put": lambda x, at: x.index_put((at, at), x[0, 0]),
    "scatter_add": lambda x, at: x.scatter_add(1, at[None], x),
    "one_hot": lambda x, at: F.one_hot(at, 3),
    "nll_loss": lambda x, at: F.nll_loss(x[:2], at),
    "embedding_bag": lambda x, at: F.embedding_bag(at[None], x),
}


@pytest.fixture(scope="module")
def indexers():
    """The interpreter and C. Each function has indices of its own, so that a call can give bad ones to one alone."""

    def together(x, indices):
        return [function(x, indices[name]) for name, function in OUT_OF_RANGE.items()]

    interpreted = Interpreted(together, (randn(3, 3), good_indices()))
    return interpreted, compile_program(interpreted.program)


def good_indices():
    return {name: torch.tensor([0, 2]) for name in OUT_OF_RANGE}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_is_an_error(name, indexers):
    for compiled in indexers:
        compiled(randn(3, 3), good_indices())
        for bad in (3, -4):
            with pytest.raises(IndexError):
                compiled(randn(3, 3), good_indices() | {name: torch.tensor([0, bad])})
