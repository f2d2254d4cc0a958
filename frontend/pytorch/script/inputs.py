"""Recovers example inputs from what a trace recorded: on its graph in memory, or beside it in its file."""

import copy
from itertools import islice, permutations
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tcc.frontend.pytorch.files.examples import Recorded, make_up
from tcc.frontend.pytorch.script.walker import ScriptWalker

_ORDERS_TRIED = 24


def inputs_from_graph(model: Any, walker: ScriptWalker) -> tuple[Any, ...] | None:
    """Examples for a model that was traced in this process, or None if some input has no recorded shape."""
    values = list(walker.graph.inputs())[-len(walker.arguments) :] if walker.arguments else []
    recorded = [_recorded(value.type(), value) for value in values]
    if any(leaf is None for leaf in tree_leaves(recorded)):
        return None
    return tuple(make_up([_with_unused_keys(each, model) for each in recorded]))


def _recorded(declared: Any, value: Any = None) -> Any:
    """The shapes within a type. Lists and dicts have none, but the nodes that take `value` apart do."""
    users = [] if value is None else [use.user for use in value.uses()]
    if unpack := next((node for node in users if node.kind() in ("prim::TupleUnpack", "prim::ListUnpack")), None):
        items = [_recorded(item.type(), item) for item in unpack.outputs()]
        return items if declared.kind() == "ListType" else tuple(items)
    match declared.kind():
        case "TensorType" if None not in (declared.sizes(), declared.strides(), declared.dtype()):
            return Recorded(declared.sizes(), declared.strides(), declared.dtype(), declared.device())
        case "TupleType":
            return tuple(_recorded(item) for item in declared.elements())
        case "DictType":
            reads = [node for node in users if node.kind() == "aten::__getitem__"]
            return {
                node.inputsAt(1).toIValue(): _recorded(node.output().type(), node.output()) for node in reads
            } or None
    return None


def _with_unused_keys(recorded: Any, model: Any) -> Any:
    """The graph forgets the entries of a dict that the model never reads, but callers will still pass them."""
    if not isinstance(recorded, dict) or not isinstance(model, torch.jit.ScriptModule):
        return recorded
    kept = dict(model._c._retrieve_traced_inputs().items()).get("forward", [])
    whole = next((each for each in kept if isinstance(each, dict) and recorded.keys() <= each.keys()), {})
    return tree_map_only(torch.Tensor, lambda x: Recorded(x.shape, x.stride(), x.dtype, x.device), whole) | recorded


def inputs_from_file(model: Any, traced_inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Examples for a saved trace.

    Keyword examples are saved in the order of their dict and without their names. So where the order matters, it is
    the first in which the model runs.
    """
    orders = {repr(order): order for order in islice(permutations(traced_inputs), _ORDERS_TRIED)}.values()
    if len(orders) == 1:
        return make_up(traced_inputs)
    spare = copy.deepcopy(model)
    return make_up(next((order for order in orders if _runs(spare, make_up(order))), traced_inputs))


def _runs(model: Any, args: tuple[Any, ...]) -> bool:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model(*args)
    except (RuntimeError, IndexError):
        return False
    return True
