"""Decides which convolutions go by Winograd's method, and with patches of what size."""

from __future__ import annotations

import math

import numpy as np

from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.winograd.suspects import LARGEST_WEIGHT
from tcc.codegen.c.winograd.transforms import POINTS
from tcc.relay_ir.dtypes import FLOAT32
from tcc.relay_ir.graph import Constant, Graph, Node
from tcc.relay_ir.ops.linear import Conv
from tcc.relay_ir.symbolic import typical

_MOST_GROWTH_BYTES = 64_000_000  # of all the weights, or half of their size if that is more
_BYTES_PER_CYCLE = 5  # at which one core streams weights from memory
_FEWEST_CHANNELS = 16


def choose_sizes(graph: Graph, cpu: Cpu, magnified: set[Node]) -> dict[Node, int]:
    """The convolutions that gain, as far as the weights may grow. Those that gain most for their bytes come first.

    Those whose errors are `magnified` keep to the smaller patch, which rounds about as little as the direct form.
    """
    offers = []
    for node in filter(_suits, graph.nodes):
        # A layer that cannot afford the larger patch may still afford the smaller, so each step is offered apart.
        before, positions, cycles = 1, 9, 0.9 * _cycles(cpu, node, 1)
        for size in [min(POINTS)] if node in magnified else POINTS:
            if (fewer := _cycles(cpu, node, size)) < cycles:
                growth = node.operands[1].typical_numel * 4 * ((size + 2) ** 2 - positions) // 9
                offers.append(((fewer - cycles) / growth, node.serial, size, before, node, growth))
                before, positions, cycles = size, (size + 2) ** 2, fewer
    weights = sum(node.op.array.nbytes for node in graph.nodes if isinstance(node.op, Constant))
    allowed, chosen = max(_MOST_GROWTH_BYTES, weights // 2), dict[Node, int]()
    for _, _, size, before, node, growth in sorted(offers) * 2:  # twice, for a step that ranks above the one before it
        if growth <= allowed and chosen.get(node, 1) == before:
            chosen[node], allowed = size, allowed - growth
    return chosen


def _suits(node: Node) -> bool:
    if not isinstance(op := node.op, Conv) or (op.stride, op.dilation, op.groups) != ((1, 1), (1, 1), 1):
        return False
    w = node.operands[1]
    wide_enough = min(map(typical, w.shape[:2])) >= _FEWEST_CHANNELS
    fits = w.shape[2:] == (3, 3) and wide_enough and w.dtype is node.types[0].dtype is FLOAT32
    return fits and isinstance(w.op, Constant) and bool(np.abs(w.op.array).max() <= LARGEST_WEIGHT)


def _cycles(cpu: Cpu, node: Node, size: int) -> float:
    """Size 1 stands for the direct form."""
    images, outputs, height, width = map(typical, node.types[0].shape)
    channels, lanes, positions = typical(node.operands[0].shape[1]), cpu.vector_bytes // 4, (size + 2) ** 2
    patches = images * -(-height // size) * -(-width // size)
    weights = positions * channels * outputs
    transforms = 0 if size == 1 else patches * positions * (channels + outputs) / lanes * 4
    return transforms + math.hypot(max(patches, 4) * weights / lanes / 2, 4 * weights / _BYTES_PER_CYCLE)
