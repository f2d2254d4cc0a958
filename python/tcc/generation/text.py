"""Turns text into a generator's ids and back. It needs the `tokenizers` package, and neither torch nor transformers."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from tcc.relay_ir.errors import TccError

TOKENIZER, SETTINGS = "tokenizer.json", "tokenizer_settings.json"

# Tokenizers that split punctuation from words may ask that these be joined again, in this order.
_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# The end of a text that the next token may yet change: part of a character, or part of one of those.
_UNFINISHED = re.compile("\ufffd*\\Z")
_UNJOINED = re.compile("( [ 'nvr]*)?\ufffd*\\Z")


def tokenizer_files(definition: str, settings: Mapping[str, Any]) -> dict[str, bytes]:
    return {TOKENIZER: definition.encode(), SETTINGS: json.dumps(settings).encode()}


def describe_files(files: Mapping[str, bytes]) -> str:
    if SETTINGS not in files:
        return "no tokenizer"
    return "a tokenizer" + " and a chat template" * bool(json.loads(files[SETTINGS])["chat_template"])


class Tokenizer:
    """The one that a generator carries. Its methods give what those of transformers' tokenizer give, for one text."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        _need("tokenizers", "a generator's tokenizer")
        import tokenizers

        self._settings = json.loads(files[SETTINGS])
        try:
            self._plain = tokenizers.Tokenizer.from_buffer(files[TOKENIZER])
        except ValueError as error:
            raise TccError(
                f"version {tokenizers.__version__} of tokenizers cannot read this generator's: {error}.\n"
                "Upgrade it with `pip install -U tokenizers`."
            ) from error
        self._plain.encode_special_tokens = self._settings["split_special_tokens"]
        self._hidden = set(self._settings["hidden"])

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        return self._settings["chat_template"]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise TccError(f"the text is a {type(text).__name__}.\nPass one string.")
        if re.search("[\ud800-\udfff]", text):
            raise TccError("the text holds bytes that are not UTF-8.\nConvert it to UTF-8.")
        return self._plain.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> str:
        try:
            shown = [token for token in (ids.tolist() if hasattr(ids, "tolist") else ids) if token not in self._hidden]
            return self._joined(self._plain.decode(shown, skip_special_tokens))
        except (TypeError, OverflowError) as error:
            raise TccError("these are not the ids of one text.\nPass one row of what generate gives.") from error

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        chat_template: str | None = None,
        **variables: Any,
    ) -> Any:
        """A list of ids, or without `tokenize` the text. `variables`, such as `tools`, go to the template."""
        _need("jinja2", "a chat template")
        from tcc.generation.chat import choose_template, render

        template = choose_template(self.chat_template, chat_template, variables.get("tools") is not None)
        variables |= {"add_generation_prompt": add_generation_prompt}
        text = render(template, conversation, self._settings["special_tokens"] | variables)
        if not tokenize:
            return text
        said = json.dumps([conversation, variables], ensure_ascii=False) if self._settings["reserved"] else ""
        if found := next((token for token in self._settings["reserved"] if token in said), None):
            raise TccError(f"a message holds {found}, which this tokenizer keeps for its template.\nLeave it out.")
        # The template writes the special tokens.
        return self.encode(text, add_special_tokens=False)

    def stream(self, before: Iterable[int] = ()) -> "TextStream":
        """`before` has the ids of a text that the new ones continue."""
        return TextStream(self, before)

    def _joined(self, text: str) -> str:
        for spaced in _JOINED if self._settings["joins_punctuation"] else ():
            text = text.replace(spaced, spaced.strip())
        return text


class TextStream:
    """Decodes ids as they come, without the special ones. The pieces add up to what decoding all at once gives.

    A token's text depends on those around it, so each is decoded after the last piece that was complete.
    """

    def __init__(self, tokenizer: Tokenizer, before: Iterable[int]) -> None:
        self._plain, self._joined = tokenizer._plain, tokenizer._joined
        self._open_end = _UNJOINED if tokenizer._settings["joins_punctuation"] else _UNFINISHED
        self._special = tokenizer._hidden | {n for n, x in self._plain.get_added_tokens_decoder().items() if x.special}
        self._start_from([token for token in before if token not in self._special])

    def add(self, token: int) -> str:
        """The text that is certain now."""
        if token in self._special or self._plain.id_to_token(token) is None:
            return ""
        self._ids.append(token)
        text = self._plain.decode(self._ids)
        piece = self._take(certain := self._open_end.sub("", text, count=1))
        if certain == text and piece:
            self._start_from(self._ids[self._context :])
        return piece

    def finish(self) -> str:
        """What was held back."""
        return self._take(self._plain.decode(self._ids))

    def _start_from(self, ids: list[int]) -> None:
        self._ids, self._context, self._given = ids, len(ids), len(self._joined(self._plain.decode(ids)))

    def _take(self, text: str) -> str:
        piece = self._joined(text)[self._given :]
        self._given += len(piece)
        return piece


def _need(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise TccError(f"{purpose} needs the {package} package.\nInstall it with `pip install tokenizers jinja2`.")
