"""Decides how much care each convolution takes over rounding.

A running sum's squared error grows with its length, so long sums are taken in parts. Each layer then magnifies the
errors before it, so a deep model's rounding is mostly that of its first layers, unless a shortcut dilutes them.
"""

from __future__ import annotations

from tcc.relay_ir.dtypes import FLOAT32
from tcc.relay_ir.graph import Graph, Node
from tcc.relay_ir.ops.linear import Anchor, Conv
from tcc.relay_ir.symbolic import product

_DEEP, _SHORTCUT = 24, 8  # layers on the way to an output: enough to magnify errors, and few enough to dilute them
_SHORTEST_SUM, _SHORT_SUM, _LONG_SUM = 16, 32, 128  # each part costs a pass over the sums, so most are long


def magnified_convolutions(graph: Graph) -> set[Node]:
    """Those at the start of a deep stack of layers that has no shortcut."""
    convolutions = [node for node in graph.nodes if isinstance(node.op, Conv)]
    fewest, most = dict[Node, int](), dict[Node, int]()
    for node in reversed(graph.nodes if convolutions else ()):
        users = [user for value in node.results for user in graph.users[value]]
        for layers, pick in ((fewest, min), (most, max)):
            layers[node] = pick((layers[x] + isinstance(x.op, Anchor) if x else 0 for x in users), default=0)
    return {node for node in convolutions if most[node] >= _DEEP and fewest[node] > _SHORTCUT}


def longest_sum(conv: Node, winograd: int | None, is_magnified: bool) -> int | None:
    """The most products in one running sum. The larger Winograd patch magnifies their squared error twentyfold."""
    if conv.types[0].dtype is not FLOAT32:
        return None
    if is_magnified and winograd:
        return _SHORTEST_SUM
    if product(conv.operands[1].shape[2:]) == 1:
        return _LONG_SUM if is_magnified else None
    return _SHORT_SUM if is_magnified or winograd == 4 else _LONG_SUM
