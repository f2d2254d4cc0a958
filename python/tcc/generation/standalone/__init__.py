"""Saves a generator with a Makefile, an example program and a sample: a C compiler alone can build and check it."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from tcc.generation.cache import Cache
from tcc.generation.generator import Generator
from tcc.generation.inputs import Prompt
from tcc.generation.options import NEW_TOKENS, Options
from tcc.generation.request import Request
from tcc.generation.standalone.header import generator_header
from tcc.generation.steps import Steps
from tcc.generation.transcription import Transcription
from tcc.relay_ir.errors import TccError
from tcc.saved.reading import StrPath
from tcc.saved.standalone import table, write_standalone

_SOURCES = ("example.c", "tcc_choose.h", "tcc_generate.c", "tcc_generate.h")
_FIELDS = (
    *("min_length", "eos_token_id", "forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens"),
    *("repetition_penalty", "no_repeat_ngram_size", "do_sample", "top_k", "temperature", "top_p", "min_p"),
)


def save_standalone_generator(
    generator: Generator, path: StrPath, inputs: Any, expected: Any, origin: Path | None = None
) -> None:
    """`inputs` is one row with no padding, and `expected` what the original's `generate` gives for it, greedily."""
    bundle = generator.module.bundle
    request = Request(bundle.manifest, inputs, None, {})
    if generator.description["transcription"]:
        transcription = Transcription(request)
        options = transcription.options()
        prompt = transcription.first_prompt(Cache(Steps(generator.module, generator.description)), options)
        # The first prompt is not among the tokens that the original gives, and does not count towards its length.
        skipped, options = 0, options._replace(max_length=(options.max_length or NEW_TOKENS) + prompt.ids.shape[1])
    else:
        prompt = request.prompt(options := request.options())
        skipped = prompt.ids.shape[1]
    if len(prompt.ids) > 1 or not prompt.mask.all():
        raise TccError("the standalone build generates one text at a time.\nGive it a sample of one row, unpadded.")
    if not len(tokens := request.read_ids("the expected text", expected, 1)[0, skipped:]):
        raise TccError("the sample has no new tokens to check.\nChoose an input that the model continues.")
    files = {name: Path(__file__).with_name(name).read_bytes() for name in _SOURCES}
    files["tcc_generator.h"] = generator_header(bundle.manifest, _defaults(options, prompt, generator)).encode()
    source = prompt.source[0] if prompt.source else np.zeros((1, 0))
    shape = request.encoder[0]["shape"] if request.encoder else source.shape
    length = next((n for n, dim in zip(source.shape[1:], shape[1:], strict=True) if not isinstance(dim, int)), 0)
    # One more is allowed where the original did not end by force, or this would.
    most = min(len(tokens) + (tokens[-1] not in options.forced_eos_token_id), generator.max_length - prompt.ids.size)
    lines = [
        "/* What example.c needs to know of its sample. sample.bin has the encoder's input, if there is one. */",
        f"enum {{ PROMPT_COUNT = {prompt.ids.size}, EXPECTED_COUNT = {len(tokens)}, MAX_NEW_TOKENS = {most} }};",
        f"enum {{ SOURCE_LENGTH = {length}, ENCODES_IDS = {int(source.dtype.kind == 'i')} }};",
        table("prompt", prompt.ids[0]),
        table("expected", tokens),
    ]
    write_standalone(bundle, path, files, lines, source.tobytes(), origin)


def _defaults(options: Options, prompt: Prompt, generator: Generator) -> dict[str, Any]:
    lacking = {
        "sequence_bias": options.sequence_bias,
        "encoder_no_repeat_ngram_size": options.encoder_no_repeat_ngram_size,
        "bad_words_ids of several tokens": [word for word in options.bad_words_ids if len(word) > 1],
    }
    if name := next(filter(lacking.get, lacking), None):
        raise TccError(
            f"the standalone build does not implement {name}, which the model's generation config has.\n"
            "Take that out of the config, or save the generator without standalone."
        )
    if options.num_beams > 1:
        warnings.warn(f"the model asks for {options.num_beams} beams, and the standalone build has one.", stacklevel=3)
    banned = [word[0] for word in options.bad_words_ids if word[0] not in options.eos_token_id]
    most, new_tokens = generator.max_length, options.max_new_tokens or (0 if options.max_length else NEW_TOKENS)
    return {
        "prompt": tuple(prompt.ids[0].tolist()) if prompt.source else (),
        "max_new_tokens": new_tokens if new_tokens < most else 0,
        "max_length": min(options.max_length or most, most),
        "min_new_tokens": options.min_new_tokens or 0,
        "suppress_tokens": (*options.suppress_tokens, *banned),
        **{name: getattr(options, name) for name in _FIELDS},
    }
