"""Whole models at small sizes. On the simulator, every access is checked."""

import pytest
import torch

import tcc
from benchmarks import models
from tests.codegen.cuda.harness import TARGET, integers, randn


def small_bert():
    pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128}
    return models._build(lambda: models._bert(20, vocab_size=100, **sizes))[0], integers(100, 2, 20)


def from_torchvision(name):
    pytest.importorskip("torchvision")
    return models._build(lambda: (models._torchvision(name)[0], (randn(1, 3, 64, 64),)))[0], randn(1, 3, 32, 32)


def small_unet():
    return models._build(lambda: (models.UNet((8, 16, 32)), (randn(1, 3, 24, 24),)))[0], randn(1, 3, 24, 24)


@pytest.mark.parametrize(
    ("create", "dtype"),
    [
        pytest.param(lambda: from_torchvision("resnet18"), torch.float32, id="resnet18"),
        pytest.param(lambda: from_torchvision("mobilenet_v3_small"), torch.float32, id="mobilenet_v3"),
        pytest.param(small_unet, torch.float32, id="unet"),
        pytest.param(small_unet, torch.float16, id="unet-float16"),
        pytest.param(small_bert, torch.float32, id="bert"),
        pytest.param(small_bert, torch.float16, id="bert-float16"),
    ],
)
def test_model_matches_eager(create, dtype):
    model, x = create()
    with torch.no_grad():
        expected = model(x)
    x = x.to(dtype) if x.is_floating_point() else x
    actual = tcc.compile(model.to(dtype), x, target=TARGET)(x)
    assert actual.dtype == dtype
    assert models.relative_error(actual, expected) < (1e-4 if dtype == torch.float32 else 1e-2)
