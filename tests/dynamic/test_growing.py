"""Branches and loops of TorchScript and of PyTorch's operators whose results have sizes that depend on data."""

import pytest
import torch
from torch import Tensor
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as map_rows
from torch.export import Dim

import tcc
from tests.frontend.agreement import Interpreted, assert_agrees


def smooths(x: Tensor):
    level, rows = torch.zeros_like(x[0]), []
    for t in range(x.size(0)):
        level = torch.tanh(0.5 * level + x[t])
        rows.append(level)
    return torch.stack(rows) + x


def doubles(x: Tensor):
    while x.abs().sum() < 100 and x.size(0) < 50:
        x = torch.cat([x, x * 2])
    return x + 0


def collects_until_small(x: Tensor):
    rows = [x.sum(0)]
    while rows[-1].abs().max() > 0.01:
        rows.append(rows[-1] * 0.8)
    return torch.stack(rows, 1), len(rows)


def keeps_some(x: Tensor):
    parts = [x[0] * 1]
    for i in range(x.size(0)):
        if x[i].sum() > 0:
            parts.append(x[i][x[i] > 0])
    return torch.cat(parts)


def selects_or_not(x: Tensor):
    mask = x[:, 0] > 0
    if x.sum() > 0:
        rows, sums = x[mask], x.sum(1)[mask]
    else:
        rows, sums = torch.zeros(0, 3), torch.zeros(0)
    return rows * sums[:, None]


def takes_at_most(x: Tensor):
    chosen = x[x > 0]
    return chosen.topk(min(4, chosen.size(0))).values, x[max(int(x[0, 0] * 2), 0) :] * 2


def merges_later(x: Tensor):
    chosen = x[x[:, 0] > 0]
    if chosen.size(0) > 0:
        chosen = chosen[:, None]
    return [part.reshape(-1) for part in (chosen * 2).split(2, -1)], chosen.size(0)


def samples():
    torch.manual_seed(1)
    return [torch.randn(5, 3), torch.rand(9, 3) * 9, -torch.rand(2, 3), torch.randn(20, 3) / 9]


CASES = [smooths, doubles, collects_until_small, keeps_some, selects_or_not, takes_at_most, merges_later]


@pytest.mark.parametrize("function", CASES)
def test_scripts(function):
    module = Interpreted(torch.jit.script(function), samples()[0], [{0: Dim("rows", min=2)}])
    for x in samples():
        assert_agrees(module, function, (x,))


@pytest.mark.parametrize("function", [smooths, keeps_some])
def test_generated_code(function, target):
    module = tcc.compile(torch.jit.script(function), samples()[0], target=target, dynamic_shapes=[{0: Dim("rows")}])
    for x in samples():
        assert_agrees(module, function, (x,))


def test_greedy_decoding_grows_by_cat():
    def decode(table: Tensor, tokens: Tensor):
        while tokens.size(0) < 8 and int(tokens[-1]) != 0:
            tokens = torch.cat([tokens, table[tokens[-1]].argmax().reshape(1)])
        return tokens

    table = torch.eye(12).roll(-1, 1)
    module = tcc.compile(torch.jit.script(decode), (table, torch.tensor([3])))
    for first in (3, 11, 0):
        torch.testing.assert_close(module(table, torch.tensor([first])), decode(table, torch.tensor([first])))


def test_scan():
    def step(level, row):
        level = level * 0.5 + row
        return level, level.sin()

    def by_hand(x):
        levels = [torch.zeros(3)]
        for row in x:
            levels.append(step(levels[-1], row)[0])
        return levels[-1], torch.stack(levels[1:]).sin()

    module = Interpreted(lambda x: scan(step, torch.zeros(3), x), samples()[0], [{0: Dim("rows", min=2)}])
    for x in samples():
        assert_agrees(module, by_hand, (x,))


def test_map():
    module = Interpreted(lambda x: map_rows(lambda row: row.cumsum(0), x), samples()[0], [{0: Dim("rows", min=2)}])
    assert_agrees(module, lambda x: x.cumsum(1), (samples()[1],))


def test_a_branch_that_does_not_fit_is_an_error_only_if_it_is_taken():
    def folds(x: Tensor):
        return x.view(3, 5).sum(0) if x.sum() > 0 else x.view(2, 5).sum(0)

    module, x = Interpreted(torch.jit.script(folds), torch.rand(15)), torch.rand(15)
    assert_agrees(module, folds, (x,))
    with pytest.raises(RuntimeError, match="invalid for input of size 15"):
        module(-x)


def test_tensors_of_different_sizes_are_not_stacked():
    def stacks(x: Tensor):
        return torch.stack([x[i][x[i] > 0] for i in range(x.size(0))])

    module = Interpreted(torch.jit.script(stacks), samples()[0], [{0: Dim("rows")}])
    assert_agrees(module, stacks, (samples()[1],))
    with pytest.raises(RuntimeError, match="differ in their size"):
        module(samples()[0])


def writes_to_what_it_appended(x: Tensor):
    level, rows = x[0] * 1, []
    for t in range(x.size(0)):
        level += x[t]
        rows.append(level)
    return torch.stack(rows)


def returns_the_list(x: Tensor):
    return [x[t] * 2 for t in range(int(x.sum()))]


@pytest.mark.parametrize("function", [writes_to_what_it_appended, returns_the_list])
def test_what_a_list_cannot_hold_is_refused(function):
    with pytest.raises(tcc.TccError):
        Interpreted(torch.jit.script(function), samples()[0], [{0: Dim("rows")}])
