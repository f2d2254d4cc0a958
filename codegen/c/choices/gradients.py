"""Choices for training: the gradients of weights and of attention, and packing weights that change with every step."""

from __future__ import annotations

import math
from dataclasses import replace

from tcc.codegen.c.choices.products import register_tile
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.schedules.gradients.attention import AttentionParts, KeyPanels
from tcc.codegen.c.schedules.gradients.filters import FilterParts, Outer, channel_counts
from tcc.codegen.c.schedules.gradients.panels import FilterPanels, Turning, read_weight
from tcc.codegen.memory.access import Access
from tcc.codegen.options import preferring
from tcc.relay_ir.graph import Value
from tcc.relay_ir.indexing import counters
from tcc.relay_ir.ops.conv_gradients import FilterGradient
from tcc.relay_ir.spaces import main_offset, pace
from tcc.relay_ir.symbolic import Dim, Symbol, product, stride_of, typical
from tcc.relay_ir.terms import scalar

# The gradient of a convolution's weights. Where two figures are given, the second is for a depthwise one.

_MOST_VECTORS = (5, 10)
_CHUNK = (144, 48)  # pixels: a tile's share of them stays in L1, and their products outweigh adding it to the sums
_TASK_OUTPUTS = (96, 320)  # so that each pixel that a task fetches is used often, or is fetched in long runs
_TASK_ROWS, _MOST_TASK_CHANNELS = 288, 144  # likewise, while its sums fit in L2
_ROWS = (16, 8, 6, 4, 3, 2, 1)
_LATENCY = 4  # of a multiply-add, in cycles
_VECTOR_CYCLES = 0.2  # for each vector of the gradient, which may come from L2; it settles ties between tiles
_UNEVEN = 1.5  # rows that do not divide the channels each need a pointer of their own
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

    widths = [n for n in range(1, 1 + _MOST_VECTORS[is_depthwise]) if count % n == 0]
    tiles = [(rows, n) for n in widths for rows in _ROWS if rows <= inputs]
    tiles = [(rows, n) for rows, n in tiles if rows * n + 2 + n * (rows > 1) <= cpu.registers]
    images, lines, chunks = _chunks(gradient, _CHUNK[is_depthwise])
    pixels, choices = gradient.typical_numel // (groups * outputs), []
    is_reused = inputs >= lanes and (taps > 1 or pixels >= _LEAST_PART)
    for rows, vectors in sorted(tiles, key=cycles)[:3]:
        channels = _even_block(inputs, min(_MOST_TASK_CHANNELS, max(lanes, _TASK_ROWS // taps)), rows)
        columns = _even_block(outputs, _TASK_OUTPUTS[is_depthwise], vectors * lanes)
        blocks = -(-inputs // channels) * -(-outputs // columns)
        best = max(1, min(chunks, -(-_ENOUGH_TASKS // (groups * blocks)), pixels // _LEAST_PART))
        best, work = -(-chunks // -(-chunks // best)), pixels * taps * cycles((rows, vectors)) / blocks
        choices += [
            Outer(rows, vectors, channels, columns, images, lines, parts, copies, parts == 1 < taps, work / parts)
            for parts, copies in [(best, is_reused), (1, not is_reused)]
        ]
    return choices


def _chunks(gradient: Value, most: int) -> tuple[int, Dim, int]:
    """The images and lines in a chunk, and the usual number of chunks."""
    images, lines, line = (
        max(1, typical(n)) for n in (gradient.shape[0], gradient.shape[2], product(gradient.shape[3:]))
    )
    together, band = _even_block(images, most // (lines * line), 1), _even_block(lines, most // line, 1)
    return together, band, -(-images // together) * -(-lines // band)


def _even_block(extent: int, most: int, unit: int) -> int:
    """A multiple of the unit, of which as few as possible cover the extent."""
    units = -(-extent // unit)
    return -(-units // -(-units // max(1, most // unit))) * unit


def filter_gradient_choices(cpu: Cpu, access: Access, op: FilterParts) -> list[Outer]:
    """The parts shape the graph, so all is settled by then but what depends on the result's layout."""
    (dtype, shape), taps = access.anchor.types[0], math.prod(op.whole.kernel)
    channel, tap = counters("i", (shape[2] // taps, taps))
    offset = access.finish((0, 0, channel * taps + tap), scalar(0, dtype)).offset
    outside = isinstance(channel, Symbol) and isinstance(tap, Symbol) and pace(offset, channel) < pace(offset, tap)
    return [replace(op.config, taps_outside=each) for each in (outside, not outside)]


# The gradients of attention.

_KEY_VECTORS = (2, 1)  # two feed both multiply units
_QUERY_BLOCK = 64  # which stays in L1 with its gradient and its scores, and is a long enough sum for a tile
_LEAST_PANELS = 2  # in a part, whose products outweigh storing and adding its sums for all the queries
_MOST_PARTS = 16  # each takes as much memory as the queries do


def key_panel_choices(cpu: Cpu, q: Value, k: Value) -> list[KeyPanels]:
    heads, keys, choices = max(1, typical(product(q.shape[:2]))), typical(k.shape[2]), []
    for tile in (register_tile(cpu, vectors, q.dtype, q.dtype) for vectors in _KEY_VECTORS):
        best = max(1, min(-(-_ENOUGH_TASKS // heads), keys // (_LEAST_PANELS * tile.columns), _MOST_PARTS))
        block, work = _QUERY_BLOCK // tile.rows * tile.rows, 5 * q.typical_numel * keys / heads / tile.lanes / 2
        choices += [KeyPanels(tile, block, parts, work / parts) for parts in preferring(best, [1, 2])]
    return choices


def attention_gradient_choices(cpu: Cpu, access: Access, op: AttentionParts) -> list[KeyPanels]:
    """The parts shape the graph, so all is settled by then."""
    return [op.config]


# Packing weights.

_AHEAD = (4, 12)  # channels, if they lie far apart and if side by side: about the latency of memory
_FEWEST_TURNED = 4  # taps, below which gathering each weight is as quick as transposing


def turning_choices(cpu: Cpu, access: Access, op: FilterPanels) -> list[Turning]:
    """Tasks follow the weights through memory, unless they write far more than they read."""
    (*_, tap, channel, column), weight = read_weight(access, op)
    offset, lanes = main_offset([weight]), cpu.lanes(weight.dtype)
    assert isinstance(tap, Symbol) and isinstance(column, Symbol)
    step = stride_of(offset, tap)
    direction = typical(step) if step in (1, -1) and _FEWEST_TURNED <= op.taps <= lanes else 0
    inside = isinstance(channel, Symbol) and pace(offset, channel) < pace(offset, column)
    ahead, inside = _AHEAD[inside], inside and not op.patch
    return [Turning(each, inside, ahead, op.taps * lanes / 2) for each in preferring(direction, [0])]
