"""Calibrated activations as uint8 codes, and which images are held as nothing else from one convolution to the next."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tcc.relay_ir.dtypes import FLOAT32, UINT8
from tcc.relay_ir.graph import Elementwise, Graph, Node, Value, as_value
from tcc.relay_ir.ops.linear import Conv
from tcc.relay_ir.ops.movement import Concat, Overlay
from tcc.relay_ir.ops.quantization import centred, quantize_by_product
from tcc.relay_ir.ops.reductions import Reduce
from tcc.relay_ir.ops.views import Reshape, Windows
from tcc.relay_ir.passes.precision_nan import bounded_tensors, moved_axis
from tcc.relay_ir.passes.simplify import number

SMALLEST_SCALE = 2.0**-120  # for a channel of zeros; its reciprocal is finite
_MOST_COARSENING = 2  # of a layer's steps by a shared range, which then costs its input a bit


class Range(NamedTuple):
    """It covers zero, so that padding has a code."""

    low: float
    high: float

    @property
    def scale(self) -> float:
        return max((self.high - self.low) / UINT8.highest, SMALLEST_SCALE)

    @property
    def zero(self) -> int:
        return round(-self.low / self.scale)


def held_as_codes(graph: Graph, ranges: Mapping[Node, Range]) -> dict[Node, Range]:
    """The nodes whose results only reach calibrated convolutions, perhaps through pooling or concatenation, or else are
    also added to something, as shortcuts are. Those that are joined in this way share one range."""
    groups: dict[Node, list[Node]] = {}
    wanted: dict[Node, list[Range]] = {}
    bounded, _ = bounded_tensors(graph, ranges)
    for node in reversed(graph.nodes if ranges else ()):
        is_computed = len(node.types) == 1 and node.operands and number(Value(node)) is None
        if not is_computed or node.types[0].dtype is not FLOAT32:
            continue
        users = graph.users[Value(node)]
        layers = [x for x in users if x and x in ranges and isinstance(x.op, Conv) and x.op.groups == 1]
        pickers = [x for x in users if x and x in groups and _picks(x)]
        # A maximum may drop minus infinity, which a code would have to mark as NaN.
        pickers = [x for x in pickers if not isinstance(x.op, Reduce) or Value(node) in bounded]
        adders = [x for x in users if x and layers and x.op == Elementwise("add")]
        if users and len(layers) + len(pickers) + len(adders) == len(users):
            group = list(dict.fromkeys([node, *(x for picker in pickers for x in groups[picker])]))
            groups |= dict.fromkeys(group, group)
            wanted[node] = [ranges[layer] for layer in layers]
    held: dict[Node, Range] = {}
    for node in filter(groups.__contains__, graph.nodes):
        own = [bounds for x in groups[node] for bounds in wanted[x]]
        shared = Range(min(bounds.low for bounds in own), max(bounds.high for bounds in own))
        # Windows would repeat each number, and their padding may be infinite.
        has_codes = not isinstance(node.op, Overlay | Windows) or node.operands[-1].node in held
        if has_codes and shared.scale <= _MOST_COARSENING * min(bounds.scale for bounds in own):
            held[node] = shared
    return held


def _picks(node: Node) -> bool:
    """Whether it only picks among an image's numbers, so that it may as well pick among their codes."""
    op, x = node.op, node.operands[-1]
    if isinstance(op, Overlay) and number(node.operands[0]) is None:
        return False
    picks = isinstance(op, Concat | Overlay | Reshape | Windows) or (isinstance(op, Reduce) and op.combine == "max")
    return picks and x.rank > 1 and moved_axis(node, x, 1) == 1


class Codes:
    """Each tensor is rounded once."""

    def __init__(self) -> None:
        self._held: dict[Value, tuple[Value, Range]] = {}  # for what some codes stand for
        self._rounded = functools.cache(_rounded)

    def steps(self, x: Value, bounds: Range) -> tuple[Value, Value]:
        """From the zero point, and their size. A tensor that is held as codes keeps its own range."""
        return _steps(*self._of(x, bounds))

    def round_trip(self, x: Value, bounds: Range, finish: Callable[[Value], Value]) -> Value:
        """The tensor as the convolutions that read it see it, after a last step that leaves its codes as they are."""
        if _picks(x.node) and (isinstance(x.op, Concat) or x.operands[-1] in self._held):
            codes = x.op(*(self._of(operand, bounds)[0] for operand in x.operands))
        else:
            while _is_idle(x, bounds):
                x = x.operands[0]
            codes = self._rounded(x, bounds)
        steps, scale = _steps(codes, bounds)
        self._held[y := finish(steps.cast(FLOAT32) * scale)] = codes, bounds
        return y

    def _of(self, x: Value, bounds: Range) -> tuple[Value, Range]:
        return self._held.get(x) or (self._rounded(x, bounds), bounds)


def _steps(codes: Value, bounds: Range) -> tuple[Value, Value]:
    return centred(codes, as_value(bounds.zero, UINT8) if bounds.zero else None), as_value(bounds.scale, FLOAT32)


def _rounded(x: Value, bounds: Range) -> Value:
    return quantize_by_product(x, as_value(1 / bounds.scale, FLOAT32), as_value(bounds.zero, UINT8))


def _is_idle(x: Value, bounds: Range) -> bool:
    """Whether it clamps no more than the codes' saturation does, as ReLU does for a range that starts at zero."""
    if x.op not in (Elementwise("max"), Elementwise("min")) or x.operands[0].shape != x.shape:
        return False
    limit = number(x.operands[1])
    return limit is not None and (limit <= bounds.low if x.op == Elementwise("max") else limit >= bounds.high)
