"""Leaves results that only other generated code will read, as a backward pass does, in the layout that they have."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from tcc.relay_ir.graph import Node, Value, located
from tcc.relay_ir.indexing import dense_strides, order_of
from tcc.relay_ir.ops.movement import Copy
from tcc.relay_ir.ops.views import Permute, permute
from tcc.relay_ir.passes.layout import Layouts
from tcc.relay_ir.passes.rewrite import rewrite
from tcc.relay_ir.program import Entry, Role


def hand_over(entry: Entry, numbers: Collection[int]) -> Entry:
    """The results with these numbers may have any strides. Those that are a whole row-major buffer get the best."""
    graph, results, layouts = entry.graph, list(entry.signature.results), Layouts(entry.graph)
    places = [place for place, role in enumerate(entry.output_roles) if role is Role.BUFFER]
    windows = Counter(result.source for result in results if not result.of_input)
    orders: dict[int, tuple[int, ...]] = {}  # by the place among the outputs
    for number in numbers:
        result = results[number]
        if result.of_input or windows[result.source] != 1:
            continue
        value = graph.outputs[place := places[result.source]]
        is_whole = bool(value.operands) and value.type == (result.dtype, result.shape) and result.offset == 0
        order = layouts.order(value)
        if is_whole and _is_row_major(value, order_of(result.strides)) and not _is_row_major(value, order):
            orders[place], results[number] = order, replace(result, strides=dense_strides(value.shape, order))
    stored = {graph.outputs[place]: order for place, order in orders.items()}

    def rule(old: Node, new: Node) -> list[Value] | None:
        """The value's other readers take it from the result's memory, so that it is stored only once."""
        pairs = zip(old.results, new.results, strict=True)
        return [_through_memory(y, stored[x]) if x in stored else y for x, y in pairs]

    graph = rewrite(graph, rule, lambda region: region)
    outputs = [y.operands[0] if place in orders else y for place, y in enumerate(graph.outputs)]
    return replace(entry, graph=graph.with_outputs(outputs), signature=replace(entry.signature, results=tuple(results)))


def _is_row_major(value: Value, order: tuple[int, ...]) -> bool:
    spanning = [axis for axis in order if value.shape[axis] != 1]
    return spanning == sorted(spanning)


def _through_memory(value: Value, order: tuple[int, ...]) -> Value:
    with located(value.node.location):
        return Permute(order).inverse(value.shape)(Copy()(permute(value, order)))
