"""The largest models that tcc takes. Beyond these it would run out of stack or of patience, so it refuses at once."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tcc.relay_ir.errors import TccError

if TYPE_CHECKING:
    from tcc.relay_ir.graph import Graph

MOST_AXES = 32
MOST_NODES = 500_000
DEEPEST_NESTING = 32


def check_rank(rank: int, what: str) -> None:
    if rank > MOST_AXES:
        raise TccError(f"{what} has {rank} axes, and tcc takes at most {MOST_AXES}.\nMerge some with reshape.")


def check_size(nodes: int) -> None:
    if nodes > MOST_NODES:
        raise TccError(
            f"the model has more than {MOST_NODES:,} operators, which is the most that tcc takes.\n"
            "A Python loop is unrolled: compile its body alone, or write it with torch.while_loop or TorchScript."
        )


def check_nesting(depth: int, what: str) -> None:
    if depth > DEEPEST_NESTING:
        raise TccError(f"{what} are nested more than {DEEPEST_NESTING} deep, which tcc does not take.\nFlatten them.")


def check_graph(graph: Graph, depth: int = 0) -> None:
    check_nesting(depth, "the model's branches and loops")
    check_size(len(graph.nodes))
    for node in graph.nodes:
        for result in node.types:
            check_rank(len(result.shape), f"a tensor at {node.location}" if node.location else "a tensor")
        for region in node.op.regions:
            check_graph(region, depth + 1)
