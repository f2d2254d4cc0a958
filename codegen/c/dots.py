"""Matmul and convolution on narrow operands, with instructions that sum a pair or a quad of products in each lane."""

from __future__ import annotations

from tcc.codegen.c.machine import Cpu
from tcc.codegen.instructions import Instruction
from tcc.codegen.products import Multiply, narrow_product, pad_channels, suits
from tcc.relay_ir.dtypes import INT16, INT32
from tcc.relay_ir.graph import Cast, Elementwise, Graph, Node, Value
from tcc.relay_ir.ops.views import beneath_views
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.passes.simplify import number


def choose_dot(cpu: Cpu, node: Node) -> Instruction | None:
    return next((dot for dot in cpu.dots.values() if suits(dot, node)), None)


def dot_product(dot: Instruction, node: Node, multiply: Multiply) -> Value:
    return narrow_product(dot, node, lambda op, x, w: multiply(op, *pad_channels(op, x, w, dot.group)))


def store_shorts(graph: Graph, cpu: Cpu) -> Graph:
    """Makes all readers of a quantised activation go through the tile's int16s, so that only those are stored."""
    products = [node for node in graph.nodes if (dot := choose_dot(cpu, node)) and dot.operands[0] is INT16]
    steps = {beneath_views(node.operands[0]).node for node in products}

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
