"""Beam search: each row of a prompt keeps its few best continuations, and the few best that have ended."""

import time
from typing import NamedTuple

import numpy as np

from tcc.generation.cache import Cache
from tcc.generation.inputs import Prompt
from tcc.generation.options import Options
from tcc.generation.sampling import Random, best_score, highest, narrowed
from tcc.generation.scores import Scorer, log_softmax
from tcc.generation.search import Generated

_HOPELESS = np.float32(-1e9)


class _Beam(NamedTuple):
    score: np.float32
    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()
    """The beam that each token was added to."""

    def rank(self) -> tuple[np.float32, bool]:
        """The lower, the better. Where forced tokens leave too few texts, a repeated one is better than none."""
        return -self.score, not self.tokens


class _Beams:
    """Those of one row of the prompt."""

    def __init__(self, options: Options, most_tokens: int, random: Random) -> None:
        self._options, self._most_tokens, self._random = options, most_tokens, random
        # They start alike, so only the first may be continued.
        self.running = [_Beam(np.float32(0))] + [_Beam(_HOPELESS)] * (options.num_beams - 1)
        self.ended, self.is_done = [_Beam(_HOPELESS)] * options.num_beams, False

    def extend(self, scores: np.ndarray, is_last: bool) -> None:
        options, width, running = self._options, self._options.num_beams, []
        totals = (scores + np.array([beam.score for beam in self.running])[:, None]).ravel()
        for rank, place in enumerate(self._best(totals, width * _spread(options))):
            parent, token = divmod(place, scores.shape[1])
            beam = _Beam(totals[place], (*self.running[parent].tokens, token), (*self.running[parent].parents, parent))
            if token not in options.eos_token_id and not is_last:
                running.append(beam)
                continue
            running.append(beam._replace(score=beam.score + _HOPELESS))
            if rank < width and not self.is_done:
                self.ended.append(beam._replace(score=beam.score / len(beam.tokens) ** options.length_penalty))
        self.running, self.ended = (sorted(x, key=_Beam.rank)[:width] for x in (running, self.ended))
        self.is_done = self.is_done or is_last or not self._may_improve()

    def _best(self, totals: np.ndarray, count: int) -> list[int]:
        best_score(totals)
        keys = totals
        if self._options.do_sample:  # the highest under Gumbel noise are a draw without replacement
            keys, possible = totals.astype(np.float64), np.flatnonzero(totals > -np.inf)
            keys[possible] -= np.log(-np.log(self._random.uniform(len(possible))))
        places = highest(keys, count)
        places = places[np.argsort(-keys[places], kind="stable")[:count]]
        return places[np.argsort(-totals[places], kind="stable")].tolist()

    def _may_improve(self) -> bool:
        options, best, worst = self._options, self.running[0], self.ended[-1]
        if options.early_stopping is True and worst.tokens:
            return False
        is_patient = options.early_stopping == "never" and options.length_penalty > 0
        length = self._most_tokens if is_patient else len(best.tokens)
        return bool(best.score / length**options.length_penalty > worst.score)


def _spread(options: Options) -> int:
    """The continuations to look at for each beam, so that one goes on even if every stop token is among the best."""
    return 1 + max(len(options.eos_token_id), 1)


def beam_search(cache: Cache, prompt: Prompt, options: Options, scorer: Scorer) -> Generated:
    assert options.max_length is not None
    deadline, result, width = time.monotonic() + options.max_time, Generated(), options.num_beams
    random = Random(options.seed if options.do_sample else 0)
    searches = going = [_Beams(options, options.max_length - prompt.ids.shape[1], random) for _ in prompt.ids]
    rows = np.arange(len(prompt.ids)).repeat(width)
    logits, tokens = cache.start(prompt)[rows], prompt.ids[rows]
    cache.select(rows)
    while True:
        result.note(options, "logits", logits)
        scorer(tokens, scores := log_softmax(logits), cache.origins)
        if options.do_sample:
            scores = narrowed(scores, options, _spread(options))
        if options.renormalize_logits:
            scores = log_softmax(scores)
        result.note(options, "scores", scores)
        is_last = tokens.shape[1] + 1 == options.max_length or time.monotonic() > deadline
        for beams, part in zip(going, scores.reshape(len(going), width, -1), strict=True):
            beams.extend(part, is_last)
        if all(beams.is_done for beams in going):
            return Generated(_best_ended(searches, prompt, options), **result)
        keeps_all = options.records_steps or not cache.is_divisible
        kept = [(number, beams) for number, beams in enumerate(going) if keeps_all or not beams.is_done]
        going = [beams for _, beams in kept]
        rows = np.array([number * width + beam.parents[-1] for number, beams in kept for beam in beams.running])
        ids = [beam.tokens[-1] for beams in going for beam in beams.running]
        tokens = np.column_stack([tokens[rows], ids])
        cache.select(rows)
        logits = cache.advance(ids)


def _best_ended(searches: list[_Beams], prompt: Prompt, options: Options) -> dict[str, np.ndarray]:
    count = options.num_return_sequences
    best = [beam for beams in searches for beam in beams.ended[:count]]
    # As in transformers, a padding token of 0 counts as none here.
    padding = (options.pad_token_id or options.eos_token_id[0]) if options.eos_token_id else -1
    tokens = np.full((len(best), max(len(beam.tokens) for beam in best)), padding)
    parents = np.full(tokens.shape, -1, np.int32)
    for row, beam in enumerate(best):
        tokens[row, : len(beam.tokens)] = beam.tokens
        parents[row, : len(beam.tokens)] = np.add(beam.parents, row // count * options.num_beams)
    scores = {"sequences_scores": np.array([beam.score for beam in best])} if options.output_scores else {}
    return {"sequences": np.hstack([prompt.ids.repeat(count, 0), tokens]), **scores, "beam_indices": parents}
