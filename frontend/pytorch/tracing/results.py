"""Describes the tensors that a model returns as windows onto the graph's outputs and inputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tcc.frontend.assumptions import is_equal
from tcc.frontend.pytorch.sizes.symbols import Sizes
from tcc.frontend.pytorch.tracing.storage import Cell, Handle, Picked, is_dense
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Value
from tcc.relay_ir.indexing import Shape, dense_strides, order_of
from tcc.relay_ir.ops.measures import measure
from tcc.relay_ir.ops.views import permute
from tcc.relay_ir.program import Result
from tcc.relay_ir.symbolic import Dim, free

Returned = tuple[str, Handle | Value]
"""A tensor, or a number as a 0-d value, under its name."""


def lay_out(returned: Sequence[Returned], inputs: Sequence[Cell], sizes: Sizes) -> tuple[list[Value], list[Result]]:
    """The graph's outputs and the results. Results share storage and have strides as in eager, except for gaps."""
    outputs: list[Value] = []
    results: dict[int, Result] = {}
    sharing: dict[Cell, list[tuple[int, str, Handle]]] = defaultdict(list)

    def alone(name: str, value: Value, strides: Shape) -> Result:
        order = order_of(strides)
        if free(*value.shape) or not is_dense(value.shape, strides):
            order = _in_place_of_broadcasts(order, strides)
            strides = dense_strides(value.shape, order)
        outputs.append(_in_order(value, order))
        return Result(name, value.dtype, value.shape, strides, 0, len(outputs) - 1)

    for number, (name, item) in enumerate(returned):
        if isinstance(item, Value):
            results[number] = alone(name, item, ())
        else:
            sharing[item.cell].append((number, name, item))

    for cell, group in sharing.items():
        strides = sizes.shape(cell.strides)
        if cell not in inputs and len({handle for _, _, handle in group}) == 1:
            _, name, handle = group[0]
            result = alone(name, handle.read(), sizes.shape(handle.tensor.stride()))
            results |= {number: replace(result, name=name) for number, name, _ in group}
        elif cell not in inputs and not is_dense(cell.value.shape, strides):
            results |= {n: alone(name, each.read(), sizes.shape(each.tensor.stride())) for n, name, each in group}
        else:
            source = inputs.index(cell) if cell in inputs else len(outputs)
            if cell not in inputs:
                outputs.append(_in_order(cell.value, order_of(strides)))
            for number, name, handle in group:
                tensor, (dtype, shape) = handle.tensor, handle.read().type
                offset = _offset(handle, sizes) if 0 not in shape else 0
                results[number] = Result(
                    name, dtype, shape, sizes.shape(tensor.stride()), offset, source, cell in inputs
                )
    return outputs, [results[number] for number in range(len(returned))]


def _offset(handle: Handle, sizes: Sizes) -> Dim:
    """From the start of the cell, in the tensor's own elements. Torch's offset takes an index from data to be 0."""
    cell, size = handle.cell, handle.value.dtype.size
    distance = sizes.dim(handle.tensor.storage_offset() * size - cell.offset * cell.value.dtype.size)
    for step in handle.views:
        if isinstance(step, Picked):
            distance += measure((step.at < step.extent).where(step.at, -1), 1) * sizes.dim(step.pitch)
    if size > cell.value.dtype.size and not is_equal(distance % size, 0):
        raise TccError(
            "the model returns a view as a wider dtype of an input that does not start at a multiple of that size.\n"
            "Return a clone() of the view."
        )
    return distance // size


def _in_place_of_broadcasts(order: Sequence[int], strides: Shape) -> tuple[int, ...]:
    """The same order, except that an axis of stride 0 stays where the shape has it."""
    moving = iter(axis for axis in order if strides[axis] != 0)
    return tuple(axis if stride == 0 else next(moving) for axis, stride in enumerate(strides))


def _in_order(value: Value, order: Sequence[int]) -> Value:
    spanning = [axis for axis in order if value.shape[axis] != 1]
    return value if spanning == sorted(spanning) else permute(value, order)
