"""Tokens are drawn from the distribution that transformers' own warpers leave."""

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

from tcc.generation.options import Options
from tcc.generation.sampling import narrowed

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
SETTINGS = [
    {"temperature": 2.0},
    {"temperature": 1.5, "top_k": 7},
    {"temperature": 3.0, "top_p": 0.7},
    {"temperature": 2.0, "min_p": 0.15},
    {"temperature": 4.0, "top_k": 20, "top_p": 0.9, "min_p": 0.3},
]
IDS = torch.tensor([[1, 7, 19]])


def warped(scores, settings, **more):
    for name, value in settings.items():
        scores = WARPERS[name](value, **({} if name == "temperature" else more))(None, scores)
    return scores


def chance_of_worse_fit(counts, chances):
    """The p-value of the chi-squared test. Rare outcomes count as one."""
    assert not counts[chances == 0].any()
    expected = chances.double() * counts.sum()
    rare = expected < 5
    counts, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts.double(), expected))
    terms = ((counts - expected) ** 2 / expected)[expected > 0]
    assert len(terms) > 2
    return torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum() / 2)


@pytest.mark.parametrize("settings", SETTINGS, ids=",".join)
def test_draws_pass_a_chi_squared_test(pair, settings):
    model, generator = pair("llama")
    options = {"top_k": 0, **settings, "max_new_tokens": 1, "num_return_sequences": 3000}
    counts = generator.generate(IDS, do_sample=True, seed=0, **options)[:, -1].bincount(minlength=48)
    chances = warped(model(IDS).logits[:, -1], settings).softmax(1)[0]
    assert chance_of_worse_fit(counts, chances) > 1e-3
    assert chance_of_worse_fit(counts, chances.sqrt() / chances.sqrt().sum()) < 1e-3


def test_successive_draws_are_independent(pair):
    model, generator = pair("llama")
    settings = {"temperature": 3.0, "top_k": 4}
    first = warped(model(IDS).logits[:, -1], settings).softmax(1)[0]
    second = warped(model(torch.hstack([IDS.repeat(48, 1), torch.arange(48)[:, None]])).logits[:, -1], settings)
    options = {"max_new_tokens": 2, "num_return_sequences": 1000, "eos_token_id": None}
    drawn = generator.generate(IDS, do_sample=True, seed=1, **settings, **options)
    counts = (drawn[:, -2] * 48 + drawn[:, -1]).bincount(minlength=48 * 48)
    assert chance_of_worse_fit(counts, (first[:, None] * second.softmax(1)).flatten()) > 1e-3


def test_sampled_beams_are_drawn_as_transformers_draws_them(pair):
    model, generator = pair("llama")
    options = {"do_sample": True, "num_beams": 2, "max_new_tokens": 1, "temperature": 6.0}
    torch.manual_seed(0)
    chances = model.generate(IDS.repeat(10000, 1), **options)[:, -1].bincount(minlength=48) / 10000
    counts = generator.generate(IDS.repeat(400, 1), seed=0, **options)[:, -1].bincount(minlength=48)
    assert chance_of_worse_fit(counts, chances.clamp(min=1e-4)) > 1e-3


@pytest.mark.parametrize("settings", [*SETTINGS, {"top_k": 700}, {"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}], ids=str)
@pytest.mark.parametrize("least", [1, 3])
def test_a_large_vocabulary_is_narrowed_to_the_same_tokens(settings, least):
    scores = torch.randn(3, 9001, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [4], [20]])
    scores[:, ::3], scores[1, -1] = -torch.inf, 15
    expected = warped(scores, settings, min_tokens_to_keep=least)
    assert_close(torch.from_numpy(narrowed(scores.numpy(), Options(**settings), least)), expected)


def test_ties_pass_top_k_together_and_top_p_by_their_weight():
    scores = torch.tensor([[0.0, 1, 0, 0, 0, -1]])
    for settings in ({"top_k": 2}, {"top_p": 0.6}):
        assert (
            np.isfinite(narrowed(scores.numpy(), Options(**settings))).sum()
            == warped(scores, settings).isfinite().sum()
        )


def test_a_seed_repeats_a_text_and_so_does_torchs(pair):
    def text(torch_seed, **options):
        torch.manual_seed(torch_seed)
        return pair("llama")[1].generate(IDS, do_sample=True, temperature=3, min_new_tokens=20, **options).tolist()

    assert text(0, seed=5) == text(1, seed=5) != text(0, seed=6)
    assert text(0) == text(0) != text(1)
