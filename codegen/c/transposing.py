"""The schedule of a pointwise kernel that reads along one loop and writes along another.

It works in blocks that stay in cache, and within them loads squares of vectors and transposes those in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.loops.ir import Buffer
from tcc.codegen.memory.access import Write
from tcc.relay_ir.dtypes import BOOL
from tcc.relay_ir.spaces import estimate, main_offset, pace, substitute_all
from tcc.relay_ir.symbolic import Dim, Symbol, ceil_div, counter, minimum, stride_of, substitute
from tcc.relay_ir.terms import Term, walk

_BLOCK = 64
_MOST_TERMS = 40  # a square repeats the kernel's code for each of its rows


def schedule_transposing(b: CpuBuilder, loops: Sequence[Symbol], stores: Sequence[Term]) -> bool:
    """Says whether the kernel is of this kind. The stores run along the last loop, and there are no reductions."""
    *others, along = loops
    width, parts = b.width_along(along, stores), walk(stores, lambda term: term.op not in ("load", "guard"))
    reads = [
        x for x in parts if x.op in ("load", "guard") and x.dtype is not BOOL and pace(main_offset([x]), along) > 2
    ]
    across = next((loop for x in reads for loop in others if stride_of(main_offset([x]), loop) == 1), None)
    if across is None or len(parts) > _MOST_TERMS or min(estimate(across.extent), estimate(along.extent)) < width:
        return False
    turned = [x for x in reads if stride_of(main_offset([x]), across) == 1]
    others.remove(across)

    blocks = [ceil_div(loop.extent, _BLOCK) for loop in (across, along)]
    cycles = min(estimate(across.extent), _BLOCK) * min(estimate(along.extent), _BLOCK)
    for *at, p, q in b.tasks([*(loop.extent for loop in others), *blocks], cycles):
        place = dict(zip(others, at, strict=True))
        rows, columns = _extent(across, p), _extent(along, q)
        with b.loop(rows // width) as i, b.loop(columns // width, "j") as j, b.lane(width, width) as lane:
            row, column = p * _BLOCK + i * width, q * _BLOCK + j * width
            lines = [place | {across: row + lane, along: column + n} for n in range(width)]
            squares = [_transposed(b, lane, [substitute(x, line) for line in lines]) for x in turned]
            for n in range(width):
                known = {x: square[n] for x, square in zip(turned, squares, strict=True)}
                for store in stores:
                    b.store(*substitute(store, place | {across: row + n, along: column + lane}, known).operands)
        inner_rows, inner_columns = rows // width * width, columns // width * width
        edges: list[tuple[Dim, ...]] = []
        edges += [(0, inner_rows, inner_columns, columns % width)] * (along.extent % width != 0)
        edges += [(inner_rows, rows % width, 0, columns)] * (across.extent % width != 0)
        for top, height, left, breadth in edges:
            with b.loop(height) as i:
                for j in b.vectors(breadth, width):
                    here = place | {across: p * _BLOCK + top + i, along: q * _BLOCK + left + j}
                    for store in substitute_all(stores, here):
                        b.store(*store.operands)
    return True


def copy_transposed(b: CpuBuilder, target: Buffer, rows: Dim, columns: Dim, read: Callable[[Dim, Dim], Term]) -> None:
    """Stores the transpose of a small matrix densely. It is read along its rows."""
    probe = counter(b.name("x"), columns)
    width = b.width_along(probe, [read(0, probe)])
    if rows % width != 0 or columns % width != 0:
        with b.loop(rows) as i:
            b.sweep(columns, lambda j: Write(target, j * rows + i, read(i, j)))
        return
    with b.loop(rows // width) as i, b.loop(columns // width, "j") as j, b.lane(width, width) as lane:
        square = [b.let(read(i * width + n, j * width + lane)) for n in range(width)]
        for n, vector in enumerate(_transposed(b, lane, square)):
            b.store(target, (j * width + n) * rows + i * width + lane, vector)


def _extent(loop: Symbol, block: Dim) -> Dim:
    return _BLOCK if loop.extent % _BLOCK == 0 else minimum(_BLOCK, loop.extent - block * _BLOCK)


def _transposed(b: CpuBuilder, lane: Symbol, vectors: Sequence[Term]) -> list[Term]:
    """Swaps the off-diagonal quarters of the square, then those of each quarter, and so on."""
    width, vectors = len(vectors), list(vectors)
    for size in (width >> level for level in range(1, width.bit_length())):
        lanes = [n - size + width if n & size else n for n in range(width)]
        for n in (n for n in range(width) if not n & size):
            pair = lane, vectors[n], vectors[n + size]
            vectors[n], vectors[n + size] = (b.shuffle(*pair, [at + shift for at in lanes]) for shift in (0, size))
    return vectors
