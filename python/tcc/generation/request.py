"""One call of `generate`: from its arguments to a prompt, and from a prompt to tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tcc.generation.beams import beam_search
from tcc.generation.cache import Cache
from tcc.generation.inputs import Prompt, read_ids, read_mask, read_source, unpadded
from tcc.generation.options import Options, merged, read_options, with_lengths
from tcc.generation.scores import Rule, Scorer
from tcc.generation.search import Generated, search
from tcc.generation.steps import ENCODE, entries_of
from tcc.relay_ir.errors import TccError


class Request:
    def __init__(self, manifest: dict[str, Any], inputs: Any, config: Any, keywords: dict[str, Any]) -> None:
        self.description: dict[str, Any] = manifest["generator"]
        self.encoder: list[dict[str, Any]] = entries_of(manifest).get(ENCODE, {}).get("inputs", [])
        """Its inputs, if the model has one."""
        self.keywords = keywords = dict(keywords)
        name = self.encoder[0]["name"] if self.encoder else "input_ids"
        if (named := keywords.pop(name, None)) is not None and inputs is not None:
            raise TccError(f"generate was given both inputs and {name}.\nPass one of them.")
        self.given = named if inputs is None else inputs
        if self.given is None and (self.encoder or keywords.get("attention_mask") is not None):
            raise TccError(f"generate was given no input.\nPass {name}.")
        self.mask, self.streamer = keywords.pop("attention_mask", None), keywords.pop("streamer", None)
        self.decoder_ids = keywords.pop("decoder_input_ids", None) if self.encoder else None
        if self.streamer is not None and not all(hasattr(self.streamer, each) for each in ("put", "end")):
            raise TccError("streamer lacks the methods put and end.\nPass an object with both, as TextStreamer is.")
        self.settings = merged(self.description, config, keywords)
        length = "max_new_tokens" if "max_new_tokens" in self.settings else "max_length"
        self._asks_length = self.settings.get(length) != self.description["generation_config"].get(length)

    def run(self, cache: Cache) -> Generated:
        options = self.options()
        return self.extend(cache, self.prompt(options), options)

    def options(self) -> Options:
        return read_options(self.settings, self.description["vocabulary"])

    def special_tokens(self) -> Options:
        """The options that a prompt depends on."""
        names = self.settings.keys() & {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}
        return read_options({name: self.settings[name] for name in names}, self.description["vocabulary"])

    def prompt(self, options: Options) -> Prompt:
        if self.encoder:
            source = read_source(self.encoder, self.given, self.mask)
            prompt = unpadded(self._decoder_start(options, len(source[0])), source)
        else:
            first = [[options.bos_token_id]] if options.bos_token_id is not None else []
            ids, mask = self.read_ids("input_ids", first if self.given is None else self.given), self.mask
            if mask is None and options.pad_token_id not in (None, *options.eos_token_id):
                mask = ids != options.pad_token_id
                if not mask.any(1).all():
                    raise TccError(
                        f"a row of input_ids holds only the padding token, {options.pad_token_id}.\n"
                        "Leave that row out, or pass an attention_mask of ones to have it read."
                    )
            prompt = Prompt(ids, read_mask(mask, ids.shape), [])
        if not all(mask.all() for mask in (prompt.mask, *prompt.source[1:])):
            self.check_safe("padding", "a padded input", "Pass each text alone, with an attention_mask of ones")
        return prompt

    def with_lengths(self, options: Options, prompt: Prompt) -> Options:
        return with_lengths(options, prompt.ids.shape[1], self.description["max_length"], self._asks_length)

    def extend(self, cache: Cache, prompt: Prompt, options: Options, rule: Rule | None = None) -> Generated:
        options = self.with_lengths(options, prompt)
        scorer = Scorer(options, prompt, self.description["vocabulary"], rule)
        if max(len(prompt.ids), options.num_beams, options.num_return_sequences) > 1:
            self.check_safe("batches", "several rows or beams", "Generate one text at a time, with one beam")
        if options.num_beams == 1:
            return search(cache, prompt, options, scorer, self.streamer)
        self.check_safe("beams", "beams", "Pass num_beams=1")
        if self.streamer is not None:
            raise TccError("a streamer cannot follow a beam search, whose best text changes.\nPass num_beams=1.")
        return beam_search(cache, prompt, options, scorer)

    def check_safe(self, feature: str, what: str, remedy: str) -> None:
        if reason := self.description["unsafe"].get(feature):
            raise TccError(f"this generator does not take {what}: {reason}.\n{remedy}.")

    def read_ids(self, name: str, given: Any, rows: int | None = None) -> np.ndarray:
        ids = read_ids(name, given, self.description["vocabulary"], self.description["max_length"])
        if rows not in (None, len(ids)):
            raise TccError(f"{name} has {len(ids)} rows, but the input has {rows}.\nPass one for each.")
        return ids

    def _decoder_start(self, options: Options, rows: int) -> np.ndarray:
        ids = options.decoder_start_token_id or (() if options.bos_token_id is None else (options.bos_token_id,))
        start = self.read_ids("decoder_start_token_id", [[x] for x in (ids * rows if len(ids) == 1 else ids)], rows)
        if self.decoder_ids is None:
            return start
        given = self.read_ids("decoder_input_ids", self.decoder_ids, rows)
        return np.hstack([start, given]) if (given[:, :1] != start).all() else given


class Converting:
    """Gives a streamer its tokens as the caller's kind of tensor."""

    def __init__(self, streamer: Any, convert: Callable[[np.ndarray], Any]) -> None:
        self.put, self.end = lambda ids: streamer.put(convert(ids)), streamer.end
