"""The operators on quantised tensors, as calls to ordinary ones. Each rounds where PyTorch's x86 engine does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tcc.frontend.aten.table import Refusal
from tcc.frontend.pytorch.quantized import weights
from tcc.frontend.pytorch.quantized.codes import Grid, from_steps, grid, make_grid, marked, quantize, real, steps

aten = torch.ops.aten
Function = Callable[..., Any]
OPERATORS: dict[str, Function] = {}
"""For every call. Each takes all of its operator's arguments by position."""
ON_CODES: dict[str, Function] = {}
"""For ATen's ordinary operators, when they are given a quantised tensor. Each takes the operator, and then the same."""


def operator(*names: str, table: dict[str, Function] = OPERATORS) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def on_codes(names: str) -> Callable[[Function], Function]:
    return operator(*names.split(), table=ON_CODES)


def with_relu(*names: str) -> Callable[[Function], Function]:
    """For an operator of the `quantized` namespace, and for its form that ends in a ReLU."""

    def register(function: Function) -> Function:
        for name, dot, overload in (each.partition(".") for each in names):
            OPERATORS[f"quantized::{name}{dot}{overload}"] = function
            OPERATORS[f"quantized::{name}_relu{dot}{overload}"] = lambda *args: _relu(function(*args))
        return function

    return register


def _relu(x: Tensor) -> Tensor:
    return marked(x.clamp_min(grid(x).zero), grid(x))


def _like(x: Tensor, scale: Any, zero: Any) -> Grid:
    return make_grid(scale, zero, grid(x).dtype)


@operator("quantize_per_tensor.default", "quantize_per_tensor.tensor_qparams")
def quantize_per_tensor(x: Tensor, scale: Any, zero: Any, dtype: torch.dtype) -> Tensor:
    return quantize(x, make_grid(scale, zero, dtype))


@operator("dequantize.self", "dequantize.tensor", "dequantize.tensors")
def dequantize(x: Any) -> Any:
    if isinstance(x, list):
        return list(map(dequantize, x))
    return weights.opened(x).real() if x.is_quantized else x.to(torch.float32) if x.is_floating_point() else real(x)


@operator("_make_per_tensor_quantized_tensor.default")
def from_integers(x: Tensor, scale: float, zero: int) -> Tensor:
    dtype = {torch.uint8: torch.quint8, torch.int8: torch.qint8}.get(x.dtype, x.dtype)
    return marked(x.clone(), make_grid(scale, zero, dtype))


on_codes("int_repr")(lambda op, x: x.clone())
on_codes("q_scale")(lambda op, x: grid(x).scale)
on_codes("q_zero_point")(lambda op, x: grid(x).zero)
on_codes("eq ne lt le gt ge")(lambda op, a, b: op(real(a), dequantize(b) if isinstance(b, Tensor) else b))


def _requantized(sums: Tensor, x: Tensor, weight: weights.Weight, axis: int, on: Grid) -> Tensor:
    """`axis` is that of the channels, counted from the end."""
    assert weight.scales is not None
    unit = weight.scales.reshape(-1, *[1] * (-axis - 1)) * grid(x).scale
    sums = sums if weight.bias is None else sums + weight.bias.reshape(-1, *[1] * (-axis - 1)) / unit
    return from_steps(sums * (unit / on.scale), on)


@with_relu("linear")
def linear(x: Tensor, packed: Any, scale: float, zero: int) -> Tensor:
    weight = weights.linear_weight(packed)
    return _requantized(F.linear(steps(x), weight.steps()), x, weight, -1, _like(x, scale, zero))


@with_relu("conv1d", "conv2d.new", "conv3d.new", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv(x: Tensor, packed: Any, scale: float, zero: int) -> Tensor:
    weight, rank = weights.conv_weight(packed), x.dim() - 2
    # One of a single axis is packed as one of two.
    kernel = weight.steps().squeeze(2) if rank == 1 else weight.steps()
    sliding = [each[-rank:] for each in (packed.stride(), packed.padding(), packed.dilation())]
    extra = packed.output_padding()[-rank:] if packed.transpose() else [0] * rank
    sums = aten.convolution(steps(x), kernel, None, *sliding, packed.transpose(), extra, packed.groups())
    y = _requantized(sums, x, weight, -1 - rank, _like(x, scale, zero))
    return marked(y.movedim(1, -1).contiguous().movedim(-1, 1), grid(y))  # channels last, as eager has it


def _shifted(x: Tensor) -> Tensor:
    """Its real values, with the zero point taken off after the scale."""
    scale = np.float32(grid(x).scale)
    return x.to(torch.float32) * float(scale) - float(scale * np.float32(grid(x).zero))


@with_relu("add.default")
def add(a: Tensor, b: Tensor, scale: float, zero: int) -> Tensor:
    return quantize(_shifted(a) + _shifted(b), _like(a, scale, zero))


@with_relu("mul.default")
def multiply(a: Tensor, b: Tensor, scale: float, zero: int) -> Tensor:
    return from_steps(steps(a) * steps(b) * (grid(a).scale * grid(b).scale / scale), _like(a, scale, zero))


@operator("quantized::matmul")
def matmul(a: Tensor, b: Tensor, scale: float, zero: int) -> Tensor:
    return from_steps(steps(a) @ steps(b) * (grid(a).scale * grid(b).scale / scale), _like(a, scale, zero))


def _with_number(a: Any, b: Any) -> tuple[Tensor, float]:
    x, number = (a, b) if isinstance(a, Tensor) else (b, a)
    number = number.item() if isinstance(number, Tensor) else number
    if not isinstance(number, int | float):
        raise Refusal("a number that is not known until the model runs")
    return x, number


@with_relu("add.Scalar", "add.Scalar2", "add_scalar")
def add_number(a: Any, b: Any) -> Tensor:
    """It moves the zero point. Where that would leave the range, the steps grow until the range reaches it."""
    x, number = _with_number(a, b)
    (scale, zero, dtype), (low, high) = grid(x), grid(x).limits
    moved = zero - round(number / scale)
    if low <= moved <= high:
        return marked(x.clone(), Grid(scale, moved, dtype))
    wider = Grid(max(high - moved, moved - low) / (high - low) * scale, min(max(moved, low), high), dtype)
    return from_steps((steps(x) + (zero - moved)) * (scale / wider.scale), wider)


@with_relu("mul.Scalar", "mul.Scalar2", "mul_scalar")
def multiply_by_number(a: Any, b: Any) -> Tensor:
    x, number = _with_number(a, b)
    (scale, zero, dtype), ends = grid(x), sum(grid(x).limits)
    if number == 0:
        return marked(torch.zeros_like(x), Grid(1.0, 0, dtype))
    if number > 0:
        return marked(x.clone(), Grid(scale * number, zero, dtype))
    return marked(~x, Grid(scale * -number, ends - zero, dtype))


@with_relu("cat")
def concatenate(parts: list[Tensor], dim: int, scale: float | None = None, zero: int | None = None) -> Tensor:
    first = grid(parts[0])
    on = _like(parts[0], first.scale if scale is None else scale, first.zero if zero is None else zero)
    return marked(torch.cat([x if grid(x) == on else quantize(real(x), on) for x in parts], dim), on)


on_codes("cat concat")(lambda op, *args: concatenate(*args))
on_codes("stack")(lambda op, parts, dim: concatenate([marked(x.unsqueeze(dim), grid(x)) for x in parts], dim))


@with_relu("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d")
@operator("quantized_batch_norm.default")
def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float, *on: Any) -> Tensor:
    return quantize(F.batch_norm(real(x), mean, variance, weight, bias, eps=eps), _like(x, *on))


# These take the scale and the zero point of their result last.
_THEN_QUANTIZED: dict[str, Function] = {
    "sigmoid": torch.sigmoid,
    "hardswish": F.hardswish,
    "softmax": torch.softmax,
    "leaky_relu": lambda x, slope, inplace: F.leaky_relu(x, slope),
    "prelu": lambda x, slopes: F.prelu(x, dequantize(slopes)),
    "layer_norm": F.layer_norm,
    "group_norm": F.group_norm,
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
}


def _then_quantized(function: Function, x: Tensor, *rest: Any) -> Tensor:
    return quantize(function(real(x), *rest[:-2]), _like(x, *rest[-2:]))


OPERATORS |= {f"quantized::{name}": partial(_then_quantized, each) for name, each in _THEN_QUANTIZED.items()}
operator("quantized::elu")(lambda x, scale, zero, *rest: _then_quantized(aten.elu, x, *rest, scale, zero))
operator("quantized::celu")(lambda x, scale, zero, alpha: _then_quantized(F.celu, x, alpha, scale, zero))
on_codes("relu")(lambda op, x: _relu(x))
on_codes("gelu leaky_relu threshold")(lambda op, x, *args, **named: quantize(op(real(x), *args, **named), grid(x)))


@on_codes("clamp clip hardtanh relu6")
def clamp(op: Any, x: Tensor, low: Any = 0, high: Any = 6) -> Tensor:
    if not all(isinstance(end, int | float | None) for end in (low, high)):
        raise Refusal("a bound that is not a number")
    return marked(x.clamp(*(None if end is None else grid(x).code(end) for end in (low, high))), grid(x))


@operator("quantized::relu6")
def relu6(x: Tensor, inplace: bool) -> Tensor:
    return x.copy_(clamp(None, x)) if inplace else clamp(None, x)


@on_codes("sigmoid hardsigmoid tanh")
def squash(op: Any, x: Tensor) -> Tensor:
    """The 256 codes cover the function's range."""
    low = grid(x).limits[0]
    return quantize(op(real(x)), _like(x, *((2 / 256, low + 128) if op is aten.tanh.default else (1 / 256, low))))


def _ties_to_even_codes(x: Tensor, on: Grid) -> Tensor:
    """Like `from_steps`, with the zero point added before rounding. That shows in averages, where ties are common."""
    return marked(from_steps(x + on.zero, on._replace(zero=0)), on)


@on_codes(" ".join(f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_", "_adaptive_") for rank in (1, 2, 3)))
def average_pool(op: Any, x: Tensor, *args: Any) -> Tensor:
    rounded = from_steps if x.movedim(1, -1).is_contiguous() else _ties_to_even_codes
    return rounded(op(steps(x), *args), grid(x))


@on_codes("mean")
def mean(op: Any, x: Tensor, *args: Any, **named: Any) -> Tensor:
    return _ties_to_even_codes(op(steps(x), *args, **named), grid(x))


@on_codes(
    "max_pool1d max_pool2d max_pool3d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d"
)
def resample(op: Any, x: Tensor, *args: Any, **named: Any) -> Tensor:
    return from_steps(op(steps(x), *args, **named), grid(x))


for _rank in (1, 2, 3):
    operator(f"quantized::max_pool{_rank}d", f"quantized_max_pool{_rank}d.default")(
        partial(resample, getattr(aten, f"max_pool{_rank}d").default)
    )


@on_codes(
    "clone contiguous flatten unflatten reshape _unsafe_view index.Tensor index_select flip repeat channel_shuffle "
    "pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d max.default min.default"
)
def move(op: Any, x: Tensor, *args: Any, **named: Any) -> Any:
    """For an operator that only picks and places elements."""
    result = op(x, *args, **named)
    for part in result if isinstance(result, list | tuple) else [result]:
        if part.dtype != x.dtype:
            raise Refusal("a quantised tensor")
        marked(part, grid(x))
    return result


@on_codes("pad")
def pad(op: Any, x: Tensor, amounts: Any, mode: str, value: float | None) -> Tensor:
    return move(op, x, amounts, mode, grid(x).code(value or 0) if mode == "constant" else None)


on_codes("constant_pad_nd")(lambda op, x, amounts, value: move(op, x, amounts, grid(x).code(value)))


@on_codes("dropout feature_dropout")
def dropout(op: Any, x: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise Refusal("a quantised tensor in training mode")
    return x


@operator("quantized::embedding_byte", "quantized::embedding_4bit")
def embedding(packed: Any, indices: Tensor, pruned: bool) -> Tensor:
    if pruned:
        raise Refusal("pruned weights")
    codes, scales, offsets = (F.embedding(indices, part) for part in weights.embedding_table(packed))
    return codes.to(torch.float32) * scales + offsets


@operator("quantized::embedding_bag_byte", "quantized::embedding_bag_4bit")
def embedding_bag(packed: Any, indices: Tensor, offsets: Any, *options: Any) -> Tensor:
    """Whatever its mode, PyTorch sums."""
    _, _, pruned, factors, _, has_last = options
    rows = embedding(packed, indices.reshape(-1), pruned)
    numbers = torch.arange(rows.shape[0]).view(indices.shape)
    return F.embedding_bag(numbers, rows, offsets, mode="sum", per_sample_weights=factors, include_last_offset=has_last)


@operator("fused_moving_avg_obs_fake_quant")
def observe_and_round(x: Tensor, observes: Tensor, rounds: Tensor, *rest: Any) -> Tensor:
    """The quantiser of a model that was trained with one. It works its scale out from the range that it has seen."""
    if observes.item() != 0:
        raise Refusal("an observer that is on; call model.apply(torch.ao.quantization.disable_observer)")
    low, high, axis, per_row, _ = rest[5:]
    with _disable_current_modes():
        kept = [each.clone() for each in rest[:4]]
        shape = [rest[0].numel() if per_row and n == axis else 1 for n in range(x.dim())]
        if not rounds.item():
            return x
        torch.fused_moving_avg_obs_fake_quant(torch.zeros(shape), observes, rounds, *kept, *rest[4:])
    if per_row:
        return torch.fake_quantize_per_channel_affine(x, kept[2], kept[3], axis, low, high)
    return torch.fake_quantize_per_tensor_affine(x, kept[2].item(), kept[3].item(), low, high)
