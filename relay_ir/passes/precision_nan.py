"""Carries NaN past layers in int8, whose codes have no room for one.

A tensor's *marks* have one number for each row, or each pixel: NaN if any of its channels is not finite, and else zero.
A layer adds to its result the marks of the inputs that each output sees.
"""

from __future__ import annotations

import functools
import operator

import numpy as np

from tcc.relay_ir.graph import Constant, Elementwise, Value
from tcc.relay_ir.indexing import replaced
from tcc.relay_ir.ops.linear import Conv, Matmul
from tcc.relay_ir.ops.movement import Concat, pad
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import Reshape, Windows, expand, reshape, squeeze, unsqueeze
from tcc.relay_ir.passes.simplify import number

_FAITHFUL = ("add", "sub", "mul", "neg", "abs", "max", "min", "tanh", "erf")  # NaN just where an operand is NaN
_DEEPEST = 32  # operators between two layers


class Marks:
    """Reading a tensor for its marks means storing it in float32 beside its codes. So where it is made from the results
    of calibrated layers, which are bounded or NaN, its marks are made from theirs."""

    def __init__(self) -> None:
        self._bounded: dict[tuple[Value, int], Value | None] = {}  # by the tensor and the axis of its channels
        self._read = functools.cache(lambda x, axis: fold("add", x - x, [axis]))

    def through(self, op: Matmul | Conv, x: Value, kernel: Value, y: Value, is_bounded: bool) -> Value:
        """A layer's result `y`, with NaN wherever it sees an element of `x` that is not finite."""
        if isinstance(op, Matmul):
            return self._marked(y, y.rank - 1, self._of(x, x.rank - 1), is_bounded)
        if op.groups == 1:
            return self._marked(y, 1, _over_windows(op, self._of(x, 1), kernel), is_bounded)
        images, groups = x.shape[0], op.groups
        by_group = self._read(reshape(x, (images, groups, kernel.shape[1], *x.shape[2:])), 2)
        marks = _over_windows(op, squeeze(by_group, [2]), kernel)
        spread = expand(unsqueeze(marks, 2), (images, groups, y.shape[1] // groups, *y.shape[2:]))
        y = y + reshape(spread, y.shape)
        if is_bounded:
            self._bounded[y, 1] = fold("add", marks, [1])
        return y

    def restored(self, x: Value, y: Value) -> Value:
        """`y`, which is what the codes of the image `x` stand for, with NaN in the pixels that are marked."""
        return self._marked(y, 1, self._of(x, 1), True)

    def _marked(self, y: Value, axis: int, marks: Value, is_bounded: bool) -> Value:
        y = y + marks
        if is_bounded:
            self._bounded[y, axis] = marks
        return y

    def _of(self, x: Value, axis: int) -> Value:
        marks = self._derived(x, axis, _DEEPEST)
        return expand(marks, replaced(x.shape, axis, 1)) if marks else self._read(x, axis)

    def _derived(self, x: Value, axis: int, depth: int) -> Value | None:
        if (x, axis) not in self._bounded:
            self._bounded[x, axis] = self._derive(x, axis, depth - 1) if depth else None
        return self._bounded[x, axis]

    def _derive(self, x: Value, axis: int, depth: int) -> Value | None:
        op, operands = x.op, x.operands
        if isinstance(op, Elementwise) and op.primitive == "div" and _is_finite(operands[1]) and number(operands[1]):
            operands = operands[:1]
        elif isinstance(op, Reshape) and axis == x.rank - 1 and operands[0].shape[-1:] == x.shape[-1:]:
            marks = self._derived(operands[0], operands[0].rank - 1, depth)
            return marks and reshape(expand(marks, (*operands[0].shape[:-1], 1)), (*x.shape[:-1], 1))
        elif isinstance(op, Conv) and axis == 1 and _is_finite(operands[1]):
            marks = self._derived(operands[0], 1, depth)
            return marks and _over_windows(op, expand(marks, replaced(operands[0].shape, 1, 1)), operands[1])
        elif not ((isinstance(op, Elementwise) and op.primitive in _FAITHFUL) or op == Concat(axis)):
            return None
        parts = dict.fromkeys(self._derived(y, axis - x.rank + y.rank, depth) for y in operands if not _is_finite(y))
        found = [marks for marks in parts if marks]
        return functools.reduce(operator.add, found) if 0 < len(found) == len(parts) else None


def _is_finite(x: Value) -> bool:
    known = x.op.array if isinstance(x.op, Constant) else number(x)
    return known is not None and bool(np.isfinite(known).all())


def _over_windows(op: Conv, marks: Value, kernel: Value) -> Value:
    """From the marks of a convolution's input to those of its result, an axis at a time."""
    for n, count in enumerate(op.output_size(marks.shape[2:], kernel.shape[2:])):
        taps, axis = kernel.shape[2 + n], 2 + n
        marks = pad(marks, [op.padding[n], *[(0, 0)] * (marks.rank - 1 - axis)])
        if (taps, op.stride[n]) != (1, 1):
            windows = Windows(axis, count, taps, op.stride[n], op.dilation[n])(marks)
            marks = squeeze(fold("add", windows, [marks.rank]), [marks.rank])
    return marks
