"""Extends each row of a prompt by its likeliest token, or by one that is drawn, until it ends."""

import time
from typing import Any

import numpy as np

from tcc.generation.cache import Cache
from tcc.generation.inputs import Prompt
from tcc.generation.options import Options
from tcc.generation.sampling import Random, draw, narrowed
from tcc.generation.scores import Scorer, log_softmax


class Generated(dict[str, Any]):
    """What `generate` gives with `return_dict_in_generate`. A field that was not asked for is None."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("sequences", "sequences_scores", "scores", "logits", "beam_indices"):
            raise AttributeError(f"the result of generate has no field {name!r}")
        return self.get(name)

    def note(self, options: Options, name: str, step: np.ndarray) -> None:
        """Keep one step's "scores" or "logits", if they are wanted."""
        if options.return_dict_in_generate and getattr(options, f"output_{name}"):
            self.setdefault(name, []).append(step.copy())


class Text:
    """Rows of tokens, with room that grows."""

    def __init__(self, ids: np.ndarray) -> None:
        self._room = self.tokens = ids

    def append(self, ids: list[int]) -> None:
        if (length := self.tokens.shape[1]) == self._room.shape[1]:
            self._room = np.tile(self._room, 2)
        self._room[:, length] = ids
        self.tokens = self._room[:, : length + 1]


def search(cache: Cache, prompt: Prompt, options: Options, scorer: Scorer, streamer: Any) -> Generated:
    deadline, result = time.monotonic() + options.max_time, Generated()
    origins = np.arange(len(prompt.ids)).repeat(options.num_return_sequences)
    text, random = Text(prompt.ids[origins]), Random(options.seed if options.do_sample else 0)
    if streamer:
        streamer.put(text.tokens.copy())
    scores = cache.start(prompt)
    if options.num_return_sequences > 1:
        cache.select(origins)
        scores = scores[origins]
    rows = list(range(len(origins)))  # those that the cache still holds
    is_open, ends = [True] * len(rows), set(options.eos_token_id)
    while True:
        result.note(options, "logits", scores)
        scorer(text.tokens if len(rows) == len(origins) else text.tokens[rows], scores, cache.origins)
        if options.return_dict_in_generate and options.output_scores:
            final = narrowed(scores, options) if options.do_sample else scores
            result.note(options, "scores", log_softmax(final) if options.renormalize_logits else final)
        if options.do_sample:
            chances = random.uniform(len(origins))[rows]
            chosen = [draw(row, options, chance) for row, chance in zip(scores, chances, strict=True)]
        else:
            chosen = scores.argmax(1).tolist()
        ids = [options.pad_token_id or 0] * len(origins)
        for row, token in zip(rows, chosen, strict=True):
            if is_open[row]:
                ids[row], is_open[row] = token, token not in ends
        text.append(ids)
        if streamer:
            streamer.put(np.array(ids))
        if not any(is_open) or text.tokens.shape[1] == options.max_length or time.monotonic() > deadline:
            break
        if sum(is_open) < len(rows) and cache.is_divisible and not options.records_steps:
            cache.select(np.flatnonzero([is_open[row] for row in rows]))
            rows = [row for row in rows if is_open[row]]
        scores = cache.advance([ids[row] for row in rows])
    if streamer:
        streamer.end()
    return Generated(sequences=text.tokens.copy(), **result)
