"""PyTorch picks other operators for CUDA tensors. Capture's own tensors hold no data, so they can claim to be such."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tcc.frontend.pytorch.tracing.dispatch import Tracer
from tests.frontend.agreement import check

MODELS = {
    "norms": (nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.InstanceNorm1d(4), nn.Dropout()), (2, 5, 8)),
    "transformer": (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
    "fused": (lambda x: (F.rms_norm(x, [8]), F.softmax(x, 1, dtype=torch.float32), F.logsigmoid(x)), (5, 8)),
    "lstm": (nn.LSTM(8, 4), (3, 2, 8)),
    "lstm cell": (nn.LSTMCell(8, 4), (5, 8)),
    "gru cell": (nn.GRUCell(8, 4), (5, 8)),
}


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("model", "shape"), MODELS.values(), ids=MODELS)
def test_a_model_on_a_gpu_is_captured(model, shape, dtype, monkeypatch):
    fake, gpu = Tracer.fake, torch.device("cuda", 0)
    monkeypatch.setattr(Tracer, "fake", lambda *args: fake(*args[:4], gpu, *args[5:]))
    if isinstance(model, nn.Module):
        model.eval().to(dtype)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    check(model, x, rtol=tolerance, atol=tolerance)
