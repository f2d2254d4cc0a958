"""`tcc.compile` takes and returns the cache objects of transformers."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from torch.export import Dim

import tcc
from tests.sweeps.tiny_generators import tiny_model

IDS = torch.randint(3, 90, (2, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_a_returned_cache_is_the_librarys_and_serves_the_next_call(tmp_path):
    model = tiny_model("GPT2LMHeadModel", n_layer=1)
    expected, first = model(IDS).logits, tcc.compile(model, IDS[:, :5])
    cache = first(IDS[:, :5]).cache
    assert type(cache) is transformers.DynamicCache
    torch.testing.assert_close(model(IDS[:, 5:], cache=copy.deepcopy(cache)).logits, expected[:, 5:])
    step = tcc.compile(model, {"input_ids": IDS[:, 5:6], "cache": cache})
    assert cache.get_seq_length() == 5
    for n in range(5, 9):
        made = step(input_ids=IDS[:, n : n + 1], cache=cache)
        torch.testing.assert_close(made.logits, expected[:, n : n + 1])
        assert cache.get_seq_length() == made.cache.get_seq_length() == n + 1
        cache = made.cache if n % 2 else cache

    first.save(tmp_path / "first.tcc")
    step.save(tmp_path / "step.tcc")
    script = f"""
import sys, numpy, tcc
sys.modules["torch"] = sys.modules["transformers"] = None
ids = numpy.array({IDS.tolist()})
made = tcc.load("{tmp_path}/first.tcc")(ids[:, :5])
for n in (5, 6):
    made = tcc.load("{tmp_path}/step.tcc")(input_ids=ids[:, n : n + 1], cache=made["cache"])
print(made["cache"]["layers"][0]["keys"].shape[2], *made["logits"][:, 0].argmax(1))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert [*map(int, printed.split())] == [7, *expected[:, 6].argmax(1).tolist()]


def test_verification_looks_inside_a_cache():
    model = tiny_model("GPT2LMHeadModel", n_layer=1)
    tcc.verify_model(lambda ids: model(ids).cache, IDS[:, :5])


def test_one_declaration_covers_an_encoder_decoders_cache():
    model = tiny_model("BartForConditionalGeneration", encoder_layers=1, decoder_layers=1)

    def step(ids, hidden, cache):
        made = model(decoder_input_ids=ids, encoder_outputs=(hidden,), cache=cache)
        return made.logits, made.cache

    def arguments(rows, source, count):
        made = model(IDS[:rows, :source], decoder_input_ids=IDS[:rows, :count], use_cache=True)
        return IDS[:rows, -1:], made.encoder_last_hidden_state, made.cache

    batch = Dim("batch")
    shapes = {0: batch}, {0: batch, 1: Dim("source")}, {0: batch}
    module = tcc.compile(step, arguments(2, 7, 3), dynamic_shapes=shapes)
    (logits, cache), (expected, _) = module(*arguments(1, 4, 6)), step(*arguments(1, 4, 6))
    torch.testing.assert_close(logits, expected)
    assert type(cache) is transformers.EncoderDecoderCache
    assert cache.get_seq_length() == 7


def test_a_static_cache_is_written_in_place():
    model = tiny_model("LlamaForCausalLM", num_hidden_layers=1)
    cache = model(IDS[:, :5], cache=transformers.StaticCache(model.config, max_cache_len=12)).cache
    step, keys = tcc.compile(model, {"input_ids": IDS[:, 5:6], "cache": cache}), cache.layers[0].keys
    logits = [step(input_ids=IDS[:, n : n + 1], cache=cache).logits for n in range(5, 9)]
    torch.testing.assert_close(torch.cat(logits, 1), model(IDS).logits[:, 5:])
    assert cache.layers[0].keys is keys
