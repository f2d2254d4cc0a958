"""The operator and its schedule.

A task transforms a block of input patches into scratch memory that stays in cache. Then, for one panel of output
channels at a time, it multiplies at each position of the patch, transforms back, and runs the epilogue.
A suspect patch is kept as it is, and multiplied directly.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tcc.codegen.c.builder import THREADS, CpuBuilder
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.matmul import pack
from tcc.codegen.c.tiles import Rows, Strips, Tile, choose_tile, multiply
from tcc.codegen.c.winograd.direct import multiply_directly
from tcc.codegen.c.winograd.suspects import Energies, channel_gains
from tcc.codegen.c.winograd.transforms import (
    transform_columns,
    transform_input,
    transform_output,
    transform_rows,
    weight_transform,
)
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Access
from tcc.relay_ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from tcc.relay_ir.graph import Operand, TensorType, Value, constant
from tcc.relay_ir.indexing import Index, unflatten_index
from tcc.relay_ir.ops.linear import Anchor, Conv, Matmul, channels_last, wide
from tcc.relay_ir.ops.views import permute, reshape
from tcc.relay_ir.symbolic import Dim, ceil_div, counter, maximum, minimum, product, typical
from tcc.relay_ir.terms import Term, guard, nonnegative, scalar, within


@dataclass(frozen=True)
class Winograd(Anchor):
    """Takes the image, transformed weights [panels, slots × channels, tile.columns], and the channels' gains."""

    conv: Conv
    size: int  # of the square of outputs that one patch gives
    tile: Tile
    outputs: int
    longest_sum: int | None

    def infer(self, x: TensorType, *weights: TensorType) -> TensorType:
        return self.conv.infer(x, TensorType(FLOAT32, (self.outputs, x.shape[1], 3, 3)))

    def products(self, x: TensorType, *weights: TensorType) -> Dim:
        return product(self.infer(x).shape) * x.shape[1] * 9

    def order(self, rank: int) -> tuple[int, ...]:
        return channels_last(rank)


def winograd_conv(cpu: Cpu, conv: Conv, size: int, longest_sum: int | None, x: Value, w: Value) -> Value:
    outputs, channels = map(typical, w.shape[:2])
    patches = x.shape[0] * product(ceil_div(n, size) for n in conv.output_size(x.shape[2:], (3, 3)))
    tile = choose_tile(cpu, min(typical(patches), 48), outputs, FLOAT32, FLOAT32, widest=4)
    taps = reshape(permute(w, (2, 3, 1, 0)), (9, channels * outputs))
    slots = Matmul()(constant(weight_transform(size)), taps.cast(FLOAT64)).cast(FLOAT32)
    weights = pack(reshape(slots, (slots.shape[0] * channels, outputs)), tile.columns)
    return Winograd(conv, size, tile, outputs, longest_sum)(x, weights, channel_gains(w))


def schedule_winograd(b: CpuBuilder, access: Access, op: Winograd) -> None:
    x, weights, gains = access.operands()
    images, _, height, width = access.anchor.types[0].shape
    tile, channels, positions = op.tile, typical(x.shape[1]), (op.size + 2) ** 2
    grid = (images, ceil_div(height, op.size), ceil_div(width, op.size))
    patch_floats = positions * channels + 16  # one more line, so that a strip's rows fall in different cache sets
    blocks = _blocks(b.cpu, product(grid), tile, patch_floats)
    patches = b.scratch("patches", FLOAT32, blocks.most * patch_floats)
    sums = b.scratch("sums", FLOAT32, blocks.most * positions * tile.columns)
    suspects, energies = b.scratch("suspects", INT32, blocks.most), Energies(b, op.size, tile.lanes, gains)
    table = b.scratch("rows", INT64, positions * blocks.most)
    with b.loop(positions, "position") as position, b.loop(blocks.most, "p") as p:
        address = Term("address", INT64, patches, p * patch_floats + position * channels)
        b.store(table, position * blocks.most + p, address)

    def corner(patch: Dim) -> Index:
        image, row, column = unflatten_index(patch, grid)
        return image, row * op.size, column * op.size

    # With fewer blocks than threads, the panels are shared out too, at the price of transforming the input again.
    panels = weights.shape[0]
    shares = minimum(panels, maximum(1, THREADS // maximum(1, blocks.count)))
    for block, share in b.tasks([blocks.count, shares], math.inf):
        first, count = blocks.span(block)
        with b.loop(count, "p") as p:
            patch, at = b.pointer("patch", FLOAT32, Address(patches, p * patch_floats), True), corner(first + p)
            _read_patch(b, op, x, at, patch, energies)
            energies.judge(height - at[1], width - at[2], Address(suspects, p))
            with b.when(suspects[p].ne(0)):
                _copy_patch(b, op, x, at, patch)
        strips = Strips(count, tile.rows, range(blocks.heights[0], blocks.most + 1))
        with b.loop((share + 1) * panels // shares, "panel", share * panels // shares) as panel:
            with b.loop(positions, "position") as position, b.loop(strips.count, "strip") as strip:
                top, rows = strips.span(strip)
                start = Address(*weights[(panel, position * channels, 0)].operands)
                run, turns = channels * tile.columns, -(-blocks.most // tile.rows)
                # From the last position, the next weights lie beyond the taps.
                taps = (position + 1) // positions * (weights.shape[1] * tile.columns - positions * run)
                ahead = Address(start.buffer, start.offset + taps + max(run, 2048) + strip * (run // turns))
                pointers = Rows(Address(table, position * blocks.most + top), rows, strips.heights, 1, channels, 1)
                out, stride = Address(sums, (top * positions + position) * tile.columns), positions * tile.columns
                pace = -(-4 * tile.columns // turns)
                multiply(b, tile, pointers, start, 1, out, stride, ahead, pace, op.longest_sum)
            with b.loop(count, "p") as p:
                patch = b.pointer("patch", FLOAT32, Address(sums, p * positions * tile.columns), True)
                is_suspect = b.let(suspects[p].ne(0))
                with b.when(is_suspect):
                    pixels, slots = Address(patches, p * patch_floats), Address(*weights[(panel, 0, 0)].operands)
                    multiply_directly(b, tile, op.size, pixels, slots, channels, Address(patch))
                with b.otherwise():
                    transform_columns(b, op.size, op.tile, Address(patch))
                _write_patch(b, access, op, patch, is_suspect, corner(first + p), panel * tile.columns)


def _blocks(cpu: Cpu, patches: Dim, tile: Tile, patch_floats: int) -> Strips:
    """A block fills half of L2, but has at least two strips, so that each weight fetched is used twice."""
    most = min(4, max(2, cpu.l2_bytes // 2 // (4 * patch_floats * tile.rows))) * tile.rows
    if not isinstance(patches, int):
        return Strips(patches, most * 3 // 2, paired=True)
    count = max(1, round(patches / most))
    count += count % 2 if count > 1 else 0
    return Strips(patches, -(-patches // count))


def _pixel(op: Winograd, x: Operand, corner: Index, row: Dim, column: Dim, channel: Dim) -> Term:
    at = corner[1] - op.conv.padding[0][0] + row, corner[2] - op.conv.padding[1][0] + column
    return guard(within(at, x.shape[2:]), wide(x[(corner[0], channel, *at)]), scalar(0, FLOAT32))


def _read_patch(b: CpuBuilder, op: Winograd, x: Operand, corner: Index, patch: Buffer, energies: Energies) -> None:
    """Down the columns from the image, then along the rows in place."""
    side, channels = op.size + 2, x.shape[1]
    with b.loop(side, "column") as j, energies.of_column(j) as measure:
        for c in b.vectors(channels, op.tile.lanes):
            column = [b.let(_pixel(op, x, corner, i, j, c)) for i in range(side)]
            measure(column, c)
            for n, value in enumerate(transform_input(column)):
                b.store(patch, (n * side + j) * channels + c, value)
    transform_rows(b, op.size, op.tile.lanes, Address(patch), typical(channels))


def _copy_patch(b: CpuBuilder, op: Winograd, x: Operand, corner: Index, patch: Buffer) -> None:
    side, channels = op.size + 2, x.shape[1]
    with b.loop(side * side, "pixel") as pixel:
        for c in b.vectors(channels, op.tile.lanes):
            b.store(patch, pixel * channels + c, _pixel(op, x, corner, pixel // side, pixel % side, c))


def _write_patch(
    b: CpuBuilder, access: Access, op: Winograd, patch: Buffer, is_direct: Term, corner: Index, channel: Dim
) -> None:
    """Along the rows into the epilogue. A direct patch's rows start with its results."""
    (image, top, left), (_, _, height, width) = corner, access.anchor.types[0].shape
    side, columns = op.size + 2, op.tile.columns
    probe = counter("channel", op.outputs)
    lanes = b.width_along(probe, [access.finish((0, probe, 0, 0), patch[probe]).term])
    count = columns if op.outputs % columns == 0 else minimum(columns, op.outputs - channel)
    with b.loop(op.size if height % op.size == 0 else minimum(op.size, height - top), "row") as i:
        for c in b.vectors(count, lanes, whole=op.outputs % lanes == 0):
            row = [b.let(patch[(i * side + j) * columns + c]) for j in range(side)]
            results = [b.variable(value, c, "result") for value in row[: op.size]]
            with b.when(~is_direct):
                for result, value in zip(results, transform_output(row), strict=True):
                    b.assign(result, value)
            for j, value in enumerate([b.let(result) for result in results]):
                with b.when(nonnegative(0 if width % op.size == 0 else width - 1 - left - j)):
                    b.store(*access.finish((image, channel + c, top + i, left + j), value))
