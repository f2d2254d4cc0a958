"""Attention with an online softmax, as in FlashAttention (Dao and others, 2022): the scores never reach device memory.

A block keeps a tile of queries, and passes over the keys. Values load during the first product, and the next keys
during the second.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from tcc.codegen.cuda.builder import CudaBuilder
from tcc.codegen.cuda.machine import PROCESSORS, SHARED_BYTES, Gpu
from tcc.codegen.cuda.schedules.matmul import gpu_matmul, tile_dtype
from tcc.codegen.cuda.schedules.products import Product, staged_bytes, start_product
from tcc.codegen.cuda.schedules.tiles import Matrix, Tile, largest_tile_bytes, tile_size
from tcc.codegen.loops.ir import Buffer
from tcc.codegen.memory.access import Access
from tcc.relay_ir.dtypes import FLOAT32, DType
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.linear import Attention
from tcc.relay_ir.ops.pointwise import exp
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import iota, transpose
from tcc.relay_ir.symbolic import Dim, ceil_div, minimum, product, typical
from tcc.relay_ir.terms import Term, guard, scalar, within

_MOST_SUMS = 64  # that a thread holds of the result


class Blocking(NamedTuple):
    dtype: DType  # of the tiles
    queries: int
    keys: int
    depth: int  # of queries and keys, padded
    outputs: int  # of values, padded

    @property
    def threads(self) -> int:
        """A warp on the tensor cores has 16 queries."""
        return 2 * self.queries if self.dtype.is_half else 128

    def fits(self) -> bool:
        dtype, queries, keys, depth, outputs = self
        tiles = (queries, depth), (keys, depth), (outputs, keys), (queries, keys)
        needed = max(sum(largest_tile_bytes(dtype, *tile) for tile in tiles), staged_bytes(FLOAT32, queries, outputs))
        return needed <= SHARED_BYTES and queries * outputs <= _MOST_SUMS * self.threads


@dataclass(frozen=True)
class FusedAttention(Attention):
    blocking: Blocking | None = None

    @property
    def name(self) -> str:
        return "attention"


def gpu_attention(gpu: Gpu, op: Attention, q: Value, k: Value, v: Value, *bias: Value) -> Value:
    dtype, depth, outputs = tile_dtype(gpu, q, k, v), q.shape[-1], v.shape[-1]
    if isinstance(depth, int) and isinstance(outputs, int) and depth and outputs and dtype.widened is FLOAT32:
        heads, queries = typical(product(q.shape[:-2])), typical(q.shape[-2])
        for rows, keys in ((64, 64), (32, 64), (32, 32), (16, 32), (16, 16)):
            blocking = Blocking(dtype, rows, keys, -(-depth // 16) * 16, -(-outputs // 16) * 16)
            is_busy = rows == 16 or (queries > rows // 2 and (rows == 32 or heads * queries >= rows * PROCESSORS))
            if is_busy and blocking.fits():
                return FusedAttention(**vars(op), blocking=blocking)(q, k, v, *bias)
    return _in_steps(gpu, op, q, k, v, *bias)


def _in_steps(gpu: Gpu, op: Attention, q: Value, k: Value, v: Value, *bias: Value) -> Value:
    """For heads that are too large for shared memory, or of a rare type."""
    logits = op.biased(gpu_matmul(gpu, q, transpose(k)), [addend.widened() for addend in bias])
    if op.causal:
        logits = (iota(k.shape[-2]) <= iota(q.shape[-2], 0, 2)).where(logits, -math.inf)
    top = fold("max", logits, [logits.rank - 1])
    weights = exp(logits - top)
    mixed = gpu_matmul(gpu, weights, v) / fold("add", weights, [logits.rank - 1])
    return op.unless_void(top, mixed)


def schedule_attention(b: CudaBuilder, access: Access, op: FusedAttention) -> None:
    q, k, v, *bias = access.operands()
    assert op.blocking
    dtype, rows, step, depth, outputs = op.blocking
    (*batch, queries, _), keys = q.shape, k.shape[-2]
    *head, part = b.grid([*batch, ceil_div(queries, rows)], op.blocking.threads)
    all_q = Matrix(dtype, queries, q.shape[-1], lambda i, d: q[(*head, i, d)])
    all_k = Matrix(dtype, keys, k.shape[-1], lambda s, d: k.broadcast((*head, s, d)))
    all_v = Matrix(dtype, v.shape[-1], keys, lambda e, s: v.broadcast((*head, s, e)))
    q_tile, k_tile = all_q.tile(b, "queries", rows, depth), all_k.tile(b, "keys", step, depth)
    v_tile = all_v.tile(b, "values", outputs, step)
    weights = Tile(b.shared("weights", dtype, tile_size(dtype, rows, step)), rows, step)
    mixed = start_product(b, dtype, rows, outputs)
    tops, totals = (b.array(name, FLOAT32, mixed.own_rows, x) for name, x in (("tops", -math.inf), ("totals", 0)))
    steps = ceil_div(minimum(keys, (part + 1) * rows) if op.causal else keys, step)

    def await_tiles() -> None:
        b.call("tcc_commit_copies")
        b.call("tcc_await_copies<0>")
        b.barrier()

    with b.below(0, keys):
        all_q.fill(b, q_tile, part * rows, 0)
        all_k.fill(b, k_tile, 0, 0)
    with b.loop(steps, "step", unroll=1) as n:
        await_tiles()
        all_v.fill(b, v_tile, 0, n * step)
        scores = start_product(b, dtype, rows, step)
        scores.add(q_tile, k_tile)
        for i, j in scores.own():
            at, slot = (part * rows + scores.row(i), n * step + scores.column(j)), scores.slot(i, j)
            logit = op.logit(scores.sums[slot], (*head, *at), *bias)
            b.store(scores.sums, slot, guard(within(at, (queries, keys)), logit, scalar(-math.inf, FLOAT32)))
        with b.unrolled(scores.own_rows) as i:
            _weigh(b, i, scores, mixed, tops, totals, weights)
        await_tiles()
        with b.below(n + 1, steps):
            all_k.fill(b, k_tile, (n + 1) * step, 0)
        mixed.add(weights, v_tile)

    with b.unrolled(mixed.own_rows) as i:
        total = b.combine("add", totals[i], mixed.team)
        scale = b.let(1 / total)
        with b.unrolled(mixed.own_columns, "j") as j:
            result = mixed.sums[mixed.slot(i, j)] * scale
            b.store(mixed.sums, mixed.slot(i, j), op.unless_void(total.eq(0).where(-math.inf, total), result))
    mixed.write_out((part, 0), (queries, v.shape[-1]), lambda i, e, x: access.finish((*head, i, e), x))


def _weigh(
    b: CudaBuilder, i: Dim, scores: Product, mixed: Product, tops: Buffer, totals: Buffer, weights: Tile
) -> None:
    """Turns one row's logits into weights, and rescales what has been summed so far to the new maximum."""
    highest = b.variable(tops[i])
    with b.unrolled(scores.own_columns, "j") as j:
        b.assign(highest, Term.apply("max", highest, scores.sums[scores.slot(i, j)]))
    top = b.combine("max", highest, scores.team)
    shift = b.let(top.eq(-math.inf).where(0, top))
    decay = b.let(Term.apply("exp", tops[i] - shift))
    b.store(tops, i, top)
    b.store(totals, i, totals[i] * decay)
    with b.unrolled(scores.own_columns, "j") as j:
        weight = b.let(Term.apply("exp", scores.sums[scores.slot(i, j)] - shift))
        b.store(totals, i, totals[i] + weight)
        b.store(weights.buffer, weights.offset(scores.row(i), scores.column(j)), weight.cast(weights.buffer.dtype))
    with b.unrolled(mixed.own_columns, "j") as j:
        b.store(mixed.sums, mixed.slot(i, j), mixed.sums[mixed.slot(i, j)] * decay)
