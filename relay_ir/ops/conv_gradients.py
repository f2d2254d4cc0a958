"""The gradients of a convolution, by its input and by its weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tcc.relay_ir.graph import Operand, TensorType, Value, require
from tcc.relay_ir.indexing import Index, Shape, replaced
from tcc.relay_ir.ops.linear import Anchor, Conv, channels_last, conv, conv_transpose, matmul, wide
from tcc.relay_ir.ops.movement import pad, stack
from tcc.relay_ir.ops.pooling import Window, sliding
from tcc.relay_ir.ops.views import full, leading, move_axis, narrow, permute, reshape, transpose
from tcc.relay_ir.primitives import result_dtype
from tcc.relay_ir.symbolic import Dim, ceil_div, free, product, typical
from tcc.relay_ir.terms import Term, reduce

_MOST_PHASES = 9  # each is a kernel of its own


@dataclass(frozen=True)
class FilterGradient(Anchor):
    """That of a convolution's weights, from its input [N, C, ...] and the gradient of its result [N, O, ...]."""

    conv: Conv
    kernel: tuple[int, ...]

    def infer(self, x: TensorType, gradient: TensorType) -> TensorType:
        fits = len(x.shape) == len(gradient.shape) == len(self.kernel) + 2
        require(fits and x.shape[1] % self.conv.groups == gradient.shape[1] % self.conv.groups == 0, self, x, gradient)
        shape = (gradient.shape[1], x.shape[1] // self.conv.groups, *self.kernel)
        return TensorType(result_dtype("mul", [x.dtype.widened, gradient.dtype.widened]), shape)

    def products(self, x: TensorType, gradient: TensorType) -> Dim:
        return product(gradient.shape) * (x.shape[1] // self.conv.groups) * product(self.kernel)

    def element(self, index: Index, x: Operand, gradient: Operand) -> Term:
        (out, channel, *tap), groups = index, self.conv.groups
        channel += out // (gradient.shape[1] // groups) * (x.shape[1] // groups)
        return reduce(
            "add",
            replaced(gradient.shape, 1),
            lambda k: wide(self.conv.tap(x, k[0], channel, k[1:], tap)) * wide(gradient[(k[0], out, *k[1:])]),
        )

    def as_matmul(self, x: Value, gradient: Value) -> Value:
        """One product over all images and pixels for each group, for a target that has no schedule for this."""
        op, count = self.conv, len(self.kernel)
        axes = zip(gradient.shape[2:], self.kernel, op.stride, op.padding, op.dilation, strict=True)
        patches = sliding(x, [Window(n, size, step, *padding, gap) for n, size, step, padding, gap in axes], 0)
        points, shape = product(replaced(gradient.shape, 1)), self.infer(x.type, gradient.type).shape
        patches = permute(patches, (1, *range(2 + count, patches.rank), 0, *range(2, 2 + count)))
        patches = reshape(patches, (op.groups, product(shape[1:]), points))
        by_channel = reshape(transpose(gradient, 0, 1), (op.groups, shape[0] // op.groups, points))
        return reshape(matmul(by_channel, transpose(patches)), shape)


def input_gradient(op: Conv, gradient: Value, w: Value, size: Shape) -> Value:
    """For an input of this spatial size.

    The pixels at each phase of the stride meet only some of the taps, and are a convolution with just those.
    """
    kernel = w.shape[2:]
    is_even = set(op.dilation) == {1} and all(k % step == 0 for k, step in zip(kernel, op.stride, strict=True))
    phases = math.prod(op.stride)
    if phases > 1 and (is_even or phases > _MOST_PHASES or free(*size)):
        axes = zip(gradient.shape[2:], kernel, op.stride, op.padding, op.dilation, size, strict=True)
        crop = [(p, (n - 1) * step + (k - 1) * gap + 1 - p - end) for n, k, step, (p, _), gap, end in axes]
        return conv_transpose(gradient, w, op.stride, crop, op.dilation, op.groups)
    grouped = reshape(w, (op.groups, w.shape[0] // op.groups, *w.shape[1:]))
    swapped = reshape(transpose(grouped, 1, 2), (op.groups * w.shape[1], w.shape[0] // op.groups, *kernel))
    return move_axis(_interleaved(op, gradient, swapped, size, ()), w.rank - 1, 1)


def _interleaved(op: Conv, gradient: Value, w: Value, size: Shape, phase: tuple[int, ...]) -> Value:
    """[N, *pixels, C] at a phase of the first axes, and at all phases of the others."""
    if (axis := len(phase)) == len(size):
        return permute(_one_phase(op, gradient, w, size, phase), channels_last(w.rank))
    parts = [_interleaved(op, gradient, w, size, (*phase, n)) for n in range(op.stride[axis])]
    shape = replaced(parts[0].shape, 1 + axis, parts[0].shape[1 + axis] * len(parts))
    whole = reshape(stack(parts, 2 + axis), shape) if len(parts) > 1 else parts[0]
    return leading(whole, replaced(shape, 1 + axis, size[axis]))


def _one_phase(op: Conv, gradient: Value, w: Value, size: Shape, phase: Sequence[int]) -> Value:
    counts = [ceil_div(n, step) for n, step in zip(size, op.stride, strict=True)]
    padding, gaps = [], []
    for axis, (step, (before, _), gap) in enumerate(zip(op.stride, op.padding, op.dilation, strict=True)):
        taps = [tap for tap in range(typical(w.shape[2 + axis])) if (tap * gap - before - phase[axis]) % step == 0]
        if not taps:
            return full((gradient.shape[0], w.shape[0], *counts), 0, w.dtype.widened)
        w = narrow(w, 2 + axis, taps[-1], len(taps), -(step // math.gcd(step, gap)) if len(taps) > 1 else 1)
        nearest, furthest = ((tap * gap - before - phase[axis]) // step for tap in (taps[0], taps[-1]))
        padding.append((furthest, typical(counts[axis] - gradient.shape[2 + axis]) - nearest))
        gaps.append(gap // math.gcd(step, gap))
    if any(n + min(a, 0) + min(b, 0) <= 0 for n, (a, b) in zip(map(typical, gradient.shape[2:]), padding, strict=True)):
        return conv(pad(gradient, padding), w, [1] * len(size), [(0, 0)] * len(size), gaps, op.groups)
    cut = pad(gradient, [(min(a, 0), min(b, 0)) for a, b in padding])
    return conv(cut, w, [1] * len(size), [(max(a, 0), max(b, 0)) for a, b in padding], gaps, op.groups)
