"""An ONNX engine as the reference. Nothing here needs torch."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import ModelProto

from tcc import compiler
from tcc.frontend.onnx.elements import as_stored, numpy_type
from tcc.frontend.onnx.importer import model_inputs
from tcc.frontend.onnx.loading import Source, all_nodes, read_model
from tcc.frontend.onnx.operators import place_of
from tcc.frontend.onnx.registry import RULES
from tcc.input_shapes import make_arrays
from tcc.module import Module
from tcc.onnx_models import name_inputs
from tcc.verify.comparison import Comparator, Seen
from tcc.verify.onnx.engines import engine_for
from tcc.verify.onnx.graphs import alive, in_float64, output_names, table_sizes, with_outputs
from tcc.verify.onnx.quantizers import code_names, follow
from tcc.verify.onnx.rounding import accuracy_levels, with_plain_rounding
from tcc.verify.quantizers import Codes
from tcc.verify.reference import Change, Inputs

_RANDOM = {name for name, rule in RULES.items() if "key" in rule.parameters}


class OnnxReference:
    def __init__(
        self, source: Source, inputs: Mapping[str, Any], is_made_up: bool, build: Callable[[str], Module] | None = None
    ) -> None:
        self._given, self._build = read_model(source), build
        self.model = with_plain_rounding(self._given)
        self.drew_numbers = any(node.op_type in _RANDOM for node in all_nodes(self.model))
        inputs = _suited(self.model, inputs) if is_made_up else inputs
        self.example: Inputs = (), dict(inputs)
        self.made_up: Sequence[Any] = _leaves(list(inputs.values())) if is_made_up else []
        self.name, self._engine = engine_for(source if self.model is self._given else self.model, inputs)

    def compile(self, target: str) -> Module:
        return self._build(target) if self._build else compiler.compile(self._given, self.example[1], target=target)

    def run(self, calls: Sequence[Inputs], exact: bool = False, codes: Codes | None = None) -> Iterator[Seen]:
        model, feeds = self.model, [inputs for _, inputs in calls]
        if exact:
            model, feeds = in_float64(model), [self.vary(inputs, _widened)[1] for inputs in calls]
        if codes:
            results = follow(model, feeds, codes)
        else:
            results = map(engine_for(model, feeds[0])[1] if exact else self._engine, feeds)
        yield from map(self._seen, results)

    def run_coarsely(self, calls: Sequence[Inputs]) -> list[Seen]:
        if not accuracy_levels(self._given):
            return []
        run = engine_for(self._given, calls[0][1])[1]
        return [self._seen(run(inputs)) for _, inputs in calls]

    def _seen(self, outputs: Sequence[Any]) -> Seen:
        pairs = zip(output_names(self.model), outputs, strict=True)
        return {f"output '{name}'": as_stored(x) for pair in pairs for name, x in _named(*pair)}

    def observe(self, module: Any, inputs: Inputs) -> Seen:
        results = _call(module, inputs)
        return {f"output '{spec.name}'": x for spec, x in zip(module.outputs, results, strict=True)}

    def vary(self, inputs: Inputs, change: Change) -> Inputs:
        def varied(x: Any) -> Any:
            return list(map(varied, x)) if isinstance(x, list) else None if x is None else change(x, x)

        return (), {name: varied(x) for name, x in inputs[1].items()}

    def codes(self, module: Module, calls: Sequence[Inputs]) -> Codes | None:
        if not (names := code_names(self.model)):
            return None
        shown = with_outputs(self.model, dict.fromkeys([*output_names(self.model), *names]))
        # The same sizes give the same schedules, which round in the same way.
        inputs, specs = calls[0][1], dict(zip(module.inputs, module.example_shapes, strict=True))
        examples = inputs | {
            spec.name: np.broadcast_to(0, shape) for spec, shape in specs.items() if spec.name in inputs
        }
        dynamic = {spec.name: spec.shape for spec in specs if spec.name in inputs}
        probe = compiler.compile(shown, examples, target=module.target, dynamic_shapes=dynamic)
        # A module holds the narrow formats as bytes.
        own = dict(zip(output_names(shown), engine_for(shown, inputs)[1](inputs), strict=True))
        seen = (self.observe(probe, inputs) for inputs in calls)
        found = [[each[f"output '{name}'"].view(own[name].dtype) for name in names] for each in seen]
        return Codes(found, Comparator(self.name))

    def diagnose(self, inputs: Inputs, target: str, comparator: Comparator) -> str:
        """Builds ever shorter beginnings of the model, as to return every value would stop a wrong fusion."""
        nodes, feed = self.model.graph.node, inputs[1]

        @cache
        def both(count: int) -> list[tuple[np.ndarray, np.ndarray]]:
            if not (names := alive(self.model, count)):
                return []
            cut = with_outputs(self.model, names, count)
            expected = map(as_stored, _leaves(engine_for(cut, feed)[1](feed)))
            return list(zip(_call(compiler.compile(cut, feed, target=target), inputs), expected, strict=True))

        # The coarse measure is blind to the rounding that builds up inside a model, so it is trusted where it can be.
        for is_coarse in (True, False):

            def is_wrong(last: int, is_coarse: bool = is_coarse) -> bool:
                return any(comparator.departs(*pair, is_coarse) for pair in both(last + 1))

            if is_wrong(len(nodes) - 1):
                node = nodes[bisect_left(range(len(nodes) - 1), True, key=is_wrong)]
                return f"The first wrong layer is {node.op_type} '{place_of(node)}'."
        return (
            "A fresh build of the model, with fixed sizes, gives the right values. Look at what else differs: "
            "the weights or precision of a saved module, or dynamic sizes."
        )


def open_onnx(source: Source, input_data: Any, dynamic_shapes: Any, target: str) -> OnnxReference:
    """Without inputs, they are made up to suit the module for `target`, and open dimensions are left dynamic."""
    model, given = read_model(source), None
    if input_data is not None:
        named = name_inputs([x.name for x in model_inputs(model)], input_data)
        given = {name: _as_numpy(x) for name, x in named.items()}
    elif dynamic_shapes is None:
        dynamic_shapes = True
    build = cache(lambda target: compiler.compile(model, given, target=target, dynamic_shapes=dynamic_shapes))
    module = build(target)
    if given is not None:
        return OnnxReference(source, given, False, build)
    arrays = make_arrays(zip(module.example_shapes, (spec.dtype for spec in module.inputs), strict=True))
    return OnnxReference(source, dict(zip((spec.name for spec in module.inputs), arrays, strict=True)), True, build)


def _suited(model: ModelProto, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Made-up arrays in the declared formats, which a module may hold as bytes, and with indices all over a table."""
    types = {x.name: x.type.tensor_type.elem_type for x in model_inputs(model)}
    suited = {name: x.view(numpy_type(types[name])) if types.get(name) else x for name, x in inputs.items()}
    random = np.random.default_rng(0)
    for name, rows in table_sizes(model).items():
        if name in suited:
            suited[name] = np.asarray(random.integers(rows, size=suited[name].shape), suited[name].dtype)
    return suited


def _call(module: Module, inputs: Inputs) -> list[np.ndarray]:
    return module.run(*map(as_stored, _leaves(list(inputs[1].values()))))


def _named(name: str, x: Any) -> list[tuple[str, np.ndarray]]:
    """The tensors in a value, which may be a sequence or an empty optional, under the names that a module gives."""
    if isinstance(x, list):
        return [leaf for number, part in enumerate(x) for leaf in _named(f"{name}[{number}]", part)]
    return [] if x is None else [(name, np.asarray(x))]


def _leaves(x: Any) -> list[np.ndarray]:
    return [leaf for _, leaf in _named("", x)]


def _widened(tensor: Any, x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64) if x.dtype == np.float32 else x


def _as_numpy(x: Any) -> Any:
    if isinstance(x, list):
        return [_as_numpy(part) for part in x]
    if x is None:
        return None
    array = np.asarray(x.detach().cpu() if hasattr(x, "detach") else x)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
