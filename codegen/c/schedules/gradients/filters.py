"""The gradient of a convolution's weights, as outer products of pixels that are read where they lie.

A register tile holds one tap of a few input channels by some vectors of output channels. It passes over the pixels at
which that tap is inside the image, so neither windows nor padding are ever stored or multiplied.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.transposing import transposed
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Access, Write
from tcc.codegen.options import Config
from tcc.relay_ir.dtypes import DType
from tcc.relay_ir.graph import TensorType
from tcc.relay_ir.indexing import Index, flatten_index
from tcc.relay_ir.ops.conv_gradients import FilterGradient
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.symbolic import Dim, Symbol, ceil_div, maximum, minimum, product, typical
from tcc.relay_ir.terms import Term, scalar

_Span = tuple[Dim, Dim]  # a loop's start and stop


@dataclass(frozen=True)
class Outer(Config):
    rows: int  # input channels in the register tile
    vectors: int  # of output channels in it
    channels: int  # input channels in a task
    outputs: int  # output channels in a task
    images: int  # in a chunk, which stays in the cache while all the tiles of a task pass over it
    lines: Dim  # of each image in a chunk
    parts: int  # among which the chunks are divided, each with sums of its own
    cycles: float = field(repr=False)


@dataclass(frozen=True)
class FilterParts(Anchor):
    """[parts, outputs, channels × taps], whose sum over the parts is the gradient."""

    whole: FilterGradient
    config: Outer

    @property
    def name(self) -> str:
        return self.whole.name

    def infer(self, x: TensorType, gradient: TensorType) -> TensorType:
        dtype, (outputs, *rest) = self.whole.infer(x, gradient)
        return TensorType(dtype, (self.config.parts, outputs, product(rest)))

    def products(self, x: TensorType, gradient: TensorType) -> Dim:
        return self.whole.products(x, gradient)


def channel_counts(op: FilterGradient, x: Sequence[Dim], gradient: Sequence[Dim]) -> tuple[int, int, int]:
    """Groups, and the inputs and outputs of each. Depthwise channels lie along the lanes, and so count as one group."""
    groups, inputs, outputs = op.conv.groups, typical(x[1]), typical(gradient[1])
    return (1, 1, outputs) if groups == inputs == outputs else (groups, inputs // groups, outputs // groups)


def schedule_filter_gradient(b: CpuBuilder, access: Access, op: FilterParts, config: Outer) -> None:
    groups, inputs, outputs = channel_counts(op.whole, *(x.shape for x in access.anchor.operands))
    space = [config.parts, groups, ceil_div(outputs, config.outputs), ceil_div(inputs, config.channels)]
    for part, group, across, down in b.tasks(space, config.cycles):
        task = _Task(b, access, op.whole, config, (group, across * config.outputs, down * config.channels))
        task.accumulate(part)
        task.finish(part)


class _Task:
    def __init__(self, b: CpuBuilder, access: Access, op: FilterGradient, config: Outer, corner: Index) -> None:
        self.b, self.access, self.op, self.config = b, access, op, config
        self.group, self.first_output, self.first_input = corner
        self.x, self.gradient = access.operands()
        self.groups, self.inputs, self.outputs = channel_counts(op, self.x.shape, self.gradient.shape)
        self.dtype, self.taps = access.anchor.types[0].dtype, product(op.kernel)
        self.lanes = b.width(self.dtype)
        self.own_outputs = _share(self.outputs, self.first_output, config.outputs)
        self.own_inputs = _share(self.inputs, self.first_input, config.channels)
        self.height = ceil_div(config.channels * self.taps, self.lanes) * self.lanes
        self.sums = b.scratch("sums", self.dtype, self.height * config.outputs)  # [vector, channel, tap, lane]

    def accumulate(self, part: Dim) -> None:
        b, config, (images, _, lines, *rest) = self.b, self.config, self.gradient.shape
        bands = ceil_div(lines, config.lines)
        chunks = ceil_div(images, config.images) * bands
        if adds := chunks != config.parts:
            b.sweep(self.height * config.outputs, lambda i: Write(self.sums, i, scalar(0, self.dtype)))
        with b.loop((part + 1) * chunks // config.parts, "chunk", part * chunks // config.parts) as chunk:
            image, line = chunk // bands * config.images, chunk % bands * config.lines
            batch = image, image + _share(images, image, config.images)
            box = [(line, line + _share(lines, line, config.lines)), *((0, n) for n in rest)]
            panels = ceil_div(self.own_outputs, config.vectors * self.lanes)
            for panel, strip, *tap in b.nest([panels, ceil_div(self.own_inputs, config.rows), *self.op.kernel]):
                self._tile(panel * config.vectors, strip * config.rows, tap, [batch, *self._inside(box, tap)], adds)

    def _inside(self, box: Sequence[_Span], tap: Sequence[Dim]) -> Iterator[_Span]:
        """The pixels of a box at which a tap meets no padding."""
        op = self.op.conv
        for axis, (start, stop) in enumerate(box):
            shift, step = op.padding[axis][0] - tap[axis] * op.dilation[axis], op.stride[axis]
            if any(op.padding[axis]):
                start = maximum(start, ceil_div(shift, step))
                stop = minimum(stop, ceil_div(self.x.shape[2 + axis] + shift, step))
            yield start, stop

    def _tile(self, vector: Dim, row: Dim, tap: Sequence[Dim], spans: Sequence[_Span], adds: bool) -> None:
        b, config, lanes, conv = self.b, self.config, self.lanes, self.op.conv
        left = self.first_output + vector * lanes
        with ExitStack() as stack:
            counts = [lanes] * (config.vectors - 1) + [_share(self.outputs, left + (config.vectors - 1) * lanes, lanes)]
            lane_for = {count: stack.enter_context(b.lane(lanes, count)) for count in dict.fromkeys(counts)}
            places = [(r, n, lane_for[count]) for r in range(config.rows) for n, count in enumerate(counts)]
            totals = [b.variable(scalar(0, self.dtype), lane) for *_, lane in places]
            with ExitStack() as loops:
                image, *pixel = [loops.enter_context(b.loop(stop, "pixel", start)) for start, stop in spans]
                axes = zip(pixel, tap, conv.stride, conv.padding, conv.dilation, strict=True)
                at = [p * step + t * gap - before for p, t, step, (before, _), gap in axes]
                for (r, n, lane), total in zip(places, totals, strict=True):
                    output = self.group * self.outputs + left + n * lanes + lane
                    channel = output if self.groups != conv.groups else self._channel(row + r)
                    factors = self.x[(image, channel, *at)], self.gradient[(image, output, *pixel)]
                    b.assign(total, Term.apply("fma", *factors, total))
            for (r, n, lane), total in zip(places, totals, strict=True):
                slot = ((vector + n) * self.height + (row + r) * self.taps + flatten_index(tap, self.op.kernel)) * lanes
                b.store(self.sums, slot + lane, total + self.sums[slot + lane] if adds else total, all_lanes=True)

    def _channel(self, row: Dim) -> Dim:
        """The last one is repeated to fill its strip."""
        channel = self.first_input + row
        return self.group * self.inputs + (
            channel if self.inputs % self.config.rows == 0 else minimum(channel, self.inputs - 1)
        )

    def finish(self, part: Dim) -> None:
        """The result has its output channels outermost, so each vector of them is transposed."""
        b, lanes, height = self.b, self.lanes, self.height
        turned, length = b.scratch("turned", self.dtype, lanes * height), self.own_inputs * self.taps
        with b.loop(ceil_div(self.own_outputs, lanes), "vector") as vector:
            turn_strip(b, Address(self.sums, vector * height * lanes), Address(turned), height)
            with b.loop(_share(self.outputs, first := self.first_output + vector * lanes, lanes), "output") as n:
                output, start = self.group * self.outputs + first + n, self.first_input * self.taps
                b.sweep(length, lambda i: self.access.finish((part, output, start + i), turned[n * height + i]))


def _share(extent: Dim, start: Dim, most: Dim) -> Dim:
    """The length of the block that begins at `start`."""
    return extent if extent == most else most if extent % most == 0 else minimum(most, extent - start)


def turn_strip(kernel: CpuBuilder, source: Address, target: Address, height: Dim) -> None:
    """From [height, lanes] to [lanes, height], for a multiple of the lanes. Kernels share its code."""
    dtype = source.buffer.dtype
    kernel.call(kernel.helper(f"turn_strip_{dtype}", lambda b: _define_turn(b, dtype)), source, target, height)


def _define_turn(b: CpuBuilder, dtype: DType) -> list[Buffer | Symbol]:
    source, target, lanes = Buffer("source", dtype, False), Buffer("target", dtype, True), b.width(dtype)
    height = Symbol("height", 0, None, 0)
    with b.loop(height // lanes, "square") as i, b.lane(lanes, lanes) as lane:
        square = [b.let(source[(i * lanes + n) * lanes + lane]) for n in range(lanes)]
        for n, vector in enumerate(transposed(b, lane, square)):
            b.store(target, n * height + i * lanes + lane, vector)
    return [source, target, height]
