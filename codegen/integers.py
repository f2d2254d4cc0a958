"""Finds the int32 matmuls and convolutions whose operands provably fit in 8 or 16 bits, and narrows them.

The IR multiplies steps from a zero point, as int32s. How narrow they are follows from where they come from, so
quantised models of every origin reach the same kernels. Sums wrap, so each form below gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tcc.relay_ir.dtypes import INT8, INT32, UINT8, DType
from tcc.relay_ir.graph import Bitcast, Cast, Constant, Elementwise, Node, Value, as_value
from tcc.relay_ir.ops.linear import Conv, Matmul, is_channelwise
from tcc.relay_ir.ops.movement import Overlay, pad
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import View, along, reshape
from tcc.relay_ir.passes.simplify import number

Multiply = Callable[[Matmul | Conv, Value, Value], Value]
"""A target's product of narrow operands, with int32 sums."""


def is_integer_product(node: Node) -> bool:
    return isinstance(node.op, Matmul | Conv) and node.types[0].dtype is INT32 and not is_channelwise(node)


def fits(x: Value, dtype: DType) -> bool:
    low, high = span(x)
    return dtype.lowest <= low and high <= dtype.highest


def span(x: Value) -> tuple[float, float]:
    """Bounds on the elements of an integer tensor."""
    op, whole = x.op, (x.dtype.lowest, x.dtype.highest)
    if (fill := number(x)) is not None:
        return fill, fill
    if isinstance(op, Constant) and op.array.size:
        return op.array.min().item(), op.array.max().item()
    if isinstance(op, View) or (isinstance(op, Cast) and x.dtype.is_integer and x.operands[0].dtype.is_integer):
        low, high = span(x.operands[0])
    elif isinstance(op, Overlay):
        (a, b), (c, d) = map(span, x.operands)
        low, high = min(a, c), max(b, d)
    elif op == Elementwise("sub") and all(y.dtype.size < 4 or not y.operands for y in map(_origin, x.operands)):
        (a, b), (c, d) = map(span, x.operands)
        low, high = a - d, b - c
    else:
        return whole
    return (low, high) if whole[0] <= low and high <= whole[1] else whole


def _origin(x: Value) -> Value:
    while isinstance(x.op, View) or (isinstance(x.op, Cast) and x.dtype is INT32):
        x = x.operands[0]
    return x


def narrowed(x: Value, dtype: DType) -> Value:
    """The same numbers in a type that they fit. The cast goes beneath the views, where it may cancel another."""
    if isinstance(x.op, View):
        return x.op(narrowed(x.operands[0], dtype))
    return x.operands[0] if isinstance(x.op, Cast) and x.operands[0].dtype is dtype else x.cast(dtype)


def as_bytes(op: Matmul | Conv, x: Value, dtype: DType) -> tuple[Value, Value | None] | None:
    """The left operand as 8-bit codes less a zero point that is the same throughout each sum, if it is that."""
    found = _codes(x)
    if found is None:
        return None
    codes, zero = found
    if zero is not None and zero.numel != 1:
        summed = zero.shape[-1:] if isinstance(op, Matmul) else zero.shape[1 - x.rank :]
        if set(summed) != {1}:
            return None
    if zero is not None and not fits(zero, codes.dtype):
        return None
    if codes.dtype is dtype:
        return codes, zero
    shift = int(dtype.lowest - codes.dtype.lowest)
    moved = Bitcast(dtype)(codes ^ codes.dtype.convert(0x80))
    return moved, as_value(shift, INT32) if zero is None else zero + shift


def _codes(x: Value) -> tuple[Value, Value | None] | None:
    if isinstance(x.op, Cast) and x.operands[0].dtype in (INT8, UINT8):
        return x.operands[0], None
    if x.op == Elementwise("sub") and (found := _codes(x.operands[0])) and found[1] is None:
        return (found[0], x.operands[1]) if found[0].shape == x.shape else None
    if isinstance(x.op, View) and (found := _codes(x.operands[0])) and (found[1] is None or found[1].numel == 1):
        return x.op(found[0]), found[1] and reshape(found[1], ())
    return None


def byte_product(op: Matmul | Conv, codes: Value, zero: Value | None, w: Value, multiply: Multiply) -> Value:
    """(codes - zero) w is codes w less zero times the sums of w. Padding then has to be the zero point's code."""
    if zero is None:
        return multiply(op, codes, narrowed(w, INT8))
    if isinstance(op, Matmul):
        return multiply(op, codes, narrowed(w, INT8)) - zero * fold("add", w, [w.rank - 2])
    if any(map(any, op.padding)):
        codes, op = pad(codes, op.padding, zero.cast(codes.dtype)), replace(op, padding=((0, 0),) * len(op.padding))
    return multiply(op, codes, narrowed(w, INT8)) - zero * along(fold("add", w, range(1, w.rank)), 1, w.rank)
