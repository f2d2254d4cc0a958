"""`generate` gives what transformers' own gives, option by option, and refuses what it does not implement."""

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import tcc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ALONE = {"input_ids": torch.tensor([[1, 7, 19, 7, 30]])}
IDS = torch.tensor([[0, 0, 0, 1, 9], [1, 4, 4, 41, 12], [0, 1, 33, 8, 21]])
INPUTS = {
    "alone": ALONE,
    "one token": {"input_ids": torch.tensor([[1]])},
    "padded": {"input_ids": IDS, "attention_mask": IDS != 0},
    "padded, with no mask": {"input_ids": IDS},
    "padded on the right": {"input_ids": IDS.flip(1), "attention_mask": (IDS.flip(1) != 0).long()},
}
ENDS = {"eos_token_id": [2, 5, 11, 17, 23, 29, 35, 41]}
RECORDS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
OPTIONS = [
    {},
    ENDS,
    {"max_length": 9},
    {"max_length": 7, "max_new_tokens": 6},
    {"eos_token_id": None, "pad_token_id": None, "max_new_tokens": 5},
    ENDS | {"pad_token_id": None},
    ENDS | {"min_length": 12, "pad_token_id": 3},
    ENDS | {"min_new_tokens": 6, "min_length": 30},
    {"repetition_penalty": 3.0},
    {"repetition_penalty": 0.5, "no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 1},
    {"encoder_no_repeat_ngram_size": 1},
    {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[4], 9.0], [[4, 41], 9.0], [[7], 8.0]]},
    {"bad_words_ids": [[2], *([x] for x in range(30, 48)), *([x, y] for x in range(1, 30) for y in range(1, 30, 2))]},
    {"suppress_tokens": [*range(0, 60, 2)], "begin_suppress_tokens": [*range(1, 40)]},
    {"forced_bos_token_id": 6, "forced_eos_token_id": 8, "begin_suppress_tokens": [*range(9, 48)], "max_new_tokens": 5},
    {"forced_eos_token_id": [8, 9], "max_length": 8, "remove_invalid_values": True},
    ENDS | RECORDS | {"renormalize_logits": True, "repetition_penalty": 2.0},
    {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "temperature": 0.5} | ENDS | RECORDS,
    {"generation_config": transformers.GenerationConfig(max_new_tokens=4, num_beams=2), "num_beams": 3},
    {"num_beams": 2, "eos_token_id": None, "max_new_tokens": 6},
    {"num_beams": 3, "num_return_sequences": 3} | ENDS,
    {"num_beams": 3, "num_return_sequences": 2, "early_stopping": True, "pad_token_id": 3} | ENDS,
    {"num_beams": 3, "num_return_sequences": 3, "early_stopping": "never", "length_penalty": 2.0} | ENDS,
    {"num_beams": 4, "length_penalty": -0.5, "min_new_tokens": 3} | ENDS,
    {"num_beams": 4, "no_repeat_ngram_size": 2, "repetition_penalty": 1.5, "renormalize_logits": True},
    {"num_beams": 2, "forced_bos_token_id": 6, "forced_eos_token_id": 2, "max_new_tokens": 7},
    {"num_beams": 3, "num_return_sequences": 2} | ENDS | RECORDS,
]


def check(pair, name, **arguments):
    model, generator = pair(name)
    actual, expected = generator.generate(**arguments), model.generate(**arguments)
    if isinstance(expected, dict):
        expected = {key: x for key, x in expected.items() if key not in ("cache", "past_key_values")}
    assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("options", OPTIONS, ids=",".join)
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_options_give_transformers_tokens(pair, name, options):
    for inputs in INPUTS.values():
        check(pair, name, **inputs, **options)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("llama", {}),
        ("t5", ALONE | {"decoder_input_ids": torch.tensor([[0, 5, 6]])}),
        ("t5", INPUTS["padded"] | {"decoder_input_ids": IDS[:, 3:], "num_beams": 2}),
        ("t5", INPUTS["padded"] | {"decoder_start_token_id": [3, 4, 5]}),
    ],
)
def test_the_decoder_starts_as_in_transformers(pair, name, arguments):
    check(pair, name, **arguments)


@pytest.mark.parametrize(
    ("frames", "options"),
    [
        (20, {}),
        (20, {"language": "french"}),
        (13, {"language": ["de", "<|en|>", "FR"], "task": "translate", "max_new_tokens": 5}),
        (20, {"task": "translate", "num_beams": 3}),
        (20, {"num_beams": 2, "num_return_sequences": 2, "max_length": 6}),
        (20, {"prompt_ids": torch.tensor([28, 7, 8]), "language": "en"}),
        (20, {"decoder_input_ids": torch.tensor([[30, 32, 34, 36, 9]] * 3)}),
        (20, {"return_dict_in_generate": True, "suppress_tokens": [*range(30, 48)]}),
        (20, {"temperature": 0.5, "top_k": 1}),
        (20, {"return_timestamps": True}),
        (20, {"return_timestamps": True, "num_beams": 2, "language": "de"}),
        (70, {"attention_mask": torch.arange(70) < torch.tensor([[70], [25], [51]])}),
    ],
    ids=lambda x: ",".join(x) if isinstance(x, dict) else None,
)
def test_audio_is_transcribed_as_in_transformers(pair, frames, options):
    for seed in range(3):
        features = torch.randn(3, 8, frames, generator=torch.Generator().manual_seed(seed))
        check(pair, "whisper", input_features=features, **options)


def test_arrays_and_lists_give_arrays(pair):
    model, generator = pair("llama")
    for given in (IDS.tolist(), IDS.numpy().astype(np.uint16), np.asfortranarray(IDS.numpy())):
        actual = generator.generate(given)
        assert (type(actual), actual.dtype, actual.tolist()) == (np.ndarray, np.int64, model.generate(IDS).tolist())


class Notes(list):
    def put(self, ids):
        self.append((type(ids), ids.tolist()))

    def end(self):
        self.append("end")


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_streamer_hears_what_it_would_from_transformers(pair, name):
    actual, expected = Notes(), Notes()
    for each, streamer in zip(pair(name), (expected, actual), strict=True):
        each.generate(**INPUTS["padded"], **ENDS, streamer=streamer)
    assert actual == expected


def test_logits_follow_given_tokens(pair):
    model, generator = pair("llama")
    assert_close(generator.logits(IDS[1:2], start=1), model(IDS[1:2]).logits[:, 1:], rtol=1e-4, atol=1e-4)
    model, generator = pair("t5")
    expected = model(IDS, IDS != 0, decoder_input_ids=IDS).logits
    assert_close(generator.logits(IDS, IDS != 0, decoder_input_ids=IDS), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("llama", {"typical_p": 0.5, "do_sample": True}, "not implement the option typical_p=0.5"),
        ("llama", {"generation_config": {"num_beam_groups": 2}}, "option num_beam_groups"),
        ("llama", {"stop_strings": ["a"]}, "option stop_strings"),
        ("llama", {"logits_processor": [print]}, "option logits_processor"),
        ("llama", {"max_new_token": 3}, "option max_new_token"),
        ("llama", {"output_attentions": True}, "option output_attentions"),
        ("llama", {"cache_implementation": "quantized"}, "option cache_implementation"),
        ("llama", {"decoder_input_ids": [[1]]}, "option decoder_input_ids"),
        ("llama", {"language": "en"}, "option language"),
        ("llama", {"top_p": 1.5}, "top_p is 1.5"),
        ("llama", {"max_new_tokens": 2.5}, "max_new_tokens is 2.5"),
        ("llama", {"do_sample": True, "temperature": 0}, "do_sample=False"),
        ("llama", {"do_sample": True, "suppress_tokens": range(48)}, "no token can be chosen"),
        ("llama", {"num_return_sequences": 2}, "num_beams is 1"),
        ("llama", {"num_beams": 2, "streamer": Notes()}, "streamer cannot follow"),
        ("llama", {"bad_words_ids": [[48]]}, "bad_words_ids has the id 48"),
        ("llama", {"max_length": 5}, "prompt has 5 tokens"),
        ("llama", {"max_new_tokens": 696}, "max_new_tokens=695 or fewer"),
        ("llama", {"input_ids": [[1] * 701]}, "701 tokens.*max_length is 700"),
        ("llama", {"input_ids": [[1] * 700]}, "fills"),
        ("llama", {"input_ids": [[]]}, "empty"),
        ("llama", {"input_ids": [[1, 48]]}, "id 48, which is outside"),
        ("llama", {"input_ids": [[-1]]}, "id -1, which is outside"),
        ("llama", {"input_ids": [[1.0]]}, "integers"),
        ("llama", {"input_ids": [1, 2]}, r"\[batch, tokens\]"),
        ("llama", {"input_ids": [[1], [1, 2]]}, "differ in length"),
        ("llama", {"input_ids": "Hello"}, "not numbers"),
        ("llama", {"attention_mask": [[1, 1]]}, "attention_mask has the shape"),
        ("llama", {"attention_mask": [[0] * 5]}, "hides a whole row"),
        ("llama", {"input_ids": [[0]]}, "only the padding token, 0"),
        ("t5", {"input_ids": [[48]]}, "outside its vocabulary"),
        ("t5", {"decoder_input_ids": [[1], [1]]}, "2 rows"),
        ("whisper", {"language": "klingon"}, "de, en, fr"),
        ("whisper", {"task": "sing"}, "no task 'sing'"),
        ("whisper", {"temperature": (0.0, 0.2)}, "temperature is"),
        ("whisper", {"do_sample": True}, "temperature is above 0"),
        ("whisper", {"no_speech_threshold": 0.6}, "option no_speech_threshold"),
        ("whisper", {"return_token_timestamps": True}, "option return_token_timestamps"),
        ("whisper", {"input_features": np.zeros((1, 7, 20))}, "has shape"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(pair, name, arguments, message):
    inputs = {"input_features": np.zeros((1, 8, 20))} if name == "whisper" else ALONE
    with pytest.raises(tcc.TccError, match=message):
        pair(name)[1].generate(**inputs | arguments)
