"""Weights of 2, 4 or 8 bits, with a scale and a zero point for each block."""

import numpy as np

from tcc.frontend.onnx.elements import Tensor, decode
from tcc.frontend.onnx.folding import conform
from tcc.frontend.onnx.registry import MICROSOFT, axis_of, computes, one_of, refuse, rule
from tcc.frontend.onnx.rules.linear import matmul
from tcc.frontend.onnx.rules.microsoft.fused import plus
from tcc.relay_ir.dtypes import FLOAT32, INT32, UINT8
from tcc.relay_ir.graph import Graph, Input, Value, as_value, constant
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.ops.grouped import Grouped
from tcc.relay_ir.ops.movement import take, wrap_negative
from tcc.relay_ir.ops.resampling import repeat_each
from tcc.relay_ir.ops.views import flip, full, iota, leading, narrow, reshape, transpose, unsqueeze
from tcc.relay_ir.symbolic import Dim, ceil_div

_INT8_LEVEL = 4
# What the codes of bitsandbytes' FP4 and NF4 stand for.
_FLOATS = [sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_QUANTILES = [
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]


def _unpacked(x: Value, bits: int) -> Value:
    """The codes in the bytes of the last axis, the low bits first."""
    each = one_of(bits, {2: 4, 4: 2, 8: 1})
    codes = (unsqueeze(x, x.rank) >> (iota(each) * bits).cast(UINT8)) & (2**bits - 1)
    return reshape(codes, (*x.shape[:-1], x.shape[-1] * each))


def _dequantized(codes: Value, scales: Value, zeros: Value | int, axis: int, block_size: Dim) -> Value:
    def spread(x: Value) -> Value:
        blocks = conform(x, axis, ceil_div(codes.shape[axis], block_size))
        return narrow(repeat_each(blocks, axis, block_size), axis, 0, codes.shape[axis])

    zeros = spread(zeros.cast(scales.dtype)) if isinstance(zeros, Value) else as_value(zeros, scales.dtype)
    return (codes.cast(scales.dtype) - zeros) * spread(scales)


@computes(f"{MICROSOFT}.MatMulNBits")
def matmul_n_bits(
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` is the least that the model asks for. Only the lowest is taken up."""
    refuse({"weight_prepacked": weight_prepacked, "g_idx": groups, "no weights": packed.numel == 0})
    blocks = ceil_div(K, block_size)
    codes = narrow(_unpacked(reshape(packed, (N, blocks * block_size * bits // 8)), bits), 1, 0, K)
    if zeros and zeros.dtype is UINT8:
        zeros = narrow(_unpacked(reshape(zeros, (N, ceil_div(blocks * bits, 8))), bits), 1, 0, blocks)
    scales, zeros = reshape(scales, (N, blocks)), zeros and reshape(zeros, (N, blocks))
    if bits <= 4 and x.dtype is FLOAT32 and (matrix := _grouped(codes, scales, zeros, bits, block_size)):
        return plus(matrix.multiply(conform(x, -1, K), rounds=accuracy_level == _INT8_LEVEL), bias)
    return plus(matmul(x, transpose(_dequantized(codes, scales, zeros or 2 ** (bits - 1), 1, block_size))), bias)


def _grouped(codes: Value, scales: Value, zeros: Value | None, bits: int, block_size: int) -> Grouped | None:
    """As the 4-bit kernels take them, if they are constants."""
    graph = Graph((), (codes, scales, zeros or full(scales.shape, 2 ** (bits - 1), UINT8)))
    if any(isinstance(node.op, Input) for node in graph.nodes) or (block_size != 16 and block_size % 32):
        return None
    own, steps, middles = interpret(graph, [])
    return Grouped.pack(own, steps, middles, block_size)


@computes(f"{MICROSOFT}.MatMulBnb4")
def matmul_by_table(
    x: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """The high half of a byte comes first, and blocks run on from one row into the next."""
    refuse({"transB 0": not transB, "training_mode": training_mode})
    pairs = flip(_unpacked(reshape(packed, (packed.numel, 1)), 4), 1)
    table = constant(np.array(one_of(quant_type, {0: _FLOATS, 1: _QUANTILES}), x.dtype.numpy))
    levels = take(table, 0, narrow(reshape(pairs, (pairs.numel,)), 0, 0, N * K), trusted=True)
    return matmul(x, transpose(reshape(_dequantized(levels, scales, 0, 0, block_size), (N, K))))


@rule(f"{MICROSOFT}.GatherBlockQuantized")
def gather_blocks(
    data: Tensor,
    indices: Value,
    scales: Value,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """The rows are picked before they are unpacked, so the table stays small. An index out of range gives zeros."""
    rank, is_packed = scales.rank, isinstance(data, Value)
    axis, blocked = axis_of(gather_axis, rank), axis_of(quantize_axis, rank)
    size = (data if isinstance(data, Value) else data.bits).shape[axis]
    refuse({"bytes that are packed along the axis to gather": is_packed and bits < 8 and axis == rank - 1})
    at = reshape(wrap_negative(indices, size), (indices.numel,))
    inside = (at >= 0) & (at < size)
    at, block_size = inside.where(at, 0), block_size or 2**31

    def rows(x: Tensor, by: Value) -> Value:
        if not isinstance(x, Value):
            return decode(type(x)(take(x.bits, axis, by, trusted=True), x.format))
        return _unpacked(take(x, axis, by, trusted=True), bits).cast(INT32)

    codes, block = rows(data, at), at / block_size if axis == blocked else at
    steps = (scales if scales.shape[axis] == 1 else take(scales, axis, block, trusted=True)).widened()
    middle = leading(rows(zeros, block), steps.shape, axis) if zeros else 2 ** (bits - 1) * is_packed
    if axis == blocked or steps.shape[blocked] == 1:
        y = (codes.cast(steps.dtype) - as_value(middle).cast(steps.dtype)) * steps
    else:
        y = _dequantized(codes, steps, middle, blocked, block_size)
    y = reshape(inside, (at.numel, *[1] * (rank - 1 - axis))).where(y, 0).cast(scales.dtype)
    return reshape(y, (*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :]))
