"""Matmul over a packed right operand. Convolutions come here too, with a view of their windows on the left."""

from __future__ import annotations

from dataclasses import dataclass

from tcc.codegen.c.builder import GRAIN, CpuBuilder
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.tiles import Strips, Tile, choose_tile, multiply, point_at_rows
from tcc.codegen.instructions import Instruction
from tcc.codegen.loops.ir import Address
from tcc.codegen.memory.access import Access
from tcc.relay_ir.graph import Operand, TensorType, Value
from tcc.relay_ir.indexing import Index, broadcast_index
from tcc.relay_ir.ops.linear import Anchor
from tcc.relay_ir.ops.movement import Copy, pad
from tcc.relay_ir.ops.views import reshape, transpose
from tcc.relay_ir.symbolic import Dim, ceil_div, maximum, minimum, product, typical
from tcc.relay_ir.terms import Term, nonnegative, reduce

_ENOUGH_TASKS = 12
_ENOUGH_ROWS = 160
_SHALLOW = 32
_DYNAMIC_ROWS = 96  # what a tile is chosen for, at the least, when the number of rows is not known


@dataclass(frozen=True)
class PackedMatmul(Anchor):
    """[..., M, K] times panels [..., P, K, tile.columns] that hold `columns` columns.

    For a tile with a dot, the panels are [..., P, K / group, tile.columns × group], with each column's group together.
    With `interleaved`, the batch is a convolution's groups, which lie side by side in each row of the result.
    """

    tile: Tile
    columns: Dim
    per_block: int  # panels
    interleaved: bool = False
    title: str = "matmul"
    longest_sum: int | None = None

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
        return number == 0 and typical(self.columns) <= self.per_block * self.tile.columns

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


def packed_matmul(
    cpu: Cpu, a: Value, b: Value, is_conv: bool = False, dot: Instruction | None = None, longest_sum: int | None = None
) -> Value:
    if dot:
        extra = ceil_div(a.shape[-1], dot.group) * dot.group - a.shape[-1]
        a, b = pad(a, [(0, extra)]), pad(b, [(0, extra), (0, 0)])
    rows = a.shape[-2] if isinstance(a.shape[-2], int) else max(typical(a.shape[-2]), _DYNAMIC_ROWS)
    tile = choose_tile(cpu, rows, typical(b.shape[-1]), dot.sums if dot else a.dtype.widened, b.dtype, dot=dot)
    per_block = _panels_per_block(
        cpu, tile, *(max(1, typical(n)) for n in (product(a.shape[:-2]), *a.shape[-2:], b.shape[-1]))
    )
    title = "conv" if is_conv else "matmul"
    op = PackedMatmul(tile, b.shape[-1], per_block, is_conv and a.shape[0] != 1, title, longest_sum)
    return op(a, pack(b, tile.columns, tile.group))


def _panels_per_block(cpu: Cpu, tile: Tile, batch: int, rows: int, depth: int, columns: int) -> int:
    """A block fits in L2 beside the next one, its sums fit in L1, and it leaves enough tasks that are worth sharing."""
    panels, column_bytes = -(-columns // tile.columns), tile.columns * tile.panel_dtype.size
    fitting = min(cpu.l2_bytes // 3 // (depth * column_bytes), cpu.l1_bytes // 4 // (tile.rows * column_bytes))
    shared = panels * batch * -(-rows // tile.rows) // _ENOUGH_TASKS
    most = max(1, min(fitting, max(shared, int(GRAIN * tile.group // (depth * tile.cycles(min(tile.rows, rows)))))))
    return -(-panels // -(-panels // most))


def schedule_matmul(b: CpuBuilder, access: Access, op: PackedMatmul) -> None:
    """A task is one strip of rows times one block of panels. A block stays in L2 while strips pass over it."""
    a, panels = access.operands()
    tile, (*batch, height, depth), panel_count = op.tile, a.shape, panels.shape[-3]
    strips, per_block = Strips(height, tile.rows), op.per_block
    panel_bytes = max(1, typical(depth)) * tile.columns * tile.panel_dtype.size
    panel_cycles = max(1, typical(depth)) * tile.cycles(min(tile.rows, typical(height))) / tile.group

    blocks, width = ceil_div(panel_count, per_block), per_block * tile.columns

    # Given enough rows, threads divide them and not the weights, so that the next layer finds them in the same core.
    # They go in an even number of bands, each of which stays in L2 while the blocks pass over it.
    enough = min(_ENOUGH_ROWS, typical(op.columns)) // tile.rows + 1
    pair = 2 * max(16, b.cpu.l2_bytes // 4 // (tile.rows * max(1, typical(depth)) * tile.row_dtype.size))
    bands = 1 if blocks == 1 else maximum(1, 2 * ((strips.count + pair - enough) // pair))
    band = ceil_div(strips.count, bands)

    sums = b.scratch("sums", tile.dtype, tile.rows * width)
    grouped_last = op.interleaved and blocks == 1 and typical(batch[0]) * panel_bytes * per_block < b.cpu.l2_bytes // 2
    space = [bands, blocks, band, *batch] if grouped_last else [*batch, bands, blocks, band]
    for at in b.tasks(space, per_block * panel_cycles):
        which, block, turn, *image = at if grouped_last else (*at[-3:], *at[:-3])
        strip = which * band + turn
        with b.when(nonnegative(strips.count - 1 - strip)):
            rows = point_at_rows(b, tile, strips, strip, depth, depth, lambda m, k: a[(*image, m, k)])
            where = broadcast_index((*image, block * per_block, 0, 0), panels.shape)
            start = Address(*panels[where].operands)
            # Each strip fetches its share of the next block, which would otherwise stall the first strip to use it.
            pace = ceil_div(tile.columns * tile.group * tile.panel_dtype.size, band)
            ahead = Address(start.buffer, start.offset + width * depth + turn * (width * depth // band))
            streams = blocks != 1 or (batch != [] and product(batch) != 1 and not grouped_last)
            count = minimum(per_block, panel_count - block * per_block)
            first = strips.span(strip)[0]
            if blocks != 1 and typical(depth) <= _SHALLOW:
                # Writing takes longer than multiplying here, and pieces of rows are too short for the CPU to foresee.
                with b.loop(rows.count, "r") as r, b.loop(width // 16, "line") as line:
                    target = access.finish((*image, first + r, block * width + line * 16), sums[0])
                    b.call("tcc_prefetch", Address(target.buffer, target.offset))
            multiply(
                b, tile, rows, start, count, Address(sums), width, ahead if streams else None, pace, op.longest_sum
            )

            columns = minimum(width, op.columns - block * width)
            with b.loop(rows.count, "r") as r:
                b.sweep(
                    width if op.columns % width == 0 else columns,
                    lambda n: access.finish((*image, first + r, block * width + n), sums[r * width + n]),
                    multiple_of=_divisor(op.columns, tile.lanes),
                )


def _divisor(extent: Dim, lanes: int) -> int:
    return next(n for n in (lanes, lanes // 2, 1) if extent % n == 0)
