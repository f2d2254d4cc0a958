"""Depthwise convolution over two axes, with lanes along the channels and a register tile along each row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tcc.codegen.access import Access, Write
from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.loops import Address, Buffer
from tcc.relay_ir.graph import Operand
from tcc.relay_ir.ops.linear import Conv, wide
from tcc.relay_ir.symbolic import Dim, ceil_div, minimum, typical
from tcc.relay_ir.terms import Term, guard, scalar, within

WIDEST_KERNEL = 13
"""Along a row, where the taps are unrolled."""
_CHANNEL_BLOCK = 128
_STAGED_TAPS = 25  # for each input, from which a compact copy of the inputs pays
_STAGED_BLOCK = 16
_STAGED_ROWS = 28


@dataclass(frozen=True)
class Depthwise(Conv):
    """A convolution with one input and one output channel in each group."""


def schedule_depthwise(b: CpuBuilder, access: Access, op: Depthwise) -> None:
    """A task is a band of rows in a block of channels.

    Neighbouring pixels lie a whole row of channels apart, so a large kernel's inputs and weights would crowd into a
    few sets of the cache. They are then first copied to scratch memory, with the padding.
    """
    x, w = access.operands()
    dtype, (images, channels, height, length) = access.anchor.types[0]
    tall, broad = map(typical, w.shape[2:])
    lanes = b.width(dtype)
    pixels = _tile_length(length, max(4, min(8 if b.cpu.registers < 32 else 14, b.cpu.registers - broad - 2)))
    tiles = ceil_div(length, pixels)
    staged = tall * broad >= _STAGED_TAPS * op.stride[0] * op.stride[1]
    block = ceil_div(typical(channels), ceil_div(typical(channels), _CHANNEL_BLOCK) * lanes) * lanes
    block, band = (_STAGED_BLOCK, minimum(height, _STAGED_ROWS)) if staged else (block, 1)
    multiple_of = lanes if channels % lanes == 0 else 1
    sums = b.scratch("sums", dtype, pixels * block)

    cycles = typical(band * length * block) * tall * broad / lanes
    for image, which, part in b.tasks([images, ceil_div(height, band), ceil_div(channels, block)], cycles):
        count = block if channels % block == 0 else minimum(block, channels - part * block)
        rows = band if height % band == 0 else minimum(band, height - which * band)
        top = which * band * op.stride[0] - op.padding[0][0]
        inputs = _plane(x, (image, part * block), top, -op.padding[1][0], by_channel=1, any_row=staged)
        weights = _plane(w, (part * block, 0), 0, 0, by_channel=0)
        if staged:
            most, reach = _reach(op, 0, band, tall), _reach(op, 1, tiles * pixels, broad)
            copies = b.scratch("inputs", dtype, most * reach * block), b.scratch("weights", dtype, tall * broad * block)
            inputs = _stage(b, inputs, copies[0], _reach(op, 0, rows, tall), reach, count, multiple_of)
            weights = _stage(b, weights, copies[1], tall, broad, count, multiple_of)

        with b.loop(rows, "row") as row, b.loop(tiles, "tile") as tile:
            for c in b.vectors(count, lanes, multiple_of > 1):
                totals = [b.variable(scalar(0, dtype), c) for _ in range(pixels)]
                with b.loop(tall, "tap") as i:
                    line = row * op.stride[0] + i * op.dilation[0]
                    # In the order of the inputs, so that each is loaded once and then done with.
                    uses = sorted(
                        (p * op.stride[1] + j * op.dilation[1], p, j) for p in range(pixels) for j in range(broad)
                    )
                    inside = within([] if staged else [top + line], [] if staged else x.shape[2:3])
                    with b.when(inside):
                        for offset, pixel, j in uses:
                            value = inputs(line, tile * pixels * op.stride[1] + offset, c)
                            b.assign(totals[pixel], Term.apply("fma", value, weights(i, j, c), totals[pixel]))
                for pixel, total in enumerate(totals):
                    b.store(sums, pixel * block + c, total)
            with b.loop(pixels if length % pixels == 0 else minimum(pixels, length - tile * pixels), "p") as p:
                at = which * band + row, tile * pixels + p
                b.sweep(
                    count, lambda c: access.finish((image, part * block + c, *at), sums[p * block + c]), multiple_of
                )


_Plane = Callable[[Dim, Dim, Dim], Term]  # (row, column, channel), each counted from the task's first


def _plane(x: Operand, leading: tuple[Dim, Dim], top: Dim, left: Dim, by_channel: int, any_row: bool = False) -> _Plane:
    def read(row: Dim, column: Dim, channel: Dim) -> Term:
        first = [i + channel if axis == by_channel else i for axis, i in enumerate(leading)]
        element = wide(x[(*first, top + row, left + column)])
        inside = within((left + column, top + row if any_row else 0), (x.shape[3], x.shape[2] if any_row else 1))
        return guard(inside, element, scalar(0, element.dtype))

    return read


def _stage(
    b: CpuBuilder, plane: _Plane, copy: Buffer, rows: Dim, columns: Dim, channels: Dim, multiple_of: int
) -> _Plane:
    with b.loop(rows, "row") as i, b.loop(columns, "column") as j:
        b.sweep(channels, lambda c: Write(copy, (i * columns + j) * _STAGED_BLOCK + c, plane(i, j, c)), multiple_of)
    copied = b.pointer("copied", copy.dtype, Address(copy))
    return lambda row, column, channel: copied[(row * columns + column) * _STAGED_BLOCK + channel]


def _reach(op: Conv, axis: int, outputs: Dim, kernel: int) -> Dim:
    return (outputs - 1) * op.stride[axis] + (kernel - 1) * op.dilation[axis] + 1


def _tile_length(length: Dim, most: int) -> int:
    """The one that wastes least at the end of a row. Each tile also pays for loading the weights."""
    if not isinstance(length, int):
        return min(most, 7)
    return min(range(1, most + 1), key=lambda pixels: -(-length // pixels) * (pixels + 1))
