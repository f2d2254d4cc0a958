"""One build of a real architecture for all sizes. The published weights have tests of their own."""

import pytest
import torch
import torchvision
from torch import nn
from torch.export import Dim
from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel

import tcc
from examples import classify, embed
from tcc.cli import main


def small_embedder():
    torch.manual_seed(0)
    config = BertConfig(vocab_size=99, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=48)
    return embed.Embedder(BertModel(config)).eval()


def sentences(batch, length):
    lengths = torch.randint(1, length + 1, (batch, 1))
    return torch.randint(99, (batch, length)), (torch.arange(length) < lengths).long()


def assert_follows(module, model, examples):
    with torch.no_grad():
        for inputs in examples:
            expected = model(*inputs)
            torch.testing.assert_close(module(*inputs), expected, rtol=0, atol=1e-4 * expected.abs().max())


SENTENCES = [(1, 1), (1, 2), (2, 1), (3, 17), (2, 70)]
AXES = {0: Dim("batch", max=32), 1: Dim("length", max=256)}


def test_a_transformer_takes_any_batch_and_length(target):
    model = small_embedder()
    module = tcc.compile(model, sentences(1, 1), target=target, dynamic_shapes=[AXES, AXES])
    assert_follows(module, model, [sentences(*size) for size in SENTENCES])
    with pytest.raises(tcc.TccError, match=r"'ids' has shape \(1, 257\).*length from 0 to 256"):
        module(*sentences(1, 257))
    with pytest.raises(tcc.TccError, match=r"'mask' has shape \(2, 6\).*length is 5"):
        module(sentences(2, 5)[0], sentences(2, 6)[1])


def test_an_exported_program_keeps_its_dynamic_sizes():
    model = small_embedder()
    module = tcc.compile(torch.export.export(model, sentences(2, 5), dynamic_shapes=[AXES, AXES]))
    assert_follows(module, model, [sentences(*size) for size in SENTENCES])


def test_a_traced_file_converts_with_named_sizes(tmp_path, monkeypatch):
    model = small_embedder()
    torch.jit.trace(model, sentences(2, 5)).save(tmp_path / "model.pt")
    shapes = "ids:[batch,length]:int64 mask:[batch,length]:int64"
    monkeypatch.setattr("sys.argv", ["tcc", "convert", str(tmp_path / "model.pt"), "--input-shapes", shapes])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert_follows(tcc.load(tmp_path / "model.tcc"), model, [sentences(*size) for size in SENTENCES])


def test_a_convolutional_network_takes_any_batch_and_size(target):
    resnet = torchvision.models.resnet18()
    model = nn.Sequential(*list(resnet.children())[:4], resnet.layer1[0], resnet.layer2[0], resnet.avgpool).eval()
    axes = {0: Dim("batch"), 2: Dim("height"), 3: Dim("width")}
    module = tcc.compile(model, torch.randn(1, 3, 64, 64), target=target, dynamic_shapes=[axes])
    assert_follows(module, model, [(torch.randn(n, 3, h, w),) for n, h, w in [(1, 1, 1), (2, 33, 7), (1, 18, 61)]])


class Decoder(nn.Module):
    """Takes the tokens that it has not seen yet, and gives the likeliest next one. It is its model's cache."""

    def __init__(self, model):
        super().__init__()
        self.model, self.filled = model, nn.Buffer(torch.tensor(0))
        self.keys, self.values = (nn.Buffer(torch.zeros(2, 1, 2, 64, 16)) for _ in range(2))

    def forward(self, ids):
        positions = self.filled + torch.arange(ids.shape[1])
        visible = torch.arange(self.filled.item() + ids.shape[1]) <= positions[:, None]
        hidden = self.model.transformer(
            ids, cache=self, position_ids=positions[None], attention_mask=visible[None, None], use_cache=True
        ).last_hidden_state
        self.filled += ids.shape[1]
        return self.model.lm_head(hidden[:, -1:]).argmax(-1)

    def update(self, keys, values, layer, **unused):
        positions, length = self.filled + torch.arange(keys.shape[2]), self.filled.item() + keys.shape[2]
        pairs = (self.keys[layer], keys), (self.values[layer], values)
        return [cache.index_copy_(2, positions, new).narrow(2, 0, length) for cache, new in pairs]


def test_a_decoder_whose_cache_is_its_state_generates_what_transformers_does():
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 300, "n_positions": 64}
    model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.3, bos_token_id=None, eos_token_id=None)).eval()
    example, axes = torch.zeros(1, 4, dtype=torch.int64), {1: Dim("length", min=1, max=64)}
    decoder = tcc.compile(Decoder(model), example, dynamic_shapes=[axes])
    for ids in (torch.tensor([[5, 7, 9]]), torch.tensor([[8]])):
        expected = model.generate(ids, max_new_tokens=30, do_sample=False)[0, -30:].tolist()
        decoder.reset()
        for token in expected:
            ids = decoder(ids)
            assert ids.item() == token


@pytest.mark.published
def test_one_saved_minilm_serves_all_sizes(tmp_path):
    model = embed.Embedder(embed.AutoModel.from_pretrained(embed.NAME)).eval()
    embed.compile_embedder(model).save(tmp_path / "minilm.tcc")
    sizes = [(1, 1), (32, 1), (1, 256), (32, 256), (2, 2), (5, 31), (17, 33), (3, 129)]
    assert_follows(tcc.load(tmp_path / "minilm.tcc"), model, [sentences(*size) for size in sizes])


@pytest.mark.published
def test_one_resnet_serves_all_sizes():
    model = classify.timm.create_model(classify.NAME, pretrained=True)
    sizes = [(1, 224, 224), (1, 1, 1), (5, 33, 97), (2, 300, 65)]
    assert_follows(classify.compile_classifier(model), model, [(torch.randn(n, 3, h, w),) for n, h, w in sizes])
