"""Sizes and positions that depend on data, through generated code."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torchvision.ops import nms

import tcc
from tests.frontend.agreement import Interpreted, assert_agrees


def masks(x):
    chosen = x[x[:, 0] > 0]
    return x.nonzero(), x[x > 0], chosen.softmax(1) @ x.T, x.masked_select(x[0] > 0), chosen[chosen[:, 1] > 0][:2]


def joined(x):
    before = x.exp().flatten()
    return (
        torch.cat([before, x[x > 0] * x.tanh()[x > 0]]),
        torch.where(x < 0),
        F.pad(x[x > 0], (1, 2)),
        x[x > 0].sum(),
        x[x > 0].numel(),
    )


def joins_many(x):
    masks = [x > n / 4 for n in range(10)]
    return torch.cat([x[mask][:3] for mask in masks]) * torch.cat([x.cos()[mask][:3] for mask in masks])


def distinct(x):
    x = x.round()
    rows = torch.unique(x[:, :2], dim=0, return_inverse=True, return_counts=True)
    return torch.unique(x, return_inverse=True, return_counts=True), rows, x.unique_consecutive(return_counts=True)


def sorted_and_repeated(x):
    return x[x > 0].sort(stable=True).values, x[0].repeat_interleave((x[1] > 0) * 2)


def counted(x):
    n = (x[:, 0] > 0).sum()
    return x[:n].sum(0), x[1 : n + 1] * 2, torch.arange(n.item()), x[n - 1] * 2, x.new_ones(n.item(), 2)


def samples(rows):
    torch.manual_seed(0)
    return [torch.randn(rows, 4), -torch.rand(rows, 4), torch.rand(rows, 4) + 1, torch.zeros(rows, 4)]


CASES = [masks, joined, joins_many, distinct, sorted_and_repeated, counted]


@pytest.mark.parametrize("function", CASES)
def test_sizes_follow_the_data_and_the_input(function, target):
    module = tcc.compile(function, samples(6)[0], target=target, dynamic_shapes=[{0: Dim("rows", min=2)}])
    for x in [*samples(6), *samples(2), *samples(37)]:
        assert_agrees(module, function, (x,))


def test_non_maximum_suppression(target):
    def detect(boxes, scores):
        good = scores > 0.3
        keep = nms(boxes[good], scores[good], 0.3)[:20]
        return boxes[good][keep], keep

    def inputs(count, top=1.0):
        corners = torch.rand(count, 2) * 10
        return torch.cat([corners, corners + torch.rand(count, 2) * 5], 1), torch.rand(count) * top

    module = tcc.compile(detect, inputs(30), target=target, dynamic_shapes=[{0: Dim("boxes")}] * 2)
    for example in (inputs(30), inputs(1), inputs(150), inputs(9, top=0.2)):
        assert_agrees(module, detect, example)


def test_results_belong_to_the_caller_and_survive_saving(tmp_path):
    tcc.compile(lambda x: x[x > 0], torch.randn(9)).save(tmp_path / "m")
    module, x = tcc.load(tmp_path / "m"), torch.linspace(-1, 1, 9)
    first = module(x)
    module(-3 * x)
    torch.testing.assert_close(first, x[x > 0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0][0] * 2,
        lambda x: x[x > 0] + x[x < 0],
        lambda x: x.narrow(0, (x < 0).sum().item(), 2) * 2,
        lambda x: x[x > 0].max(),
        lambda x: x[x > 0].argmin(),
        lambda x: x[(x < 0).sum()],
    ],
)
def test_a_size_that_does_not_fit_is_an_error(function, target):
    good = torch.tensor([1.0, -2.0, 3.0, -4.0])
    module = tcc.compile(function, good, target=target)
    with pytest.raises(IndexError):
        module(-good.abs())
    assert_agrees(module, function, (good,))


NEED_AN_ELEMENT = {
    "aminmax": torch.aminmax,
    "min": lambda x: x.min(0).values,
    "median": lambda x: x.median(0),
    "nanmedian": lambda x: x.nanmedian(0),
    "mode": lambda x: x.mode(0),
    "negative norm": lambda x: torch.linalg.vector_norm(x, -1),
    "adaptive max": lambda x: F.adaptive_max_pool1d(x[None], 1),
    "adaptive average": lambda x: F.adaptive_avg_pool1d(x[None], 2),
    "nearest": lambda x: F.interpolate(x[None, None], 3),
    "linear": lambda x: F.interpolate(x[None, None], 3, mode="linear"),
}


@pytest.mark.parametrize("function", NEED_AN_ELEMENT.values(), ids=NEED_AN_ELEMENT)
def test_what_eager_refuses_for_no_elements_is_an_error(function):
    def of_selection(x):
        return function(x[x > 0])

    x = torch.tensor([1.0, -2.0, 3.0, 4.0])
    selecting, dynamic = Interpreted(of_selection, x), Interpreted(function, x, [{0: Dim("n")}])
    assert_agrees(selecting, of_selection, (x,))
    with pytest.raises((RuntimeError, IndexError)):
        function(x[:0])
    with pytest.raises(IndexError):
        selecting(-x.abs())
    with pytest.raises(tcc.TccError, match="n >= 1"):
        dynamic(x[:0])


def test_a_branch_can_guard_the_maximum_of_a_selection(target):
    def best(x):
        chosen = x[x > 0]
        if chosen.numel() > 0:
            return chosen.max() + chosen.argmin()
        return x.sum()

    module = tcc.compile(torch.jit.script(best), samples(2)[0], target=target)
    for x in samples(2):
        assert_agrees(module, best, (x,))


def test_a_0d_index_mixes_with_other_kinds():
    def picks(x, at):
        y, rows = x.clone(), torch.tensor([1, 0])
        y[..., at] = 7
        y[at, None, 1:, at - 1] = x[0, 1:, 0]
        y[at] *= 2
        y[rows, at, rows] = -1
        y[0, :, at.abs() : at.abs() + 1] = x[None, :1, :, :1]
        y[1, : at.abs()] = x[0, 0, 0]
        return y, x[rows, at, rows], x[at, :, rows], x[None, ..., at, None, 1] * 1, x[at, 0, at.int(), at] * 1

    x = torch.randn(2, 3, 4, 5)
    module = Interpreted(picks, (x, torch.tensor(1)))
    for at in (1, -2):
        assert_agrees(module, picks, (x, torch.tensor(at)))


def test_results_at_an_index_from_data_or_in_another_dtype_are_views(target):
    def views(x, at):
        y = (x * 2).t()
        return x[at], x[1:, at][::2], x[at][at], x.view(torch.int16)[at], y, y[at], y.t()[at].view(torch.uint8)

    module = tcc.compile(views, (torch.randn(5, 4), torch.tensor(0)), target=target, dynamic_shapes=[{0: Dim("n")}, {}])
    for rows, at in ((5, 2), (7, -1), (4, 3)):
        assert_agrees(module, views, (torch.randn(rows + 1, 4)[1:], torch.tensor(at)))


def test_a_short_cut_for_one_row_is_accepted_beside_a_selection():
    def model(x):
        y = x * 2 if x.shape[0] == 1 else x + x
        return y[y > 0]

    assert_agrees(Interpreted(model, torch.randn(5), [{0: Dim("n")}]), model, (torch.ones(1),))
