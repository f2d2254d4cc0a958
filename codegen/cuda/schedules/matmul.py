"""Matmul through a ring of tiles in shared memory. Convolutions come here too, with a view of their windows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tcc.codegen.cuda.builder import CudaBuilder
from tcc.codegen.cuda.machine import PROCESSORS, SHARED_BYTES, Gpu
from tcc.codegen.cuda.schedules.pointwise import schedule_pointwise
from tcc.codegen.cuda.schedules.products import start_product
from tcc.codegen.cuda.schedules.tiles import Matrix, largest_tile_bytes
from tcc.codegen.memory.access import Access
from tcc.relay_ir.dtypes import INT8, INT32, DType
from tcc.relay_ir.graph import Operand, TensorType, Value
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.ops.linear import Matmul
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import move_axis, reshape, squeeze
from tcc.relay_ir.symbolic import Dim, ceil_div, product, typical
from tcc.relay_ir.terms import Term

_THREADS = 128
_TILES = ((128, 64), (64, 64), (64, 32), (32, 32))
_MOST_STAGES = 4
_FEW_ROWS = 4  # up to which a product is bound by reading its right operand, and is done as a reduction
_LEAST_DYNAMIC_EXTENT = 64
_LEAST_STEPS = 8  # for each part of a split depth


class Tiling(NamedTuple):
    dtype: DType  # of the tiles
    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class GpuMatmul(Matmul):
    """With `interleaved`, the first axis is a convolution's groups, which lie side by side in each row."""

    tiling: Tiling | None
    title: str
    interleaved: bool

    @property
    def name(self) -> str:
        return self.title

    def order(self, rank: int) -> tuple[int, ...]:
        return (*range(1, rank - 1), 0, rank - 1) if self.interleaved else tuple(range(rank))


class ByteMatmul(GpuMatmul):
    """Of int8s, with int32 sums."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return super().infer(a._replace(dtype=INT32), b._replace(dtype=INT32))

    def element(self, index: Index, a: Operand, b: Operand) -> Term:
        def words(x: Operand) -> Operand:
            return Operand(INT32, x.shape, lambda at: x.read(at).cast(INT32))

        return super().element(index, words(a), words(b))


def tile_dtype(gpu: Gpu, *operands: Value) -> DType:
    """A 16-bit float goes to the tensor cores if all operands are of that type."""
    dtype = operands[0].dtype
    return dtype if gpu.has_tensor_cores and all(x.dtype is dtype for x in operands) else dtype.widened


def gpu_matmul(gpu: Gpu, a: Value, b: Value, is_conv: bool = False, of_bytes: bool = False) -> Value:
    kind, dtype = GpuMatmul, tile_dtype(gpu, a, b)
    if of_bytes:
        kind, dtype = ByteMatmul, INT8 if gpu.has_tensor_cores else INT32
    *batch, height, depth = a.shape
    title, interleaved = "conv" if is_conv else "matmul", is_conv and a.shape[0] != 1
    few_rows = isinstance(height, int) and height <= _FEW_ROWS
    if few_rows or (a.dtype.widened.size != 4 and not of_bytes) or 0 in (*a.shape, *b.shape):
        return kind(None, title, interleaved)(a, b)
    tiling, blocks = _choose_tiling(dtype, typical(product(batch)), height, b.shape[-1], depth)
    op = kind(tiling, title, interleaved)
    if (parts := _parts(blocks, depth, tiling.depth)) == 1:
        return op(a, b)
    # Too few blocks would each have a long way to go, so parts of the depth become a batch that is summed afterwards.
    a = move_axis(reshape(a, (*batch, height, parts, depth // parts)), a.rank - 1, len(batch))
    b = reshape(b, (*b.shape[:-2], parts, depth // parts, b.shape[-1]))
    return squeeze(fold("add", op(a, b), [len(batch)]), [len(batch)])


def _choose_tiling(dtype: DType, batch: int, height: Dim, width: Dim, depth: Dim) -> tuple[Tiling, int]:
    """The one that should finish first, and its number of blocks. Larger tiles load less but leave processors idle."""
    m, n = (size if isinstance(size, int) else max(typical(size), _LEAST_DYNAMIC_EXTENT) for size in (height, width))
    load_cost = 128 if dtype.size < 4 else 32  # of an element, in multiply-adds

    def blocks(tile: tuple[int, int]) -> int:
        return max(1, batch) * -(-m // tile[0]) * -(-n // tile[1])

    rows, columns = min(_TILES, key=lambda t: -(-blocks(t) // PROCESSORS) * (t[0] * t[1] + load_cost * sum(t)))
    line_bytes = 128 if rows + columns <= 96 and typical(depth) * dtype.size > 64 else 64
    return Tiling(dtype, rows, columns, line_bytes // dtype.size), blocks((rows, columns))


def _parts(blocks: int, depth: Dim, step: int) -> int:
    if not isinstance(depth, int) or blocks > PROCESSORS or depth % step or depth < 3 * _LEAST_STEPS * step:
        return 1
    most = min(4 * PROCESSORS // blocks, depth // step // _LEAST_STEPS)
    return next(parts for parts in range(most, 0, -1) if depth // step % parts == 0)


def schedule_matmul(b: CudaBuilder, access: Access, op: GpuMatmul) -> None:
    """While one stage of the ring is multiplied, the copies into the others are under way."""
    if op.tiling is None:
        schedule_pointwise(b, access)
        return
    x, y = access.operands()
    (dtype, rows, columns, step), (*batch, height, depth), width = op.tiling, x.shape, y.shape[-1]
    *image, down, across = b.grid([*batch, ceil_div(height, rows), ceil_div(width, columns)], _THREADS)
    left = Matrix(dtype, height, depth, lambda m, k: x[(*image, m, k)])
    right = Matrix(dtype, width, depth, lambda n, k: y.broadcast((*image, k, n)))
    steps = ceil_div(depth, step)
    stages = min(_MOST_STAGES, SHARED_BYTES // sum(largest_tile_bytes(dtype, n, step) for n in (rows, columns)))
    held = min(stages, steps) if isinstance(steps, int) else stages
    left_ring, right_ring = left.tile(b, "left", rows, step, held), right.tile(b, "right", columns, step, held)
    sums = start_product(b, dtype, rows, columns, warps_abreast=2)

    with b.loop(steps + stages - 1, "step", unroll=1) as ahead:
        b.call(f"tcc_await_copies<{stages - 2}>")
        b.barrier()
        with b.below(ahead, steps):
            left.fill(b, left_ring.stage(ahead % stages), down * rows, ahead * step)
            right.fill(b, right_ring.stage(ahead % stages), across * columns, ahead * step)
        b.call("tcc_commit_copies")
        with b.below(stages - 2, ahead):
            sums.add(left_ring.stage((ahead + 1) % stages), right_ring.stage((ahead + 1) % stages))
    sums.write_out((down, across), (height, width), lambda m, n, total: access.finish((*image, m, n), total))
