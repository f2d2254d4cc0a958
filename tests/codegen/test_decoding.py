"""The schedules that generation leans on match eager: products of a few rows, and attention over a cache."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import tcc
from tcc.codegen.c.machine import missing_features
from tests.codegen.test_anchors import WIDTHS
from tests.frontend.agreement import assert_agrees
from tests.sweeps.graphs import compiler

LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize("cpu", WIDTHS)
def test_a_few_rows_read_their_weights_in_streams(cpu):
    torch.manual_seed(0)
    even, ragged, narrow, batched = (torch.randn(*s) / 16 for s in [(256, 384), (256, 205), (1024, 40), (2, 256, 130)])
    half, codes = ragged.half(), torch.randint(-60, 60, (256, 331), dtype=torch.int8)

    def model(x, small):
        heads = x.unflatten(1, (4, 64)).transpose(0, 1).contiguous().sin().transpose(0, 1).flatten(1)
        floats = heads @ even, (x @ ragged).relu(), x.repeat(1, 4) @ narrow, x @ batched
        return *floats, (x.half() @ half).float() / 64, small.int() @ codes.int()

    def inputs(rows):
        return torch.randn(rows, 256), torch.randint(-128, 128, (rows, 256), dtype=torch.int8)

    module = compiler(cpu, "c")(model, inputs(5), dynamic_shapes=[{0: Dim("rows")}] * 2).context(threads=3)
    assert sum("streams" in kernel.configuration for kernel in module.kernels) >= 3
    for rows in [0, 1, 2, 3, 4, 5, 14]:
        assert_agrees(module, model, inputs(rows), rtol=1e-4, atol=1e-4)


def repeated(x, times):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def over_a_cache(q, k, v, bias):
    """Groups of three heads over 16-bit keys, and groups of two with NaN for a query that sees nothing."""
    grouped = F.scaled_dot_product_attention(q, repeated(k.float(), 3), repeated(v.float(), 3), bias)
    k, v = (repeated(x.float() * 2, 2) for x in (k, v))
    return grouped, (q[:, :4] @ k.mT / 4 + bias[:, :4]).softmax(-1) @ v


@functools.cache
def compiled(cpu):
    queries, keys = Dim("queries"), Dim("keys")
    sizes = [{2: queries}, {2: keys}, {2: keys}, {2: queries, 3: keys}]
    module = compiler(cpu, "c")(over_a_cache, cache(5, 9), dynamic_shapes=sizes)
    assert sum("group" in kernel.configuration and "skips" in kernel.configuration for kernel in module.kernels) == 2
    return module.context(threads=3)


def cache(queries, keys, window=10_000, fill=-torch.inf, padding=0):
    torch.manual_seed(0)
    age = torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)
    bias = torch.randn(2, 6, queries, keys).masked_fill((age < 0) | (age >= window), fill)
    bias[1, :, :, :padding] = fill
    bias[0, 1, :1, -1:] = 0  # one head of a group sees further than the others
    return torch.randn(2, 6, queries, 20), torch.randn(2, 2, keys, 20).half(), torch.randn(2, 2, keys, 45).half(), bias


@pytest.mark.parametrize("cpu", WIDTHS)
def test_attention_over_a_cache_of_any_length(cpu):
    for queries, keys in [(1, 1), (1, 8), (1, 257), (3, 700), (4, 256), (5, 97), (18, 300), (150, 150), (0, 4)]:
        assert_agrees(compiled(cpu), over_a_cache, cache(queries, keys))


@pytest.mark.parametrize("fill", [-torch.inf, LOWEST])
@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize("mask", [{"window": 40}, {"padding": 270}, {"padding": 300}])
def test_windows_and_padding_hide_whole_blocks(mask, queries, fill):
    assert_agrees(compiled(None), over_a_cache, cache(queries, 300, fill=fill, **mask))


@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize(("operand", "row"), [(0, 0), (1, 3), (1, 290), (2, 3), (2, 290), (3, 0)])
def test_a_nan_spreads_though_the_mask_hides_it(operand, row, queries):
    inputs = cache(queries, 300, window=40)
    inputs[operand][0, 0, row, 7] = torch.nan
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_agrees(compiled(None), over_a_cache, inputs)


def test_decoding_gives_the_same_bits_on_any_number_of_threads():
    inputs = cache(1, 1100)
    assert torch.equal(compiled(None)(*inputs)[0], compiled(None).context(threads=1)(*inputs)[0])


def test_long_static_attention_goes_in_blocks():
    def model(q, k, v):
        return F.scaled_dot_product_attention(q, k, v), F.scaled_dot_product_attention(q, k, v, is_causal=True)

    torch.manual_seed(0)
    inputs = torch.randn(2, 290, 16) * 3, torch.randn(2, 301, 16), torch.randn(2, 301, 8)
    assert_agrees(tcc.compile(model, inputs), model, inputs)


@pytest.mark.parametrize(("published", "size"), [(torch.float16, 2), (torch.bfloat16, 2), (torch.float32, 4)])
def test_a_decoder_keeps_weights_in_16_bits_only_if_that_is_exact(published, size):
    torch.manual_seed(0)
    table = torch.randn(700, 100).half().float()
    table[-1, -1] = {torch.float16: 2.0**-24, torch.bfloat16: 2.0**-30, torch.float32: 1 + 2.0**-12}[published]
    table = table.to(published).float()

    def step(ids, cache):
        cache.copy_(F.embedding(ids, table))
        return F.linear(cache, table)

    inputs = torch.tensor([699]), torch.zeros(1, 100)
    module = tcc.compile(step, inputs)
    assert_agrees(module, step, inputs)
    assert module(*inputs).shape == (1, 700) and torch.equal(inputs[1][0], table[-1])
    if size == 4 or not missing_features(["f16c"]):
        assert round(module.weights_bytes / table.numel()) == size


@pytest.mark.parametrize("precision", [None, "int8", "int4"])
def test_only_the_row_that_is_kept_goes_through_the_last_layers(precision):
    torch.manual_seed(0)
    shared, wide, narrow, gains = (
        torch.randn(32, 32) / 6,
        torch.randn(32, 512) / 6,
        torch.randn(512, 32) / 22,
        torch.rand(32),
    )

    def model(x):
        y = x @ shared
        z = y + y.mean(1, keepdim=True)
        z = z + F.silu(F.rms_norm(z, [32], gains) @ wide) @ narrow
        return z[:, -1], (y @ shared)[0], y

    x, sizes = torch.randn(2, 50, 32), [{0: Dim("batch", min=1), 1: Dim("count", min=1)}]
    module = tcc.compile(model, x, dynamic_shapes=sizes, precision=precision)
    assert sum(kernel.flops for kernel in module.kernels) < 2 * 100 * wide.numel() / 4
    for x in (torch.randn(1, 1, 32), torch.randn(3, 7, 32)):
        for got, wanted in zip(module(x), model(x), strict=True):
            assert (got - wanted).norm() < {None: 1e-6, "int8": 0.04, "int4": 0.2}[precision] * wanted.norm()


def test_any_shape_of_bias_and_no_keys_at_all():
    def model(q, k, v, by_head, by_key):
        doubles = (x.double() for x in (q, k, v, by_key))
        return tuple(F.scaled_dot_product_attention(*x) for x in [(q, k, v, by_head), (q, k, v, by_key), doubles])

    def inputs(keys):
        by_key = torch.zeros(1, keys).masked_fill(torch.arange(keys) > 30, LOWEST)
        return torch.randn(2, 18, 8), torch.randn(1, keys, 8), torch.randn(1, keys, 5), torch.randn(2, 1, 1), by_key

    torch.manual_seed(0)
    keys = {1: Dim("keys")}
    module = tcc.compile(model, inputs(70), dynamic_shapes=[None, keys, keys, None, keys])
    for count in (0, 1, 300):
        assert_agrees(module, model, inputs(count))
