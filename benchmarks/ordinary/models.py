"""The table of models. Each is what its publisher ships, or what a standard tool makes of that."""

import logging
import subprocess
import sys
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Inputs = dict[str, Any] | tuple[Any, ...]


@dataclass(frozen=True)
class Ordinary:
    model: Any
    """The path of an ONNX file, which is held to ONNX Runtime, or a PyTorch model, which is held to eager."""
    inputs: Sequence[Inputs]
    """The example, then those that are checked. The last is timed too."""
    dynamic_shapes: Any = None
    tolerance: float = 1e-4
    """Of the largest difference, over the largest value of that output."""
    arrange: Callable[[list[np.ndarray]], list[np.ndarray]] = list
    """Puts one call's outputs in an order that rounding cannot change."""
    follows: float | None = None
    """If the last output is an inner value from which the original is to go on, the tolerance for that one."""


MODELS: dict[str, Callable[[Path], Ordinary]] = {}
"""Each takes a folder for the files that it makes."""
_random = np.random.default_rng


def _published(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def _optimise(source: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(str(path))


def _quantise(source: Path, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.getLogger(MatMulNBitsQuantizer.__module__).setLevel(logging.WARNING)
    quantizer = MatMulNBitsQuantizer(str(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def _minilm(tool: Callable[[Path, Path], None], folder: Path) -> Ordinary:
    if not (path := folder / "model.onnx").exists():
        tool(_published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)

    def sentences(batch: int, length: int) -> Inputs:
        mask = (np.arange(length) < length - 3 * np.arange(batch)[:, None]).astype(np.int64)
        ids = _random(length).integers(1000, 30000, mask.shape) * mask
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}

    return Ordinary(path, [sentences(1, 64), sentences(1, 5), sentences(3, 41), sentences(1, 128)], True)


def _silero(folder: Path) -> Ordinary:
    if not list(folder.glob("*.whl")):
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder, "silero-vad"]
        subprocess.run(download, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        path = Path(wheel.extract("silero_vad/data/silero_vad.onnx", folder))

    def chunk(batch: int, rate: int, seed: int) -> Inputs:
        times, noise = np.arange(rate * 36 // 1000) / rate, _random(seed).standard_normal
        sound = np.sin(times * 900) * np.sin(times * 70) / 2 + noise((batch, times.size)) / 50
        return {"input": np.float32(sound), "state": np.float32(noise((2, batch, 128)) / 3), "sr": np.array(rate)}

    return Ordinary(path, [chunk(1, 16000, 0), chunk(2, 8000, 1), chunk(3, 16000, 2), chunk(1, 16000, 3)], True)


def _piper(folder: Path) -> Ordinary:
    def phonemes(count: int) -> Inputs:
        ids = np.zeros((1, count), np.int64)
        ids[0, ::2] = _random(count).integers(14, 60, (count + 1) // 2)
        # The first and the last scale are those of its noise.
        return {"input": ids, "input_lengths": np.array([count]), "scales": np.float32([0, 1, 0])}

    path = _published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    return Ordinary(path, [phonemes(count) for count in (41, 9, 23, 61)], True, 1e-3)


def _kokoro(folder: Path) -> Ordinary:
    """It takes the phase of bins that hold only rounding errors, so ONNX Runtime's own levels of optimisation give
    unlike sounds. Its spectrum is therefore made an output, and each half of the model is checked."""
    import onnx

    def phonemes(count: int) -> Inputs:
        ids = np.pad(_random(count).integers(43, 69, (1, count)), ((0, 0), (1, 1)))
        return {"input_ids": ids, "style": np.float32(_random(0).normal(0, 0.1, (1, 256))), "speed": np.float32([1])}

    if not (path := folder / "model.onnx").exists():
        model = onnx.load(_published("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
        model.graph.output.add(name=next(node.output[0] for node in model.graph.node if node.op_type == "STFT"))
        onnx.save(model, path)
    # The spectrum is that of sines whose angles, in float32, reach thousands of radians.
    return Ordinary(path, [phonemes(count) for count in (20, 5, 14)], True, follows=0.03)


def _quantised_resnet(folder: Path) -> Ordinary:
    """With random weights, calibrated on noise. A code on a boundary may differ, and others then follow."""
    import torch
    from torchvision.models.quantization import resnet18

    torch.manual_seed(0)
    model, images = resnet18().train(), torch.randn(5, 1, 3, 224, 224)
    with torch.no_grad():
        model(images[:2, 0])  # which gives the batch norms statistics
        model.eval().fuse_model()
        model.qconfig = torch.ao.quantization.get_default_qconfig()
        torch.ao.quantization.prepare(model, inplace=True)(images[:2, 0])
    return Ordinary(torch.ao.quantization.convert(model), [(x,) for x in images[2:]], tolerance=0.04)


def _detr(folder: Path) -> Ordinary:
    import torch
    from transformers import DetrForObjectDetection

    torch.manual_seed(0)
    images = [{"pixel_values": torch.randn(1, 3, *size)} for size in ((320, 416), (200, 333), (480, 640))]
    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Ordinary(model, images, {"pixel_values": {2: "height", 3: "width"}}, 1e-3)


def _wav2vec2(folder: Path) -> Ordinary:
    import torch
    from transformers import Wav2Vec2ForCTC

    torch.manual_seed(0)
    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return Ordinary(model, [(torch.randn(1, count),) for count in (32000, 7001, 80000)], [{1: "samples"}])


def _thirty_seconds(is_log_mel: bool, folder: Path) -> Ordinary:
    """Whisper's front end, or only its first step."""
    import torch
    from transformers.audio_utils import mel_filter_bank

    window, mel = torch.hann_window(400), torch.tensor(mel_filter_bank(201, 80, 0, 8000, 16000, "slaney", "slaney")).T

    def stft(x: Any) -> Any:
        return torch.stft(x, 400, 160, window=window, return_complex=True)

    def log_mel(x: Any) -> Any:
        y = (mel @ stft(x)[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (torch.maximum(y, y.max() - 8) + 4) / 4

    mel, _ = mel.float(), torch.manual_seed(0)
    sounds = [(torch.randn(count),) for count in (160_000, 5001, 480_000)]
    return Ordinary(log_mel if is_log_mel else stft, sounds, [{0: "samples"}])


def _by_place(found: list[np.ndarray]) -> list[np.ndarray]:
    """Random weights give scores so close that their order is a matter of rounding. The boxes come first."""
    order = np.argsort(found[0] @ np.array([1, 3, 5, 7]) ** 0.5)
    return [x[order] for x in found]


def _detector(name: str, is_scripted: bool, folder: Path) -> Ordinary:
    """With random weights, and a threshold that lies just above every score for a grey image, which is checked too."""
    import torch
    from torchvision.models import detection

    torch.manual_seed(0)
    model = detection.__dict__[name](weights=None, weights_backbone=None).eval().requires_grad_(False)
    patches = [torch.rand(1, 3, 15, 20) for _ in range(3)]
    example, *images = (torch.nn.functional.interpolate(x, (480, 640), mode="bilinear")[0] for x in patches)
    for label, weights in model.named_parameters():
        if weights.dim() > 1:
            torch.nn.init.kaiming_normal_(weights).mul_(0.02 if "bbox" in label or "regression" in label else 0.7)
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for layer in norms:
        layer.train().momentum = 1.0
    owner, grey = getattr(model, "roi_heads", model), torch.full_like(example, 0.5)
    model([example, example.flip(0)])  # which gives the batch norms statistics
    owner.score_thresh = max([owner.score_thresh, *model.eval()([grey])[0]["scores"].tolist()]) + 0.005
    inputs = [([x],) for x in (example, grey, *images)]
    return Ordinary(torch.jit.script(model) if is_scripted else model, inputs, tolerance=2e-3, arrange=_by_place)


_DETECTORS = {
    "faster-rcnn": "fasterrcnn_resnet50_fpn",
    "mask-rcnn": "maskrcnn_resnet50_fpn",
    "ssdlite": "ssdlite320_mobilenet_v3_large",
    "retinanet": "retinanet_resnet50_fpn",
}
MODELS |= {
    "detr-resnet-50": _detr,
    "wav2vec2-base": _wav2vec2,
    "log-mel": partial(_thirty_seconds, True),
    "stft": partial(_thirty_seconds, False),
    "minilm-optimised": partial(_minilm, _optimise),
    "minilm-4-bit": partial(_minilm, _quantise),
    "silero-vad": _silero,
    "piper": _piper,
    "kokoro": _kokoro,
    "resnet18-quantised": _quantised_resnet,
}
for _label, _name in _DETECTORS.items():
    MODELS |= {_label: partial(_detector, _name, False), f"{_label}-scripted": partial(_detector, _name, True)}
