"""Puts nodes in an order in which they can run. ONNX demands one, but its tools do not all write it."""

from collections.abc import Sequence

import onnx

from tcc.relay_ir.errors import TccError

Owner = onnx.GraphProto | onnx.FunctionProto


def is_in_order(owner: Owner) -> bool:
    return all(maker < reader for maker, reader in _edges(owner.node))


def sort_nodes(owner: Owner) -> None:
    """In place. Nodes keep their order as far as they can."""
    import networkx

    flow = networkx.DiGraph(_edges(owner.node))
    flow.add_nodes_from(range(len(owner.node)))
    if not networkx.is_directed_acyclic_graph(flow):
        node = owner.node[networkx.find_cycle(flow)[0][0]]
        raise TccError(f"the {node.op_type} that makes {list(node.output)} depends on its own result.\nUse a Loop.")
    nodes = [owner.node[number] for number in networkx.lexicographical_topological_sort(flow)]
    owner.node.extend(nodes)
    del owner.node[: len(nodes)]


def _edges(nodes: Sequence[onnx.NodeProto]) -> list[tuple[int, int]]:
    """From the number of the node that makes a value to that of each one that reads it."""
    makers = {name: number for number, node in reversed(list(enumerate(nodes))) for name in node.output if name}
    return [(makers[name], number) for number, node in enumerate(nodes) for name in _reads(node) if name in makers]


def _reads(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and what its graphs take from around them."""
    names = set(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {x.name for x in (*graph.input, *graph.initializer, *(x.values for x in graph.sparse_initializer))}
        own |= {name for inner in graph.node for name in inner.output}
        names |= {x.name for x in graph.output}.union(*map(_reads, graph.node)) - own
    return names
