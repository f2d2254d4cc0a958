"""The gradient of a convolution's weights, as outer products of its pixels.

A register tile holds one tap of a few input channels by some vectors of output channels. It passes over the pixels at
which that tap is inside the image, so neither windows nor padding are ever stored or multiplied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.transposing import transposed
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Access, Write
from tcc.codegen.options import Config
from tcc.relay_ir.dtypes import DType
from tcc.relay_ir.graph import TensorType
from tcc.relay_ir.indexing import Index, Shape, flatten_index
from tcc.relay_ir.ops.conv_gradients import FilterGradient
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.symbolic import Dim, Symbol, ceil_div, maximum, minimum, product, typical
from tcc.relay_ir.terms import Term, scalar

_LINE = 64  # bytes, of the cache
_Span = tuple[Dim, Dim]  # a loop's start and stop
_Pixels = Callable[[Sequence[Dim], Dim], Term]  # at an image and pixel, a channel counted from the task's first


@dataclass(frozen=True)
class Outer(Config):
    rows: int  # input channels in the register tile
    vectors: int  # of output channels in it
    channels: int  # input channels in a task
    outputs: int  # output channels in a task
    images: int  # in a chunk, which stays in the cache while all the tiles of a task pass over it
    lines: Dim  # of each image in a chunk
    parts: int  # among which the chunks are divided, each with sums of its own
    copies: bool  # whether a chunk's pixels are first copied close together, where they cannot crowd the cache
    prefetches: bool  # the memory of its results
    cycles: float = field(repr=False)
    taps_outside: bool = False  # whether each tap's channels lie together in the result, as in channels-last weights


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
        self.lanes, self.is_depthwise = b.width(self.dtype), self.groups != op.conv.groups
        self.own_outputs = _share(self.outputs, self.first_output, config.outputs)
        self.own_inputs = _share(self.inputs, self.first_input, config.channels)
        self.height = ceil_div(config.channels * self.taps, self.lanes) * self.lanes
        self.sums = b.scratch("sums", self.dtype, self.height * config.outputs)  # [vector, row, lane]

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
            x, gradient = self._operands(batch, box)
            panels = ceil_div(self.own_outputs, config.vectors * self.lanes)
            for panel, strip, *tap in b.nest([panels, ceil_div(self.own_inputs, config.rows), *self.op.kernel]):
                if config.prefetches:
                    self._prefetch(part, panel, strip, flatten_index(tap, self.op.kernel))
                spans = [batch, *self._inside(box, tap)]
                for slot, total in self._tile(x, gradient, panel * config.vectors, strip * config.rows, tap, spans):
                    b.store(self.sums, slot, total + self.sums[slot] if adds else total, all_lanes=True)

    def _prefetch(self, part: Dim, panel: Dim, strip: Dim, tap: Dim) -> None:
        """As much of the result's memory as one tile fills. Its runs are too short for the CPU to foresee."""
        b, run, columns = self.b, self.config.rows * self.taps, self.config.vectors * self.lanes
        first, line = self.group * self.outputs + self.first_output + panel * columns, _LINE // self.dtype.size
        with b.loop((tap + 1) * columns // self.taps, "output", tap * columns // self.taps) as n:
            for start in range(0, typical(run), line):
                at = part, first + n, self.first_input * self.taps + strip * run + start
                b.call("tcc_prefetch", Address(*self.access.finish(at, self.sums[0])[:2]))

    def _operands(self, batch: _Span, box: Sequence[_Span]) -> tuple[_Pixels, _Pixels]:
        config, conv, first_output = self.config, self.op.conv, self.group * self.outputs + self.first_output
        first = first_output if self.is_depthwise else self.group * self.inputs + self.first_input

        def x(at: Sequence[Dim], channel: Dim) -> Term:
            return self.x[(at[0], first + channel, *at[1:])]

        def gradient(at: Sequence[Dim], channel: Dim) -> Term:
            return self.gradient[(at[0], first_output + channel, *at[1:])]

        if not config.copies:
            return x, gradient
        (start, stop), step, (_, _, height, *rest) = box[0], conv.stride[0], self.x.shape
        reach, before = (self.op.kernel[0] - 1) * conv.dilation[0] + 1, conv.padding[0][0]
        seen = maximum(start * step - before, 0), minimum((stop - 1) * step - before + reach, height)
        room = config.images, minimum((config.lines - 1) * step + reach, height), *rest
        own, most = (self.own_outputs, config.outputs) if self.is_depthwise else (self.own_inputs, config.channels)
        return (
            self._copy(x, [batch, seen, *((0, n) for n in rest)], (*room, most), own),
            self._copy(
                gradient,
                [batch, *box],
                (config.images, config.lines, *self.gradient.shape[3:], config.outputs),
                self.own_outputs,
            ),
        )

    def _copy(self, source: _Pixels, spans: Sequence[_Span], room: Shape, channels: Dim) -> _Pixels:
        """The last axis of `room` is for the channels."""
        b, memory = self.b, self.b.scratch("chunk", self.dtype, product(room))

        def place(at: Sequence[Dim], channel: Dim) -> Dim:
            return flatten_index([*(i - start for i, (start, _) in zip(at, spans, strict=True)), channel], room)

        with self._loops(spans) as at:
            b.sweep(channels, lambda c: Write(memory, place(at, c), source(at, c)))
        filled = b.pointer("filled", self.dtype, Address(memory))  # never written through, so its loads are shared
        return lambda at, channel: filled[place(at, channel)]

    @contextmanager
    def _loops(self, spans: Sequence[_Span]) -> Iterator[list[Dim]]:
        with ExitStack() as loops:
            yield [loops.enter_context(self.b.loop(stop, "pixel", start)) for start, stop in spans]

    def _inside(self, box: Sequence[_Span], tap: Sequence[Dim]) -> Iterator[_Span]:
        """The pixels of a box at which a tap meets no padding."""
        op = self.op.conv
        for axis, (start, stop) in enumerate(box):
            shift, step = op.padding[axis][0] - tap[axis] * op.dilation[axis], op.stride[axis]
            if any(op.padding[axis]):
                start = maximum(start, ceil_div(shift, step))
                stop = minimum(stop, ceil_div(self.x.shape[2 + axis] + shift, step))
            yield start, stop

    def _tile(
        self, x: _Pixels, gradient: _Pixels, vector: Dim, row: Dim, tap: Sequence[Dim], spans: list[_Span]
    ) -> Iterator[tuple[Dim, Term]]:
        """Yields each of its sums, with the place for it. The last channel is repeated to fill a strip."""
        b, config, lanes, conv = self.b, self.config, self.lanes, self.op.conv
        last = _share(self.outputs, self.first_output + (vector + config.vectors - 1) * lanes, lanes)
        counts, is_even = [lanes] * (config.vectors - 1) + [last], self.inputs % config.rows == 0
        with ExitStack() as stack:
            lane_for = {count: stack.enter_context(b.lane(lanes, count)) for count in dict.fromkeys(counts)}
            places = [
                (row + r, vector + n, lane_for[count]) for r in range(config.rows) for n, count in enumerate(counts)
            ]
            totals = [b.variable(scalar(0, self.dtype), lane) for *_, lane in places]
            with self._loops(spans) as (image, *pixel):
                axes = zip(pixel, tap, conv.stride, conv.padding, conv.dilation, strict=True)
                at = [image, *(p * step + t * gap - before for p, t, step, (before, _), gap in axes)]
                for (r, n, lane), total in zip(places, totals, strict=True):
                    output = n * lanes + lane
                    channel = output if self.is_depthwise else r if is_even else minimum(r, self.own_inputs - 1)
                    b.assign(total, Term.apply("fma", x(at, channel), gradient((image, *pixel), output), total))
            for (r, n, lane), total in zip(places, totals, strict=True):
                yield (n * self.height + self._row(r, flatten_index(tap, self.op.kernel))) * lanes + lane, total

    def _row(self, channel: Dim, tap: Dim) -> Dim:
        """The sums are in the order of the result."""
        return tap * self.config.channels + channel if self.config.taps_outside else channel * self.taps + tap

    def finish(self, part: Dim) -> None:
        """The result has its output channels outermost, so each vector of them is transposed."""
        b, lanes, height = self.b, self.lanes, self.height
        turned, runs = b.scratch("turned", self.dtype, lanes * height), self.taps if self.config.taps_outside else 1
        with b.loop(ceil_div(self.own_outputs, lanes), "vector") as vector:
            turn_strip(b, Address(self.sums, vector * height * lanes), Address(turned), height)
            with b.loop(_share(self.outputs, first := self.first_output + vector * lanes, lanes), "output") as n:
                output, start = self.group * self.outputs + first + n, self.first_input * self.taps
                with b.loop(runs, "tap") as tap:
                    row = n * height + self._row(0, tap)
                    b.sweep(
                        self.own_inputs * (self.taps // runs),
                        lambda i: self.access.finish((part, output, start + i * runs + tap), turned[row + i]),
                    )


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
