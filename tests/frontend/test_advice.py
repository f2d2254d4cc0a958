"""Each kind of advice that a refusal gives is followed, and the model then compiles and gives the same answers."""

import pickle
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import tcc
from tests.frontend.agreement import Interpreted

ROWS = {"dynamic_shapes": [{0: Dim("rows", min=2)}]}


class Stateful(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def branches(x):
    if x.sum() > 0:
        return x + 1
    return x - 1


def grows(self, x):
    self.seen = torch.cat([self.seen, x])
    return self.seen.sum(0)


def counts(self, x):
    self.total += x.sum(0)
    return self.total * 1


def shared_buffers(clone):
    memory = torch.zeros(4)
    return Stateful(lambda m, x: m.a.add_(x[0]) + m.b[0], a=nn.Buffer(memory), b=nn.Buffer(clone(memory[:2])))


def seeded(x):
    torch.manual_seed(0)
    return x + torch.rand(4)


def from_numpy(clone):
    array = np.zeros(4, np.float32)
    total = clone(torch.from_numpy(array))
    return lambda x: total.add_(x[0]) + float(array[0])


NOISE = torch.rand(4)
# What the advice says, the model that gets it, and the model after following it, each with any options.
ADVICE = {
    "torch.where": ("torch.where", branches, lambda x: torch.where(x.sum() > 0, x + 1, x - 1)),
    "torch.cond": ("torch.cond", branches, lambda x: torch.cond(x.sum() > 0, lambda: x + 1, lambda: x - 1)),
    "script": ("torch.jit.script", branches, torch.jit.script(branches)),
    "operators for numpy": ("PyTorch's operators", lambda x: torch.tensor(np.sin(x.numpy())), torch.sin),
    "move a line": ("Move that line", lambda x: x * pickle.loads(pickle.dumps(torch.ones(4))), lambda x: x * 1),
    "len of a size": ("len\\(\\)", (lambda x: x / len(x), ROWS), (lambda x: x / x.shape[0], ROWS)),
    "a fixed size": ("out of dynamic_shapes", (lambda x: x.view(12), ROWS), lambda x: x.view(12)),
    "text of a size": ("out of dynamic_shapes", (lambda x: x * len(str(x.shape[0])), ROWS), lambda x: x * len("3")),
    "a view": ("x = x.unsqueeze", lambda x: x.unsqueeze_(0) * 2, lambda x: x.unsqueeze(0) * 2),
    "a buffer": (
        "buffer of fixed shape",
        Stateful(grows, seen=torch.zeros(1, 4)),
        Stateful(counts, total=nn.Buffer(torch.zeros(4))),
    ),
    "own memory": ("clone", shared_buffers(lambda x: x), shared_buffers(torch.clone)),
    "a clone of numpy's": ("clone", from_numpy(lambda x: x), from_numpy(torch.clone)),
    "a clone of a conjugate": (
        "clone",
        lambda x: ((z := x * 1j).conj(), z.add_(1))[0].imag * 1,
        lambda x: ((z := x * 1j).conj().clone(), z.add_(1))[0].imag * 1,
    ),
    "numbers drawn once": ("draw the numbers once", seeded, lambda x: x + NOISE),
    "torch's generator": ("torch.rand", lambda x: x + 0 * random.random(), lambda x: x + 0 * torch.rand(())),
    "a clock": ("as a tensor input", lambda x: x * time.time(), lambda x: x * x[0, 0]),
    "a result of another kind": ("Return tensors", lambda x: (x + 1, object()), lambda x: (x + 1, None)),
    "other operators": ("tcc ops", lambda x: torch.linalg.lstsq(x.T, x.T).solution, lambda x: x.T.pinverse() @ x.T),
}


@pytest.mark.parametrize(("advice", "refused", "mended"), ADVICE.values(), ids=ADVICE)
def test_following_the_advice_works(advice, refused, mended):
    (refused, before), (mended, after) = (each if isinstance(each, tuple) else (each, {}) for each in (refused, mended))
    x = torch.randn(3, 4)
    with pytest.raises(tcc.TccError, match=rf"(?s)\n.*{advice}"):
        Interpreted(refused, x, **before)
    module = tcc.compile(mended, x, **after)
    for each in (x, -x):
        assert_close(module(each), mended(each), rtol=1e-4, atol=1e-4)
