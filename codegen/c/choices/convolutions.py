"""Choices for convolutions: which method each takes, and the blocking of depthwise ones."""

from __future__ import annotations

from dataclasses import dataclass

from tcc.codegen.c.choices.rounding import longest_sum, magnified_convolutions
from tcc.codegen.c.choices.winograd import best_sizes, patch_choices, suits_winograd
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.schedules.depthwise import Bands, Depthwise
from tcc.codegen.c.schedules.matmul import PackedMatmul
from tcc.codegen.c.schedules.winograd.schedule import Patches
from tcc.codegen.c.schedules.winograd.transforms import POINTS
from tcc.codegen.memory.access import Access
from tcc.codegen.options import preferring
from tcc.relay_ir.graph import Graph, Node, Value
from tcc.relay_ir.ops.linear import Conv
from tcc.relay_ir.symbolic import Dim, ceil_div, free, minimum, typical

_FEW_CHANNELS = 16  # below which a pixel is too short a run to read through a pointer of its own
_WIDEST_KERNEL = 13  # whose weights along a row fit in registers, for the taps to be unrolled
_NARROW_GROUPS = (2, 4, 8, 16)  # channels in a group that may share a vector, and would make too small a matmul
_FEW_LINES = 12  # a ring is filled a line at a time: short lines waste its tiles, and with few it holds nearly all
_CACHED_L2S = 2  # a tensor is shared among the threads' caches


@dataclass(frozen=True)
class Unfolded:
    """A matmul over a view of the windows."""

    pads_first: bool  # with the padding in memory, a whole row of the kernel is one run, and not several short ones
    longest_sum: int | None


@dataclass(frozen=True)
class Channelwise:
    """Lanes along the channels."""

    is_unrolled: bool  # if not, it is a reduction like any other
    spills: bool  # whether its input is taken to be too large to wait in the cache


class Convolutions:
    """Those of one graph, which share an allowance for larger weights, and magnify each other's rounding."""

    def __init__(self, graph: Graph, cpu: Cpu, winograd: bool) -> None:
        self.cpu, self.magnified = cpu, magnified_convolutions(graph)
        # The smaller patch rounds about as little as the direct form.
        suitable = filter(suits_winograd, graph.nodes if winograd else ())
        self.sizes = {node: [min(POINTS)] if node in self.magnified else [*POINTS] for node in suitable}
        self.best = best_sizes(graph, cpu, self.sizes)

    def choices(self, node: Node, op: Conv, x: Value, w: Value, by_dot: bool) -> list[Patches | Channelwise | Unfolded]:
        """`node` is the one in the graph, and the others are what has become of it."""
        is_magnified, best = node in self.magnified, self.best.get(node)
        is_padded, longest = any(map(any, op.padding)), None if by_dot else longest_sum(node, None, is_magnified)
        steps = typical(x.shape[1]) * x.dtype.size // 4 if by_dot else typical(x.shape[1])
        needs_runs = steps < _FEW_CHANNELS or (by_dot and bool(self.cpu.matrices))
        pads_first = preferring(needs_runs, (True, False)) if is_padded else [False]
        direct: list[Channelwise | Unfolded] = [*self._channelwise(op, x, w, by_dot)]
        direct += [Unfolded(pads, longest) for pads in pads_first]
        patches = [
            choice
            for size in sorted(self.sizes.get(node, ()), key=lambda size: size != best)
            for choice in patch_choices(self.cpu, node, size, longest_sum(node, size, is_magnified))
        ]
        return [*patches, *direct] if best else [*direct, *patches]

    def _channelwise(self, op: Conv, x: Value, w: Value, by_dot: bool) -> list[Channelwise]:
        if op.groups == 1 or x.shape[1] != w.shape[0]:
            return []
        dtype, (_, group, *kernel) = x.dtype.widened, w.shape
        is_unrolled = len(kernel) <= 2 and not free(*kernel) and typical(kernel[-1]) <= _WIDEST_KERNEL
        shares_vector = dtype.is_float and group in _NARROW_GROUPS and self.cpu.lanes(dtype) % group == 0
        if group != 1 and not (shares_vector and is_unrolled and not by_dot):
            return []
        has_lines = len(kernel) == 2 and min(map(typical, x.shape[2:])) >= _FEW_LINES
        spills = has_lines and x.typical_numel * x.dtype.size > _CACHED_L2S * self.cpu.l2_bytes
        return (
            [Channelwise(True, spills), Channelwise(True, not spills)] if is_unrolled else [Channelwise(False, False)]
        )


# Channels in a task: in place, a few whole cache lines of each pixel; in a ring, few enough for it to stay in L1; and
# in a ring that a matmul fills, enough to use each of its rows several times.
_BLOCK, _RING_BLOCK, _FED_BLOCK = 128, 16, 64
_RING_BAND = 28  # rows in a task, over which the lines that neighbouring bands both copy are spread
# Neighbouring pixels lie a whole row of channels apart, so the inputs and weights of a kernel with this many taps for
# each input would crowd into a few sets of the cache.
_RING_TAPS = 25
_FEWEST_PIXELS = 4  # in a register tile, to hide the latency of a multiply-add
_MOST_PIXELS, _MOST_PIXELS_OF_32 = 8, 14  # with 16 or 32 registers, beside a row of weights
_DYNAMIC_PIXELS = 7  # which divides the widths of common images


def depthwise_choices(cpu: Cpu, access: Access, op: Depthwise) -> list[Bands]:
    dtype, (_, channels, height, length) = access.anchor.types[0]
    w, feeder, lanes = access.anchor.operands[1], access.group.feeder, cpu.lanes(dtype)
    taps = typical(w.numel // channels)

    def bands(has_ring: bool, pixels: int) -> Bands:
        if feeder and isinstance(feeder.op, PackedMatmul):
            block = _even_block(channels, _FED_BLOCK, feeder.op.tile.columns)
        else:
            block = _RING_BLOCK if has_ring else _even_block(channels, _BLOCK, lanes)
        rows = minimum(height, _RING_BAND) if has_ring else 1
        return Bands(rows, block, pixels, has_ring, typical(rows * length * block) * taps / lanes)

    rings = [True] if feeder else preferring(taps >= _RING_TAPS * op.stride[0] * op.stride[1], (True, False))
    most = _MOST_PIXELS if cpu.registers < 32 else _MOST_PIXELS_OF_32
    most = max(_FEWEST_PIXELS, min(most, cpu.registers - typical(w.shape[3]) - 2))
    return [bands(has_ring, pixels) for has_ring in rings for pixels in _tile_lengths(length, most)]


def _even_block(channels: Dim, most: int, unit: int) -> int:
    return typical(ceil_div(typical(channels), ceil_div(typical(channels), most) * unit)) * unit


def _tile_lengths(length: Dim, most: int) -> list[int]:
    """The best wastes least at the end of a row. Each tile also pays for loading the weights."""
    if not isinstance(length, int):
        return preferring(min(most, _DYNAMIC_PIXELS), [most, _FEWEST_PIXELS])
    return sorted(range(1, most + 1), key=lambda pixels: -(-length // pixels) * (pixels + 1))[:3]
