"""Models with published weights, traced, saved and converted as a user would. `make test-published` downloads them."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import tcc

pytestmark = pytest.mark.published


def resnet():
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True), (torch.randn(1, 3, 224, 224),)


class Embedder(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids, mask):
        tokens = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def minilm():
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["A compiler turns a model into plain C.", "Short one."]
    batch = AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    return Embedder(AutoModel.from_pretrained(name)), (batch["input_ids"], batch["attention_mask"])


@pytest.mark.parametrize("download", [resnet, minilm])
def test_a_published_model_converts_and_matches_eager(download, tmp_path):
    model, inputs = download()
    with torch.no_grad():
        torch.jit.trace(model.eval(), inputs).save(tmp_path / "model.pt")
        expected = model(*inputs)
    for command in (["convert", "model.pt", "--standalone"], ["verify", "model.tcc", "model.pt"]):
        subprocess.run([sys.executable, "-m", "tcc", *command], cwd=tmp_path, check=True)
    subprocess.run(["make", "check"], cwd=tmp_path / "model.tcc", check=True)
    actual = tcc.load(tmp_path / "model.tcc")(*inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max())
