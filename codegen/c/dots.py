"""Matmul and convolution on narrow operands, with instructions that sum a pair or a quad of products in each lane."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.tiles import Dot
from tcc.codegen.integers import as_bytes, byte_product, fits, is_integer_product, narrowed
from tcc.relay_ir.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8
from tcc.relay_ir.graph import Cast, Constant, Elementwise, Graph, Node, Value
from tcc.relay_ir.ops.linear import Conv, Matmul, is_channelwise
from tcc.relay_ir.ops.movement import pad
from tcc.relay_ir.ops.views import beneath_views
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.passes.simplify import number

SHORTS = Dot("dot_shorts", INT16, INT32)
BYTES = Dot("dot_bytes", UINT8, INT32)
SMALL_BYTES = Dot("dot_small_bytes", UINT8, INT32)
BFLOATS = Dot("dot_bfloats", BFLOAT16, FLOAT32)


def choose_dot(cpu: Cpu, node: Node) -> Dot | None:
    op = node.op
    if not isinstance(op, Matmul | Conv):
        return None
    x, w = node.operands
    if x.dtype is w.dtype is BFLOAT16 and "avx512bf16" in cpu.features:
        return None if is_channelwise(node) else BFLOATS
    if not is_integer_product(node):
        return None
    if fits(w, INT8) and as_bytes(op, x, UINT8):
        if cpu.has_vnni:
            return BYTES
        if cpu.sums_byte_pairs and _has_small_pairs(op, w):
            return SMALL_BYTES
    return SHORTS if fits(x, INT16) and fits(w, INT16) else None


def _has_small_pairs(op: Matmul | Conv, w: Value) -> bool:
    """Whether the weights are known, and no two that share 16 bits can overflow them with any uint8s."""
    known = narrowed(w, INT8).op if isinstance(w.op, Cast) else w.op
    if not isinstance(known, Constant) or (isinstance(op, Conv) and op.groups != 1 and w.shape[1] % 2 != 0):
        return False
    by_depth = np.moveaxis(known.array, -2 if isinstance(op, Matmul) else 1, 0)
    sums = np.add(by_depth[:-1:2], by_depth[1::2], dtype=np.int16)
    return max(sums.max(initial=0), -sums.min(initial=0)) <= INT16.highest // UINT8.highest


def dot_product(dot: Dot, node: Node, multiply: Callable[[Matmul | Conv, Value, Value], Value]) -> Value:
    """`multiply` gets the operands in the types that the instruction takes."""

    def in_whole_lanes(op: Matmul | Conv, x: Value, w: Value) -> Value:
        if isinstance(op, Conv) and op.groups == 1 and isinstance(x.shape[1], int):
            # With channels of zeros, rows of the windows can be read where they lie.
            padding = [(0, -x.shape[1] % dot.group), *[(0, 0)] * len(op.stride)]
            x, w = pad(x, padding), pad(w, padding)
        return multiply(op, x, w)

    op, (x, w) = node.op, node.operands
    assert isinstance(op, Matmul | Conv)
    if dot.row_dtype is UINT8:
        codes = as_bytes(op, x, UINT8)
        assert codes
        return byte_product(op, *codes, w, in_whole_lanes)
    if dot is SHORTS:
        x, w = narrowed(x, INT16), narrowed(w, INT8 if fits(w, INT8) else INT16)
    return in_whole_lanes(op, x, w)


def store_shorts(graph: Graph, cpu: Cpu) -> Graph:
    """Makes all readers of a quantised activation go through the tile's int16s, so that only those are stored."""
    steps = {beneath_views(node.operands[0]).node for node in graph.nodes if choose_dot(cpu, node) is SHORTS}

    def rule(old: Node, new: Node) -> Value | None:
        if not old.operands or old not in steps:
            return None
        if new.op == Elementwise("sub"):
            return (_unpacked(new.operands[0]) - new.operands[1]).cast(INT16).cast(INT32)
        return _unpacked(Value(new)).cast(INT16).cast(INT32)

    return rewrite(graph, rule, lambda region: region) if steps else graph


def _unpacked(x: Value) -> Value:
    """Skips the trip through a byte of a code that was just clamped to fit in one. A NaN has the same low 16 bits."""
    byte = x.operands[0] if isinstance(x.op, Cast) else x
    word = byte.operands[0] if isinstance(byte.op, Cast) and byte.dtype.size == 1 else x
    if word == x or not isinstance(word.op, Cast) or word.dtype is not INT32:
        return x
    clamped = word.operands[0]
    for primitive, bound in (("min", byte.dtype.highest), ("max", byte.dtype.lowest)):
        if clamped.op != Elementwise(primitive) or number(clamped.operands[1]) != bound:
            return x
        clamped = clamped.operands[0]
    return word
