"""Turns an ONNX model into a program's entry."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tcc.frontend.assumptions import Assumptions, collecting
from tcc.frontend.onnx.bodies import checking
from tcc.frontend.onnx.elements import from_array, stored
from tcc.frontend.onnx.folding import folding
from tcc.frontend.onnx.inputs import cache_axes, make_inputs
from tcc.frontend.onnx.loading import Source, read_model
from tcc.frontend.onnx.operators import check_operators, functions_of, opsets_of
from tcc.frontend.onnx.translation import Scope, Subgraph
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Graph, Input, Value
from tcc.relay_ir.indexing import dense_strides
from tcc.relay_ir.ops.lists import TensorList
from tcc.relay_ir.ops.measures import measured
from tcc.relay_ir.passes.demand import demand_conditions
from tcc.relay_ir.program import Condition, Entry, Result, Signature, Slot, Tree


def import_onnx(
    model_or_path: Source,
    sizes: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    constants: Mapping[str, np.ndarray] | None = None,
    to_specialise: Collection[str] = (),
) -> Entry:
    """The entry takes the model's inputs by name or in order, and returns one tensor or a tuple of several.

    `sizes` gives inputs their shapes, in which a name stands for a dynamic size. A sequence has a list of shapes,
    and an empty optional has None. `dynamic_shapes` is as in `torch.export`, where a name may stand for a `Dim`;
    or True, which makes dynamic all that the model leaves open. `constants` replaces inputs by values.
    A size that depends on the values of an input in `to_specialise` raises `UnknownValueError`.
    """
    model, constants = read_model(model_or_path), constants or {}
    check_operators(model)
    declared = [x for x in model_inputs(model) if x.name not in constants]
    arguments, symbols = make_inputs(declared, sizes or {}, dynamic_shapes, cache_axes(model.graph))
    main = _main_graph(model)
    assumed: Assumptions = {}
    with folding(to_specialise), collecting(assumed), checking() as checks:
        returned = main(*(arguments[x] if x in arguments else from_array(constants[x]) for x in main.input_names))
    inputs: list[tuple[str, Value]] = []
    outputs: list[tuple[str, Value]] = []
    trees = {name: _tree(name, x, inputs) for name, x in arguments.items()}
    returns = tuple(_tree(port.name, x, outputs) for port, x in zip(model.graph.output, returned, strict=True))
    results = tuple(Result(name, x.dtype, x.shape, dense_strides(x.shape), 0, n) for n, (name, x) in enumerate(outputs))
    defaults = {name: None for name, tree in trees.items() if tree is None}
    signature = Signature(
        trees, tuple(trees), defaults, results, returns[0] if len(returns) == 1 else returns, (*assumed.values(),)
    )
    graph = Graph(tuple(x for _, x in inputs), tuple(x for _, x in outputs), checks=tuple(checks))
    graph = replace(graph, measures=_assumed_measures(graph, signature.conditions))
    entry = Entry.pure(graph, replace(signature, gives_arrays=True), tuple(symbols))
    return main.scope.randomness.supply(demand_conditions(entry))


def _assumed_measures(graph: Graph, conditions: Sequence[Condition]) -> tuple[Value, ...]:
    """What is assumed of a size that depends on data must be checked even if nothing else needs that size."""

    def is_outside_regions(size: Value) -> bool:
        nodes = Graph((), (size,)).nodes
        return all(Value(node) in graph.inputs for node in nodes if isinstance(node.op, Input))

    sizes = (symbol.definition for symbol in measured(*(condition.dim for condition in conditions)))
    return tuple(filter(is_outside_regions, sizes))


def model_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller provides."""
    names = set(_main_graph(model).input_names)
    return [x for x in model.graph.input if x.name in names]


def _main_graph(model: onnx.ModelProto) -> Subgraph:
    return Subgraph(model.graph, Scope(ChainMap(), opsets_of(model), functions_of(model)))


def _tree(name: str, x: Any, leaves: list[tuple[str, Value]]) -> Tree:
    if isinstance(x, list):
        return [_tree(f"{name}[{n}]", part, leaves) for n, part in enumerate(x)]
    if x is None:
        return None
    if isinstance(x, TensorList):
        raise TccError(
            f"the output '{name}' is a sequence whose length is not known until the model runs.\n"
            "Join it with ConcatFromSequence."
        )
    leaves.append((name, stored(x)))
    return Slot(len(leaves) - 1)
