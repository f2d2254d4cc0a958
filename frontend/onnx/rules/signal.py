"""Fourier transforms, as products with their matrices, and the mel filter bank."""

import math

from tcc.frontend.onnx.elements import dtype_of
from tcc.frontend.onnx.folding import dims, number
from tcc.frontend.onnx.registry import axis_of, computes, rule
from tcc.relay_ir.dtypes import FLOAT64
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.linear import matmul
from tcc.relay_ir.ops.movement import pad, stack
from tcc.relay_ir.ops.pointwise import floor, fmod, primitive
from tcc.relay_ir.ops.views import Windows, along, iota, move_axis, narrow, reshape, transpose
from tcc.relay_ir.symbolic import Dim


def _transform(x: Value, length: Dim, inverse: bool, onesided: bool) -> Value:
    """Of [..., samples, 1 or 2], where the last axis holds the real part and perhaps the imaginary one."""
    half = length // 2 + 1
    samples, bins = half if onesided and inverse else length, half if onesided and not inverse else length
    x, sample = pad(x, [(0, samples - x.shape[-2]), (0, 0)]), iota(samples, 0, 2)
    angle = fmod(sample * iota(bins), length).cast(FLOAT64) * (2 * math.pi if inverse else -2 * math.pi) / length
    cos, sin = primitive("cos")(angle), primitive("sin")(angle)
    matrix = narrow(stack([stack([cos, sin], 2), stack([-sin, cos], 2)], 1), 1, 0, x.shape[-1])
    if inverse and onesided:  # each bin but the two ends stands for its mirror image too, and the result is real
        mirrored = (sample.ne(0) & (sample * 2).ne(length)).cast(FLOAT64)
        matrix = narrow(matrix, 3, 0, 1) * along(mirrored + 1, 0, 4)
    matrix = reshape(matrix / length if inverse else matrix, (samples * x.shape[-1], bins * matrix.shape[-1]))
    # In float64, because a bin that should be zero is the sum of large terms.
    y = matmul(reshape(x.cast(FLOAT64), (*x.shape[:-2], matrix.shape[0])), matrix).cast(x.dtype)
    return reshape(y, (*x.shape[:-2], bins, 1 if inverse and onesided else 2))


@computes("DFT")
def dft(
    x: Value, length: Value | None = None, axis: Value | int | None = None, *, inverse: int, onesided: int
) -> Value:
    at = axis_of(number(axis) if isinstance(axis, Value) else -2 if axis is None else axis, x.rank)
    (size,) = dims(length) if length else [2 * (x.shape[at] - 1) if inverse and onesided else x.shape[at]]
    return move_axis(_transform(move_axis(x, at, x.rank - 2), size, bool(inverse), bool(onesided)), x.rank - 2, at)


@computes("STFT")
def stft(x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int) -> Value:
    (size,), hop = dims(length) if length else window.shape if window else x.shape[1:2], number(step)
    frames = transpose(Windows(1, (x.shape[1] - size) // hop + 1, size, hop)(x))
    return _transform(frames * along(window, 0, 2) if window else frames, size, False, bool(onesided))


@rule("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int
) -> Value:
    count, size = number(bands), number(length)
    lowest, highest = (primitive("log1p")(edge.cast(FLOAT64) / 700) for edge in (low, high))
    hertz = primitive("expm1")(lowest + iota(count + 2).cast(FLOAT64) * (highest - lowest) / (count + 2)) * 700
    corners = floor(hertz * (size + 1) / rate.cast(FLOAT64))
    left, peak, right = (narrow(corners, 0, n, count) for n in range(3))
    at = iota(size // 2 + 1, 0, 2).cast(FLOAT64)
    slope = (at < peak).where((at - left) / (peak - left), (right - at) / (right - peak))
    return at.eq(peak).where(1, ((at > left) & (at < right)).where(slope, 0)).cast(dtype_of(output_datatype))
