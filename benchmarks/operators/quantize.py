"""DynamicQuantizeLinear: tcc compiles the ONNX operator, and eager runs its definition."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.dynamic_quantize import make_input, make_model
from benchmarks.operators.cases import Row, read_rows


def _quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = (high - low) / 255
    zero_point = (-low / scale).round().clamp(0, 255)
    return ((x / scale).round() + zero_point).clamp(0, 255).to(torch.uint8), scale, zero_point.to(torch.uint8)


def _inputs(shape: list[int]) -> tuple[Tensor]:
    return (torch.from_numpy(make_input(shape)).clone(),)


def rows(small: bool) -> list[Row]:
    shapes = [logged["shape"] for logged in read_rows("dynamic_quantize.jsonl")]
    shapes = [[n % 64 + (16384 if len(shape) == 1 else 128) for n in shape] if small else shape for shape in shapes]
    return [
        Row("quantize", "DynamicQuantizeLinear", str(x), _quantize, partial(_inputs, x), model=partial(make_model, x))
        for x in shapes
    ]
