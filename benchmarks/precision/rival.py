"""ONNX Runtime's int8 models, made by its own tools, and the images that both engines are calibrated on."""

import logging
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn

CACHE = Path(__file__).resolve().parents[2] / "build" / "precision" / f"onnxruntime-{version('onnxruntime')}"
_DISCS = 1500


def dead_leaves(count: int, seed: int, size: int = 224) -> list[Tensor]:
    """Coloured discs that hide each other, normalised as for ImageNet: a simple model of natural images."""
    random, images = np.random.default_rng(seed), []
    y, x = np.mgrid[:size, :size]
    for _ in range(count):
        palette = np.clip(random.uniform(size=(12, 1)) + random.normal(0, 0.15, (12, 3)), 0, 1)
        image = np.tile(palette[0], (size, size, 1))
        for radius in np.minimum(4 / np.sqrt(random.uniform(size=_DISCS)), size / 2):
            centre = random.uniform(0, size, 2)
            box = tuple(slice(max(0, int(at - radius)), int(at + radius) + 1) for at in centre)
            inside = np.hypot(y[box] - centre[0], x[box] - centre[1]) < radius
            image[box][inside] = palette[random.integers(12)] * random.uniform(0.7, 1)
        image = (image + random.normal(0, 0.01, image.shape) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        images.append(torch.from_numpy(image).float().permute(2, 0, 1)[None].contiguous())
    return images


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: Sequence[Tensor]) -> None:
        self._rest = iter(samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"x": sample.numpy()} for sample in self._rest), None)


def exact_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """Without VNNI, ONNX Runtime's default kernels saturate. This asks for its slower ones, which do not."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def quantized(name: str, model: nn.Module, example: Tensor, calibration: Sequence[Tensor]) -> onnx.ModelProto:
    """Unsigned activations and signed weights by channel, its fastest form on x86. Calibration takes the extremes."""
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        plain, unfinished = path.with_suffix(".float.onnx"), path.with_suffix(".tmp.onnx")
        logging.disable(logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(model, (example,), plain, input_names=["x"], dynamo=False)
        types = {"weight_type": quantization.QuantType.QInt8, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(plain, unfinished, _Reader(calibration), per_channel=True, **types)
        plain.unlink()
        unfinished.replace(path)
    return onnx.load(path)
