"""Generators of diverse architectures give transformers' tokens and logits, or are refused by cause."""

import copy

import pytest
import torch
import transformers

import tcc
from tcc.frontend.transformers.capture import capture_generator
from tcc.frontend.transformers.conventions import conventions_of
from tcc.frontend.transformers.pretrained import load_model
from tcc.frontend.transformers.steps import Step
from tests.sweeps.generators import assert_generates_alike
from tests.sweeps.tiny_generators import tiny_model

IDS = torch.tensor([[5, 9, 14, 20, 33]])
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 7.0]}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


def llama(**settings):
    return tiny_model("LlamaForCausalLM", num_hidden_layers=1, **settings)


CASES = {
    "windows and soft caps": ("Gemma2ForCausalLM", {}),
    "alibi": ("BloomForCausalLM", {"n_layer": 1}),
    "recurrent and attention": ("FalconH1ForCausalLM", {"num_hidden_layers": 1}),
    # One text starts past the 6 tokens at which the frequencies change, and another grows past them.
    "longrope": (
        "Phi3ForCausalLM",
        {"num_hidden_layers": 2, "original_max_position_embeddings": 6, "rope_parameters": LONG_ROPE},
    ),
}


@pytest.mark.parametrize(("name", "settings"), CASES.values(), ids=CASES)
def test_an_architecture_gives_the_librarys_tokens_with_one_step(name, settings):
    model = tiny_model(name, **copy.deepcopy(settings))
    generator = tcc.compile_generator(model, threads=1)
    assert generator.description["steps"] == ["step"]
    assert_generates_alike(model, generator)


def test_experts_that_are_not_chosen_are_not_read_and_none_is_copied():
    model = tiny_model("MixtralForCausalLM", num_hidden_layers=1, num_local_experts=16, intermediate_size=256)
    experts, chosen = model.model.layers[0].mlp.experts, set()
    experts.register_forward_pre_hook(lambda module, given: chosen.update(given[1].flatten().tolist()))
    with torch.no_grad():
        expected = model(IDS).logits
        experts._forward_pre_hooks.clear()
        unchosen = min(set(range(16)) - chosen)
        # The rehearsal at compile time has other tokens, which may choose it.
        experts.down_proj[unchosen] = 1e30
    generator = tcc.compile_generator(model, threads=1)
    torch.testing.assert_close(generator.logits(IDS, start=2), expected[:, 2:])
    assert not [kernel for kernel in generator.module.kernels if kernel.bytes > 2 * experts.gate_up_proj.nbytes]


def test_a_16_bit_checkpoint_is_computed_in_float32_and_left_as_it_was(tmp_path):
    llama(rope_parameters=dict(DYNAMIC_ROPE)).bfloat16().save_pretrained(tmp_path)
    model = load_model(tmp_path).train()
    model.config._attn_implementation_internal = "flex_attention"
    generator = tcc.compile_generator(model, threads=1)
    assert model.training and model.dtype is torch.bfloat16 and model.model.rotary_emb.rope_type == "dynamic"
    assert model.config._attn_implementation == "flex_attention"
    assert_generates_alike(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), generator)


def test_a_key_too_large_for_a_float16_cache_is_an_error():
    model = tiny_model("GPT2LMHeadModel", n_layer=1)
    with torch.no_grad():
        model.transformer.h[0].attn.c_attn.weight[:, 32] *= 1e7
    with pytest.raises(tcc.TccError, match="too large for a float16 cache"):
        tcc.compile_generator(model, cache_dtype="float16", threads=1).generate(IDS, max_new_tokens=2)


def remembering():
    model = llama()

    def add_the_last_result(module, given, result):
        last, module.last = vars(module).get("last", 0), result.mean()
        return result + 10 * last

    model.model.layers[0].mlp.register_forward_hook(add_the_last_result)
    return model


def forgetting():
    def fade(module, given, result):
        result.cache.layers[0].values = result.cache.layers[0].values / 2

    model = llama()
    model.model.register_forward_hook(fade)
    return model


REFUSALS = {
    "its own cache": (lambda: tiny_model("RwkvForCausalLM"), None, "a cache of its own kind"),
    "no cache": (lambda: tiny_model("OpenAIGPTLMHeadModel"), None, "keeps no cache"),
    "state elsewhere": (remembering, None, "keeps state outside its cache"),
    "edits its cache": (forgetting, None, "fails with tcc's cache"),
    "dynamic scaling": (lambda: llama(rope_parameters=dict(DYNAMIC_ROPE)), 65, "max_length of at most 64"),
}


@pytest.mark.parametrize(("make", "max_length", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_what_cannot_be_right_is_refused(make, max_length, cause):
    with pytest.raises(tcc.TccError, match=cause):
        capture_generator(make(), max_length)


def test_a_model_that_rebuilds_itself_is_refused_and_put_back():
    model = tiny_model("BigBirdPegasusForConditionalGeneration")
    layers = list(model.modules())
    with pytest.raises(tcc.TccError, match="replaces some of its layers"):
        capture_generator(model)
    assert list(model.modules()) == layers and model.get_encoder().attention_type == "block_sparse"


def test_a_generate_that_only_adds_options_is_followed():
    assert conventions_of(tiny_model("SeamlessM4TForTextToText"))["transcription"] is None


def test_a_window_that_only_the_cache_has_keeps_a_prompt_whole():
    with torch.no_grad():
        assert list(Step(llama(sliding_window=50)).unsafe()) == ["chunks"]
