"""A generator's tokenizer gives the ids, the text and the chats that transformers' own does."""

import random
import sys

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

import tcc
from tcc.frontend.transformers.tokenizer import describe_tokenizer
from tcc.generation.text import Tokenizer, tokenizer_files

SPECIAL = ["<unk>", "<s>", "</s>"]
WORDS = ["it", "do", "n", "t", "s", "ve", "re", "a", "b", "'", ".", ",", "é"]
TEXTS = ["it 's a b . do n't", "  a\n\tb ", "é🙂日本 🙂🙂 a", "<s>a</s> b", "a ' b , it 've"]
KINDS = ["bytes", "fallback", "unigram", "wordpiece"]


def numbered(tokens):
    return {token: number for number, token in enumerate(dict.fromkeys([*SPECIAL, *tokens]))}


def made(kind, **options):
    spaced = ["▁", *WORDS, *(f"▁{word}" for word in WORDS)]
    if kind == "bytes":
        plain = tokenizers.Tokenizer(models.BPE(numbered(sorted(pre_tokenizers.ByteLevel.alphabet())), []))
        plain.pre_tokenizer, plain.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    elif kind == "fallback":
        vocabulary = numbered([*spaced, *(f"<0x{byte:02X}>" for byte in range(256))])
        plain = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
        plain.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
        plain.decoder = decoders.Sequence(list(steps))
    elif kind == "unigram":
        plain = tokenizers.Tokenizer(models.Unigram([(token, -1.0) for token in numbered(spaced)], 0))
        plain.pre_tokenizer, plain.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        vocabulary = numbered([*WORDS, *(f"##{word}" for word in WORDS)])
        plain = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
        plain.pre_tokenizer, plain.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    plain.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    plain.enable_truncation(4)
    options |= dict(zip(["unk_token", "bos_token", "eos_token"], SPECIAL, strict=True))
    options["clean_up_tokenization_spaces"] = kind in ("unigram", "wordpiece")
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **options)
    return Tokenizer(tokenizer_files(*describe_tokenizer(theirs))), theirs


def streamed(tokenizer, ids, before=()):
    stream = tokenizer.stream(before)
    return [*map(stream.add, ids), stream.finish()]


@pytest.mark.parametrize("kind", KINDS)
def test_text_goes_to_ids_and_back_at_once_or_in_pieces(kind):
    ours, theirs = made(kind)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids)
        pieces = streamed(ours, ids)
        assert "".join(pieces) == theirs.decode(ids, skip_special_tokens=True)
        assert not pieces[-1] or kind in ("unigram", "wordpiece")


@pytest.mark.parametrize("kind", ["bytes", "unigram", "wordpiece"])
def test_any_ids_stream_as_they_decode(kind):
    (ours, theirs), draw = made(kind), random.Random(0)
    for _ in range(300):
        ids = draw.choices(range(len(theirs) + 2), k=12)
        assert "".join(streamed(ours, ids)) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_continuation_keeps_its_first_space(kind):
    ours, _ = made(kind)
    prompt, whole = ours.encode("a"), ours.encode("a b")
    assert "".join(streamed(ours, whole[len(prompt) :], prompt)) == " b"


def test_timestamps_are_left_out_as_whispers_tokenizer_leaves_them_out():
    vocabulary = {token: number for number, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    theirs = transformers.WhisperTokenizer(vocabulary, [])
    theirs.add_special_tokens(
        {"extra_special_tokens": ["<|startoftranscript|>", "<|startofprev|>", "<|notimestamps|>"]}
    )
    theirs.add_tokens(["<|0.00|>", "<|0.02|>"])
    theirs.set_prefix_tokens()
    ours, ids = Tokenizer(tokenizer_files(*describe_tokenizer(theirs))), theirs.encode("<|0.00|> a<|0.02|>")
    assert ours.decode(ids, True) == "".join(streamed(ours, ids)) == theirs.decode(ids, True) == " a"


LOOP = "{% for m in messages %}\n  {% if m.role == 'tool' %}{% continue %}{% endif %}\nBODY\n{% endfor %}\n"
CHAT = [
    {"role": "system", "content": "<é> {{ 1 + 1 }}"},
    {"role": "tool", "content": "b"},
    {"role": "assistant", "content": "a</s>", "tool_calls": None, "reasoning": "b"},
]
TOOLS = [{"name": "<b>", "about": "é"}]
SEVERAL = {"default": "{{ 'a' }}", "tool_use": "{{ tools | length }}", "other": "{{ eos_token }}"}


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("{{ bos_token }}" + LOOP.replace("BODY", "{{ m.content + eos_token }}"), {}),
        ("{% if add_generation_prompt %}a{% endif %}{{ pad_token }}{{ tools }}", {"add_generation_prompt": True}),
        (LOOP.replace("BODY", "{%- generation %}\n {% set x = 1 %}{{ m | tojson }}{% endgeneration -%} {{ x }}"), {}),
        ("{{ tools | tojson(indent=2) }}{{ strftime_now('%Y') }}{{ mood }}", {"tools": TOOLS, "mood": "b"}),
        (
            "{% set ns = namespace(n=1) %}{% set ns.n = ns.n + 1 %}{{ ns.n }}{{ dict.fromkeys('ab') }}{{ dict(a=1) }}",
            {},
        ),
        (SEVERAL, {}),
        (SEVERAL, {"tools": TOOLS}),
        (SEVERAL, {"chat_template": "other"}),
    ],
)
def test_a_chat_is_that_of_transformers(template, options):
    ours, theirs = made("fallback", chat_template=template)
    for tokenize in (False, True):
        expected = theirs.apply_chat_template(CHAT, tokenize=tokenize, return_dict=False, **options)
        assert ours.apply_chat_template(CHAT, tokenize=tokenize, **options) == expected


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", {}, "refuses the conversation: Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", {}, "unsafe"),
        ("{{ messages.clear() }}", {}, "unsafe"),
        ("{{ dict.clear(messages[0]) }}", {}, "unsafe"),
        ("{{ namespace(__html__=1) }}", {}, "cannot hold"),
        ("{% if %}", {}, "template fails"),
        ("{{ 1 }}", {"continue_final_message": True}, "does not implement continue_final_message"),
        ("{{ 1 }}", {"tools": [print]}, "only JSON"),
        ({"rag": "{{ 1 }}"}, {}, "one of rag"),
        (None, {}, "no chat template"),
    ],
)
def test_a_template_that_cannot_render_says_why(template, options, message):
    with pytest.raises(tcc.TccError, match=message):
        made("bytes", chat_template=template)[0].apply_chat_template(CHAT, **options)


@pytest.mark.parametrize("package", ["tokenizers", "jinja2"])
def test_a_missing_package_is_named_with_its_remedy(package, monkeypatch):
    files = tokenizer_files(*describe_tokenizer(made("bytes", chat_template="{{ 1 }}")[1]))
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(tcc.TccError, match=f"needs the {package} package.\n.*pip install"):
        Tokenizer(files).apply_chat_template(CHAT)


def test_a_tokenizer_that_works_in_python_is_refused():
    with pytest.raises(tcc.TccError, match="ByT5Tokenizer works in Python"):
        tcc.compile_generator(None, tokenizer=transformers.ByT5Tokenizer())
