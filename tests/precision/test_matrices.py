"""Products on the matrix instructions match eager: on AMX or its portable statement, and on Arm's under QEMU."""

import ctypes
import math
import mmap
import os
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import tcc
from benchmarks import arm_loops
from tcc.codegen.c.machine import CPUS, find_cpu, missing_features
from tcc.codegen.c.toolchain import RUNTIME
from tcc.codegen.options import Options
from tcc.codegen.tools import INTERFACE
from tcc.saved.standalone import save_standalone
from tests.codegen.cuda.harness import integers, randn, together

AMX, ARM = "x86-64-v4-amx", "aarch64-i8mm"
HAS_AMX = find_cpu().name == AMX
pytestmark = pytest.mark.skipif(bool(missing_features(CPUS["x86-64-v3"].features)), reason="needs AVX2")


def stand_in(name, *flags):
    """A CPU's schedules, with vectors that this one has. Portable statements replace what the flags lack."""
    host = CPUS["x86-64-v3" if missing_features(CPUS["x86-64-v4"].features) else "x86-64-v4"]
    return replace(
        CPUS[name], flags=(*host.flags, *flags), vector_bytes=min(host.vector_bytes, CPUS[name].vector_bytes)
    )


def build(monkeypatch, name, function, inputs, **options):
    if not (name == AMX and HAS_AMX):
        monkeypatch.setitem(CPUS, name, stand_in(name))
        monkeypatch.setattr("tcc.module.missing_features", lambda features: [])
    return tcc.compile(function, inputs, cpu=name, **options)


def prefer_matrices(monkeypatch, rank=0):
    """Whatever the cost. Of the blockings, it takes that of some rank."""

    def pick(choices):
        offers = [x for x in choices if type(x).__name__.startswith(("Matrix", "Split"))]
        offers += [x for x in choices if hasattr(getattr(x, "panels", None), "matrix")][:1]
        return offers[rank % len(offers)] if offers else choices[0]

    monkeypatch.setattr("tcc.targets.Options", partial(Options, pick=pick))


def codes(*shape, dtype=torch.uint8):
    return (integers(256, *shape) + torch.iinfo(dtype).min).to(dtype)


def product(rows, depth, columns, dtype=torch.uint8):
    w = codes(depth, columns, dtype=torch.int8)
    return lambda x: x.int() @ w.int(), codes(rows, depth, dtype=dtype)


def convolution(shape, outputs, kernel, **options):
    w = codes(outputs, shape[1] // options.get("groups", 1), kernel, kernel, dtype=torch.int8)
    return lambda x: F.conv2d(x.int() - 7, w.int(), **options), codes(*shape)


def bytes_cases():
    return [
        product(45, 128, 300),
        product(9, 70, 33, torch.int8),
        convolution((2, 64, 7, 9), 40, 3, padding=1),
        convolution((1, 3, 13, 12), 20, 5, stride=2, padding=2),
    ]


def bfloat_cases():
    """Small integers, whose products every order of summing gets exactly."""
    w, kernel = (randn(*shape, dtype=torch.int8).bfloat16() for shape in [(75, 40), (20, 32, 3, 3)])
    return [
        (lambda x: x @ w, randn(39, 75, dtype=torch.int8).bfloat16()),
        (lambda x: F.conv2d(x, kernel, padding=1), randn(1, 32, 6, 7, dtype=torch.int8).bfloat16()),
    ]


def kernels_by(module, instruction):
    return sum(f"by {instruction}" in kernel.configuration for kernel in module.kernels)


def assert_exact(module, function, inputs):
    torch.testing.assert_close(module(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("rank", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))])
@pytest.mark.parametrize("machine", [AMX, pytest.param(ARM, marks=pytest.mark.slow)])
def test_products_with_tails_are_exact(machine, rank, monkeypatch):
    prefer_matrices(monkeypatch, rank)
    rarer = [convolution((1, 128, 6, 6), 34, 3, groups=2, padding=(2, 0)), product(1, 64, 5)]
    function, inputs = together([*bytes_cases(), *bfloat_cases(), *rarer])
    module = build(monkeypatch, machine, function, inputs)
    assert kernels_by(module, "tdp" if machine == AMX else "smmla") + kernels_by(module, "bfmmla") >= len(inputs)
    assert_exact(module, function, inputs)
    assert_exact(module.context(threads=16), function, inputs)


def against_closed_pages(x, at_end):
    """A copy that touches memory which may not be read."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for page in (0, mmap.PAGESIZE + size):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + page), mmap.PAGESIZE, 0)
    start = mmap.PAGESIZE + (size - x.nbytes) * at_end
    return memory[start : start + x.nbytes].view(x.shape).copy_(x)


def test_any_number_of_rows_is_read_in_place_and_within_bounds(monkeypatch):
    function, x = product(40, 256, 290)
    module = build(monkeypatch, AMX, function, (x,), dynamic_shapes=[{0: Dim("rows")}])
    assert "by tdpbusd, in place" in module.kernels[0].configuration
    for rows in (1, 4, 5, 16, 17, 31, 32, 33, 49, 200):
        for at_end in (False, True):
            assert_exact(module, function, (against_closed_pages(codes(rows, 256), at_end),))


@pytest.mark.slow
@pytest.mark.parametrize("machine", [AMX, ARM])
def test_every_size_may_come_at_run_time(machine, monkeypatch):
    prefer_matrices(monkeypatch)
    layer, _ = convolution((1, 64, 5, 5), 20, 3, padding=1)

    def function(a, b, images, image):
        return a.int() @ b.int(), layer(images), layer(image)

    def inputs(m, k, n):
        return codes(m, k), codes(k, n, dtype=torch.int8), codes(m, 64, 3, 12), codes(1, 64, m, n)

    m, k, n = Dim("m"), Dim("k"), Dim("n")
    sizes = [{0: m, 1: k}, {0: k, 1: n}, {0: m}, {2: m, 3: n}]
    module = build(monkeypatch, machine, function, inputs(3, 70, 9), dynamic_shapes=sizes)
    for size in [(1, 1, 1), (35, 130, 47), (2, 64, 32)]:
        assert_exact(module, function, inputs(*size))


def test_float32_in_three_parts_is_as_exact_as_eager_and_keeps_its_extremes(monkeypatch):
    prefer_matrices(monkeypatch)
    w = randn(256, 300)
    w[:, 290], w[:, 291], w[5, 292], w[6, 293] = w[:, 290] * 1e-39, w[:, 291] * 1e30, math.inf, math.nan
    w[:, 7] = torch.arange(256) == 3
    module = build(monkeypatch, AMX, lambda x: x @ w, (randn(140, 256),))
    assert kernels_by(module, "tdpbf16ps") == 1

    def assert_as_eager(x):
        actual, eager, exact = module(x), x @ w, x.double() @ w.double()
        is_finite = eager.isfinite()
        assert torch.equal(actual.isfinite(), is_finite)
        torch.testing.assert_close(actual[~is_finite], eager[~is_finite], equal_nan=True)
        bound = 3e-7 * (x.double().abs() @ w.double().abs()) + 256 * 2.0**-149
        assert ((actual - exact).abs() <= bound)[is_finite].all()
        return actual

    x = randn(140, 256)
    assert torch.equal(assert_as_eager(x)[:, 7], x[:, 3])
    torch.testing.assert_close(module.context(threads=16)(x), module(x), rtol=0, atol=0, equal_nan=True)
    for scale in (2.0**-45, 1e-25, 1e-33, 1e-37, 1e-42, 1e6):
        assert_as_eager(x * scale)
    x[1, 9], x[40, 0], x[70, 255], x[139, 20] = math.inf, -math.inf, math.nan, 1e-40
    x[100] = (torch.arange(256) == 3) * torch.finfo().max
    assert_as_eager(x)


@pytest.mark.slow
def test_float32_is_split_only_where_rows_and_columns_are_many(monkeypatch):
    cases = [(torch.matmul, randn(rows, 256), randn(256, n)) for rows, n in [(128, 768), (40, 768), (128, 64)]]
    function, inputs = together(cases)
    module = build(monkeypatch, AMX, function, inputs)
    assert kernels_by(module, "tdpbf16ps") == 1
    torch.testing.assert_close(module(*inputs), function(*inputs), rtol=1e-5, atol=1e-4)


def attend(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def heads(queries, keys, depth=24, outputs=48):
    shapes = (1, 4, queries, depth), (1, 2, keys, depth), (1, 2, keys, outputs)
    return [randn(*shape, dtype=torch.bfloat16) for shape in shapes]


def assert_attends(module, *inputs):
    exact = attend(*(x.double() if x.is_floating_point() else x for x in inputs))
    torch.testing.assert_close(module(*inputs).double(), exact, rtol=2**-8, atol=2**-7, equal_nan=True)


def test_attention_takes_any_number_of_queries_and_keys(monkeypatch):
    prefer_matrices(monkeypatch)
    queries, keys = {2: Dim("queries")}, {2: Dim("keys")}
    module = build(monkeypatch, AMX, attend, tuple(heads(40, 50)), dynamic_shapes=[queries, keys, keys])
    assert kernels_by(module, "tdpbf16ps") == 1
    for size in [(1, 1), (20, 17), (64, 64), (41, 33), (150, 300)]:
        assert_attends(module, *heads(*size))
    q, k, v = heads(41, 33)
    q[0, 1, 7, 3] = k[0, 1, 0, 5] = v[0, 0, 0, 2] = math.nan
    assert_attends(module, q, k, v)
    assert_attends(module, *heads(20, 17))


@pytest.mark.slow
@pytest.mark.parametrize("size", [(64, 128, 64, 64), (45, 77, 80, 16), (33, 290, 32, 32)])
def test_attention_takes_a_mask(size, monkeypatch):
    prefer_matrices(monkeypatch)
    inputs = *heads(*size), (torch.arange(size[0])[:, None] - torch.arange(size[1])).abs() < 9
    module = build(monkeypatch, AMX, attend, inputs)
    assert kernels_by(module, "tdpbf16ps") == 1
    assert_attends(module, *inputs)


def test_a_child_of_fork_and_the_other_users_of_amx_do_no_harm(monkeypatch):
    function, x = product(64, 128, 256)
    module, other = build(monkeypatch, AMX, function, (x,), threads=2), randn(50, 100).bfloat16()
    expected, theirs = function(x).numpy(), other @ other.T
    for _ in range(2):
        assert (module(x.numpy()) == expected).all()
        assert torch.equal(other @ other.T, theirs)
    if not (child := os.fork()):
        os._exit(int((module(x.numpy()) != expected).any()))
    assert os.waitpid(child, 0)[1] == 0


def standalone(folder, cases, cpu):
    function, inputs = together(cases)
    module = tcc.compile(function, inputs, cpu=cpu)
    save_standalone(module.bundle, folder, inputs, {}, function(*inputs))
    return module


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.slow)])
def test_the_real_instructions_are_right_and_a_refusal_is_explained(compiler, tmp_path, monkeypatch):
    if not shutil.which(compiler) or not (HAS_AMX or missing_features(["amx_tile"])):
        pytest.skip(f"needs {compiler}, and AMX that is either granted or absent")
    prefer_matrices(monkeypatch)
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setitem(CPUS, AMX, stand_in(AMX, *(flag for flag in CPUS[AMX].flags if "amx" in flag)))
    w, folder, traps = randn(224, 40), tmp_path / "model", tmp_path / "traps.so"
    standalone(folder, [product(45, 128, 150), bfloat_cases()[0], (lambda x: x @ w, randn(40, 224))], AMX)
    options = ["-O1", "-w", "-shared", "-fPIC", "-DTCC_VECTOR_BYTES=16", "-I", RUNTIME, "-I", INTERFACE]
    subprocess.run(["gcc", *options, Path(__file__).with_name("amx_traps.c"), "-o", traps], check=True)

    def check(settings=""):
        command = ["make", "-s", "check", f"CC={compiler}", f"RUN=env LD_PRELOAD={traps} {settings}"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    run, refused = check(), check("REFUSE_AMX=1")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "emulated products" in run.stdout or HAS_AMX
    assert refused.returncode
    assert "--cpu x86-64-v4-bf16" in refused.stderr


@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-gcc", pytest.param("clang", marks=pytest.mark.slow)])
def test_arm_multiplies_squares_exactly(compiler, tmp_path, monkeypatch):
    if not all(map(shutil.which, [compiler, "aarch64-linux-gnu-gcc", "qemu-aarch64"])):
        pytest.skip(f"needs {compiler} and QEMU")
    monkeypatch.setenv("CC", command := compiler + " --target=aarch64-linux-gnu" * (compiler == "clang"))
    module = standalone(tmp_path, [*bytes_cases()[1:3], bfloat_cases()[0]], ARM)
    assert (kernels_by(module, "smmla"), kernels_by(module, "bfmmla")) == (2, 1)
    run = "RUN=qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu"
    subprocess.run(["make", "-s", "check", f"CC={command}", run], cwd=tmp_path, check=True)
    code = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", *tmp_path.glob("*.o")], text=True)
    assert "smmla" in code
    assert "bfmmla" in code


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="needs GCC for Arm")
@pytest.mark.parametrize("cpu", arm_loops.CORES)
def test_arm_keeps_its_sums_in_registers(cpu, monkeypatch):
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
    loops = dict(arm_loops.inner_loops(arm_loops.assembly(cpu)))
    assert len(loops) >= 3
    assert not [name for name, loop in loops.items() if "[sp" in loop or "dup" in loop]
