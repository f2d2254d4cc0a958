"""Describes a tokenizer as data, which the `tokenizers` library and a chat template can use without transformers."""

from functools import partial
from typing import Any

import tokenizers
import transformers

from tcc.relay_ir.errors import TccError

_PROBE = " Don't stop , it's 3.14: déjà vu, 日本語 🙂\n\tNext  line ."


def describe_tokenizer(tokenizer: Any) -> tuple[str, dict[str, Any]]:
    """The text of a tokenizer.json, and the settings that transformers keeps apart from that."""
    name = type(tokenizer).__name__
    if not hasattr(tokenizer, "apply_chat_template") or not hasattr(tokenizer, "all_special_ids"):
        raise TccError(f"tokenizer is a {name}.\nPass a tokenizer of transformers, or its name or folder.")
    refusal = TccError(
        f"the tokenizer {name} works in Python code, so a generator cannot carry it.\n"
        "Use that tokenizer yourself, and give the generator token ids."
    )
    try:
        plain = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    except Exception as error:
        # It has no such back end, or a part of that is in Python, for which the library raises a bare Exception.
        raise refusal from error
    plain.no_padding()
    plain.no_truncation()
    plain.encode_special_tokens = tokenizer.split_special_tokens
    ids = tokenizer.encode(_PROBE)
    if plain.encode(_PROBE).ids != ids:
        raise refusal
    decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    if plain.decode(ids) != decode(ids):
        raise refusal
    is_strict = getattr(tokenizer, "sanitize_control_tokens", False)
    return plain.to_str(), {
        "chat_template": tokenizer.chat_template,
        "special_tokens": tokenizer.special_tokens_map,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "joins_punctuation": _decoded_quietly(tokenizer, ids) != decode(ids),
        # Such as Whisper's timestamps.
        "hidden": [n for n in sorted(plain.get_added_tokens_decoder()) if plain.decode([n]) and not decode([n])],
        "reserved": [x for x in tokenizer.get_added_vocab() if is_strict and not x.isspace()],
    }


def _decoded_quietly(tokenizer: Any, ids: list[int]) -> str:
    """transformers warns where it ignores the setting that joins punctuation."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        return tokenizer.decode(ids, skip_special_tokens=True)
    finally:
        transformers.logging.set_verbosity(verbosity)
