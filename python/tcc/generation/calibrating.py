"""Feeds a generator's calibration data through its entries, as `generate` would."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tcc.generation.cache import Cache
from tcc.generation.inputs import as_array, unpadded
from tcc.generation.request import Request
from tcc.generation.steps import Steps
from tcc.generation.transcription import Transcription
from tcc.module import Module
from tcc.relay_ir.errors import TccError


def feed(samples: Iterable[Any], description: dict[str, Any], probe: Module) -> None:
    manifest, steps, number = probe.bundle.manifest | {"generator": description}, Steps(probe, description), 0
    for number, sample in enumerate(samples, 1):
        try:
            _feed_one(manifest, steps, sample)
        except TccError as error:
            cause = str(error).partition("\n")[0]
            raise TccError(
                f"calibration sample {number} does not suit the model: {cause}\n"
                "Give each sample as token ids, or as a dict of the inputs of generate."
            ) from error
    if not number:
        raise TccError("the calibration data is empty.\nPass at least one input, or leave calibration out.")


def _feed_one(manifest: dict[str, Any], steps: Steps, sample: Any) -> None:
    """Each text has a cache of its own, so that a shared prefix counts as often as it comes."""
    inputs, keywords = (None, dict(sample)) if isinstance(sample, Mapping) else (sample, {})
    request = Request(manifest, inputs, {"num_beams": 1, "num_return_sequences": 1, "do_sample": False}, keywords)
    request.given = np.atleast_2d(as_array("the sample", request.given))
    request.mask = None if request.mask is None else np.atleast_2d(as_array("attention_mask", request.mask))
    if not request.encoder:
        prompt = request.prompt(request.special_tokens())
        for ids, mask in zip(prompt.ids, prompt.mask, strict=True):
            Cache(steps).start(unpadded(ids[None, mask != 0], []))
    elif steps.description["transcription"]:
        Transcription(request).run(Cache(steps))
    elif request.decoder_ids is None:  # then the decoder learns from its own text
        request.run(Cache(steps))
    else:
        Cache(steps).start(request.prompt(request.special_tokens()))
