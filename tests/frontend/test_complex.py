"""Complex numbers, Fourier transforms and factorisations, compiled and held to eager."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import fft, linalg
from torch.export import Dim
from torch.testing import assert_close

import tcc
from tests.frontend.agreement import Interpreted, assert_agrees, check

TARGETS = ["c", "cuda-sim"]
WINDOW = torch.hann_window(400)


def spectra(*signals):
    return [(fft.rfft(x), fft.ifft(x * (1 + 2j), norm="ortho")) for x in signals]


@pytest.mark.parametrize("target", TARGETS)
def test_each_kind_of_length(target):
    """Tiny, odd, mixed, a prime that is a butterfly, one that is a convolution, and one too long for one kernel."""
    lengths = (1, 2, 45, 400, 34, 257, 8200) if target == "c" else (2, 400, 257)
    signals = tuple(torch.randn(11, length) / math.sqrt(length) for length in lengths)
    assert_agrees(tcc.compile(spectra, signals, target=target), spectra, signals)


@pytest.mark.parametrize("target", TARGETS)
def test_dynamic_length(target):
    def smooth(x):
        return fft.irfft(fft.rfft(x)[:, :3].conj(), x.shape[1]), fft.fft(x, norm="forward")

    module = tcc.compile(smooth, torch.randn(2, 12), dynamic_shapes=[{1: Dim("length", min=6)}], target=target)
    for length in (6, 12, 17, 100):
        assert_agrees(module, smooth, (torch.randn(2, length),))


def test_a_long_transform_takes_few_steps():
    x = torch.randn(300_000, dtype=torch.float64)
    module = tcc.compile(fft.rfft, x)
    assert_close(module(x), fft.rfft(x))
    assert sum(kernel.flops for kernel in module.kernels) < 20 * len(x) * math.log2(len(x))


@pytest.mark.parametrize("target", TARGETS)
def test_a_spectrogram_and_back_at_any_length(target):
    mel = torch.rand(8, 201)

    def front_end(x):
        z = torch.stft(x, 400, 160, window=WINDOW, return_complex=True)
        turned = torch.polar(z.abs(), z.angle() + 0.5)
        return (mel @ z.abs().square()).clamp(min=1e-10).log10(), torch.istft(turned, 400, 160, window=WINDOW)

    module = tcc.compile(front_end, torch.randn(2, 1600), dynamic_shapes=[{1: Dim.DYNAMIC}], target=target)
    for length in (1600, 2001):
        assert_agrees(module, front_end, (torch.randn(2, length),))


def test_a_nan_stays_in_its_row():
    x = torch.randn(9, 16)
    x[3, 5] = math.nan
    assert tcc.compile(fft.rfft, x)(x).isnan().any(1).tolist() == [row == 3 for row in range(9)]


def test_windows_that_do_not_overlap_raise():
    def invert(z, window):
        return torch.istft(z, 16, 16, window=window)

    z, window = torch.randn(9, 5, dtype=torch.complex64), torch.hann_window(16)
    module = tcc.compile(invert, (z, window + 1))
    assert_close(module(z, window + 1), invert(z, window + 1))
    with pytest.raises(RuntimeError, match="overlap"):
        module(z, window)


def test_complex_inputs_and_results_survive_saving(tmp_path):
    turns = torch.polar(torch.ones(5, 4), torch.arange(20.0).view(5, 4) / 7)

    def rotate(x, z):
        z *= 2j
        return torch.view_as_real(torch.view_as_complex(x.reshape(2, 5, 4, 2)) * turns).flatten(2), z.T / (z.T + 1)

    inputs = torch.randn(2, 5, 8), torch.randn(3, 4, dtype=torch.complex64)
    tcc.compile(rotate, inputs).save(tmp_path)
    module = tcc.load(tmp_path)
    assert_agrees(module, rotate, inputs)
    arrays = [x.numpy().copy() for x in inputs]
    np.testing.assert_allclose(module(*arrays)[1], rotate(*inputs)[1], rtol=1e-5)
    np.testing.assert_allclose(arrays[1], inputs[1])
    with pytest.raises(tcc.TccError, match="resolve_conj"):
        module(inputs[0], inputs[1].conj())
    with pytest.raises(tcc.TccError, match="a complex tensor"):
        module(inputs[0], torch.randn(3, 4, 2))


def test_verification_and_torch_compile_take_complex_numbers():
    def spectrum(z):
        return fft.fft(z) * z.conj()

    z = torch.randn(3, 8, dtype=torch.complex64)
    tcc.verify_model(spectrum, z, targets=["c"])
    assert_close(torch.compile(spectrum, backend="tcc")(z), spectrum(z))


def writes_to_parts(z):
    z = z * 1
    z.real.mul_(2)
    z[1].imag = z[0].real
    z[2, 1:] = 3j
    return z, z[0]


def test_writes_go_through_views():
    check(writes_to_parts, torch.randn(3, 4, dtype=torch.complex64))


def test_a_write_that_a_conjugate_would_show_is_refused():
    def shown(z):
        view = z.conj()
        z += 1j
        return view * 1

    with pytest.raises(tcc.TccError, match="conj"):
        check(shown, torch.randn(3, dtype=torch.complex64))


def solutions(a, b):
    positive = a @ a.mT + torch.eye(a.shape[-1])
    lower = linalg.cholesky(positive)
    solved = linalg.solve(positive, b), linalg.solve_triangular(lower, b, upper=False), linalg.inv(positive)
    return lower, solved, linalg.lu(a), linalg.qr(b), linalg.slogdet(a), linalg.svdvals(b), linalg.eigvalsh(positive)


@pytest.mark.parametrize("target", ["interpreter", *(pytest.param(each, marks=pytest.mark.slow) for each in TARGETS)])
def test_factorisations_at_any_size(target):
    rows, make = Dim("rows", min=3), Interpreted if target == "interpreter" else partial(tcc.compile, target=target)
    inputs = {size: (torch.randn(2, size, size), torch.randn(2, size, 3)) for size in (4, 7)}
    module = make(solutions, inputs[4], dynamic_shapes=[{1: rows, 2: rows}, {1: rows}])
    for each in inputs.values():
        assert_agrees(module, solutions, each, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky])
def test_a_singular_matrix_raises(function):
    with pytest.raises(RuntimeError, match="singular"):
        tcc.compile(function, torch.eye(2))(torch.tensor([[1.0, 2], [2, 4]]))


def test_eigenvalues_are_in_order_however_small_beside_the_largest():
    values = Interpreted(linalg.eigvalsh, torch.eye(3))(torch.tensor([1e-20, 1, 1e20]).diag())
    assert values.tolist() == sorted(values.tolist())


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z.new_full((2,), 2**40 + 1, dtype=torch.int64),
        lambda z: torch.full_like(z, 0.1, dtype=torch.float64) * 1e6 - 1e5,
        lambda z: z[z.real.argmax() % 3],
        lambda z: z[z.real.argmax() % 3].mul_(2j) + 0,
        lambda z: z.resolve_conj().mul_(2),
        lambda z: z.unsafe_split(2),
        lambda z: z.pow(2 + 0j),
    ],
)
def test_what_is_made_or_picked_from_a_complex_tensor(function):
    check(function, torch.randn(3, 3, dtype=torch.complex64))


@pytest.mark.parametrize("function", [lambda z: z.real.add_(z), torch.abs_])
def test_a_write_that_eager_refuses_for_its_type_is_refused(function):
    with pytest.raises(tcc.TccError, match="in PyTorch too"):
        Interpreted(function, torch.ones(3, dtype=torch.complex64))
