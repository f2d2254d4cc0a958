"""The schedule of a pointwise kernel that reads along one loop and writes along another.

It works in blocks that stay in cache, and within them loads squares of vectors and transposes those in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder, width_along
from tcc.codegen.loops.ir import Buffer
from tcc.codegen.memory.access import Write
from tcc.codegen.options import Config
from tcc.relay_ir.spaces import estimate, substitute_all
from tcc.relay_ir.symbolic import Dim, Symbol, ceil_div, counter, minimum, substitute
from tcc.relay_ir.terms import Term


@dataclass(frozen=True)
class Squares(Config):
    lanes: int
    block: int
    loops: Sequence[Symbol] = field(repr=False)  # the last is that of the stores, and the one before that of the reads
    stores: Sequence[Term] = field(repr=False)
    turned: Sequence[Term] = field(repr=False)  # those reads


def schedule_squares(b: CpuBuilder, config: Squares) -> None:
    (*others, across, along), width, block = config.loops, config.lanes, config.block
    blocks = [ceil_div(loop.extent, block) for loop in (across, along)]
    cycles = min(estimate(across.extent), block) * min(estimate(along.extent), block)
    for *at, p, q in b.tasks([*(loop.extent for loop in others), *blocks], cycles):
        place = dict(zip(others, at, strict=True))
        rows, columns = _extent(across, p, block), _extent(along, q, block)
        with b.loop(rows // width) as i, b.loop(columns // width, "j") as j:
            _square(b, config, place, p * block + i * width, q * block + j * width)
        inner_rows, inner_columns = rows // width * width, columns // width * width
        edges: list[tuple[Dim, ...]] = []
        edges += [(0, inner_rows, inner_columns, columns % width)] * (along.extent % width != 0)
        edges += [(inner_rows, rows % width, 0, columns)] * (across.extent % width != 0)
        for top, height, left, breadth in edges:
            with b.loop(height) as i:
                for j in b.vectors(breadth, width):
                    here = place | {across: p * block + top + i, along: q * block + left + j}
                    for store in substitute_all(config.stores, here):
                        b.store(*store.operands)


def _square(b: CpuBuilder, config: Squares, place: dict[Symbol, Dim], row: Dim, column: Dim) -> None:
    (*_, across, along), width = config.loops, config.lanes
    with b.lane(width, width) as lane:
        lines = [place | {across: row + lane, along: column + n} for n in range(width)]
        squares = [transposed(b, lane, [substitute(x, line) for line in lines]) for x in config.turned]
        for n in range(width):
            known = {x: square[n] for x, square in zip(config.turned, squares, strict=True)}
            for store in config.stores:
                b.store(*substitute(store, place | {across: row + n, along: column + lane}, known).operands)


def copy_transposed(b: CpuBuilder, target: Buffer, rows: Dim, columns: Dim, read: Callable[[Dim, Dim], Term]) -> None:
    """Stores the transpose of a small matrix densely. It is read along its rows."""
    probe = counter(b.name("x"), columns)
    width = width_along(b.cpu, probe, [read(0, probe)])
    if rows % width != 0 or columns % width != 0:
        with b.loop(rows) as i:
            b.sweep(columns, lambda j: Write(target, j * rows + i, read(i, j)))
        return
    with b.loop(rows // width) as i, b.loop(columns // width, "j") as j, b.lane(width, width) as lane:
        square = [b.let(read(i * width + n, j * width + lane)) for n in range(width)]
        for n, vector in enumerate(transposed(b, lane, square)):
            b.store(target, (j * width + n) * rows + i * width + lane, vector)


def _extent(loop: Symbol, number: Dim, block: int) -> Dim:
    return block if loop.extent % block == 0 else minimum(block, loop.extent - number * block)


def transposed(b: CpuBuilder, lane: Symbol, vectors: Sequence[Term]) -> list[Term]:
    """Swaps the off-diagonal quarters of the square, then those of each quarter, and so on."""
    width, vectors = len(vectors), list(vectors)
    for size in (width >> level for level in range(1, width.bit_length())):
        lanes = [n - size + width if n & size else n for n in range(width)]
        for n in (n for n in range(width) if not n & size):
            pair = lane, vectors[n], vectors[n + size]
            vectors[n], vectors[n + size] = (b.shuffle(*pair, [at + shift for at in lanes]) for shift in (0, size))
    return vectors
