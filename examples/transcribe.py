"""Transcribes a WAV file of any length with whisper-tiny. It needs `pip install transformers soundfile soxr`.

python examples/transcribe.py speech.wav
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from transformers import AutoFeatureExtractor

import tcc

NAME = "openai/whisper-tiny"


def read_sound(path: str, rate: int) -> np.ndarray:
    """One channel of floats, at this many samples a second."""
    try:
        with Path(path).open("rb") as file:
            samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        sys.exit(f"error: cannot read '{path}': {error.strerror}.")
    except soundfile.LibsndfileError as error:
        sys.exit(f"error: cannot read '{path}' as sound: {error.error_string} Save it as a WAV file.")
    if not samples.size:
        sys.exit(f"error: '{path}' holds no sound.")
    return soxr.resample(samples.mean(1), own_rate, rate)


def transcribe(generator: Any, extractor: Any, sound: np.ndarray) -> str:
    # Whisper hears 30 seconds at a time. It goes through a longer sound by the timestamps that it writes.
    is_long = len(sound) > extractor.n_samples
    options = {"truncation": False, "padding": "longest", "return_attention_mask": True} if is_long else {}
    features = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="np", **options)
    tokens = generator.generate(**features, return_timestamps=is_long)
    return generator.tokenizer.decode(tokens[0], skip_special_tokens=True).strip()


def main(path: str) -> None:
    extractor = AutoFeatureExtractor.from_pretrained(NAME)
    sound = read_sound(path, extractor.sampling_rate)
    print(transcribe(tcc.compile_generator(NAME), extractor, sound))


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
