"""Updates of inputs and buffers: right whatever the order of reads and writes, and in place where they can be."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tcc
from tests.frontend.agreement import assert_agrees

CAPACITY = 4096


class Cache(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("entries", torch.zeros(2, 2, CAPACITY, 8))
        self.register_buffer("filled", torch.tensor(0))

    def forward(self, x):
        for layer in range(2):
            self.write(self.entries[layer], self.filled, x)
            seen = self.entries[layer].narrow(1, 0, self.filled.item() + 1)
            x = F.scaled_dot_product_attention(x, seen, seen) + x
        self.filled += 1
        return x


WRITES = {
    "select": lambda cache, at, x: cache.__setitem__((slice(None), at), x[:, 0]),
    "slice": lambda cache, at, x: cache.__setitem__((slice(None), slice(at, at + 1)), x),
    "narrow": lambda cache, at, x: cache.narrow(1, at.item(), 1).copy_(x),
    "index_copy": lambda cache, at, x: cache.index_copy_(1, at[None], x),
    "index_put": lambda cache, at, x: cache.__setitem__((slice(None), at[None]), x),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_cache_is_updated_in_place(write, target):
    model, steps = Cache(write), torch.randn(20, 2, 1, 8)
    module = tcc.compile(model, steps[0], target=target)
    first = [module(x) for x in steps]
    torch.testing.assert_close(first, [model(x) for x in steps])
    assert module.arena_bytes < CAPACITY * 8
    module.reset()
    torch.testing.assert_close(module(steps[0]), first[0])


def test_a_full_cache_is_an_error():
    model = Cache(WRITES["narrow"])
    model.filled.fill_(CAPACITY - 1)
    module = tcc.compile(model, x := torch.randn(2, 1, 8))
    module(x)
    with pytest.raises(IndexError):
        module(x)


STEPS = [
    lambda a, b, kept: a.add_(b),
    lambda a, b, kept: a.copy_(a.T.clone()),
    lambda a, b, kept: a[1:].copy_(a[:-1].clone()),
    lambda a, b, kept: a[2].copy_(b[:, 1]),
    lambda a, b, kept: a[3, 1:5].mul_(2),
    lambda a, b, kept: a[::2].sub_(a.mean(0)),
    lambda a, b, kept: a.copy_(a @ b / 4),
    lambda a, b, kept: a[1:4].index_add_(1, torch.tensor([0, 2, 0]), b[:3, :3]),
    lambda a, b, kept: a.copy_(a.softmax(1)),
    lambda a, b, kept: a.copy_(torch.cat([b[:2], a[2:]])),
    lambda a, b, kept: kept.append(a.clone()),
    lambda a, b, kept: kept.append(a.sum(0) + b),
    lambda a, b, kept: kept and a[1:3].copy_(kept[0][1:3]),
    lambda a, b, kept: kept and a.copy_(kept[0]),
]


def random_program(seed):
    """Three independent runs of reads and writes, so that one compilation tries several."""
    generator = random.Random(seed)
    runs = [[(generator.choice(STEPS), generator.random() < 0.7) for _ in range(5)] for _ in range(3)]

    def program(*tensors):
        results = []
        for run, a, b in zip(runs, tensors[::2], tensors[1::2], strict=True):
            results.append(kept := [])
            for step, in_order in run:
                step(*((a, b) if in_order else (b, a)), kept)
        return results

    return program


@pytest.mark.parametrize("seed", range(6))
def test_writes_never_reach_a_reader_of_the_old_value(seed, target):
    inputs = tuple(torch.randn(10, 10) for _ in range(6))
    assert_agrees(tcc.compile(random_program(seed), inputs, target=target), random_program(seed), inputs)
