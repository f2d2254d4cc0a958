"""Real architectures match eager from end to end. `python -m benchmarks.race` checks all twelve at full size."""

import pytest
import torch
from torch.export import Dim
from transformers import BertConfig, BertModel

import tcc
from benchmarks.models import MODELS, LastHiddenState, relative_error


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_large", "minilm", "mlp"])
def test_model_matches_eager(name):
    model, inputs = MODELS[name]()
    with torch.no_grad():
        assert relative_error(tcc.compile(model, inputs)(*inputs), model(*inputs)) <= 1e-4


def test_one_build_of_bert_takes_any_batch_and_length():
    torch.manual_seed(0)
    config = BertConfig(vocab_size=99, hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=96)
    model = LastHiddenState(BertModel(config)).eval()
    sizes = ({0: Dim("batch"), 1: Dim("length", max=512)},)
    module = tcc.compile(model, torch.randint(99, (2, 16)), dynamic_shapes=sizes)
    for ids in (torch.randint(99, (batch, length)) for batch in (1, 2, 7) for length in (1, 19, 128)):
        with torch.no_grad():
            assert relative_error(module(ids), model(ids)) <= 1e-4
