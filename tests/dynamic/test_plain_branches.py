"""Plain Python that branches or loops on a size that depends on data."""

import pytest
import torch
from torch import nn

import tcc
from tests.frontend.agreement import Interpreted, assert_agrees


def returns_early(x):
    chosen = x[x > 0]
    if chosen.numel() == 0:
        return torch.empty(0), 0
    return chosen / chosen.max(), 1


def uses_builtins(x):
    chosen = x[x[:, 0] > 0]
    return chosen[:, 1].topk(min(3, len(chosen))).values, x.new_ones(max(len(chosen), 2))


def asks_in_an_expression(x):
    return x * 2 if len(x[x > 0]) > 2 and len(x[x < 0]) else -x


def writes_in_place(x):
    y = x.clone()
    if (y[0].add_(1) > 1).nonzero().size(0) > 1:
        y[1] *= 3
        x.add_(1)
    return y


def merges_later(x):
    chosen = x[x[:, 0] > 0]
    if len(chosen) > 0:
        chosen = chosen.reshape(len(chosen), -1, 2)
    return (chosen * 2).reshape(-1, 2)


def skips_empty_classes(x):
    found, total = [], x.new_zeros(())
    for label in range(0, 12, 2):
        scores = x[x > label / 4]
        if scores.size(0) == 0:
            continue
        found.append(scores - scores.min())
        total = total + scores.max()
    return torch.cat(found) if found else x.new_zeros(0), total


def loops_over_a_selection(x):
    out, best = torch.zeros(4), x.new_zeros(())
    for n, (row, first) in enumerate(zip(x[x[:, 0] > 0], x[:, 0], strict=False)):
        out += row * n
        best = torch.maximum(best, row.sum() * first)
        if n == 3:
            break
    return out, best + 0


def comprehends(x):
    rows = [row[row > 0].sum() for row in x[x[:, 0] > 0]]
    return torch.stack(rows) if len(rows) > 0 else x.new_zeros(0)


def shrinks_until_empty(x):
    left, rounds = x[x > 0], 0
    while left.numel() > 0:
        left = left[left < left.mean() - 0.01]
        rounds += 1
    return rounds


def fills_a_dict(x):
    result = {"best": x.new_zeros(()), "all": x * 2}
    with torch.no_grad():
        if len(chosen := x[x > 0]):
            result["best"] = chosen.max()
    return result


def names_a_list_twice(x):
    if len(x[x > 0]):
        rows = same = [x * 2]
    else:
        rows = same = [x * 3]
    rows.append(x + 1)
    return torch.cat(same)


def catches_all(x):
    try:
        return x * 2 if len(x[x > 0]) else x + 1
    except:  # noqa: E722
        return -x


def samples():
    torch.manual_seed(0)
    return [torch.randn(6, 4), -torch.rand(6, 4), torch.rand(6, 4) * 3, torch.eye(6, 4) - 0.5]


CASES = [
    *(returns_early, uses_builtins, asks_in_an_expression, writes_in_place, merges_later, skips_empty_classes),
    *(loops_over_a_selection, comprehends, shrinks_until_empty, fills_a_dict, names_a_list_twice, catches_all),
]


@pytest.mark.parametrize("function", CASES)
def test_each_way_is_traced(function):
    code, module = function.__code__, Interpreted(function, samples()[0])
    assert function.__code__ is code
    for x in samples():
        assert_agrees(module, function, (x,))


def test_code_without_source_is_traced_whole_for_each_way():
    function = eval("lambda x: x.sum(0) if len(x[x > 0]) > 9 else x[0] * 2")
    module = Interpreted(function, samples()[0])
    for x in samples():
        assert_agrees(module, function, (x,))


def test_runs_grow_with_the_questions_and_not_with_their_combinations(capsys):
    class Layer(nn.Linear):
        def forward(self, x):
            if x[x > 0].numel() > 12:
                print("traced")
                x = super().forward(x)
            return x.flip(0) - 0.1

    model = nn.Sequential(*(Layer(4, 4) for _ in range(8))).eval()
    module = Interpreted(model, samples()[0])
    assert 8 <= capsys.readouterr().out.count("traced") <= 32
    for x in samples():
        assert_agrees(module, model, (x,))


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        if len(x[x > 0]):
            self.calls += 1
        return x * self.calls


def differs_in_rank(x):
    return x.sum() if len(x[x > 0]) else x


def returns_a_list(x):
    return [row * 2 for row in x[x[:, 0] > 0]]


def appends_under_another_name(x):
    rows = same = [x]
    if len(x[x > 0]):
        rows.append(x * 2)
    return same


@pytest.mark.parametrize("model", [Counts(), differs_in_rank, returns_a_list, appends_under_another_name])
def test_what_no_branch_can_merge_is_refused(model):
    with pytest.raises(tcc.TccError, match="the model runs"):
        Interpreted(model, samples()[0])


def test_an_iterator_is_advanced_once():
    def takes(x):
        scales = iter([2, 3, 4])
        y = x * next(scales) if len(x[x > 0]) else x - next(scales)
        return y * next(scales)

    module = Interpreted(takes, samples()[0])
    for x in samples():
        assert_agrees(module, takes, (x,))


def test_a_question_that_a_bare_except_swallows_is_refused():
    exec("def f(x):\n try: return x * 2 if len(x[x > 0]) else x\n except: return -x", scope := {})
    with pytest.raises(tcc.TccError, match="bare `except`"):
        Interpreted(scope["f"], samples()[0])
