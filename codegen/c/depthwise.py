"""Depthwise convolution, with lanes along the channels and a register tile along the last spatial axis."""

from __future__ import annotations

from dataclasses import dataclass

from tcc.codegen.access import Access
from tcc.codegen.c.builder import CpuBuilder
from tcc.relay_ir.ops.linear import Conv, wide
from tcc.relay_ir.symbolic import Dim, ceil_div, minimum, product, typical
from tcc.relay_ir.terms import Term, all_of, guard, nonnegative, scalar, within

WIDEST_KERNEL = 13
"""Along the last axis, where the taps are unrolled."""
_CHANNEL_BLOCK = 128


@dataclass(frozen=True)
class Depthwise(Conv):
    """A convolution with one input and one output channel in each group."""


def schedule_depthwise(b: CpuBuilder, access: Access, op: Depthwise) -> None:
    x, w = access.operands()
    dtype, (images, channels, *lines, length) = access.anchor.types[0]
    *outer_kernel, kernel = w.shape[2:]
    assert isinstance(kernel, int)
    lanes, step, dilation, before = b.width(dtype), op.stride[-1], op.dilation[-1], op.padding[-1][0]
    pixels = _tile_length(length, max(4, min(8 if b.cpu.registers < 32 else 14, b.cpu.registers - kernel - 2)))
    block = ceil_div(typical(channels), ceil_div(typical(channels), _CHANNEL_BLOCK) * lanes) * lanes
    whole = channels % lanes == 0
    sums = b.scratch("sums", dtype, pixels * block)
    cycles = typical(length * block * product(w.shape[2:])) / lanes

    for image, *line, part in b.tasks([images, *lines, ceil_div(channels, block)], cycles):
        count = block if channels % block == 0 else minimum(block, channels - part * block)
        with b.loop(ceil_div(length, pixels), "tile") as tile:
            for c in b.vectors(count, lanes, whole):
                channel = part * block + c
                totals = [b.variable(scalar(0, dtype), c) for _ in range(pixels)]
                for taps in b.nest(outer_kernel, "tap"):
                    axes = zip(line, taps, op.stride, op.dilation, op.padding, strict=False)
                    row = [i * stride + tap * spread - padding[0] for i, tap, stride, spread, padding in axes]
                    with b.when(within(row, x.shape[2:-1])):
                        # In the order of the inputs, so that each is loaded once and then done with.
                        uses = sorted((p * step + t * dilation, p, t) for p in range(pixels) for t in range(kernel))
                        for offset, pixel, tap in uses:
                            column = tile * pixels * step + offset - before
                            inside = all_of([nonnegative(column), nonnegative(x.shape[-1] - 1 - column)])
                            value = guard(inside, wide(x[(image, channel, *row, column)]), scalar(0, dtype))
                            b.assign(
                                totals[pixel],
                                Term.apply("fma", value, wide(w[(channel, 0, *taps, tap)]), totals[pixel]),
                            )
                for pixel, total in enumerate(totals):
                    b.store(sums, pixel * block + c, total)
            with b.loop(pixels if length % pixels == 0 else minimum(pixels, length - tile * pixels), "p") as p:
                b.sweep(
                    count,
                    lambda c: access.finish((image, part * block + c, *line, tile * pixels + p), sums[p * block + c]),  # noqa: B023
                    multiple_of=lanes if whole else 1,
                )


def _tile_length(length: Dim, most: int) -> int:
    """The one that wastes least at the end of a line. Each tile also pays for loading the weights."""
    if not isinstance(length, int):
        return most
    return min(range(1, most + 1), key=lambda pixels: -(-length // pixels) * (pixels + 1))
