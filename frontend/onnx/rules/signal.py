"""Fourier transforms, and the mel filter bank."""

from tcc.frontend.onnx.elements import dtype_of
from tcc.frontend.onnx.folding import dims, number
from tcc.frontend.onnx.registry import axis_of, computes, rule
from tcc.relay_ir.dtypes import FLOAT64
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import fourier
from tcc.relay_ir.ops.movement import pad
from tcc.relay_ir.ops.pointwise import floor, primitive
from tcc.relay_ir.ops.views import Windows, along, iota, move_axis, narrow, transpose, unsqueeze
from tcc.relay_ir.symbolic import Dim


def _transform(x: Value, length: Dim, inverse: bool, onesided: bool) -> Value:
    """Of [..., samples, 1 or 2], where the last axis holds the real part and perhaps the imaginary one."""
    wide = x.cast(FLOAT64)  # because a bin that should be zero is the sum of large terms
    if inverse and onesided:
        y = fourier.backward_to_real(wide, length)
    else:
        wide = pad(wide, [(0, length - x.shape[-2]), (0, 0)])
        y = fourier.backward(wide) if inverse else fourier.forward(wide, length // 2 + 1 if onesided else length)
    return (y / length if inverse else y).cast(x.dtype)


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
    x = unsqueeze(x, 2) if x.rank == 2 else x  # PyTorch exports a real signal so
    frames = transpose(Windows(1, (x.shape[1] - size) // hop + 1, size, hop)(x))
    return _with_phases(_transform(frames * along(window, 0, 2) if window else frames, size, False, bool(onesided)))


def _with_phases(bins: Value) -> Value:
    """Exporters spell a bin's phase as atan(imaginary / real), and count on rounding to keep that from 0 / 0.

    So a bin that cancels exactly, as some do for a constant frame, is left a trace of the frame's sum.
    """
    real, imaginary = (narrow(bins, 3, n, 1) for n in range(2))
    trace = narrow(real, 2, 0, 1) * 256.0**-bins.dtype.size  # far below the sum's own rounding
    return (real.eq(0) & imaginary.eq(0) & iota(2).eq(0)).where(trace, bins)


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
