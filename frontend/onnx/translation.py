"""Walks an ONNX graph, applying each node's rule and inlining functions."""

from __future__ import annotations

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import AttributeProto, defs, helper

from tcc.frontend.onnx.elements import Narrow, from_array, stored
from tcc.frontend.onnx.folding import UnknownValueError, fold_sizes
from tcc.frontend.onnx.loading import to_array
from tcc.frontend.onnx.operators import (
    Functions,
    Opsets,
    domain_of,
    find_extension,
    find_schema,
    full_name,
    function_body,
    opsets_of,
    place_of,
)
from tcc.frontend.onnx.randomness import Randomness
from tcc.frontend.onnx.registry import RULES, Rule, UnsupportedFeatureError
from tcc.relay_ir.errors import IndexOutOfRangeError, InvalidGraphError, TccError, UnsupportedOpError
from tcc.relay_ir.graph import Value, located

# What a rule raises when a node's inputs or attributes are not of the kind that the specification demands.
_MISFITS = (
    InvalidGraphError,
    IndexOutOfRangeError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
)


@dataclass(frozen=True)
class Scope:
    """What the nodes of one graph or function can see. A name stands for a tensor, a list of them, or None."""

    values: ChainMap[str, Any]
    opsets: Opsets
    functions: Functions
    attributes: Mapping[str, AttributeProto] = dataclasses.field(default_factory=dict)
    caller: str = ""
    randomness: Randomness = dataclasses.field(default_factory=Randomness)
    rounds: tuple[Value | None, ...] = ()

    def read(self, name: str) -> Any:
        if name and name not in self.values:
            raise TccError(f"the model reads '{name}', which nothing defines.\nExport it again.")
        return self.values[name] if name else None


@dataclass(frozen=True)
class Subgraph:
    """A graph as a Python function. A rule gets one for each attribute that holds a graph."""

    proto: onnx.GraphProto
    scope: Scope
    holder: str = ""  # the operator whose attribute it is

    @property
    def input_names(self) -> list[str]:
        """An input that has an initializer is a constant."""
        graph = self.proto
        given = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
        return [x.name for x in graph.input if x.name not in given]

    def __call__(self, *inputs: Any) -> list[Any]:
        values = {x.name: from_array(to_array(x)) for x in self.proto.initializer}
        values |= {x.values.name: from_array(to_array(x)) for x in self.proto.sparse_initializer}
        values |= zip(self.input_names, inputs, strict=True)
        rounds = (*self.scope.rounds, *{"Loop": inputs[:1], "Scan": (None,)}.get(self.holder, ()))
        scope = dataclasses.replace(self.scope, values=self.scope.values.new_child(values), rounds=rounds)
        _run(self.proto.node, scope)
        return [scope.read(x.name) for x in self.proto.output]


def _run(nodes: Iterable[onnx.NodeProto], scope: Scope) -> None:
    for node in nodes:
        inputs = [scope.read(name) for name in node.input]
        place = scope.caller or place_of(node)
        try:
            with located(place):
                results = _apply(node, inputs, scope, place)
            if any(node.output[len(results) :]):
                raise ValueError(f"it has only {len(results)} outputs")
        except UnknownValueError as error:
            error.place = f"{node.op_type} '{place}'"
            raise
        except UnsupportedFeatureError as error:
            raise UnsupportedOpError({f"{full_name(node.domain, node.op_type)} (with {error})": [place]}) from None
        except _MISFITS as error:
            raise TccError(
                f"cannot import {node.op_type} '{place}' with the inputs ({', '.join(map(_describe, inputs))}): "
                f"{error}.\nCheck the shapes given for the model's inputs, and the model itself with onnx.checker."
            ) from error
        tensors = [x for x in inputs if isinstance(x, Value)]
        for name, result in zip(node.output, results, strict=False):
            scope.values[name] = fold_sizes(result, tensors) if isinstance(result, Value) else result


def _describe(x: Any) -> str:
    if isinstance(x, Value | Narrow):
        return str(stored(x).type)
    return "none" if x is None else "a sequence"


def _apply(node: onnx.NodeProto, inputs: list[Any], scope: Scope, place: str) -> Sequence[Any]:
    domain = domain_of(node.domain)
    given = {a.name: scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
    attributes = {name: attribute for name, attribute in given.items() if attribute is not None}
    if function := scope.functions.get((domain, node.op_type, node.overload)):
        return _inline(function, inputs, {a.name: a for a in function.attribute_proto} | attributes, scope, place)
    if extension := find_extension(domain, node.op_type, scope.opsets.get(domain)):
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        return _call(extension, node, inputs, attributes, scope) or ()
    name, opset = full_name(domain, node.op_type), scope.opsets[domain]
    if (schema := find_schema(domain, node.op_type, opset)) is None:
        raise UnsupportedOpError({name: [place]})
    _check(schema, len(inputs), attributes)
    defaults = {key: a.default_value for key, a in schema.attributes.items() if a.default_value.type}
    if name in RULES and (results := _call(RULES[name], node, inputs, defaults | attributes, scope)) is not None:
        return results
    call = helper.make_node(node.op_type, node.input, node.output, domain=domain)
    for key, attribute in attributes.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = key
    return _inline(function_body(schema, opset, call, inputs), inputs, defaults | attributes, scope, place)


def _call(
    rule: Rule, node: onnx.NodeProto, inputs: list[Any], attributes: Mapping[str, AttributeProto], scope: Scope
) -> tuple[Any, ...] | None:
    """The results, or None if the rule leaves the node to ONNX's function."""
    context = {
        "opset": scope.opsets.get(domain_of(node.domain)),
        "outputs": [bool(output) for output in node.output],
        "key": functools.partial(scope.randomness.key, scope.rounds),
    }
    keywords = {key: _decode(a, scope, node.op_type) for key, a in attributes.items()}
    result = rule.apply(*inputs, **keywords, **{key: x for key, x in context.items() if key in rule.parameters})
    return None if result is NotImplemented else result if isinstance(result, tuple) else (result,)


def _check(schema: defs.OpSchema, inputs: int, attributes: Mapping[str, AttributeProto]) -> None:
    if not schema.min_input <= inputs <= schema.max_input:
        raise ValueError(f"it does not take {inputs} inputs")
    declared: Mapping[str, Any] = schema.attributes
    for name, attribute in attributes.items():
        if name not in declared or declared[name].type.value != attribute.type:
            raise ValueError(f"it has no attribute '{name}' of that type in this opset")
    for name, declaration in declared.items():
        if declaration.required and name not in attributes:
            raise ValueError(f"it needs the attribute '{name}'")


def _inline(
    function: onnx.FunctionProto, inputs: list[Any], attributes: Mapping[str, AttributeProto], outer: Scope, place: str
) -> list[Any]:
    values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
    opsets = {**outer.opsets, **opsets_of(function)}
    scope = dataclasses.replace(outer, values=ChainMap(values), opsets=opsets, attributes=attributes, caller=place)
    _run(function.node, scope)
    # A body that is built for one node leaves out the outputs that the node does not name.
    return [scope.values.get(name) for name in function.output]


def _decode(attribute: AttributeProto, scope: Scope, holder: str) -> Any:
    value = helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.STRING:
            return value.decode()
        case AttributeProto.STRINGS:
            return [text.decode() for text in value]
        case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
            return to_array(value)
        case AttributeProto.GRAPH:
            return Subgraph(value, scope, holder)
    return value
