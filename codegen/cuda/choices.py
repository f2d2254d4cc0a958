"""Ranks the configurations of each CUDA kernel, best first. Every one is right; the order is an estimate of speed.

All tuning is here. No number has been measured on a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence

from tcc.codegen.cuda.builder import Unrolling
from tcc.codegen.cuda.machine import SHARED_BYTES, WARP
from tcc.codegen.cuda.schedules.attention import Blocking, FusedAttention
from tcc.codegen.cuda.schedules.matmul import GpuMatmul, Tiling
from tcc.codegen.cuda.schedules.ordered import ATOMIC, LastWriteScatter, Lines, MergeSort
from tcc.codegen.cuda.schedules.pointwise import Points, Teams, stores_of
from tcc.codegen.cuda.schedules.products import staged_bytes
from tcc.codegen.cuda.schedules.tiles import largest_tile_bytes
from tcc.codegen.memory.access import Access
from tcc.codegen.options import Config, preferring
from tcc.relay_ir.dtypes import FLOAT32, DType
from tcc.relay_ir.indexing import Shape, replaced
from tcc.relay_ir.ops.movement import Scatter
from tcc.relay_ir.ops.reductions import Scan
from tcc.relay_ir.spaces import arrange, by_rows_then_writes, estimate, main_offset, outer_reductions, pace, rows_of
from tcc.relay_ir.symbolic import Dim, Symbol, bounds, product, typical
from tcc.relay_ir.terms import Term

UNROLLING = Unrolling(
    whole=9,  # a 3×3 window
    part=4,  # enough loads in flight to hide their latency
    lanes=8,  # more would cost registers, and move only single bytes faster
    depth=2,  # so that one word loads while another is multiplied
)
_PROCESSORS = 120  # roughly those of a data-centre GPU
_THREADS = 128  # in a block: four warps, one for each scheduler of a processor
_BLOCKS = (_THREADS, 256, 64)
_LARGEST_BLOCK = 512  # which still leaves each thread 128 registers
_DYNAMIC_LENGTH = 128  # at the least, since a dynamic size may turn out much larger than its example

FOURIER_RADIX = 64  # a product of this depth costs about as much as the pass over memory that splitting it would add
FOURIER_PRIME = 256  # beyond which the three longer transforms of a convolution are less work


def kernel_choices(access: Access) -> Sequence[Config]:
    """Products have been settled already, since their configurations shape the graph."""
    op = access.anchor.op if access.group.anchor else None
    if isinstance(op, GpuMatmul | FusedAttention) and op.config:
        return [op.config]
    if isinstance(op, Scan):
        return _scan_choices(access.anchor.operands[0].shape, op.axis)
    if isinstance(op, MergeSort):
        return _block_for_each_line(access.anchor.operands[0].shape[op.axis])
    if isinstance(op, Scatter):
        base, _, updates, *_ = access.anchor.operands
        is_settled, is_atomic = isinstance(op, LastWriteScatter), base.dtype in ATOMIC.get(op.combine or "", ())
        return [x for x in scatter_choices(updates.shape, op.axis) if is_atomic or x.in_order != is_settled]
    return _pointwise_choices(*stores_of(access))


# Matmul and convolution.

_TILES = ((128, 64), (64, 64), (64, 32), (32, 32))  # a larger one's sums would not stay in registers
_WARPS_ABREAST = 2  # a square of warps loads the fewest fragments
_MOST_STAGES = 4  # which cover the latency of device memory
_LINE_BYTES = (64, 128)  # of a tile's depth. The longer halves the barriers, but only small tiles have room for it
_SMALL_TILE = 96  # rows and columns together
_LOAD_COST, _NARROW_LOAD_COST = 32, 128  # of an element, in multiply-adds, which tensor cores make cheaper
_DYNAMIC_EXTENT = 64  # what a tile is chosen for, at the least, along a dynamic size
_FEW_ROWS = 4  # up to which a product is bound by reading its right operand, and is done as a reduction
_FEW_OUTPUTS = 8  # in a group, below which a convolution is not worth a tile
_LEAST_STEPS = 8  # for each part of a split depth, so that filling the ring is a small share
_LEAST_PARTS = 3  # that a depth must have room for, to pay for the kernel that sums them
_WAVES = 4  # of blocks, beyond which more parts keep no more processors busy


def convolution_choices(outputs: Dim, groups: int, of_bytes: bool) -> list[bool]:
    """Whether it is unfolded into a matmul. If not, each thread takes a word of neighbouring channels."""
    return [True] if of_bytes else preferring(groups == 1 or typical(outputs) >= _FEW_OUTPUTS * groups, (True, False))


def matmul_choices(dtype: DType, left: Shape, width: Dim) -> list[Tiling | None]:
    """`dtype` is that of the tiles. None stands for no tiles: the product is a reduction like any other."""
    *batch, height, depth = left
    m, n = (size if isinstance(size, int) else max(typical(size), _DYNAMIC_EXTENT) for size in (height, width))
    images, load_cost = max(1, typical(product(batch))), _NARROW_LOAD_COST if dtype.size < 4 else _LOAD_COST

    def blocks(tile: tuple[int, int]) -> int:
        return images * -(-m // tile[0]) * -(-n // tile[1])

    def time(tile: tuple[int, int]) -> int:
        """Larger tiles load less but leave processors idle."""
        return -(-blocks(tile) // _PROCESSORS) * (tile[0] * tile[1] + load_cost * sum(tile))

    tilings = [
        Tiling(dtype, *tile, step, stages, parts, _THREADS, _WARPS_ABREAST)
        for tile in sorted(_TILES, key=time)
        for step in _steps(dtype, tile, depth)
        for parts in _parts(blocks(tile), depth, step)
        for stages in _stages(dtype, tile, step)
    ]
    return [None, *tilings] if isinstance(height, int) and height <= _FEW_ROWS else [*tilings, None]


def _steps(dtype: DType, tile: tuple[int, int], depth: Dim) -> list[int]:
    short, long = (size // dtype.size for size in _LINE_BYTES)
    return [long, short] if sum(tile) <= _SMALL_TILE and typical(depth) > short else [short, long]


def _stages(dtype: DType, tile: tuple[int, int], step: int) -> range:
    """A ring has at least two."""
    return range(min(_MOST_STAGES, SHARED_BYTES // sum(largest_tile_bytes(dtype, n, step) for n in tile)), 1, -1)


def _parts(blocks: int, depth: Dim, step: int) -> list[int]:
    """The depth is split where too few blocks would each have a long way to go."""
    if not isinstance(depth, int) or depth % step:
        return [1]
    steps, most = depth // step, 1
    if blocks <= _PROCESSORS and steps >= _LEAST_PARTS * _LEAST_STEPS:
        most = min(_WAVES * _PROCESSORS // blocks, steps // _LEAST_STEPS)
    return preferring(next(n for n in range(most, 0, -1) if steps % n == 0), [1, 2 - steps % 2])


# Attention.

_BLOCKINGS = ((64, 64), (32, 64), (32, 32), (16, 32), (16, 16))  # queries and keys. More of each means fewer loads
_FRAGMENT = 16  # the queries of one warp on the tensor cores, and what depths are padded to
_MOST_SUMS = 64  # that a thread holds of the result, beside its scores, without spilling


def attention_choices(dtype: DType, q: Shape, outputs: Dim) -> list[Blocking | None]:
    """None stands for separate steps, which heads take that are too large for shared memory or of a rare type."""
    *heads, queries, depth = q
    if not (isinstance(depth, int) and isinstance(outputs, int) and depth and outputs and dtype.widened is FLOAT32):
        return [None]

    def leaves_idle(x: Blocking) -> bool:
        """Whether half of a block would be, or with the largest blocks, some processors."""
        is_sparse = x.queries == _BLOCKINGS[0][0] and typical(product(heads) * queries) < x.queries * _PROCESSORS
        return x.queries > _FRAGMENT and (typical(queries) <= x.queries // 2 or is_sparse)

    padded = [-(-size // _FRAGMENT) * _FRAGMENT for size in (depth, outputs)]
    blockings = [
        Blocking(dtype, rows, keys, padded[0], padded[1], rows // _FRAGMENT * WARP if dtype.is_half else _THREADS)
        for rows, keys in _BLOCKINGS
    ]
    return [*sorted(filter(_fits, blockings), key=leaves_idle), None]


def _fits(x: Blocking) -> bool:
    tiles = (x.queries, x.depth), (x.keys, x.depth), (x.outputs, x.keys), (x.queries, x.keys)
    needed = max(sum(largest_tile_bytes(x.dtype, *tile) for tile in tiles), staged_bytes(FLOAT32, x.queries, x.outputs))
    return needed <= SHARED_BYTES and x.queries * x.outputs <= _MOST_SUMS * x.threads


# Scan, scatter and sort.

_SHORT_LINE = 32  # which one thread walks about as soon as a warp could share it
_MANY_LINES = _PROCESSORS * _THREADS  # which fill the GPU with a thread for each


def scatter_choices(updates: Shape, axis: int) -> list[Lines]:
    return _in_order_or(updates, axis, [Lines(threads, in_order=False) for threads in _BLOCKS])


def _scan_choices(shape: Shape, axis: int) -> list[Lines]:
    return _in_order_or(shape, axis, _block_for_each_line(shape[axis]))


def _in_order_or(shape: Shape, axis: int, shared: list[Lines]) -> list[Lines]:
    alone = [Lines(threads, in_order=True) for threads in _BLOCKS]
    suits_one = bounds(shape[axis])[1] <= _SHORT_LINE or typical(product(replaced(shape, axis))) >= _MANY_LINES
    return alone + shared if suits_one else shared + alone


def _block_for_each_line(length: Dim) -> list[Lines]:
    wanted = length if isinstance(length, int) else max(typical(length), _DYNAMIC_LENGTH)
    best = min(_LARGEST_BLOCK, max(WARP, 1 << (wanted - 1).bit_length()))
    return [Lines(threads, in_order=False) for threads in preferring(best, _BLOCKS)]


# Maps and reductions.

_SHORT = 16  # a reduction of up to this many elements is one thread's work
_SHORT_COLUMN = 64  # the same down columns, where neighbouring threads read neighbouring elements anyway
_POINTS_EACH = 4  # that a member should have, at the least, to pay for combining their parts
_ENOUGH_THREADS = _PROCESSORS * 512  # to hide the latency of memory
_COLUMNS_ABREAST = WARP // 2  # at the least, so that a warp reads whole sectors


def _pointwise_choices(space: Sequence[Symbol], stores: Sequence[Term]) -> list[Points | Teams]:
    points = [Points(threads, space, stores) for threads in _BLOCKS]
    if _length(stores) <= _SHORT:
        return [*points]
    loops, stores = arrange(space, stores, by_rows_then_writes)
    rows = [loop for loop in loops if loop in (rows_of(stores) or ())]
    inner, length = loops[len(rows) :], _length(stores)
    if not length:
        return [*points]
    across = _contiguous_row(rows, stores)
    rows.sort(key=lambda loop: loop is across)
    count, down_columns = product(loop.extent for loop in rows), across is not None
    teams = [
        Teams(size, _teams_in_block(size, count, down_columns), down_columns, rows, inner, stores)
        for size in _team_sizes(count, max(length, _guess(inner)), down_columns)
    ]
    if inner:  # a thread for each point would reduce each row many times over
        return [*teams]
    return [*points, *teams] if down_columns and length <= _SHORT_COLUMN else [*teams, *points]


def _team_sizes(rows: Dim, work: int, down_columns: bool) -> list[int]:
    """The best is the smallest that fills the GPU. Along rows it takes a warp to read whole lines."""
    least, most = (1, WARP) if down_columns else (WARP, _LARGEST_BLOCK)
    sizes = [1 << n for n in range(max(1, min(most, work // _POINTS_EACH)).bit_length())]
    best = next((size for size in sizes if size >= least and size * estimate(rows) >= _ENOUGH_THREADS), sizes[-1])
    return sorted(sizes, key=lambda size: max(size, best) // min(size, best))


def _teams_in_block(size: int, rows: Dim, down_columns: bool) -> int:
    teams = max(_THREADS // size, _COLUMNS_ABREAST if down_columns else 1)
    while isinstance(rows, int) and teams >= 2 * rows and teams * size > WARP and teams > 1:
        teams //= 2
    return teams


def _contiguous_row(rows: Sequence[Symbol], stores: Sequence[Term]) -> Symbol | None:
    """The loop over rows along which the longest reduction's operand lies in memory, if it is none of its own."""
    longest = max(outer_reductions(stores), key=lambda term: _guess(term.operands[2:]))
    own, bodies = arrange(longest.operands[2:], longest.operands[1:2])
    offset = main_offset(bodies)
    candidates = [*own, *(loop for loop in rows if _guess([loop]) > 1)]
    best = min(candidates, key=lambda loop: pace(offset, loop) or float("inf"))
    return best if best in rows else None


def _guess(loops: Sequence[Symbol]) -> int:
    points = product(loop.extent for loop in loops)
    return points if isinstance(points, int) else max(estimate(points), _DYNAMIC_LENGTH)


def _length(stores: Sequence[Term]) -> int:
    return max((_guess(term.operands[2:]) for term in outer_reductions(stores)), default=0)
