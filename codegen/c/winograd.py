"""3×3 convolution by Winograd's F(2×2, 3×3) and F(4×4, 3×3), after Lavin and Gray (2016).

A task transforms a block of input patches into scratch memory that stays in cache. Then, for one panel of output
channels at a time, it multiplies at each position of the patch, transforms back, and runs the epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tcc.codegen.access import Access
from tcc.codegen.c.builder import THREADS, CpuBuilder
from tcc.codegen.c.cpu import Cpu
from tcc.codegen.c.matmul import pack
from tcc.codegen.c.tiles import Rows, Strips, Tile, choose_tile, multiply
from tcc.codegen.loops import Address, Buffer
from tcc.relay_ir.dtypes import FLOAT32, INT64
from tcc.relay_ir.graph import Constant, Graph, Node, Operand, TensorType, Value, constant
from tcc.relay_ir.indexing import Index, unflatten_index
from tcc.relay_ir.ops.linear import Anchor, Conv, Matmul, channels_last, wide
from tcc.relay_ir.ops.views import permute, reshape
from tcc.relay_ir.symbolic import Dim, ceil_div, counter, maximum, minimum, product, typical
from tcc.relay_ir.terms import Term, guard, nonnegative, scalar, within

# These points give less rounding error than the usual 1 and 2, and their powers are exact in float32.
_A, _B = 0.625, 1.5
_POINTS = {2: (0, 1, -1), 4: (0, _A, -_A, _B, -_B)}

_MOST_GROWTH_BYTES = 64_000_000  # of all the weights, or half of their size if that is more
_BYTES_PER_CYCLE = 5  # at which one core streams weights from memory
_FEWEST_CHANNELS = 16


@dataclass(frozen=True)
class Winograd(Anchor):
    """Takes the image, and transformed weights [panels, positions × channels, tile.columns]."""

    conv: Conv
    size: int  # of the square of outputs that one patch gives
    tile: Tile
    outputs: int

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        return self.conv.infer(x, TensorType(FLOAT32, (self.outputs, x.shape[1], 3, 3)))

    def products(self, x: TensorType, weights: TensorType) -> Dim:
        return product(self.infer(x, weights).shape) * x.shape[1] * 9

    def order(self, rank: int) -> tuple[int, ...]:
        return channels_last(rank)


def choose_sizes(graph: Graph, cpu: Cpu) -> dict[Node, int]:
    """The convolutions that gain, as far as the weights may grow. Those that gain most for their bytes come first."""
    offers = []
    for node in filter(_suits, graph.nodes):
        # A layer that cannot afford the larger patch may still afford the smaller, so each step is offered apart.
        before, positions, cycles = 1, 9, 0.9 * _cycles(cpu, node, 1)
        for size in _POINTS:
            if (fewer := _cycles(cpu, node, size)) < cycles:
                growth = node.operands[1].typical_numel * 4 * ((size + 2) ** 2 - positions) // 9
                offers.append(((fewer - cycles) / growth, node.serial, size, before, node, growth))
                before, positions, cycles = size, (size + 2) ** 2, fewer
    weights = sum(node.op.array.nbytes for node in graph.nodes if isinstance(node.op, Constant))
    allowed, chosen = max(_MOST_GROWTH_BYTES, weights // 2), dict[Node, int]()
    for _, _, size, before, node, growth in sorted(offers) * 2:  # twice, for a step that ranks above the one before it
        if growth <= allowed and chosen.get(node, 1) == before:
            chosen[node], allowed = size, allowed - growth
    return chosen


def _suits(node: Node) -> bool:
    if not isinstance(op := node.op, Conv) or (op.stride, op.dilation, op.groups) != ((1, 1), (1, 1), 1):
        return False
    w = node.operands[1]
    wide_enough = min(map(typical, w.shape[:2])) >= _FEWEST_CHANNELS
    known = isinstance(w.op, Constant) and w.dtype is FLOAT32
    return w.shape[2:] == (3, 3) and wide_enough and known and node.types[0].dtype is FLOAT32


def _cycles(cpu: Cpu, node: Node, size: int) -> float:
    """Size 1 stands for the direct form."""
    images, outputs, height, width = map(typical, node.types[0].shape)
    channels, lanes, positions = typical(node.operands[0].shape[1]), cpu.vector_bytes // 4, (size + 2) ** 2
    patches = images * -(-height // size) * -(-width // size)
    weights = positions * channels * outputs
    transforms = 0 if size == 1 else patches * positions * (channels + outputs) / lanes * 4
    return transforms + math.hypot(max(patches, 4) * weights / lanes / 2, 4 * weights / _BYTES_PER_CYCLE)


def winograd_conv(cpu: Cpu, conv: Conv, size: int, x: Value, w: Value) -> Value:
    points = np.array(_POINTS[size], float)
    rows = [p ** np.arange(3) / np.prod(p - points[points != p]) for p in points]
    transform = np.array([*rows, (0, 0, 1)])
    outputs, channels = map(typical, w.shape[:2])
    both_axes = constant(np.kron(transform, transform).astype(np.float32))
    transformed = Matmul()(both_axes, reshape(permute(w, (2, 3, 1, 0)), (9, channels * outputs)))
    patches = x.shape[0] * product(ceil_div(n, size) for n in conv.output_size(x.shape[2:], (3, 3)))
    tile = choose_tile(cpu, min(typical(patches), 48), outputs, FLOAT32, FLOAT32, widest=4)
    weights = pack(reshape(transformed, ((size + 2) ** 2 * channels, outputs)), tile.columns)
    return Winograd(conv, size, tile, outputs)(x, weights)


def _fma(factor: float, x: Term, addend: Term) -> Term:
    return Term.apply("fma", x, factor, addend)


def _transform_input(d: Sequence[Term]) -> list[Term]:
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    ends = [_fma((_A * _B) ** 2, d[n], _fma(-(_A**2) - _B**2, d[n + 2], d[n + 4])) for n in (0, 1)]
    middle = [
        _fma(sign * point, _fma(-(other**2), d[1], d[3]), _fma(-(other**2), d[2], d[4]))
        for point, other in ((_A, _B), (_B, _A))
        for sign in (1, -1)
    ]
    return [ends[0], *middle, ends[1]]


def _transform_output(m: Sequence[Term]) -> list[Term]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + even[0] + even[1],
        _fma(_A, odd[0], odd[1] * _B),
        _fma(_A**2, even[0], even[1] * _B**2),
        _fma(_A**3, odd[0], _fma(_B**3, odd[1], m[5])),
    ]


def schedule_winograd(b: CpuBuilder, access: Access, op: Winograd) -> None:
    x, weights = access.operands()
    images, _, height, width = access.anchor.types[0].shape
    tile, channels, positions = op.tile, typical(x.shape[1]), (op.size + 2) ** 2
    grid = (images, ceil_div(height, op.size), ceil_div(width, op.size))
    patch_floats = positions * channels + 16  # one more line, so that a strip's rows fall in different cache sets
    blocks = _blocks(b.cpu, product(grid), tile, patch_floats)
    patches = b.scratch("patches", FLOAT32, blocks.most * patch_floats)
    sums = b.scratch("sums", FLOAT32, blocks.most * positions * tile.columns)
    table = b.scratch("rows", INT64, positions * blocks.most)
    with b.loop(positions, "position") as position, b.loop(blocks.most, "p") as p:
        address = Term("address", INT64, patches, p * patch_floats + position * channels)
        b.store(table, position * blocks.most + p, address)

    def corner(patch: Dim) -> Index:
        image, row, column = unflatten_index(patch, grid)
        return image, row * op.size, column * op.size

    # With fewer blocks than threads, the panels are shared out too, at the price of transforming the input again.
    panels = weights.shape[0]
    shares = minimum(panels, maximum(1, THREADS // maximum(1, blocks.count)))
    for block, share in b.tasks([blocks.count, shares], math.inf):
        first, count = blocks.span(block)
        with b.loop(count, "p") as p:
            _read_patch(
                b, op, x, corner(first + p), b.pointer("patch", FLOAT32, Address(patches, p * patch_floats), True)
            )
        strips = Strips(count, tile.rows, range(blocks.heights[0], blocks.most + 1))
        with b.loop((share + 1) * panels // shares, "panel", share * panels // shares) as panel:
            with b.loop(positions, "position") as position, b.loop(strips.count, "strip") as strip:
                top, rows = strips.span(strip)
                start = Address(*weights[(panel, position * channels, 0)].operands)
                run, turns = channels * tile.columns, -(-blocks.most // tile.rows)
                ahead = Address(start.buffer, start.offset + max(run, 2048) + strip * (run // turns))
                pointers = Rows(Address(table, position * blocks.most + top), rows, strips.heights, 1, channels, 1)
                out = Address(sums, (top * positions + position) * tile.columns)
                multiply(
                    b, tile, pointers, start, 1, out, positions * tile.columns, ahead, -(-4 * tile.columns // turns)
                )
            with b.loop(count, "p") as p:
                patch = b.pointer("patch", FLOAT32, Address(sums, p * positions * tile.columns), True)
                _write_patch(b, access, op, patch, corner(first + p), panel * tile.columns)


def _blocks(cpu: Cpu, patches: Dim, tile: Tile, patch_floats: int) -> Strips:
    """A block fills half of L2, but has at least two strips, so that each weight fetched is used twice."""
    most = min(4, max(2, cpu.l2_bytes // 2 // (4 * patch_floats * tile.rows))) * tile.rows
    if not isinstance(patches, int):
        return Strips(patches, most * 3 // 2, paired=True)
    count = max(1, round(patches / most))
    count += count % 2 if count > 1 else 0
    return Strips(patches, -(-patches // count))


def _read_patch(b: CpuBuilder, op: Winograd, x: Operand, corner: Index, patch: Buffer) -> None:
    """Down the columns from the image, then along the rows in place."""
    image, top, left = corner[0], corner[1] - op.conv.padding[0][0], corner[2] - op.conv.padding[1][0]
    side, channels = op.size + 2, x.shape[1]
    with b.loop(side, "column") as j:
        for c in b.vectors(channels, op.tile.lanes):
            pixels = [(top + i, left + j) for i in range(side)]
            column = [guard(within(at, x.shape[2:]), wide(x[(image, c, *at)]), scalar(0, FLOAT32)) for at in pixels]
            for n, value in enumerate(_transform_input(column)):
                b.store(patch, (n * side + j) * channels + c, value)
    with b.loop(side, "row") as i:
        for c in b.vectors(channels, op.tile.lanes):
            row = [b.let(patch[(i * side + j) * channels + c]) for j in range(side)]
            for n, value in enumerate(_transform_input(row)):
                b.store(patch, (i * side + n) * channels + c, value)


def _write_patch(b: CpuBuilder, access: Access, op: Winograd, patch: Buffer, corner: Index, channel: Dim) -> None:
    """Down the columns in place, then along the rows into the epilogue."""
    (image, top, left), (_, _, height, width) = corner, access.anchor.types[0].shape
    side, columns = op.size + 2, op.tile.columns
    for c in b.vectors(side * columns, op.tile.lanes):
        column = [b.let(patch[i * side * columns + c]) for i in range(side)]
        for n, value in enumerate(_transform_output(column)):
            b.store(patch, n * side * columns + c, value)
    probe = counter("channel", op.outputs)
    lanes = b.width_along(probe, [access.finish((0, probe, 0, 0), patch[probe]).term])
    count = columns if op.outputs % columns == 0 else minimum(columns, op.outputs - channel)
    with b.loop(op.size if height % op.size == 0 else minimum(op.size, height - top), "row") as i:
        for c in b.vectors(count, lanes, whole=op.outputs % lanes == 0):
            row = [b.let(patch[(i * side + j) * columns + c]) for j in range(side)]
            for j, value in enumerate([b.let(value) for value in _transform_output(row)]):
                with b.when(nonnegative(0 if width % op.size == 0 else width - 1 - left - j)):
                    b.store(*access.finish((image, channel + c, top + i, left + j), value))
