"""Depthwise convolution over two axes, with lanes along the channels and a register tile along each row.

It reads its input where it lies, or from a ring of a few padded lines in scratch memory. The ring can be filled by the
dense convolution that makes the input, which then never leaves the cache.

Groups of a few channels go the same way. A lane keeps its input channel, and the sums go round the lanes of the group.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.matmul import PackedMatmul
from tcc.codegen.c.schedules.tiles import Strips, multiply, point_at_rows
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Access, Write
from tcc.codegen.options import Config
from tcc.relay_ir.graph import Node, Operand, TensorType
from tcc.relay_ir.indexing import Index, Shape, counters, flatten_index
from tcc.relay_ir.ops.linear import Conv, wide
from tcc.relay_ir.ops.views import View, moved_index
from tcc.relay_ir.symbolic import Dim, ceil_div, minimum, typical
from tcc.relay_ir.terms import Term, guard, nonnegative, reduce, scalar, within

_Plane = Callable[[Dim, Dim, Dim], Term]  # (line, column, channel), each counted from the task's first
_Weights = Callable[[Dim, Dim, Dim, Dim], Term]  # (turn, line, column, channel)


def _ahead(channel: Dim, turns: Dim, size: Dim) -> Dim:
    """The channel that many places on, round its group."""
    return channel // size * size + (channel + turns) % size


@dataclass(frozen=True)
class Skew(View):
    """Weights by input channel and turn, where a convolution has them by output channel and input channel."""

    def infer(self, w: TensorType) -> TensorType:
        return w

    def source(self, index: Index, shape: Shape) -> Index:
        channel, turn, *tap = index
        return (_ahead(channel, turn, shape[1]), channel % shape[1], *tap)


@dataclass(frozen=True)
class Depthwise(Conv):
    """A convolution with skewed weights, whose groups fit evenly in a vector and have as many outputs as inputs."""

    spills: bool = False  # whether its input is too large to wait in the cache

    def element(self, index: Index, x: Operand, w: Operand) -> Term:
        (image, out, *pixel), size = index, w.shape[1]

        def product(k: Index) -> Term:
            channel = _ahead(out, size - k[0], size)
            return wide(self.tap(x, image, channel, pixel, k[1:])) * wide(w[(channel, *k)])

        return reduce("add", w.shape[1:], product)

    def takes_in(self, chain: Sequence[Node]) -> bool:
        """A matmul whose rows are the pixels, and whose columns are the channels."""
        made, taken = chain[0].types[0], chain[-1].types[0]
        fits = made.dtype.size == taken.dtype.widened.size and made.shape[::2] == (1, taken.shape[1])
        if not (self.spills and fits and isinstance(chain[0].op, PackedMatmul) and len(made.shape) == 3):
            return False
        image, channel, *pixel = index = counters("i", taken.shape)
        row = flatten_index((image, *pixel), (taken.shape[0], *taken.shape[2:]))
        return moved_index(chain, (0, row, channel)) == index


@dataclass(frozen=True)
class Bands(Config):
    rows: Dim  # in a task, which has only one unless there is a ring
    channels: int
    pixels: int  # in the register tile
    has_ring: bool
    cycles: float = field(repr=False)


def schedule_depthwise(b: CpuBuilder, access: Access, op: Depthwise, config: Bands) -> None:
    """A task is a band of rows in a block of channels."""
    (images, channels, height, _), band, block = access.anchor.types[0].shape, config.rows, config.channels
    blocks = ceil_div(channels, block)
    band = b.portion(band, images * height * blocks, config.cycles / max(1, typical(band)))
    for image, which, part in b.tasks([images, ceil_div(height, band), blocks], config.cycles):
        task = _Task(b, access, op, (image, part * block, which * band), block, config.pixels)
        if config.has_ring:
            task.through_ring(band if height % band == 0 else minimum(band, height - which * band))
        else:
            task.convolve(0, task.input, task.weight)


class _Task:
    def __init__(self, b: CpuBuilder, access: Access, op: Depthwise, corner: Index, block: int, pixels: int) -> None:
        self.b, self.access, self.op, self.block, self.pixels = b, access, op, block, pixels
        self.image, self.first_channel, self.first_row = corner
        self.x, self.w = access.operands()
        self.dtype, (_, channels, _, self.length) = access.anchor.types[0]
        self.turns, self.tall, self.broad = map(typical, self.w.shape[1:])
        self.top = self.first_row * op.stride[0] - op.padding[0][0]
        self.channels = block if channels % block == 0 else minimum(block, channels - self.first_channel)
        self.lanes = b.width(self.dtype)
        self.is_whole = channels % self.lanes == 0

    def input(self, line: Dim, column: Dim, channel: Dim) -> Term:
        column -= self.op.padding[1][0]
        element = wide(self.x[(self.image, self.first_channel + channel, self.top + line, column)])
        return guard(within([column], self.x.shape[3:]), element, scalar(0, self.dtype))

    def weight(self, turn: Dim, line: Dim, column: Dim, channel: Dim) -> Term:
        return wide(self.w[(self.first_channel + channel, turn, line, column)])

    def convolve(self, row: Dim, inputs: _Plane, weights: _Weights) -> None:
        b, op, pixels, length = self.b, self.op, self.pixels, self.length
        sums = b.scratch("sums", self.dtype, pixels * self.block)
        # In the order of the inputs, so that each is loaded once and then done with.
        uses = sorted((p * op.stride[1] + j * op.dilation[1], p, j) for p in range(pixels) for j in range(self.broad))
        with b.loop(ceil_div(length, pixels), "tile") as tile:
            for c in b.vectors(self.channels, self.lanes, self.is_whole):
                totals = [b.variable(scalar(0, self.dtype), c) for _ in range(pixels)]
                with b.loop(self.turns, "turn") as turn:
                    with (
                        b.loop(self.tall, "tap") as i,
                        b.when(self._exists(line := row * op.stride[0] + i * op.dilation[0])),
                    ):
                        for offset, pixel, j in uses:
                            value = inputs(line, tile * pixels * op.stride[1] + offset, c)
                            b.assign(totals[pixel], Term.apply("fma", value, weights(turn, i, j, c), totals[pixel]))
                    self._pass_round(totals)
                for pixel, total in enumerate(totals):
                    b.store(sums, pixel * self.block + c, total)
            with b.loop(pixels if length % pixels == 0 else minimum(pixels, length - tile * pixels), "p") as p:
                image, first, at = self.image, self.first_channel, (self.first_row + row, tile * pixels + p)
                self._sweep(lambda c: self.access.finish((image, first + c, *at), sums[p * self.block + c]))

    def _pass_round(self, totals: Sequence[Term]) -> None:
        picks = [typical(_ahead(n, 1, self.turns)) for n in range(self.lanes)]
        for total in totals:
            if self.turns > 1 and (lane := self.b.lane_of(total)):
                self.b.assign(total, self.b.shuffle(lane, total, total, picks))

    def through_ring(self, rows: Dim) -> None:
        """Each line of the input takes the place of one that is done with, and a row is made once its lines are in."""
        b, op, block, tall, broad = self.b, self.op, self.block, self.tall, self.broad
        span, left, right = (tall - 1) * op.dilation[0] + 1, op.padding[1][0], op.padding[1][0] + self.x.shape[3]
        pitch = right + op.padding[1][1] + -self.length % self.pixels * op.stride[1]
        ring = b.scratch("ring", self.dtype, span * pitch * block)
        weights = b.scratch("weights", self.dtype, self.turns * tall * broad * block)
        for n, i, j in b.nest([self.turns, tall, broad]):
            self._sweep(lambda c: Write(weights, ((n * tall + i) * broad + j) * block + c, self.weight(n, i, j, c)))
        with b.loop(span, "slot") as i:
            for start, stop in ((0, left), (right, pitch)):
                at = (i * pitch + start) * block
                b.sweep((stop - start) * block, lambda n: Write(ring, at + n, scalar(0, self.dtype)), self.lanes)

        with b.loop((rows - 1) * op.stride[0] + span, "line") as line:
            with b.when(self._exists(line)):
                slot = b.pointer("slot", self.dtype, Address(ring, (line % span * pitch + left) * block), written=True)
                self._fill(slot, self.top + line)
            oldest = line - (span - 1)
            with b.when(nonnegative(oldest) & nonnegative(-(oldest % op.stride[0]))):
                # Nothing is written through these two, so what is loaded from them can be shared.
                filled, copied = (b.pointer("ready", self.dtype, Address(memory)) for memory in (ring, weights))
                self.convolve(
                    oldest // op.stride[0],
                    lambda i, j, c: filled[(i % span * pitch + j) * block + c],
                    lambda n, i, j, c: copied[((n * tall + i) * broad + j) * block + c],
                )

    def _fill(self, slot: Buffer, line: Dim) -> None:
        b, feeder, block, (height, length) = self.b, self.access.group.feeder, self.block, self.x.shape[2:]
        image, first = self.image, self.first_channel
        if not (feeder and isinstance(feeder.op, PackedMatmul)):
            with b.loop(length, "column") as j:
                self._sweep(lambda c: Write(slot, j * block + c, wide(self.x[(image, first + c, line, j)])))
            return
        (a, panels), tile = self.access.operands(feeder), feeder.op.tile
        strips, depth, start = Strips(length, tile.rows), a.shape[-1], (image * height + line) * length
        weights = Address(*panels[(0, first // tile.columns, 0, 0)].operands)
        sums = slot if tile.dtype is slot.dtype else b.pointer("sums", tile.dtype, Address(slot), written=True)
        with b.loop(strips.count, "strip") as strip:
            rows = point_at_rows(b, tile, strips, strip, depth, depth, lambda m, k: a[(0, start + m, k)])
            left = strips.span(strip)[0]
            multiply(b, tile, rows, weights, ceil_div(self.channels, tile.columns), Address(sums, left * block), block)
            with b.loop(rows.count, "r") as r:
                at, fed = (left + r) * block, self.access.fed
                self._sweep(lambda c: Write(slot, at + c, wide(fed((image, first + c, line, left + r), sums[at + c]))))

    def _exists(self, line: Dim) -> Term:
        return within([self.top + line], self.x.shape[2:3])

    def _sweep(self, write: Callable[[Dim], Write]) -> None:
        self.b.sweep(self.channels, write, self.lanes if self.is_whole else 1)
