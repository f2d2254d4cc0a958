"""Embeds sentences with MiniLM, compiled once for any number of sentences of any length, and compares them.

python examples/embed.py "A cat sits on the mat." "A kitten is on the rug." "Shares fell sharply."
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import tcc

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sits on the mat.", "A kitten is resting on the rug by the door.", "Shares fell sharply."]


class Embedder(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return nn.functional.normalize((tokens * mask[..., None]).sum(1))


def compile_embedder(model: Embedder, **options: Any) -> tcc.Module:
    axes = {0: Dim("batch"), 1: Dim("length", max=model.encoder.config.max_position_embeddings)}
    example = torch.ones(2, 4, 64, dtype=torch.int64).unbind()
    return tcc.compile(model, example, dynamic_shapes={"ids": axes, "mask": axes}, **options)


def main(sentences: list[str]) -> None:
    embedder = compile_embedder(Embedder(AutoModel.from_pretrained(NAME)))
    batch = AutoTokenizer.from_pretrained(NAME)(sentences, padding=True, truncation=True, return_tensors="pt")
    vectors = embedder(batch.input_ids, batch.attention_mask)
    for sentence, similarities in zip(sentences, vectors @ vectors.T, strict=True):
        print(*(f"{x:5.2f}" for x in similarities), sentence)


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
