"""Verifying a generator passes a right one, finds a fault at the step where it lies, and leaves the model alone."""

import copy

import pytest
import torch

import tcc
from tcc.generation.cache import Cache
from tcc.generation.inputs import Prompt
from tcc.verify.generation import models, widening


@pytest.fixture
def verify(pair, monkeypatch):
    """Verifies a model against the generator that is already compiled."""

    def call(name, change=lambda model: model, inputs=None):
        model, generator = pair(name)
        monkeypatch.setattr(models, "compile_generator", lambda model, **options: generator)
        tcc.verify_model(change(copy.deepcopy(model)), inputs, targets="c")

    return call


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("llama", {"input_ids": torch.tensor([[0, 5], [6, 7]]), "attention_mask": torch.tensor([[0, 1], [1, 1]])}),
        ("t5", torch.tensor([[5, 6, 7]])),
        ("whisper", None),
    ],
)
def test_a_right_generator_passes_and_one_of_other_weights_fails(name, inputs, verify):
    def nudge(model):
        model.get_output_embeddings().weight[7] *= 1.01
        return model

    verify(name, inputs=inputs)
    with pytest.raises(AssertionError, match=r"logits differs from transformers.*at the end of"):
        verify(name, nudge, inputs)


def test_a_model_of_16_bits_is_computed_in_float32(pair):
    tcc.verify_model(copy.deepcopy(pair("llama")[0]).bfloat16(), targets="c")


def test_a_fault_in_the_steps_through_the_cache_is_found(verify, monkeypatch):
    advance = Cache.advance
    monkeypatch.setattr(Cache, "advance", lambda self, ids: (advance(self, ids), advance(self, ids))[1])
    with pytest.raises(AssertionError, match="at step 1 through the cache, after a prompt"):
        verify("llama")


def test_a_fault_in_padding_is_found(verify, monkeypatch):
    start = Cache.start
    monkeypatch.setattr(Cache, "start", lambda self, x: start(self, Prompt(x.ids, x.mask * 0 + 1, x.source)))
    with pytest.raises(AssertionError, match="a padded batch"):
        verify("llama")


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_model_computes_in_a_wider_type_without_being_changed(name, pair, monkeypatch):
    monkeypatch.setattr(widening, "_BLOCK", 100)
    model, ids = copy.deepcopy(pair(name)[0]).bfloat16().train(), torch.tensor([[5, 6, 7], [8, 9, 3]])
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if name == "t5" else {"logits_to_keep": 1})
    before = list(model.parameters())
    with widening.widened(model, torch.float32):
        logits = model(**inputs).logits
    assert model.training and all(x is y for x, y in zip(before, model.parameters(), strict=True))
    torch.testing.assert_close(logits, model.float().eval()(**inputs).logits, rtol=1e-4, atol=1e-4)
