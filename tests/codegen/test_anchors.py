"""The matmul, convolution and attention schedules match eager at awkward sizes, for each width of vector."""

import re
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tcc
from tcc.codegen.c.machine import CPUS, missing_features
from tcc.codegen.c.toolchain import runtime_files
from tests.frontend.agreement import assert_agrees
from tests.sweeps.graphs import WIDE, compiler

x86 = pytest.mark.skipif(bool(missing_features(WIDE.features)), reason="needs AVX2")
WIDTHS = [None, pytest.param("x86-64-v2", marks=x86), pytest.param(WIDE.name, marks=x86)]


class SideBySide(nn.Module):
    """Many cases in one build: each layer on its own input."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self.layers, inputs, strict=True)]


def dense_convolutions():
    yield nn.Conv2d(3, 24, 7, 2, 3), (1, 3, 37, 30)
    yield nn.Conv2d(1, 5, 3), (2, 1, 9, 11)
    yield nn.Conv2d(20, 41, 3, 2, 1), (2, 20, 15, 13)
    yield nn.Conv2d(17, 8, (1, 5), padding=(0, 4), dilation=2), (1, 17, 6, 19)
    yield nn.Conv2d(24, 700, 1), (1, 24, 23, 17)
    yield nn.Conv2d(600, 200, 1, 2, bias=False), (1, 600, 31, 29)
    yield nn.Conv2d(32, 48, 3, padding=1, groups=4), (2, 32, 9, 10)
    yield nn.Conv2d(32, 32, 3, padding=1, groups=8), (1, 32, 7, 7)
    yield nn.Conv2d(6, 12, 3, padding=1, groups=6), (1, 6, 8, 5)
    yield nn.Conv2d(3, 40, 8, 8), (1, 3, 24, 40)
    yield nn.Conv1d(18, 9, 5, padding=7), (2, 18, 3)
    yield nn.Conv3d(4, 6, 3, (1, 2, 1), 1), (1, 4, 5, 6, 7)
    yield nn.ConvTranspose2d(16, 10, 4, 2, 1), (1, 16, 5, 7)


def depthwise_convolutions():
    for channels, kernel, stride, padding, dilation, size in [
        (16, 3, 1, 1, 1, (14, 14)),
        (21, 3, 2, 1, 1, (13, 22)),
        (200, 5, 1, 2, 1, (31, 9)),
        (20, 7, 1, 3, 1, (3, 17)),
        (40, 5, 2, 0, 1, (12, 23)),
        (3, 3, 1, 4, 3, (6, 11)),
        (8, 15, 1, 7, 1, (9, 9)),
    ]:
        yield nn.Conv2d(channels, channels, kernel, stride, padding, dilation, channels), (2, channels, *size)
    yield nn.Conv1d(12, 12, 4, padding=3, groups=12), (2, 12, 21)
    yield nn.Conv3d(9, 9, 3, padding=1, groups=9), (1, 9, 3, 4, 5)


def narrow_groups():
    for channels, group, kernel, stride, padding, dilation, size in [
        (22, 2, 3, 1, 1, 1, (9, 16)),
        (36, 4, 3, 2, 1, 1, (13, 22)),
        (140, 4, 1, 1, 0, 1, (5, 7)),
        (40, 8, (2, 5), 1, 3, 2, (31, 9)),
        (48, 16, 3, 1, 1, 1, (7, 7)),
    ]:
        yield nn.Conv2d(channels, channels, kernel, stride, padding, dilation, channels // group), (2, channels, *size)
    yield nn.Conv1d(12, 12, 4, padding=3, groups=3), (2, 12, 21)


def expanding_convolutions():
    """A dense convolution and a depthwise one, which take turns line by line where the cache is small."""
    for dense, channels, depthwise, size in [
        ((8, 1), 48, (3, 1, 1), (30, 14)),
        ((5, 1), 70, (3, 2, 1), (61, 23)),
        ((3, 3, 2, 1), 21, (5, 1, 2), (40, 51)),
        ((24, 3, 1, 2, 2), 15, (3, 3, 4, 2), (17, 33)),
        ((16, 1), 256, ((2, 7), (3, 1), (0, 5)), (13, 12)),
    ]:
        inputs, *window = dense
        layers = (
            nn.Conv2d(inputs, channels, *window),
            nn.SiLU(),
            nn.Conv2d(channels, channels, *depthwise, groups=channels),
        )
        yield nn.Sequential(*layers), (2, inputs, *size)
    yield nn.Sequential(nn.Conv2d(9, 84, 1), nn.ReLU(), nn.Conv2d(84, 84, 3, 2, 1, groups=21)), (1, 9, 25, 18)


def winograd_convolutions():
    yield nn.Conv2d(32, 32, 3, padding=1), (1, 32, 32, 32)
    yield nn.Conv2d(35, 43, 3, padding=1), (2, 35, 29, 27)
    yield nn.Conv2d(48, 64, 3), (1, 48, 23, 40)
    yield nn.Conv2d(40, 72, 3, padding=(2, 0)), (3, 40, 9, 14)
    yield nn.Conv2d(128, 256, 3, padding=1), (1, 128, 7, 7)


def linear_layers():
    for rows, depth, columns in [(1, 1, 1), (1, 300, 131), (2, 17, 8), (7, 64, 24), (49, 5, 65), (211, 700, 150)]:
        yield nn.Linear(depth, columns), (rows, depth)
    yield nn.Linear(3000, 90), (3, 11, 3000)
    yield nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1024), nn.Linear(1024, 9)), (131, 32)


def case(layers, epilogue=nn.Hardswish):
    torch.manual_seed(0)
    layers, shapes = zip(*layers(), strict=True)
    return SideBySide([nn.Sequential(x, epilogue()) for x in layers]).eval(), tuple(map(torch.randn, shapes))


@pytest.mark.parametrize("cpu", WIDTHS)
@pytest.mark.parametrize(
    "layers", [dense_convolutions, depthwise_convolutions, narrow_groups, winograd_convolutions, linear_layers]
)
def test_layers_match_eager(layers, cpu):
    model, inputs = case(layers)
    assert_agrees(compiler(cpu, "c")(model, inputs), model, inputs, rtol=1e-4, atol=3e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_groups_that_share_a_vector_keep_a_nan_to_themselves(dtype):
    def model(x, w):
        return F.conv2d(x, w, padding=1, groups=5)

    torch.manual_seed(0)
    x, w = torch.randn(1, 10, 6, 6, dtype=dtype), torch.randn(10, 2, 3, 3, dtype=dtype)
    x[0, 3, 2, 2] = torch.nan
    module = tcc.compile(model, (x, w))
    assert any("depthwise" in kernel.name for kernel in module.kernels)
    assert_agrees(module, model, (x, w))


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr("tcc.codegen.c.choices.convolutions._CACHED_L2S", 0)


@pytest.mark.parametrize("cpu", WIDTHS)
def test_a_depthwise_convolution_makes_its_own_input(cpu, small_caches):
    model, inputs = case(expanding_convolutions)
    module = compiler(cpu, "c")(model, inputs)
    assert not [kernel.name for kernel in module.kernels if kernel.name.startswith("conv")]
    assert_agrees(module, model, inputs, rtol=1e-4, atol=3e-5)


def test_an_input_that_others_read_or_that_is_turned_is_stored(small_caches):
    def model(x):
        shared = dense(x).relu()
        return depthwise(shared) + shared, depthwise(dense(x + 1).transpose(2, 3).tanh())

    torch.manual_seed(0)
    dense, depthwise, x = nn.Conv2d(4, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16), torch.randn(1, 4, 16, 16)
    assert_agrees(tcc.compile(model, x), model, (x,))


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_winograd_shares_its_work_among_any_number_of_threads(threads):
    model, inputs = case(winograd_convolutions)
    module = tcc.compile(model, inputs, threads=threads)
    assert sum("winograd" in kernel.name for kernel in module.kernels) >= 4
    assert_agrees(module, model, inputs, rtol=1e-4, atol=3e-5)


def test_winograd_can_be_turned_off():
    model, x = nn.Conv2d(32, 32, 3, padding=1).eval(), torch.randn(1, 32, 32, 32)
    x[0, 3, 10, 10] = torch.nan
    module = tcc.compile(model, x, winograd=False)
    assert not any("winograd" in kernel.name for kernel in module.kernels)
    assert_agrees(module, model, (x,))


def test_convolutions_take_any_batch_and_size(small_caches):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, 2, 1),
        nn.Conv2d(32, 40, 3, padding=1),
        nn.Conv2d(40, 40, 3, padding=1, groups=40),
        nn.Conv2d(40, 40, 7, padding=3, groups=40),
        nn.Conv2d(40, 256, 1),
        nn.Conv2d(256, 256, 3, 2, 1, groups=256),
        nn.Conv2d(256, 900, 1),
    ).eval()
    sizes = {0: Dim("batch"), 2: Dim("height"), 3: Dim("width")}
    module = tcc.compile(model, torch.randn(2, 3, 48, 40), dynamic_shapes=(sizes,))
    for shape in [(1, 3, 1, 1), (3, 3, 7, 19), (1, 3, 70, 33), (0, 3, 8, 8)]:
        assert_agrees(module, model, (torch.randn(shape),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int8])
def test_both_operands_may_be_inputs_of_any_layout(dtype):
    def products(a, b, c):
        return a @ b, b.mT @ a.mT, a[0] @ b, c.t() @ c[:, ::2], c[:1].expand(9, -1) @ c.t(), a.flip(-1) @ b[1]

    torch.manual_seed(0)
    inputs = tuple(torch.randint(-9, 9, shape).to(dtype) for shape in [(3, 13, 21), (3, 21, 35), (19, 26)])
    assert_agrees(tcc.compile(products, inputs), products, inputs)


def attend(q, k, v, bias, keep):
    few = q[:, :, :3]
    return (
        F.scaled_dot_product_attention(q, k, v),
        F.scaled_dot_product_attention(q, k, v, is_causal=True),
        F.scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2).flatten(2).tanh(),
        F.scaled_dot_product_attention(q, k, v, attn_mask=keep, scale=3.0),
        F.scaled_dot_product_attention(few * 2, k[:, :2].cos(), v[:, :2], enable_gqa=True),
    )


def attention_inputs(queries, keys):
    shapes = [(2, 4, queries, 20), (2, 4, keys, 20), (2, 4, keys, 13), (4, queries, keys)]
    return (*map(torch.randn, shapes), torch.rand(2, 1, 1, keys) < 0.7)


@pytest.mark.parametrize("cpu", WIDTHS)
def test_attention_matches_eager(cpu):
    torch.manual_seed(0)
    inputs = attention_inputs(37, 50)
    assert_agrees(compiler(cpu, "c")(attend, inputs), attend, inputs)


def test_attention_takes_any_lengths():
    torch.manual_seed(0)
    queries, keys = Dim("queries", min=3), Dim("keys")
    sizes = ({2: queries}, {2: keys}, {2: keys}, {1: queries, 2: keys}, {3: keys})
    module = tcc.compile(attend, attention_inputs(10, 12), dynamic_shapes=sizes)
    for lengths in [(3, 1), (16, 32), (41, 7)]:
        assert_agrees(module, attend, attention_inputs(*lengths))


@x86
@pytest.mark.skipif(not shutil.which("gcc"), reason="reads GCC's assembly")
@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v4"])
def test_register_tiles_keep_their_sums_in_registers(cpu, tmp_path):
    model, inputs = case(lambda: [*linear_layers(), *winograd_convolutions()])
    for name, text in {**runtime_files(), "model.c": tcc.compile(model, inputs, cpu=cpu).source.encode()}.items():
        (tmp_path / name).write_bytes(text)
    command = ["gcc", "-O2", *CPUS[cpu].flags, "-S", "-o", "-", "model.c"]
    assembly = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    tiles = re.findall(r"^tile_.*?\.cfi_endproc", assembly, re.MULTILINE | re.DOTALL)
    assert len(tiles) > 3
    assert not [
        line for tile in tiles for line in tile.splitlines() if re.search(r"%[yz]mm.*\(%rsp|\(%rsp.*%[yz]mm", line)
    ]
