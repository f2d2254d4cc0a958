"""Matmul over a packed right operand. Convolutions come here too, with a view of their windows on the left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.streams import Streams, multiply_slice, multiply_streams
from tcc.codegen.c.schedules.tiles import Rows, Strips, Tile, multiply, point_at_rows
from tcc.codegen.loops.ir import Address
from tcc.codegen.memory.access import Access
from tcc.codegen.options import Config
from tcc.relay_ir.graph import Operand, TensorType, Value
from tcc.relay_ir.indexing import Index, broadcast_index
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.ops.movement import Copy, pad
from tcc.relay_ir.ops.views import reshape, transpose
from tcc.relay_ir.symbolic import Dim, ceil_div, indicator, minimum, product, typical
from tcc.relay_ir.terms import Term, nonnegative, reduce


@dataclass(frozen=True)
class Packing(Config):
    """What shapes the graph, and so is settled first."""

    tile: Tile
    per_block: int  # panels
    longest_sum: int | None


@dataclass(frozen=True)
class Blocking(Config):
    packing: Packing
    bands: Dim  # of strips, each of which meets every block before the next band begins
    groups_inside: bool  # whether a convolution's groups take turns at each strip
    prefetches_results: bool
    few: Streams | None  # what takes its place if the rows turn out few
    cycles: float = field(repr=False)  # of a task
    tasks_each: int = field(repr=False)  # for each of many threads, as far as smaller blocks give them
    may_halve: bool = field(repr=False)  # whether strips are halved if that is needed to give each thread a task


@dataclass(frozen=True)
class PackedMatmul(Anchor):
    """[..., M, K] times panels [..., P, K, tile.columns] that hold `columns` columns.

    For a tile with a dot, the panels are [..., P, K / group, tile.columns × group], with each column's group together.
    With `interleaved`, the batch is a convolution's groups, which lie side by side in each row of the result.
    """

    packing: Packing
    columns: Dim
    interleaved: bool
    title: str

    @property
    def tile(self) -> Tile:
        return self.packing.tile

    @property
    def name(self) -> str:
        return self.title

    def infer(self, a: TensorType, panels: TensorType) -> TensorType:
        return TensorType(self.tile.dtype, (*a.shape[:-1], self.columns))

    def element(self, index: Index, a: Operand, panels: Operand) -> Term:
        *batch, m, n = index
        panel, column = n // self.tile.columns, n % self.tile.columns
        group, dtype = self.tile.group, self.tile.dtype

        def step(k: Index) -> Term:
            weight = panels.broadcast((*batch, panel, k[0] // group, column * group + k[0] % group))
            return a[(*batch, m, *k)].cast(dtype) * weight.cast(dtype)

        return reduce("add", a.shape[-1:], step)

    def products(self, a: TensorType, panels: TensorType) -> Dim:
        return product(a.shape) * self.columns

    def fuses_operand(self, number: int) -> bool:
        return number == 0 and typical(self.columns) <= self.packing.per_block * self.tile.columns

    def order(self, rank: int) -> tuple[int, ...]:
        return (1, 0, 2) if self.interleaved else tuple(range(rank))


def pack(b: Value, columns: int, group: int = 1) -> Value:
    """[..., K, N] as panels [..., P, K, columns], padded with zeros. For weights, this happens at compile time."""
    if group > 1:
        *batch, depth, width = b.shape
        b = transpose(reshape(b, (*batch, depth // group, group, width)))
        return pack(reshape(b, (*batch, depth // group, width * group)), columns * group)
    panels = ceil_div(b.shape[-1], columns)
    b = reshape(pad(b, [(0, panels * columns - b.shape[-1])]), (*b.shape[:-1], panels, columns))
    return Copy(tuple(range(b.rank)))(transpose(b, -3, -2))


def schedule_matmul(b: CpuBuilder, access: Access, op: PackedMatmul, config: Blocking) -> None:
    is_few = indicator(config.few.up_to - access.anchor.operands[0].shape[-2]) if config.few else 0
    if config.few and is_few != 0:
        in_streams(b, access, op, config.few, is_few)
    if is_few != 1:
        _in_blocks(b, access, op, config, None if is_few == 0 else 1 - is_few)


def in_streams(b: CpuBuilder, access: Access, op: PackedMatmul, config: Streams, present: Dim) -> None:
    a, panels = access.operands()
    tile, (*batch, height, depth), count = op.tile, a.shape, panels.shape[-3]
    run, size, width = ceil_div(count, config.streams), depth * tile.columns, tile.columns
    sums = b.scratch("sums", tile.dtype, config.up_to * config.streams * width)
    slices = ceil_div(op.columns, tile.lanes)
    is_sliced = b.outnumber(run * product(batch))

    def either(in_slice: Dim, in_panels: Dim) -> Dim:
        return in_panels + is_sliced * (in_slice - in_panels)

    for *image, turn in b.tasks([*batch, either(slices, run)], config.cycles, present * minimum(height, 1)):
        rows = point_at_rows(b, tile, Strips(height, config.up_to), 0, depth, depth, lambda m, k: a[(*image, m, k)])
        first = Address(*panels[broadcast_index((*image, 0, 0, 0), panels.shape)].operands)
        with b.when(nonnegative(-is_sliced)):
            start = Address(first.buffer, first.offset + turn * size)
            multiply_streams(b, tile, config, rows, start, run * size, (count - 1 - turn) * size, sums)
        if is_sliced != 0:
            with b.otherwise():
                within = turn // tile.vectors * size + turn % tile.vectors * tile.lanes * tile.group
                multiply_slice(b, tile, config, rows, Address(first.buffer, first.offset + within), sums)
        streams = config.streams if count % config.streams == 0 else ceil_div(count - turn, run)
        for r, stream in b.nest([height, either(1, streams)]):
            breadth, done = either(tile.lanes, width), Address(sums, (r * config.streams + stream) * width)
            _finish_row(b, access, op, (*image, r), (turn + stream * run) * breadth, breadth, done)


def _finish_row(
    b: CpuBuilder, access: Access, op: PackedMatmul, row: Index, left: Dim, width: Dim, sums: Address
) -> None:
    b.sweep(
        width if op.columns % width == 0 else minimum(width, op.columns - left),
        lambda n: access.finish((*row, left + n), sums.buffer[sums.offset + n]),
        multiple_of=_divisor(op.columns, op.tile.lanes),
    )


def _in_blocks(b: CpuBuilder, access: Access, op: PackedMatmul, config: Blocking, present: Dim | None) -> None:
    """A task is one strip of rows times one block of panels. A block stays in L2 while strips pass over it."""
    a, panels = access.operands()
    tile, (*batch, height, depth), panel_count = op.tile, a.shape, panels.shape[-3]
    most, bands, strips = op.packing.per_block, config.bands, Strips(height, tile.rows)
    turns, tiles = ceil_div(strips.count, bands), product(batch) * strips.count * panel_count
    per_block = b.portion(most, tiles, config.cycles / most, config.tasks_each)
    if config.may_halve:
        strips = Strips(height, tile.rows, halved=b.outnumber(2 * tiles - 1))
    blocks, band, width = ceil_div(panel_count, per_block), ceil_div(strips.count, bands), per_block * tile.columns
    # Whether other panels follow.
    streams = ceil_div(panel_count, most) != 1 or (product(batch) != 1 and not config.groups_inside)
    sums = b.scratch("sums", tile.dtype, tile.rows * most * tile.columns)

    def multiply_block(rows: Rows, image: Sequence[Dim], block: Dim, turn: Dim) -> None:
        """Each strip fetches its share of the next block, which would otherwise stall the first strip to use it."""
        start = Address(*panels[broadcast_index((*image, block * per_block, 0, 0), panels.shape)].operands)
        ahead = Address(start.buffer, start.offset + width * depth + turn * (width * depth // turns))
        pace = ceil_div(tile.columns * tile.group * tile.panel_dtype.size, turns)
        count, longest = minimum(per_block, panel_count - block * per_block), op.packing.longest_sum
        multiply(b, tile, rows, start, count, Address(sums), width, ahead if streams else None, pace, longest)

    def prefetch_results(rows: Rows, image: Sequence[Dim], top: Dim, left: Dim) -> None:
        """Pieces of rows are too short for the CPU to foresee."""
        with b.loop(rows.count, "r") as r, b.loop(width // 16, "line") as line:
            target = access.finish((*image, top + r, left + line * 16), sums[0])
            b.call("tcc_prefetch", Address(target.buffer, target.offset))

    def run_epilogue(rows: Rows, image: Sequence[Dim], top: Dim, left: Dim) -> None:
        with b.loop(rows.count, "r") as r:
            _finish_row(b, access, op, (*image, top + r), left, width, Address(sums, r * width))

    space = [bands, blocks, band, *batch] if config.groups_inside else [*batch, bands, blocks, band]
    for at in b.tasks(space, config.cycles, present):
        which, block, turn, *image = at if config.groups_inside else (*at[-3:], *at[:-3])
        strip = which * band + turn
        with b.when(nonnegative(strips.count - 1 - strip)):
            rows = point_at_rows(b, tile, strips, strip, depth, depth, lambda m, k: a[(*image, m, k)])
            corner = strips.span(strip)[0], block * width
            if config.prefetches_results:
                prefetch_results(rows, image, *corner)
            multiply_block(rows, image, block, turn)
            run_epilogue(rows, image, *corner)


def _divisor(extent: Dim, lanes: int) -> int:
    return next(n for n in (lanes, lanes // 2, 1) if extent % n == 0)
