"""Fills a folder with all that the race reads. What is there already is kept, so remove what is to be made again."""

import io
import shutil
import subprocess
import sys
import wave
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

SMALL, LARGE, WHISPER = "smollm2-135m", "llama-1b", "whisper-tiny"
HUB_NAMES = {SMALL: "HuggingFaceTB/SmolLM2-135M-Instruct", WHISPER: "openai/whisper-tiny"}
PRECISIONS = {"fp16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
"""Each of tcc's, and llama.cpp's format of as many bits."""
FEATURES = "speech.npy"

_PASSAGE = Path(__file__).parents[1] / "precision" / "passage.txt"
_LLAMA_1B = {  # the shape of Llama 3.2 1B
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def prepare(folder: Path, peer: Path, models: Sequence[str], precisions: Sequence[str]) -> None:
    for model in models:
        home = folder / model
        checkpoint = checkpoint_of(folder, model)
        for precision in ["float32"] * (model == WHISPER) or precisions:
            _made(home / f"{precision}.tcc", partial(_convert, checkpoint, precision))
            if model == WHISPER:
                _made(home / FEATURES, partial(_save_speech, checkpoint))
            else:
                halves = _made(home / "fp16.gguf", partial(_write_halves, checkpoint))
                _made(home / f"{precision}.gguf", partial(_quantize, peer, halves, PRECISIONS[precision]))


def checkpoint_of(folder: Path, model: str) -> Path:
    return _made(folder / model / "checkpoint", partial(_save_checkpoint, model))


def _made(path: Path, make: Callable[[Path], None]) -> Path:
    """It gets its name only once it is whole."""
    if not path.exists():
        print(f"making {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(unfinished := path.with_name(f"unfinished-{path.name}"), ignore_errors=True)
        make(unfinished)
        unfinished.rename(path)
    return path


def _save_checkpoint(model: str, path: Path) -> None:
    import torch
    import transformers

    if model == LARGE:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**_LLAMA_1B)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    else:
        kind = transformers.AutoModelForSpeechSeq2Seq if model == WHISPER else transformers.AutoModelForCausalLM
        kind.from_pretrained(HUB_NAMES[model]).save_pretrained(path)
        transformers.AutoProcessor.from_pretrained(HUB_NAMES[model]).save_pretrained(path)


def _save_speech(checkpoint: Path, path: Path) -> None:
    """Whisper's features of the first 30 seconds of a passage, as espeak-ng reads it."""
    import transformers

    spoken = subprocess.run(["espeak-ng", "--stdout", "-f", _PASSAGE], check=True, capture_output=True).stdout
    with wave.open(io.BytesIO(spoken)) as sound:
        rate, samples = sound.getframerate(), np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 2**15
    extractor = transformers.AutoFeatureExtractor.from_pretrained(checkpoint)
    times = np.arange(extractor.n_samples) / extractor.sampling_rate
    resampled = np.interp(times * rate, np.arange(len(samples)), samples)
    np.save(path, extractor(resampled, sampling_rate=extractor.sampling_rate, return_tensors="np").input_features)


def _write_halves(checkpoint: Path, path: Path) -> None:
    from benchmarks.generation.gguf_files import write_gguf

    write_gguf(checkpoint, path)


def _convert(checkpoint: Path, precision: str, path: Path) -> None:
    options = [] if precision == "float32" else ["--precision", precision]
    subprocess.run([sys.executable, "-m", "tcc", "convert", checkpoint, "-o", path, *options], check=True)


def _quantize(peer: Path, source: Path, kind: str, path: Path) -> None:
    subprocess.run([peer / "llama-quantize", source, path, kind], check=True, capture_output=True)
