"""Branches and loops that generated code decides."""

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim

import tcc


def branches(x: Tensor):
    y = x.clone()
    if x.sum() > 0:
        y[0] += 1
        z, scale = x.sin(), 2
    elif x.min() < -2:
        z, scale = x * x, 3
    else:
        z, scale = -x, 4
    return y, z * scale, scale


def halves(x: Tensor):
    rounds = 0
    while x.abs().max() > 0.1:
        x = x / 2
        rounds += 1
    return x + 0, rounds


def breaks(x: Tensor):
    total = torch.zeros(3)
    for i in range(x.size(0)):
        if x[i, 0] < -1:
            break
        if x[i, 1] < 0:
            continue
        total += x[i]
    return total


def returns_early(x: Tensor):
    for i in range(100):
        x = x * 1.1
        if x.max() > 3:
            return x + i, i
    return -x, -1


def fills_rows(x: Tensor):
    out, a, b = torch.zeros_like(x), x[0] * 1, x[0] * 2
    for i in range(x.size(0)):
        a, b = b, torch.tanh(a + x[i])
        for _ in range(int(x[i, 0].abs() * 2)):
            b = b * 0.5
        out[i] = b
    return out, a + 0


def by_size(x: Tensor):
    return x.sum(0) if x.size(0) > 3 else x.mean(0) - 1


def samples():
    torch.manual_seed(1)
    return [
        torch.randn(rows, 3) * scale + shift for rows in (5, 1, 9) for scale, shift in ((1, 1), (2, -1), (0.01, -0.01))
    ]


def assert_follows(module, eager, inputs):
    for x in inputs:
        torch.testing.assert_close(module(x), eager(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("function", [branches, halves, breaks, returns_early, fills_rows, by_size])
def test_scripts(function, target):
    module = tcc.compile(torch.jit.script(function), samples()[0], target=target, dynamic_shapes=[{0: Dim("rows")}])
    assert_follows(module, function, samples())


def test_verify_script_model_tries_both_branches():
    class Differs(nn.Module):
        def forward(self, x):
            if x.max() < 0:
                return x * (2 if torch.jit.is_scripting() else 3)
            return x + 1

    tcc.verify_script_model(Counts(), [(2, 3)], "c")
    with pytest.raises(AssertionError, match="on target 'c'"):
        tcc.verify_script_model(Differs(), [(4, 5)], "c")


class Refines(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        x = torch.cond(x.sum() > 0, lambda x: self.layer(x), lambda x: x.cos(), (x,))
        return torch.while_loop(
            lambda n, y: y.abs().sum() < 50,
            lambda n, y: (n + 1, y * 2 + self.layer(y).abs()),
            (torch.tensor(0), x.abs()),
        )


@pytest.mark.parametrize("exported", [False, True])
def test_cond_and_while_loop(exported, target):
    model, x = Refines().requires_grad_(False), samples()[0]
    module = tcc.compile(torch.export.export(model, (x,)) if exported else model, x, target=target)

    def eager(x):
        n, y = torch.tensor(0), (model.layer(x) if x.sum() > 0 else x.cos()).abs()
        while y.abs().sum() < 50:
            n, y = n + 1, y * 2 + model.layer(y).abs()
        return n, y

    assert_follows(module, eager, samples()[:3])


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("best", torch.zeros(3))

    def forward(self, x):
        if x.sum() > 0:
            self.seen += 1
            self.best = torch.maximum(self.best, x[0])
        return self.best * self.seen


def test_state_changes_only_in_the_branch_taken(target):
    module = tcc.compile(torch.jit.script(Counts()), samples()[0], target=target)
    assert_follows(module, Counts(), samples()[:3] * 2)


def test_a_long_loop_is_not_unrolled():
    def iterate(x: Tensor):
        for i in range(500):
            x = torch.sin(x) + i / 500
        return x

    module = tcc.compile(torch.jit.script(iterate), samples()[0])
    assert len(module.kernels) < 10
    assert_follows(module, iterate, samples()[:1])


def test_a_long_loop_that_builds_a_list_is_unrolled():
    def collect(x: Tensor):
        parts = []
        for i in range(18):
            parts.append(x * i)
        return torch.stack(parts)

    assert_follows(tcc.compile(torch.jit.script(collect), samples()[0]), collect, samples()[:1])


def test_each_round_draws_new_random_numbers():
    def draw(x: Tensor):
        for i in range(x.size(0)):
            x[i] = torch.rand(3)
        return x

    assert tcc.compile(torch.jit.script(draw), torch.zeros(20, 3))(torch.zeros(20, 3)).unique().numel() > 55


def test_an_assertion_on_data_is_checked():
    def root(x: Tensor):
        assert x.min() >= 0
        return x.sqrt()

    module = tcc.compile(torch.jit.script(root), torch.rand(4))
    assert_follows(module, root, [torch.rand(4)])
    with pytest.raises(tcc.TccError):
        module(-torch.ones(4))


def test_an_assertion_inside_a_branch_and_a_loop_is_checked():
    def scan(x: Tensor):
        for i in range(x.size(0)):
            if x[i] > 0:
                assert x[i] < 10
        return x * 2

    module = tcc.compile(torch.jit.script(scan), torch.rand(20))
    assert_follows(module, scan, [torch.randn(20) - 20])
    with pytest.raises(IndexError):
        module(torch.arange(20.0))


def test_a_loop_over_a_dynamic_size_may_have_no_rounds():
    def count(x: Tensor):
        total = torch.zeros(())
        for i in range(x.size(0)):
            total = total + torch.tensor(i) + 1
        return total

    module = tcc.compile(torch.jit.script(count), torch.ones(3), dynamic_shapes=[{0: Dim("size")}])
    assert_follows(module, count, [torch.ones(size) for size in (0, 1, 6)])


def test_a_plain_branch_on_an_empty_input_is_not_frozen():
    module = tcc.compile(
        lambda x: x.sum() if x.shape[0] else x.new_ones(()), torch.ones(3), dynamic_shapes=[[Dim("n")]]
    )
    assert module(torch.ones(2)) == 2
    with pytest.raises(tcc.TccError, match="n is 0"):
        module(torch.ones(0))


def changes_rank(x: Tensor):
    return x.sum(0) if x.sum() > 0 else x


def pops(x: Tensor):
    parts = [x, x]
    if x.sum() > 0:
        parts.pop()
    return torch.cat(parts)


def writes_to_an_alias(x: Tensor):
    y = x * 2
    z = y if x.sum() > 0 else y + 1
    z += 1
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [(changes_rank, "float32.3. in one case"), (pops, "list"), (writes_to_an_alias, "clone")],
)
def test_what_cannot_wait_until_run_time_is_refused(function, message):
    with pytest.raises(tcc.TccError, match=message):
        tcc.compile(torch.jit.script(function), torch.ones(4, 3))


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_take_any_length(layer, target):
    model = layer(3, 8, bidirectional=layer is nn.GRU).requires_grad_(False)
    module = tcc.compile(
        model, torch.randn(5, 2, 3), target=target, dynamic_shapes=[{0: Dim("steps"), 1: Dim("batch")}]
    )
    assert_follows(module, model, [torch.randn(1, 1, 3), torch.randn(40, 3, 3)])
