"""A call that fails leaves in its state and its inputs just what eager leaves."""

import copy
import random

import pytest
import torch
from torch import nn

import tcc
from tests.dynamic.test_state import CAPACITY, STEPS, WRITES, Cache

FAILURES = [
    lambda a, b, at: torch._assert_async(at < 5),
    lambda a, b, at: a.add_(b[at[None]]),
    lambda a, b, at: a.index_copy_(0, at[None], b[:1]),
    lambda a, b, at: a[0].add_(b.narrow(0, at.item(), 1)[0]),
    lambda a, b, at: a.add_(7 // (at - 50)),
]


def random_program(seed):
    generator = random.Random(seed)
    stages = [(generator.choices(STEPS, k=2), generator.choice(FAILURES), generator.random() < 0.5) for _ in range(3)]

    def program(a, b, positions):
        kept = []
        for (steps, fallible, swapped), at in zip(stages, positions, strict=True):
            x, y = (b, a) if swapped else (a, b)
            steps[0](x, y, kept)
            fallible(x, y, at)
            steps[1](y, x, kept)
        return kept

    return program


@pytest.mark.parametrize("seed", range(3))
def test_inputs_hold_the_writes_before_the_failure(seed, target):
    program, a, b = random_program(seed), torch.randn(10, 10), torch.randn(10, 10)
    module = tcc.compile(program, (a, b, torch.zeros(3, dtype=torch.int64)), target=target)
    for positions in torch.eye(3, dtype=torch.int64) * 49 + 1:
        ours, theirs = ((a.clone(), b.T.contiguous().T) for _ in range(2))
        for run, inputs in ((module, ours), (program, theirs)):
            with pytest.raises((IndexError, RuntimeError)):
                run(*inputs, positions)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)
        self.tried, self.total, self.done = (nn.Buffer(torch.zeros(size)) for size in (1, 4, 1))

    def forward(self, ids):
        self.tried += 1
        self.total += self.table(ids).sum(0)
        self.done += 1
        return self.total / self.done, self.tried + 0


class Looping(Counted):
    def forward(self, ids):
        self.tried += 1
        for n in range(int(ids.sum())):
            self.done += 1
            if n > 1:
                self.tried += 10
                assert n < 6
            self.total += self.done
        return self.total + self.done, self.tried + 0


@pytest.mark.parametrize("make", [Counted, lambda: torch.jit.script(Looping())], ids=["plain", "loop"])
def test_state_holds_the_writes_before_the_failure(make, target):
    model, good, bad = make().requires_grad_(False) if make is Counted else make(), *torch.tensor([[3], [9]])
    module = tcc.compile(model.eval(), good, target=target)
    for run in (module, model):
        run(good)
        with pytest.raises((IndexError, torch.jit.Error)):
            run(bad)
    torch.testing.assert_close(module(good), model(good))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_cache_with_checks_is_not_copied(write):
    def checked_write(cache, at, x):
        write(cache, at, x)
        torch._assert_async(x.abs().max() < 100)

    model, x = Cache(checked_write), torch.randn(2, 1, 8)
    module = tcc.compile(copy.deepcopy(model), x)
    assert module.arena_bytes < CAPACITY * 8
    for run in (module, model):
        run(x)
        with pytest.raises(RuntimeError):
            run(x + 1000)
    torch.testing.assert_close(module(x), model(x))


class Assigning(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.values = (nn.Buffer(torch.zeros(CAPACITY, 2)) for _ in range(2))
        self.tried = self.done = 0

    def forward(self, x):
        self.tried += 1
        self.keys = self.keys.index_copy(0, x[:1].long(), x[None])
        self.values = self.values.index_copy(0, x[1:].long(), x[None])
        self.done += 1
        return self.keys.sum(0) * self.tried + self.values.sum(0) * self.done


def test_attributes_hold_what_was_assigned_before_the_failure(target):
    model, good, bad = Assigning(), *torch.tensor([[1.0, 2], [3, -1]])
    module = tcc.compile(model.eval(), good, target=target)
    assert module.arena_bytes < CAPACITY * 8
    for run in (module, model):
        with pytest.raises(IndexError):
            run(bad)
    torch.testing.assert_close(module(good), model(good))


class Differences(nn.Module):
    previous = None

    def forward(self, x):
        before, self.previous = x if self.previous is None else self.previous, x
        torch._assert_async(x.min() > 0)
        return x - before


def test_state_that_starts_as_none_is_set_by_a_call_that_fails():
    model, good = Differences(), torch.ones(2)
    module = tcc.compile(model.eval(), good)
    for run in (module, model):
        with pytest.raises(RuntimeError):
            run(-good)
    torch.testing.assert_close(module(good), model(good))
