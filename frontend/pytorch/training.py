"""Finds dropout and batch norm left in training mode, which is nearly always a mistake in a model to be deployed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.fx.operator_schemas import normalize_function

_SCRIPT_OPERATORS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def layers_train(module: nn.Module) -> bool:
    """Whether a layer of a plain or scripted module is in a mode that changes its results."""
    return any(layer.training and _depends_on_mode(layer) for layer in module.modules())


def _depends_on_mode(layer: nn.Module) -> bool:
    names = [layer.original_name] if isinstance(layer, torch.jit.ScriptModule) else []
    names += [base.__name__ for base in type(layer).__mro__]
    if any("BatchNorm" in str(name) and "Frozen" not in str(name) for name in names):
        return getattr(layer, "running_mean", None) is not None
    return any("Dropout" in str(name) for name in names) and getattr(layer, "p", 1) != 0


def script_trains(graph: Any, module: nn.Module | None) -> bool:
    """A trace holds the mode as constants, whatever its flags say now. A scripted module reads the flags."""
    for name in (*_SCRIPT_OPERATORS, *(f"{name}_" for name in _SCRIPT_OPERATORS), "batch_norm"):
        for node in graph.findAllNodes(f"aten::{name}", False):
            names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
            values = [value.toIValue() if value.node().kind() == "prim::Constant" else ... for value in node.inputs()]
            if _call_trains(dict(zip(names, values, strict=True))):
                return True
    reads_flags = any(node.s("name") == "training" for node in graph.findAllNodes("prim::GetAttr"))
    return reads_flags and module is not None and layers_train(module)


def graph_trains(module: torch.fx.GraphModule) -> bool:
    """An FX graph holds the mode as arguments, except in the layers that it calls whole."""
    for node in module.graph.nodes:
        if node.op == "call_function" and any(word in str(node.target) for word in ("dropout", "batch_norm")):
            call = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
            if call is not None and _call_trains(call.kwargs):
                return True
    return layers_train(module)


def _call_trains(arguments: Mapping[str, Any]) -> bool:
    training = arguments.get("train", arguments.get("training")) is True
    return training and arguments.get("p") != 0 and arguments.get("running_mean", ...) is not None
