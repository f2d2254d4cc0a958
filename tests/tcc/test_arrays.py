"""Any array that numpy can make is a fair input: its bools may be any byte, and its memory may be laid out anyhow."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx import parser
from torch.testing import assert_close

import tcc
from tcc.calls.old_bools import _tidy
from tcc.module import Module
from tcc.store import from_version_1

CODES = np.random.default_rng(0).choice(np.array([0, 0, 1, 2, 128, 255], np.uint8), (2, 9, 64))


def uses_of_bools(a, b):
    picked = a[:, torch.tensor([3, 1])]
    whole = a.cumsum(1), a.sum(), a[0, :5].sum(), a.t().float(), a.sort(1).values, a.amax(0), picked.int()
    return *whole, a & b, a ^ b, a == b, a < b, ~a, a[0, 0] & b[0, 1], torch.where(a, 2.0, 3.0), (a[:, ::3] & b[:, ::3])


@pytest.mark.parametrize("target", ["c", "cuda-sim"])
def test_any_byte_but_zero_is_true_in_an_input(target):
    plain = tuple(torch.from_numpy(CODES != 0))
    module, expected = tcc.compile(uses_of_bools, plain, target=target), uses_of_bools(*plain)
    assert_close(module(*torch.from_numpy(CODES.view(bool))), expected)
    assert_close(tuple(map(torch.from_numpy, module(*CODES.view(bool)))), expected)


@pytest.mark.parametrize("target", ["c", "cuda-sim"])
def test_a_view_of_bools_as_numbers_shows_their_bytes(target):
    def numbers(a):
        return a.view(torch.uint8) + 0, a.t().view(torch.int8).sum(0), a.view(torch.int32) + 1, (~a).view(torch.uint8)

    odd = torch.from_numpy(CODES[0].view(bool))
    expected = *numbers(odd)[:3], torch.from_numpy(CODES[0] == 0).byte()
    assert_close(tcc.compile(numbers, odd, target=target)(odd), expected)


def test_either_of_numpys_types_for_uint64_is_an_input():
    x = np.arange(3, dtype=np.ulonglong)
    assert tcc.compile(lambda x, y: x.float() + y, (x, STEP[0, :3]))(x, STEP[0, :3]).tolist() == [0, 2, 4]


def test_results_are_not_written_into_a_mixture_of_kinds(bumper):
    with pytest.raises(tcc.TccError, match="inputs' kind"):
        bumper.run(STEP.clone(), STEP.clone(), out=[np.zeros(4, "f4"), torch.zeros(3, 4)])


def test_any_byte_but_zero_is_true_in_a_weight():
    odd, plain = torch.from_numpy(CODES.view(bool)), torch.from_numpy(CODES != 0)
    assert_close(tcc.compile(lambda b: uses_of_bools(odd[0], b), plain[1])(plain[1]), uses_of_bools(*plain))


def test_code_from_version_1_is_given_only_zeros_and_ones():
    module = tcc.compile(lambda a: a, torch.ones(9, 64, dtype=torch.bool))
    manifest = {key: value for key, value in module.bundle.manifest.items() if key != "any_byte_is_true"}
    old = Module(replace(module.bundle, manifest=from_version_1(manifest)), module._library, 1)
    for given in (CODES[0].view(bool), torch.from_numpy(CODES[0].view(bool))):
        assert np.array_equal(np.asarray(old(given)).view(np.uint8), CODES[0] != 0)
    assert _tidy(np.broadcast_to(CODES[0, 0].view(bool), (9, 64)), manifest["inputs"][0]).strides == (0, 1)


LAYOUTS = {
    "plain": lambda: np.zeros((3, 4), "f4"),
    "strided": lambda: np.zeros((8, 3), "f4")[::2].T,
    "reversed": lambda: np.zeros((3, 4), "f4")[::-1, ::-1],
    "swapped": lambda: np.zeros((3, 4), ">f4"),
    "unaligned": lambda: np.zeros(49, "u1")[1:].view("f4").reshape(3, 4),
    "field": lambda: np.zeros((3, 4), "u1,f4")["f1"],
}
STEP = torch.arange(12.0).view(3, 4)


def bump(x, y):
    return x.add_(y).sum(0), y.mul_(2)


@pytest.fixture(scope="module")
def bumper():
    return tcc.compile(bump, (torch.ones(3, 4), torch.ones(3, 4)))


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_reaches_any_array(layout, kind, bumper):
    x, y, eager = LAYOUTS[layout](), kind(STEP.clone()), (torch.zeros(3, 4), STEP.clone())
    for _ in range(2):
        assert_close(bumper(x, y), tuple(map(kind, bump(*eager))))
    assert (x.tolist(), y.tolist()) == (eager[0].tolist(), eager[1].tolist())


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_a_write_that_cannot_reach_its_array_is_refused(kind, bumper):
    (locked := np.zeros((3, 4), "f4")).flags.writeable = False
    with pytest.raises(tcc.TccError, match="read-only"):
        bumper(locked, kind(STEP.clone()))
    shared = np.zeros((3, 4), "f4")
    with pytest.raises(tcc.TccError, match="shares memory"):
        bumper(shared[::-1], kind(shared))
    with pytest.raises(tcc.TccError, match="numpy scalar"):
        tcc.compile(bump, (torch.ones(()), torch.ones(())))(np.float32(1), kind(torch.ones(())))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_array_can_be_the_example(layout):
    (x := LAYOUTS[layout]())[...] = STEP.numpy()
    assert tcc.compile(lambda x, y: x * y, (x, STEP))(x, STEP).tolist() == (STEP * STEP).tolist()


@pytest.mark.parametrize("dtype", ["O", "U2", "M8[s]", "g", "f4,f4"])
def test_an_array_of_no_tensors_dtype_is_refused(dtype, bumper):
    with pytest.raises(tcc.TccError, match="astype"):
        tcc.compile(lambda x: x, np.zeros(3, dtype))
    with pytest.raises(tcc.TccError, match="astype"):
        bumper(np.zeros((3, 4), dtype), STEP)


def test_an_onnx_model_with_no_inputs_gives_arrays_beside_torch(tmp_path):
    text = '<ir_version: 9, opset_import: ["": 17]> g () => (int64[2] y) { y = Constant<value_ints = [3, 4]>() }'
    tcc.compile(parser.parse_model(text)).save(tmp_path)
    assert_close(tcc.load(tmp_path)(), np.array([3, 4]))
