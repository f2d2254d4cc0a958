"""Divides the joint graph of a training step into a forward and a backward one, and notes what passes between them."""

import operator
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

aten = torch.ops.aten
_HANDED_OVER = "tcc_handed_over"


def partition(joint: GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any) -> Any:
    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            _keep_random_numbers(node)
        elif node.target is aten.hardtanh_backward.default:
            _mask_by_result(node)
    forward, backward = min_cut_rematerialization_partition(joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs)
    output: Any = forward.graph.output_node()
    saved = enumerate(output.args[0][num_fwd_outputs:], num_fwd_outputs)
    output.meta[_HANDED_OVER] = [place for place, node in saved if is_row_major(node.meta.get("val"))]
    return forward, backward


def handed_over(graph: GraphModule) -> list[int]:
    """The places of the results that only the backward graph reads, and that it takes to be row-major."""
    return graph.graph.output_node().meta.get(_HANDED_OVER, [])


def is_row_major(x: Any) -> bool:
    """Whether it is a tensor that is so at all sizes."""
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
        return False
    step = 1
    for size, stride in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
            return False
        step *= size
    return True


def _keep_random_numbers(node: Node) -> None:
    """Even in a checkpoint, since tcc's stream cannot be wound back to draw them again."""
    for each in (node, *(user for user in node.users if user.target is operator.getitem)):
        each.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _mask_by_result(node: Node) -> None:
    """A clamped number is at a limit just if the number was at or beyond it, and the next layer saves that anyway.

    A 16-bit float may be clamped to a rounded limit that lies inside the true one, so it keeps its own mask.
    """
    x: Any = node.args[1]
    while x.target in (aten.clone.default, aten.detach.default, aten.alias.default) and not x.kwargs:
        x = x.args[0]
    clamps = [y for y in x.users if y.target is aten.hardtanh.default and y.args[1:] == node.args[2:] and y < node]
    if clamps and x.meta["val"].dtype in (torch.float32, torch.float64):
        node.update_arg(1, clamps[0])
