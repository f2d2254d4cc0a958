"""Choices for training: the gradients of weights, and packing weights that change with every step."""

from __future__ import annotations

import math

from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.schedules.gradients.filters import FilterParts, Outer, channel_counts
from tcc.codegen.c.schedules.gradients.panels import FilterPanels, Turning, read_weight
from tcc.codegen.memory.access import Access
from tcc.codegen.options import preferring
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.conv_gradients import FilterGradient
from tcc.relay_ir.spaces import main_offset, pace
from tcc.relay_ir.symbolic import Dim, Symbol, product, stride_of, typical

_MOST_VECTORS, _MOST_DEPTHWISE_VECTORS = 5, 8
_ROWS = (16, 12, 8, 6, 4, 3, 2, 1)
_LATENCY = 4  # of a multiply-add, in cycles
_VECTOR_CYCLES = 0.2  # for each vector of the gradient, which may come from L2; it settles ties between tiles
_UNEVEN = 1.5  # rows that do not divide the channels each need a pointer of their own
_CHUNK = 144  # pixels: a tile's share of them stays in L1, and their products outweigh adding the tile to the sums
_TASK_ROWS, _TASK_OUTPUTS = 288, 96  # of a task's sums: each pixel that it fetches is used often, and they fit in L2
_MOST_TASK_CHANNELS = 96
_ENOUGH_TASKS = 128  # two each for 64 threads
_LEAST_PART = 512  # pixels, whose products outweigh storing and adding a part's sums


def outer_choices(cpu: Cpu, op: FilterGradient, x: Value, gradient: Value) -> list[Outer]:
    (groups, inputs, outputs), lanes = channel_counts(op, x.shape, gradient.shape), cpu.lanes(x.dtype)
    is_depthwise, taps, count = groups != op.conv.groups, math.prod(op.kernel), -(-outputs // lanes)

    def cycles(tile: tuple[int, int]) -> float:
        """For one pixel and tap of a group, with two multiply-adds and two loads a cycle."""
        rows, vectors = tile
        loads = 2 * vectors if is_depthwise else rows + vectors
        step = max(rows * vectors / 2, loads / 2 + 1, _LATENCY) + _VECTOR_CYCLES * vectors + 1
        return -(-inputs // rows) * (count // vectors) * step * (1 if inputs % rows == 0 else _UNEVEN)

    widths = [n for n in range(1, 1 + (_MOST_DEPTHWISE_VECTORS if is_depthwise else _MOST_VECTORS)) if count % n == 0]
    tiles = [(rows, n) for n in widths for rows in _ROWS if rows <= inputs and (rows + 1) * n + 2 <= cpu.registers]
    images, lines, chunks = _chunks(gradient)
    pixels, choices = gradient.typical_numel // (groups * outputs), []
    for rows, vectors in sorted(tiles, key=cycles)[:3]:
        channels = _even_block(inputs, min(_MOST_TASK_CHANNELS, max(lanes, _TASK_ROWS // taps)), rows)
        columns = _even_block(outputs, _TASK_OUTPUTS, vectors * lanes)
        blocks = -(-inputs // channels) * -(-outputs // columns)
        best = max(1, min(chunks, -(-_ENOUGH_TASKS // (groups * blocks)), pixels // _LEAST_PART))
        best = -(-chunks // -(-chunks // best))
        work = pixels * taps * cycles((rows, vectors)) / blocks
        choices += [Outer(rows, vectors, channels, columns, images, lines, n, work / n) for n in preferring(best, [1])]
    return choices


def _chunks(gradient: Value) -> tuple[int, Dim, int]:
    """The images and lines in a chunk, and the usual number of chunks."""
    images, lines, line = (
        max(1, typical(n)) for n in (gradient.shape[0], gradient.shape[2], product(gradient.shape[3:]))
    )
    together, band = _even_block(images, _CHUNK // (lines * line), 1), _even_block(lines, _CHUNK // line, 1)
    return together, band, -(-images // together) * -(-lines // band)


def _even_block(extent: int, most: int, unit: int) -> int:
    """A multiple of the unit, of which as few as possible cover the extent."""
    units = -(-extent // unit)
    return -(-units // -(-units // max(1, most // unit))) * unit


def filter_gradient_choices(cpu: Cpu, access: Access, op: FilterParts) -> list[Outer]:
    """The parts shape the graph, so all is settled by then."""
    return [op.config]


_FEWEST_TURNED = 4  # taps, below which gathering each weight is as quick as transposing


def turning_choices(cpu: Cpu, access: Access, op: FilterPanels) -> list[Turning]:
    """Tasks follow the weights through memory."""
    (*_, tap, channel, column), weight = read_weight(access, op)
    offset, lanes = main_offset([weight]), cpu.lanes(weight.dtype)
    assert isinstance(tap, Symbol) and isinstance(column, Symbol)
    step = stride_of(offset, tap)
    direction = typical(step) if step in (1, -1) and _FEWEST_TURNED <= op.taps <= lanes else 0  # type: ignore[arg-type]
    inside = isinstance(channel, Symbol) and pace(offset, channel) < pace(offset, column)
    return [Turning(each, inside, op.taps * lanes / 2) for each in preferring(direction, [0])]
