"""A model exported to ONNX matches eager, and compiles to the kernels that it gets from PyTorch."""

import io
import warnings

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tcc
from tests.frontend.onnx.models import assert_close


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(self.norm(x).roll(2, 1)).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + F.gelu(self.out(mixed.transpose(1, 2).reshape(batch, length, width)))


def export(model, x, opset):
    """Opset 14 spells out layer norm, GELU and attention. Opset 20 has operators for the first two."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if opset > 17:
            return torch.onnx.export(model, (x,), opset_version=opset, dynamo=True, verbose=False).model_proto
        torch.onnx.export(model, (x,), file := io.BytesIO(), opset_version=opset, dynamo=False)
        return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("opset", [14, 20])
def test_export_matches_eager_with_as_few_kernels(opset):
    torch.manual_seed(0)
    model, x = Block().eval().requires_grad_(False), torch.randn(2, 9, 16)
    module = tcc.compile(export(model, x, opset))
    assert_close(module(x.numpy()), [model(x).numpy()])
    assert len(module.kernels) == len(tcc.compile(model, x).kernels)
    assert " = attention(" in module.ir
