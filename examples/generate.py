"""Generates text with distilgpt2, whose key-value cache is state inside the compiled module.

python examples/generate.py "The best way to learn a language is"
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tcc

NAME = "distilbert/distilgpt2"


class Decoder(nn.Module):
    """Takes the tokens that it has not seen yet, and gives the likeliest next one. It is its model's cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, config = model, model.config
        shape = (config.n_layer, 1, config.n_head, config.n_positions, config.n_embd // config.n_head)
        self.keys, self.values = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))
        self.filled = nn.Buffer(torch.tensor(0))

    def forward(self, ids: Tensor) -> Tensor:
        positions = self.filled + torch.arange(ids.shape[1])
        visible = torch.arange(self.filled.item() + ids.shape[1]) <= positions[:, None]
        hidden = self.model.transformer(
            ids, cache=self, position_ids=positions[None], attention_mask=visible[None, None], use_cache=True
        ).last_hidden_state
        self.filled += ids.shape[1]
        return self.model.lm_head(hidden[:, -1:]).argmax(-1)

    def update(self, keys: Tensor, values: Tensor, layer: int, **unused: Any) -> list[Tensor]:
        """Stores a layer's new keys and values. Attention gets only the filled part, whose size depends on data."""
        positions = self.filled + torch.arange(keys.shape[2])
        pairs = (self.keys[layer], keys), (self.values[layer], values)
        length = self.filled.item() + keys.shape[2]
        return [cache.index_copy_(2, positions, new).narrow(2, 0, length) for cache, new in pairs]


def compile_decoder(model: Any, **options: Any) -> tcc.Module:
    length = torch.export.Dim("length", min=1, max=model.config.n_positions)
    return tcc.compile(Decoder(model), torch.zeros(1, 4, dtype=torch.int64), dynamic_shapes=[{1: length}], **options)


def generate(decoder: tcc.Module, ids: Tensor, count: int) -> list[int]:
    decoder.reset()
    tokens = []
    for _ in range(count):
        ids = decoder(ids)
        tokens.append(ids.item())
    return tokens


def main(prompt: str = "The best way to learn a language is") -> None:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    decoder = compile_decoder(AutoModelForCausalLM.from_pretrained(NAME))
    tokens = generate(decoder, tokenizer(prompt, return_tensors="pt").input_ids, 64)
    # So small a model often ends in dozens of newlines, which would scroll its text away.
    print(prompt + tokenizer.decode(tokens).rstrip())


if __name__ == "__main__":
    main(*sys.argv[1:2])
