"""Carries NaN past layers in int8, whose codes have no room for one.

A tensor's *marks* have one number for each row, or each pixel: NaN if any of its channels is not finite, and else zero.
A layer's result gets the marks of the inputs that each output sees.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container

import numpy as np

from tcc.relay_ir.graph import Constant, Elementwise, Graph, Node, Value
from tcc.relay_ir.indexing import replaced
from tcc.relay_ir.ops.linear import Conv
from tcc.relay_ir.ops.movement import Concat, Gather, Overlay, pad
from tcc.relay_ir.ops.reductions import Reduce, fold
from tcc.relay_ir.ops.views import Permute, Reshape, Slice, Windows, expand, full, reshape, squeeze, unsqueeze
from tcc.relay_ir.passes.precision_epilogues import add_to_product
from tcc.relay_ir.passes.simplify import number
from tcc.relay_ir.symbolic import product

_FAITHFUL = ("add", "sub", "mul", "neg", "abs", "max", "min", "tanh", "erf")  # NaN just where an operand is NaN


class Marks:
    """Reading a tensor for its marks means storing it in float32 beside its codes. So where it is made from the results
    of calibrated layers, which are bounded or NaN, its marks are made from theirs. They are added to a result only if
    something reads that for its NaNs.

    `graph` is the one before lowering, with its `calibrated` layers and the nodes whose results are `held` as codes.
    """

    def __init__(self, graph: Graph, calibrated: Container[Node], held: Container[Node]) -> None:
        self._axes, self._derived = bounded_tensors(graph, calibrated, held)
        self._seen = {*graph.outputs, *graph.measures, *graph.checks}  # the tensors that must have their NaNs
        for node in reversed(graph.nodes):
            self._seen.update(self._looked_at(node, node in calibrated, node in held))
        self._known: dict[tuple[Value, int], Value] = {}
        self._read = functools.cache(lambda x, axis: fold("add", x - x, [axis]))

    def _looked_at(self, node: Node, is_calibrated: bool, is_held: bool) -> tuple[Value, ...]:
        """The operands that must have their NaNs."""
        if is_calibrated:
            is_dense = not isinstance(node.op, Conv) or node.op.groups == 1
            return node.operands[int(is_dense and self._axes.get(node.operands[0]) == _summed_axis(node)) :]
        if node in self._derived if is_held else self._seen.isdisjoint(node.results):
            return node.operands[1:] if isinstance(node.op, Gather) else ()
        return node.operands

    def through(self, old: Node, new: Node, y: Value, is_held: bool) -> Value:
        """The result `y` of a layer, with NaN wherever it sees an element of its input that is not finite."""
        op, x, kernel = new.op, new.operands[0].widened(), new.operands[1]
        if not isinstance(op, Conv) or op.groups == 1:
            marks = self._of(old.operands[0], x, _summed_axis(old))
            marks = self._note(old, _over_windows(op, marks, kernel) if isinstance(op, Conv) else marks)
            return add_to_product(y, marks) if Value(old) in self._seen and not is_held else y
        images, groups = x.shape[0], op.groups
        by_group = self._read(reshape(x, (images, groups, kernel.shape[1], *x.shape[2:])), 2)
        marks = _over_windows(op, squeeze(by_group, [2]), kernel)
        self._note(old, fold("add", marks, [1]))
        spread = expand(unsqueeze(marks, 2), (images, groups, y.shape[1] // groups, *y.shape[2:]))
        return y + reshape(spread, y.shape) if Value(old) in self._seen and not is_held else y

    def follow(self, old: Node, new: Node) -> None:
        """Takes note of a node that is no layer."""
        if old in self._derived:
            marks = functools.reduce(operator.add, (self._known[x, self._axes[x]] for x in self._derived[old]))
            self._note(old, _moved(new, marks, self._axes[Value(old)]))

    def restored(self, old: Node, x: Value, y: Value) -> Value:
        """`y`, which is what the codes of the image `x` stand for, with NaN in the pixels that are marked."""
        marks = self._note(old, self._of(Value(old), x, 1))
        return add_to_product(y, marks) if Value(old) in self._seen else y

    def _of(self, old: Value, new: Value, axis: int) -> Value:
        return self._known.get((old, axis)) or self._read(new, axis)

    def _note(self, old: Node, marks: Value) -> Value:
        if (axis := self._axes.get(y := Value(old))) is not None:
            self._known[y, axis] = expand(marks, replaced(y.shape, axis, 1))
        return marks


def bounded_tensors(
    graph: Graph, calibrated: Container[Node], held: Container[Node] = ()
) -> tuple[dict[Value, int], dict[Node, list[Value]]]:
    """The axis of the channels in each, and for those that are derived, the tensors from whose marks theirs follow."""
    known: dict[Value, int] = {}
    derived = {}
    for node in graph.nodes:
        sources = [] if node in calibrated else _sources(node, known)
        axes = {moved_axis(node, x, known[x]) if x in known else None for x in sources}
        axis = axes.pop() if len(axes) == 1 else None
        if node in calibrated:
            known[Value(node)] = _summed_axis(node)
        elif axis is not None and (axis == 1 or node not in held):
            known[Value(node)], derived[node] = axis, sources
        elif node in held:
            known[Value(node)] = 1
    return known, derived


def _summed_axis(layer: Node) -> int:
    return 1 if isinstance(layer.op, Conv) else layer.operands[0].rank - 1


def moved_axis(node: Node, x: Value, axis: int) -> int | None:
    """Where an axis of an operand is in the result, unless the node cuts it up or merges it with another."""
    op, shape = node.op, node.types[0].shape
    match op:
        case Elementwise():
            return axis + len(shape) - x.rank
        case Permute():
            return op.axes.index(axis)
        case Reshape():
            start = product(x.shape[:axis]), x.shape[axis]
            return next((n for n, size in enumerate(shape) if (product(shape[:n]), size) == start), None)
        case Conv() | Concat():
            is_kept = axis == (op.axis if isinstance(op, Concat) else 1)
        case Windows() | Slice():
            is_kept = axis != op.axis
        case Reduce() | Gather():
            is_kept = axis not in op.axes and all(indices.shape[axis] == 1 for indices in node.operands[1:])
        case Overlay():
            is_kept = (op.starts[axis], op.steps[axis], shape[axis]) == (0, 1, x.shape[axis])
        case _:
            is_kept = False
    return axis if is_kept else None


def _sources(node: Node, known: Container[Value]) -> list[Value]:
    """The tensors whose NaNs give the node's, if it is finite wherever they are. Otherwise there are none."""
    op, operands = node.op, list(node.operands)
    if op == Elementwise("div"):
        exponent = _logistic(operands[1])
        if not exponent and not (_is_finite(operands[1]) and number(operands[1])):
            return []
        operands[1] = exponent or operands[1]
    elif isinstance(op, Gather):
        operands = operands[:1]
    elif isinstance(op, Overlay):  # an infinite padding that came through would have stopped the calibration
        operands = operands[1:] if number(operands[0]) is not None else []
    elif (isinstance(op, Elementwise) and op.primitive not in _FAITHFUL) or getattr(op, "combine", None) == "mul":
        return []
    if not any(x in known for x in operands) or (isinstance(op, Conv) and not _is_finite(operands[1])):
        return []
    return [x for x in dict.fromkeys(operands) if x in known or not _is_finite(x)]


def _logistic(x: Value) -> Value | None:
    """The exponent, if it is 1 plus an exponential. That may be infinite, but what is divided by it is not."""
    if x.op == Elementwise("add"):
        for one, power in (x.operands, x.operands[::-1]):
            if number(one) == 1 and power.op == Elementwise("exp"):
                return power.operands[0]
    return None


def _is_finite(x: Value) -> bool:
    known = x.op.array if isinstance(x.op, Constant) else number(x)
    return known is not None and bool(np.isfinite(known).all())


def _moved(node: Node, marks: Value, axis: int) -> Value:
    """From the marks of a node's sources to its own."""
    op, shape = node.op, replaced(node.types[0].shape, axis, 1)
    match op:
        case Elementwise() | Concat():
            return marks
        case Conv():
            return _over_windows(op, marks, node.operands[1])
        case Reshape():
            return reshape(marks, shape)
        case Reduce():
            return fold("add", marks, op.axes)
        case Overlay():
            return op(full(shape, 0, marks.dtype), marks)
    return op(marks, *node.operands[1:])


def _over_windows(op: Conv, marks: Value, kernel: Value) -> Value:
    """From the marks of a convolution's input to those of its result, an axis at a time."""
    for n, count in enumerate(op.output_size(marks.shape[2:], kernel.shape[2:])):
        taps, axis = kernel.shape[2 + n], 2 + n
        marks = pad(marks, [op.padding[n], *[(0, 0)] * (marks.rank - 1 - axis)])
        if (taps, op.stride[n]) != (1, 1):
            windows = Windows(axis, count, taps, op.stride[n], op.dilation[n])(marks)
            marks = squeeze(fold("add", windows, [marks.rank]), [marks.rank])
    return marks
