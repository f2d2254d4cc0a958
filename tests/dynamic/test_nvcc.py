"""Each capability builds for a GPU. The other files here run the same CUDA source in the simulator."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchvision.ops import nms

import tcc
from tcc.targets import find_target


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.history, self.filled = nn.GRU(4, 4), nn.Buffer(torch.zeros(64, 4)), nn.Buffer(torch.tensor(0))

    def forward(self, x):
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.rnn(x[:, None])[0][:, 0],))
        self.history[self.filled] = x[0]
        torch._assert_async(x.isfinite().all(), 'not "finite"')
        self.filled += 1
        return x[nms(x, x[:, 0], 0.5)], self.history[: self.filled].sum(0)


def test_branches_loops_state_and_sizes_build_with_nvcc():
    try:
        find_target("cuda")
    except tcc.TccError as error:
        pytest.skip(str(error))
    module = tcc.compile(Everything(), torch.randn(5, 4), target="cuda", dynamic_shapes=[{0: Dim("rows")}])
    assert all(word in module.source for word in ("if (", "while (", "tcc_reserve(", "call->state", "tcc_has_failed("))
