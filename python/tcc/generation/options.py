"""The options of `generate`, with the names, defaults and precedence that transformers gives them."""

import math
import operator
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from tcc.generation.inputs import check_ids
from tcc.relay_ir.errors import TccError

Ids = tuple[int, ...]


class Options(NamedTuple):
    """Each default here turns its option off."""

    max_length: int | None = None
    max_new_tokens: int | None = None
    min_length: int = 0
    min_new_tokens: int | None = None
    max_time: float = math.inf
    bos_token_id: int | None = None
    eos_token_id: Ids = ()
    pad_token_id: int | None = None
    decoder_start_token_id: Ids = ()
    do_sample: bool = False
    seed: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    sequence_bias: tuple[tuple[Ids, float], ...] = ()
    bad_words_ids: tuple[Ids, ...] = ()
    suppress_tokens: Ids = ()
    begin_suppress_tokens: Ids = ()
    forced_bos_token_id: Ids = ()
    forced_eos_token_id: Ids = ()
    remove_invalid_values: bool = False
    renormalize_logits: bool = False
    return_dict_in_generate: bool = False
    output_scores: bool = False
    output_logits: bool = False

    @property
    def records_steps(self) -> bool:
        return self.return_dict_in_generate and (self.output_scores or self.output_logits)


_DEFAULTS = {"top_k": 50}
NEW_TOKENS = 20
# These say only how transformers would compute the same tokens, or belong to a mode that is refused.
_WITHOUT_EFFECT = {
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "compile_config"),
    *("disable_compile", "continuous_batching_config", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size"),
    *("transformers_version", "_from_model_config", "_commit_hash", "_original_object_hash"),
}
# Any other option that is not implemented is off when it is None or False.
_OFF_AT = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "encoder_repetition_penalty": 1, "guidance_scale": 1}
_OFF_AT |= {"num_beam_groups": 1, "diversity_penalty": 0, "penalty_alpha": 0}
_OF_SAMPLING = {"typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"}


def merged(description: Mapping[str, Any], config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The model's generation config, under the caller's, under the keywords. Only a keyword can unset an option."""
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping | None):
        raise TccError(f"generation_config is a {type(config).__name__}.\nPass a GenerationConfig or a dict.")
    layers = (_DEFAULTS, description["generation_config"], config or {})
    settings = {name: value for layer in layers for name, value in layer.items() if value is not None}
    settings = {name: value for name, value in settings.items() if name not in description["unread_options"]}
    return {name: value for name, value in {**settings, **overrides}.items() if value is not None}


def read_options(settings: Mapping[str, Any], vocabulary: int) -> Options:
    if settings.get("cache_implementation") == "quantized":
        raise _not_implemented("cache_implementation", "quantized")
    values, idle = {}, _WITHOUT_EFFECT if settings.get("do_sample") else _WITHOUT_EFFECT | _OF_SAMPLING
    for name, value in settings.items():
        if name in _READERS:
            wanted, read = _READERS[name]
            try:
                values[name] = read(value)
            except (TypeError, ValueError) as error:
                raise TccError(f"{name} is {value!r}.\nPass {wanted}.") from error
        elif not (name in idle or value is False or (isinstance(value, Real) and value == _OFF_AT.get(name))):
            raise _not_implemented(name, value)
    options = Options(**values)
    if options.pad_token_id is None and options.eos_token_id:
        options = options._replace(pad_token_id=options.eos_token_id[0])
    _check_together(options, vocabulary)
    return options


def with_lengths(options: Options, prompt: int, most: int, is_asked_for: bool) -> Options:
    """With `min_length` and `max_length` as totals. Unless the caller asked for more, the end is at `most`."""
    if options.max_new_tokens is not None:
        wanted, name = prompt + options.max_new_tokens, "max_new_tokens"
    else:
        wanted, name = options.max_length or prompt + NEW_TOKENS, "max_length"
    if prompt >= most:
        raise TccError(
            f"the prompt has {prompt} tokens, which fills this generator's max_length of {most}.\n"
            "Shorten it, or compile with a greater max_length if the model allows one."
        )
    if wanted > most and is_asked_for:
        raise TccError(
            f"{name} asks for {wanted} tokens with the prompt's {prompt}, but this generator's max_length is {most}.\n"
            f"Pass max_new_tokens={most - prompt} or fewer, or compile with a greater max_length if the model allows."
        )
    if prompt >= wanted:
        raise TccError(f"the prompt has {prompt} tokens, and max_length is {wanted}.\nPass max_new_tokens instead.")
    least = options.min_length if options.min_new_tokens is None else prompt + options.min_new_tokens
    return options._replace(min_length=least, max_length=min(wanted, most))


def _not_implemented(name: str, value: Any) -> TccError:
    shown = f"={value!r}" if isinstance(value, Real | str) else ""
    return TccError(
        f"generate does not implement the option {name}{shown}.\n"
        f"Leave it out. If it comes from the model's generation config, pass {name}=None, or take it out of that and "
        "compile again."
    )


def _check_together(options: Options, vocabulary: int) -> None:
    if options.do_sample and not options.temperature:
        raise TccError("temperature is 0, with do_sample.\nPass do_sample=False to take the likeliest token.")
    if options.num_return_sequences > options.num_beams and not (options.do_sample and options.num_beams == 1):
        raise TccError(
            f"num_return_sequences is {options.num_return_sequences}, but num_beams is {options.num_beams}.\n"
            "Pass as many beams, or do_sample=True with one."
        )
    named = {
        "bad_words_ids": sum(options.bad_words_ids, ()),
        "sequence_bias": sum((ids for ids, _ in options.sequence_bias), ()),
        "forced_bos_token_id": options.forced_bos_token_id,
        "forced_eos_token_id": options.forced_eos_token_id,
    }
    for name, ids in named.items():
        if ids:
            check_ids(name, np.array(ids), vocabulary)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _number(kind: Any, low: float = -math.inf, high: float = math.inf) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not isinstance(value := _plain(value), kind) or not low <= value <= high:
            raise ValueError
        return value

    return read


def _ids(value: Any) -> Ids:
    return tuple(map(operator.index, [value] if isinstance(value := _plain(value), int) else value))


def _words(value: Any) -> tuple[Ids, ...]:
    if not all(words := tuple(_ids(list(word)) for word in _plain(value))):
        raise ValueError
    return words


def _biases(value: Any) -> tuple[tuple[Ids, float], ...]:
    pairs = value.items() if isinstance(value, Mapping) else value
    return tuple({_words([ids])[0]: float(bias) for ids, bias in pairs}.items())


def _one_of(*choices: Any) -> Callable[[Any], Any]:
    return lambda value: choices[choices.index(value)]


_READERS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    name: (wanted, read)
    for names, wanted, read in (
        ("max_length max_new_tokens num_beams num_return_sequences", "a whole number from 1", _number(Integral, 1)),
        ("min_length min_new_tokens top_k seed", "a whole number from 0", _number(Integral, 0)),
        ("no_repeat_ngram_size encoder_no_repeat_ngram_size", "a whole number from 0", _number(Integral, 0)),
        ("bos_token_id pad_token_id", "a token's id", _number(Integral)),
        ("eos_token_id decoder_start_token_id suppress_tokens begin_suppress_tokens", "an id or a list of ids", _ids),
        ("forced_bos_token_id forced_eos_token_id", "an id or a list of ids", _ids),
        ("temperature max_time", "a number from 0", _number(Real, 0)),
        ("repetition_penalty", "a number above 0", _number(Real, math.ulp(0))),
        ("length_penalty", "a number", _number(Real)),
        ("top_p min_p", "a number from 0 to 1", _number(Real, 0, 1)),
        ("bad_words_ids", "a list of lists of ids", _words),
        ("sequence_bias", "a list of [ids, bias]", _biases),
        ("early_stopping", "True, False or 'never'", _one_of(False, True, "never")),
        ("do_sample remove_invalid_values renormalize_logits", "True or False", _one_of(False, True)),
        ("return_dict_in_generate output_scores output_logits", "True or False", _one_of(False, True)),
    )
    for name in names.split()
}
