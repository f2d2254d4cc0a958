"""The operator and its schedule.

A task transforms a block of input patches into scratch memory that stays in cache. Then, for one panel of output
channels at a time, it multiplies at each position of the patch, transforms back, and runs the epilogue.
A suspect patch is kept as it is, and multiplied directly.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tcc.codegen.c.builder import THREADS, CpuBuilder, width_along
from tcc.codegen.c.schedules.matmul import pack
from tcc.codegen.c.schedules.tiles import Rows, Strips, Tile, multiply
from tcc.codegen.c.schedules.winograd.direct import multiply_directly
from tcc.codegen.c.schedules.winograd.suspects import Energies, channel_gains
from tcc.codegen.c.schedules.winograd.transforms import (
    transform_columns,
    transform_input,
    transform_output,
    transform_rows,
    weight_transform,
)
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Access
from tcc.codegen.options import Config
from tcc.relay_ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from tcc.relay_ir.graph import TensorType, Value, constant
from tcc.relay_ir.indexing import Index, Shape, unflatten_index
from tcc.relay_ir.ops.linear import Anchor, Conv, Matmul, channels_last, wide
from tcc.relay_ir.ops.views import permute, reshape
from tcc.relay_ir.symbolic import Dim, ceil_div, counter, maximum, minimum, product, typical
from tcc.relay_ir.terms import Term, guard, nonnegative, scalar, within


@dataclass(frozen=True)
class Patches(Config):
    """What shapes the weights, and so is settled first."""

    size: int  # of the square of outputs that one patch gives
    tile: Tile
    longest_sum: int | None


@dataclass(frozen=True)
class Blocks(Config):
    patches: Patches
    per_block: int  # patches, at the most
    paired: bool = field(repr=False)  # as in `Strips`
    pitch: int = field(repr=False)  # floats from one transformed patch to the next
    least_ahead: int = field(repr=False)  # floats by which the prefetching of weights leads


@dataclass(frozen=True)
class Winograd(Anchor):
    """Takes the image, transformed weights [panels, slots × channels, tile.columns], and the channels' gains."""

    conv: Conv
    patches: Patches
    outputs: int

    def infer(self, x: TensorType, *weights: TensorType) -> TensorType:
        return self.conv.infer(x, TensorType(FLOAT32, (self.outputs, x.shape[1], 3, 3)))

    def products(self, x: TensorType, *weights: TensorType) -> Dim:
        return product(self.infer(x).shape) * x.shape[1] * 9

    def order(self, rank: int) -> tuple[int, ...]:
        return channels_last(rank)


def winograd_conv(conv: Conv, patches: Patches, x: Value, w: Value) -> Value:
    outputs, channels = map(typical, w.shape[:2])
    taps = reshape(permute(w, (2, 3, 1, 0)), (9, channels * outputs))
    slots = Matmul()(constant(weight_transform(patches.size)), taps.cast(FLOAT64)).cast(FLOAT32)
    weights = pack(reshape(slots, (slots.shape[0] * channels, outputs)), patches.tile.columns)
    return Winograd(conv, patches, outputs)(x, weights, channel_gains(w))


def patch_grid(result: Shape, size: int) -> Shape:
    """The images, and the patches down and across each."""
    return result[0], ceil_div(result[2], size), ceil_div(result[3], size)


def schedule_winograd(b: CpuBuilder, access: Access, op: Winograd, config: Blocks) -> None:
    steps = _Steps(b, access, op, config)
    steps.point_at_patches()
    # With fewer blocks than threads, the panels are shared out too, at the price of transforming the input again.
    blocks, panels = steps.blocks, steps.weights.shape[0]
    shares = minimum(panels, maximum(1, THREADS // maximum(1, blocks.count)))
    for block, share in b.tasks([blocks.count, shares], math.inf):
        first, count = blocks.span(block)
        with b.loop(count, "p") as p:
            steps.read_patch(p, steps.corner(first + p))
        with b.loop((share + 1) * panels // shares, "panel", share * panels // shares) as panel:
            steps.multiply_patches(count, panel)
            with b.loop(count, "p") as p:
                steps.write_patch(p, steps.corner(first + p), panel)


class _Steps:
    """The scratch memory of a block, and the steps on it. `p` is the number of a patch in the block."""

    def __init__(self, b: CpuBuilder, access: Access, op: Winograd, config: Blocks) -> None:
        self.b, self.access, self.op, self.config = b, access, op, config
        self.x, self.weights, gains = access.operands()
        self.size, self.tile, self.channels = op.patches.size, op.patches.tile, typical(self.x.shape[1])
        self.side, self.positions = self.size + 2, (self.size + 2) ** 2
        _, _, self.height, self.width = result = access.anchor.types[0].shape
        self.grid, most = patch_grid(result, self.size), config.per_block
        self.blocks = Strips(product(self.grid), most, paired=config.paired)
        self.patches = b.scratch("patches", FLOAT32, most * config.pitch)  # [p, position, channel]
        self.sums = b.scratch("sums", FLOAT32, most * self.positions * self.tile.columns)  # [p, position, column]
        self.suspects, self.energies = (
            b.scratch("suspects", INT32, most),
            Energies(b, self.size, self.tile.lanes, gains),
        )
        self.table = b.scratch("rows", INT64, self.positions * most)  # [position, p]

    def corner(self, patch: Dim) -> Index:
        """The image, row and column of a patch's first output."""
        image, row, column = unflatten_index(patch, self.grid)
        return image, row * self.size, column * self.size

    def point_at_patches(self) -> None:
        """The register tile's rows are one position of several patches."""
        with self.b.loop(self.positions, "position") as position, self.b.loop(self.blocks.most, "p") as p:
            address = Term("address", INT64, self.patches, p * self.config.pitch + position * self.channels)
            self.b.store(self.table, position * self.blocks.most + p, address)

    def read_patch(self, p: Dim, corner: Index) -> None:
        b = self.b
        patch = b.pointer("patch", FLOAT32, Address(self.patches, p * self.config.pitch), written=True)
        self._transform_input(corner, patch)
        self.energies.judge(self.height - corner[1], self.width - corner[2], Address(self.suspects, p))
        with b.when(self.suspects[p].ne(0)), b.loop(self.positions, "pixel") as n:
            for c in b.vectors(self.channels, self.tile.lanes):
                b.store(patch, n * self.channels + c, self._pixel(corner, n // self.side, n % self.side, c))

    def multiply_patches(self, count: Dim, panel: Dim) -> None:
        """One matmul for each position. Each strip prefetches its share of the weights that come next."""
        b, tile, blocks, positions = self.b, self.tile, self.blocks, self.positions
        strips = Strips(count, tile.rows, range(blocks.heights[0], blocks.most + 1))
        run, turns = self.channels * tile.columns, -(-blocks.most // tile.rows)  # floats and strips at a position
        with b.loop(positions, "position") as position, b.loop(strips.count, "strip") as strip:
            top, height = strips.span(strip)
            rows = Rows(Address(self.table, position * blocks.most + top), height, strips.heights, 1, self.channels, 1)
            start = Address(*self.weights[(panel, position * self.channels, 0)].operands)
            # From the last position, the next weights lie beyond the taps.
            taps = (position + 1) // positions * (self.weights.shape[1] * tile.columns - positions * run)
            lead = taps + max(run, self.config.least_ahead) + strip * (run // turns)
            ahead, pace = Address(start.buffer, start.offset + lead), -(-FLOAT32.size * tile.columns // turns)
            out, stride = Address(self.sums, (top * positions + position) * tile.columns), positions * tile.columns
            multiply(b, tile, rows, start, 1, out, stride, ahead, pace, self.op.patches.longest_sum)

    def write_patch(self, p: Dim, corner: Index, panel: Dim) -> None:
        b, tile = self.b, self.tile
        sums = b.pointer("patch", FLOAT32, Address(self.sums, p * self.positions * tile.columns), written=True)
        is_suspect = b.let(self.suspects[p].ne(0))
        with b.when(is_suspect):
            pixels, slots = Address(self.patches, p * self.config.pitch), Address(*self.weights[(panel, 0, 0)].operands)
            multiply_directly(b, tile, self.size, pixels, slots, self.channels, Address(sums))
        with b.otherwise():
            transform_columns(b, self.size, tile, Address(sums))
        self._finish_rows(sums, is_suspect, corner, panel * tile.columns)

    def _pixel(self, corner: Index, row: Dim, column: Dim, channel: Dim) -> Term:
        (above, _), (before, _) = self.op.conv.padding
        at = corner[1] - above + row, corner[2] - before + column
        return guard(within(at, self.x.shape[2:]), wide(self.x[(corner[0], channel, *at)]), scalar(0, FLOAT32))

    def _transform_input(self, corner: Index, patch: Buffer) -> None:
        """Down the columns from the image, then along the rows in place."""
        b, side, channels = self.b, self.side, self.channels
        with b.loop(side, "column") as j, self.energies.of_column(j) as measure:
            for c in b.vectors(channels, self.tile.lanes):
                column = [b.let(self._pixel(corner, i, j, c)) for i in range(side)]
                measure(column, c)
                for n, value in enumerate(transform_input(column)):
                    b.store(patch, (n * side + j) * channels + c, value)
        transform_rows(b, self.size, self.tile.lanes, Address(patch), channels)

    def _finish_rows(self, sums: Buffer, is_direct: Term, corner: Index, channel: Dim) -> None:
        """Along the rows into the epilogue. A direct patch's rows start with its results."""
        b, size, side, columns, outputs = self.b, self.size, self.side, self.tile.columns, self.op.outputs
        (image, top, left), probe = corner, counter("channel", outputs)
        lanes = width_along(b.cpu, probe, [self.access.finish((0, probe, 0, 0), sums[probe]).term])
        count = columns if outputs % columns == 0 else minimum(columns, outputs - channel)
        with b.loop(size if self.height % size == 0 else minimum(size, self.height - top), "row") as i:
            for c in b.vectors(count, lanes, whole=outputs % lanes == 0):
                row = [b.let(sums[(i * side + j) * columns + c]) for j in range(side)]
                results = [b.variable(value, c, "result") for value in row[:size]]
                with b.when(~is_direct):
                    for result, value in zip(results, transform_output(row), strict=True):
                        b.assign(result, value)
                for j, value in enumerate([b.let(result) for result in results]):
                    with b.when(nonnegative(0 if self.width % size == 0 else self.width - 1 - left - j)):
                        b.store(*self.access.finish((image, channel + c, top + i, left + j), value))
