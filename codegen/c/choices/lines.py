"""Choices for scan, scatter, sort and shuffle: how many of their lines a task takes together."""

from __future__ import annotations

from tcc.codegen.c.choices import HABITS
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.schedules.serial import Lines, Shuffle
from tcc.codegen.memory.access import Access
from tcc.relay_ir.indexing import Index, counters
from tcc.relay_ir.ops.movement import Scatter
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.reductions import Scan
from tcc.relay_ir.spaces import estimate, pace
from tcc.relay_ir.symbolic import Dim, Symbol, stride_of, typical

_ABREAST = (256, 64)  # lines: several cache lines of each row, whose running totals stay in L1
_STEP_CYCLES, _VECTOR_CYCLES, _SORT_CYCLES = 3, 0.5, 30  # for each element: alone, among others abreast, and sorted


def line_choices(cpu: Cpu, access: Access, op: Scan | Scatter | Sort | Shuffle) -> list[Lines]:
    shape = access.anchor.operands[2 if isinstance(op, Scatter) else 0].shape
    if isinstance(op, Sort | Shuffle):
        return [Lines(1, None, typical(shape[op.axis if isinstance(op, Sort) else 0]) * _SORT_CYCLES)]
    index, length = counters("i", shape), typical(shape[op.axis])
    if isinstance(op, Scatter):
        offset = access.scattered(op.axis, index)[1].offset
    else:
        offset = access.places[access.group.roots[0]].at(index)
    alone, across = Lines(1, None, length * _STEP_CYCLES), _contiguous_axis(offset, index, op.axis)
    if across is None:
        return [alone]
    return [*(Lines(n, across, length * min(n, typical(shape[across])) * _VECTOR_CYCLES) for n in _ABREAST), alone]


def _contiguous_axis(offset: Dim, index: Index, along: int) -> int | None:
    """Another axis whose elements are neighbours in memory, if it has enough of them."""
    for axis, i in enumerate(index):
        if axis != along and isinstance(i, Symbol) and stride_of(offset, i) is not None and pace(offset, i) == 1:
            return axis if estimate(i.extent) >= HABITS.shortest_vector else None
    return None
