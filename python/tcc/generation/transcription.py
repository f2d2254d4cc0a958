"""The conventions of Whisper's `generate`: a prompt of language and task, timestamps, and audio in windows.

Each window is decoded apart. Where it ends inside a phrase, the next starts at the last pair of timestamps.
"""

from functools import partial
from typing import Any

import numpy as np

from tcc.generation.cache import Cache
from tcc.generation.inputs import Prompt, as_array, read_mask, read_source, unpadded
from tcc.generation.options import NEW_TOKENS, Options
from tcc.generation.request import Request
from tcc.generation.search import Generated
from tcc.relay_ir.errors import TccError

_OWN_SETTINGS = (
    *("language", "task", "return_timestamps", "prompt_ids", "is_multilingual", "lang_to_id", "task_to_id"),
    *("forced_decoder_ids", "no_timestamps_token_id", "max_initial_timestamp_index"),
    *("prev_sot_token_id", "alignment_heads"),  # which serve only options that are refused
)


class Transcription:
    def __init__(self, request: Request) -> None:
        self._request, self._facts = request, request.description["transcription"]
        self._own = own = {name: request.settings.pop(name, None) for name in _OWN_SETTINGS}
        self._features = read_source(request.encoder, request.given, None)[0]
        self._window: int = request.encoder[0]["shape"][-1]
        rows, frames = len(self._features), self._features.shape[-1]
        self._ends = np.full(rows, frames)
        if frames > self._window:
            if own["return_timestamps"] is False:
                raise TccError(
                    f"audio of more than {self._window} frames is cut at timestamps.\nPass return_timestamps=True."
                )
            if rows > 1 and request.mask is None:
                raise TccError("a batch of long audio needs an attention_mask.\nAsk the processor to return it.")
            own["return_timestamps"] = True
            self._ends = read_mask(request.mask, (rows, frames)).sum(1) if rows > 1 else self._ends
        if own["return_timestamps"] not in (None, False, True):
            raise TccError(f"return_timestamps is {own['return_timestamps']!r}.\nPass True or False.")
        if own["return_timestamps"] and own["no_timestamps_token_id"] is None:
            raise TccError("the generation config has no no_timestamps_token_id.\nPass one, or go without timestamps.")
        self._first_time = (own["no_timestamps_token_id"] or request.description["vocabulary"]) + 1

    def run(self, cache: Cache) -> Generated:
        request, options = self._request, self.options()
        usual = self._starts(cache, options)
        if (leading := self._own["prompt_ids"]) is not None:
            leading = request.read_ids("prompt_ids", as_array("prompt_ids", leading).reshape(1, -1))
            usual = np.hstack([leading.repeat(len(usual), 0), usual])
        given = request.decoder_ids  # which are for the first window
        starts = usual if given is None else request.read_ids("decoder_input_ids", given, len(usual))
        rows = np.arange(len(starts)).repeat(options.num_return_sequences)
        options, seeks, most = options._replace(num_return_sequences=1), np.zeros_like(rows), self._facts["positions"]
        texts: list[list[int]] = [[] for _ in rows]
        while len(going := np.flatnonzero(seeks < self._ends[rows])):
            # The length that was asked for does not count the prompt, and grows by it again with each window.
            length = min((options.max_length or NEW_TOKENS) + min(most // 2 - 1, starts.shape[1]), most)
            options = options._replace(max_length=length)
            prompt = unpadded(starts[rows[going]], [self._windows(rows[going], seeks[going])])
            rule = partial(self._keep_time, options, starts.shape[1]) if self._own["return_timestamps"] else None
            result = request.extend(cache, prompt, options, rule)
            for row, tokens in zip(going, result["sequences"][:, starts.shape[1] :].tolist(), strict=True):
                kept, frames = self._whole_phrases(_without_end(tokens, options))
                texts[row] += kept
                seeks[row] += frames
            starts = usual
        if options.return_dict_in_generate:
            return result
        longest, padding = max(map(len, texts)), [options.pad_token_id or 0]
        return Generated(sequences=np.array([x + padding * (longest - len(x)) for x in texts], np.int64))

    def options(self) -> Options:
        """Only a temperature among the keywords turns sampling on."""
        request = self._request
        samples = bool(request.keywords.get("temperature"))
        if request.keywords.get("do_sample") not in (None, samples):
            raise TccError("this model samples if and only if temperature is above 0.\nPass that, without do_sample.")
        request.settings |= {"do_sample": True, "num_beams": 1} if samples else {"do_sample": False}
        options = request.options()
        if options.return_dict_in_generate and self._own["return_timestamps"]:
            raise TccError("return_dict_in_generate is not implemented with timestamps.\nLeave it out.")
        if options.records_steps and options.num_beams > 1:
            raise TccError("output_scores and output_logits are not implemented for beams over audio.\nLeave them out.")
        return options

    def first_prompt(self, cache: Cache, options: Options) -> Prompt:
        """For a caller who decodes one window, with no timestamps."""
        if self._own["return_timestamps"]:
            raise TccError(
                f"timestamps and audio of more than {self._window} frames need Python.\nUse a shorter sample."
            )
        rows = np.arange(len(self._features))
        return unpadded(self._starts(cache, options), [self._windows(rows, 0 * rows)])

    def _windows(self, rows: np.ndarray, seeks: np.ndarray) -> np.ndarray:
        windows = np.zeros((len(rows), *self._features.shape[1:-1], self._window), self._features.dtype)
        for window, row, seek in zip(windows, rows, seeks, strict=True):
            part = self._features[row, ..., seek : min(seek + self._window, self._ends[row])]
            window[..., : part.shape[-1]] = part
        return windows

    def _starts(self, cache: Cache, options: Options) -> np.ndarray:
        """For each row: the start, the language, the task, and the token that turns timestamps off."""
        own, count = self._own, len(self._features)
        language, task, tasks = own["language"], own["task"], own["task_to_id"] or {}
        if own["is_multilingual"] is False and (language or task):
            raise TccError("this model knows only English.\nLeave language and task out.")
        rest: list[Any] = []
        if language is None and task is None:
            forced = own["forced_decoder_ids"] or self._facts["forced_decoder_ids"] or []
            if [place for place, _ in forced] != list(range(1, len(forced) + 1)):
                raise TccError("forced_decoder_ids does not count up from 1.\nPass language and task in its place.")
            rest = [token for _, token in forced]
        languages, rest = [rest[0] if rest else None] * count, rest[1:]
        start = list(options.decoder_start_token_id[:1])
        if language is not None:
            names = language if isinstance(language, list | tuple) else [language] * count
            if len(names) != count:
                raise TccError(f"language has {len(names)} items, but the batch has {count}.\nPass one for each.")
            languages = list(map(self._language_id, names))
        elif own["lang_to_id"] and languages[0] is None:
            rows, known = np.arange(count), np.sort(list(own["lang_to_id"].values()))
            first = self._request.read_ids("decoder_start_token_id", [start] * count)
            logits = cache.start(unpadded(first, [self._windows(rows, 0 * rows)]))
            languages = known[logits[:, known].argmax(1)].tolist()
        if task is not None and task not in tasks:
            raise TccError(f"this model has no task {task!r}.\nChoose one of {list(tasks)}, or leave it out.")
        if task is not None or (language is not None and tasks):
            rest.append(tasks[task or "transcribe"])
        if rest[-1:] == [own["no_timestamps_token_id"]]:
            rest.pop()
        rest += [] if own["return_timestamps"] else [own["no_timestamps_token_id"]]
        # Where there are no languages, that token may be forced in the place of one.
        starts = [[*start, None if x == own["no_timestamps_token_id"] else x, *rest] for x in languages]
        return self._request.read_ids("the prompt", [[x for x in row if x is not None] for row in starts])

    def _language_id(self, language: Any) -> int:
        known, name = self._own["lang_to_id"] or {}, str(language).lower()
        if (token := name if name in known else f"<|{self._facts['languages'].get(name, name)}|>") not in known:
            raise TccError(
                f"this model has no language {language!r}.\n"
                f"Leave it out, or choose one of: {', '.join(sorted(x.strip('<|>') for x in known))}."
            )
        return known[token]

    def _keep_time(self, options: Options, beginning: int, tokens: np.ndarray, scores: np.ndarray) -> None:
        """Timestamps open the text, come in pairs, never go back, and win when together they outweigh each word."""
        first, latest = self._first_time, self._own["max_initial_timestamp_index"]
        scores[:, first - 1] = -np.inf
        for row, text in zip(scores, tokens[:, beginning:], strict=True):
            is_time = [True, *(text >= first).tolist()]
            closes = is_time[-2:] == [False, True]
            if not len(text):
                row[:first] = -np.inf
                row[len(row) if latest is None else first + latest + 1 :] = -np.inf
            elif is_time[-1]:
                row[slice(options.eos_token_id[0]) if closes else slice(first, None)] = -np.inf
            if len(times := text[text >= first]):
                row[first : times[-1] + (not closes)] = -np.inf
            if np.logaddexp.reduce(row[first:]) > row[:first].max():
                row[:first] = -np.inf

    def _whole_phrases(self, tokens: list[int]) -> tuple[list[int], int]:
        """A window's tokens up to the end of its last whole phrase, and the frames that they cover."""
        is_time = [token >= self._first_time for token in tokens]
        pairs = [place for place in range(1, len(tokens)) if is_time[place - 1] and is_time[place]]
        if not pairs or is_time[-2:] == [False, True]:
            return tokens, self._window
        frames = (tokens[pairs[-1] - 1] - self._first_time) * self._facts["frames_per_timestamp"]
        return tokens[: pairs[-1] + 1], frames or self._window  # or else the same window would come for ever


def _without_end(tokens: list[int], options: Options) -> list[int]:
    if tokens[-1] == options.pad_token_id:
        tokens = tokens[: len(tokens) - tokens.count(tokens[-1]) + (tokens[-1] in options.eos_token_id)]
    return tokens[:-1] if tokens and tokens[-1] in options.eos_token_id else tokens
