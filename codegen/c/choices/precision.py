"""Choices for a lower precision: the layers that would be slower in it, and so stay in float32."""

from __future__ import annotations

import math

from tcc.codegen.c.choices import HABITS
from tcc.codegen.c.choices.attention import pair_dot
from tcc.codegen.c.choices.convolutions import Convolutions
from tcc.codegen.c.choices.matrices import attention_gains
from tcc.codegen.c.choices.products import is_bound_by_weights
from tcc.codegen.c.choices.winograd import conv_cycles
from tcc.codegen.c.machine import Cpu
from tcc.relay_ir.dtypes import BFLOAT16, FLOAT32, INT8, DType
from tcc.relay_ir.graph import Graph, Node, Value
from tcc.relay_ir.ops.linear import Attention, Conv, Matmul, is_channelwise
from tcc.relay_ir.symbolic import at_most, typical

_BYTES_A_CYCLE = 5  # at which one core streams weights from memory
# Cycles for each vector of a layer's input: to round it to 16 bits, and to 8 with a known scale. Without one, a row
# is read twice while it is in the cache, and an image three times from afar.
_HALVING, _ROUNDING, _ROUNDING_ROWS, _ROUNDING_IMAGES = 1, 1, 6, 14
_FEWEST_QUERIES = 32  # that repay rounding other keys than their own, such as those of a cache
_SCALING = 1  # cycles for each vector of integer sums


def gains_by_halves(cpu: Cpu, dtype: DType, node: Node) -> bool:
    """Whether an anchor is quicker with all its operands in 16 bits. Among int8 layers, attention may take bfloats."""
    if not isinstance(node.op, Attention):
        return isinstance(node.op, Matmul | Conv) and dtype.is_half and cpu.best_rate(dtype) > 1
    queries, keys = (x.shape[-2] for x in node.operands[:2])
    is_worth_pairs = pair_dot(cpu, node) is not None and (queries == keys or at_most(_FEWEST_QUERIES, queries))
    return dtype in (BFLOAT16, INT8) and (attention_gains(cpu, node) or is_worth_pairs)


def quicker_in_float32(cpu: Cpu, winograd: bool, graph: Graph, dtype: DType, is_calibrated: bool) -> set[Node]:
    """Those that Winograd's method serves better, and those with too few outputs to repay rounding their inputs.

    A lower precision also saves memory. So the loss must be worth a task, and the weights must be read many times.
    """
    sizes, found = Convolutions(graph, cpu, winograd).best, set()
    for node in graph.nodes:
        if isinstance(node.op, Matmul | Conv) and node.operands[1].dtype is FLOAT32 and not is_channelwise(node):
            x, w = node.operands
            if node in sizes:
                plain = conv_cycles(cpu, node, sizes[node])
            elif w.typical_numel <= x.typical_numel and not (node.op == Matmul() and is_bound_by_weights(x, w)):
                plain = _product_cycles(cpu, node, FLOAT32)
            else:
                continue
            lowered = _product_cycles(cpu, node, dtype) + _conversion_cycles(cpu, node, dtype, is_calibrated)
            if lowered > plain + HABITS.grain:
                found.add(node)
    return found


def _product_cycles(cpu: Cpu, node: Node, dtype: DType) -> float:
    """Two multiply-adds a cycle. Inputs go in whole words, and outputs in whole vectors."""
    assert isinstance(node.op, Matmul | Conv)
    (x, w), rate = node.operands, max(1, cpu.best_rate(dtype))
    outputs, inputs = (max(1, typical(n)) for n in (w.shape[:2] if isinstance(node.op, Conv) else w.shape[:-3:-1]))
    group = FLOAT32.size // dtype.size if rate > 1 else 1
    steps = -(-inputs // group) * group / inputs * -(-outputs // cpu.lanes(FLOAT32)) / outputs
    multiplying = typical(node.op.products(x.type, w.type)) * steps / 2 / rate
    return math.hypot(multiplying, w.typical_numel * dtype.size / _BYTES_A_CYCLE)


def _conversion_cycles(cpu: Cpu, node: Node, dtype: DType, is_calibrated: bool) -> float:
    inputs, outputs = (x.typical_numel / cpu.lanes(FLOAT32) for x in (node.operands[0], Value(node)))
    if dtype.is_float:
        return inputs * _HALVING * (cpu.best_rate(dtype) > 1)
    rounding = _ROUNDING if is_calibrated else _ROUNDING_IMAGES if isinstance(node.op, Conv) else _ROUNDING_ROWS
    return inputs * rounding + outputs * _SCALING
