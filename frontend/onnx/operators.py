"""Says how each operator of a model is defined, and reports at once all those that tcc lacks."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import defs, helper

import tcc.frontend.onnx.rules  # noqa: F401
from tcc.frontend.onnx.elements import Narrow, format_of, stored
from tcc.frontend.onnx.loading import subgraphs
from tcc.frontend.onnx.registry import MICROSOFT, RULES, UNOFFICIAL, Rule
from tcc.relay_ir.errors import TccError, UnsupportedOpError
from tcc.relay_ir.graph import Value

Opsets = Mapping[str, int]
Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]

# Before this, operators broadcast by attributes, and take shapes from them.
_OLDEST_OPSET = 7


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


def functions_of(model: onnx.ModelProto) -> Functions:
    return {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}


def full_name(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain_of(domain) else name


def place_of(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


@cache
def find_schema(domain: str, name: str, opset: int) -> defs.OpSchema | None:
    """The operator's definition in that opset, if tcc supports it."""
    if not defs.has(name, opset, domain):
        return None
    schema: Any = defs.get_schema(name, opset, domain)
    has_body = schema.has_function or schema.has_context_dependent_function
    return schema if full_name(domain, name) in RULES or has_body else None


@cache
def find_extension(domain: str, name: str, opset: int | None) -> Rule | None:
    """The rule for an operator that ONNX Runtime adds."""
    is_official = not domain and (opset is None or defs.has(name, opset))
    return None if is_official or domain not in ("", MICROSOFT) else RULES.get(f"{domain or UNOFFICIAL}.{name}")


def supported_operators() -> list[str]:
    schemas = defs.get_all_schemas()
    official = {full_name(s.domain, s.name) for s in schemas if find_schema(s.domain, s.name, s.since_version)}
    return sorted(official | {name.removeprefix(f"{UNOFFICIAL}.") for name in RULES})


def check_operators(model: onnx.ModelProto) -> None:
    functions, newest = functions_of(model), defs.onnx_opset_version()
    missing: dict[str, list[str]] = {}
    checked: set[tuple[str, str, str]] = set()

    def check(nodes: Iterable[onnx.NodeProto], opsets: Opsets, callers: tuple[Any, ...]) -> None:
        if not 1 <= opsets.get("", 1) <= newest:
            raise TccError(
                f"the model uses opset {opsets['']}, but the installed onnx package knows only those up to {newest}.\n"
                "Upgrade onnx, or export the model for an opset that it knows."
            )
        for node in (*nodes, *(node for graph in subgraphs(nodes) for node in graph.node)):
            domain = domain_of(node.domain)
            if (key := (domain, node.op_type, node.overload)) in callers:
                raise TccError(f"the function '{node.op_type}' calls itself, which ONNX forbids.\nUse a Loop.")
            if key in functions:
                if key not in checked:
                    checked.add(key)
                    check(functions[key].node, {**opsets, **opsets_of(functions[key])}, (*callers, key))
            elif rule := find_extension(domain, node.op_type, opsets.get(domain)):
                for lack in rule.lacks(node.input, [attribute.name for attribute in node.attribute]):
                    missing.setdefault(f"{full_name(domain, node.op_type)} (with {lack})", []).append(place_of(node))
            elif problem := _problem(domain, node.op_type, opsets.get(domain)):
                missing.setdefault(problem, []).append(place_of(node))

    check(model.graph.node, opsets_of(model), ())
    if missing:
        raise UnsupportedOpError(missing)


@cache
def _problem(domain: str, name: str, opset: int | None) -> str | None:
    """How to name the operator in the list of those missing, or None if it is supported."""
    title, versions = full_name(domain, name), defs.C.schema_version_map().get(domain)
    if domain == MICROSOFT:
        return title
    if domain.startswith(f"{MICROSOFT}.nchwc"):
        return f"{title} (a layout for one processor: save the model at the optimisation level 'extended' or below)"
    if versions is None:
        return f"{title} (of the unknown domain '{domain}')"
    if opset is None:
        return f"{title} (the model imports no opset of its domain)"
    if opset > versions[1] or not defs.has(name, opset, domain):
        return f"{title} (unknown in opset {opset})"
    if (schema := find_schema(domain, name, opset)) is None:
        return title
    if not domain and schema.since_version < defs.get_schema(name, max(opset, _OLDEST_OPSET)).since_version:
        return f"{title} (of opset {opset}: use onnx.version_converter to reach opset 11)"
    return None


def function_body(schema: Any, opset: int, node: onnx.NodeProto, inputs: Sequence[Any]) -> onnx.FunctionProto:
    """The function by which ONNX defines an operator, for the nearest opset that has one."""
    fixed = list(schema.function_opset_versions)
    versions = fixed + list(schema.context_dependent_function_opset_versions)
    version = max((version for version in versions if version <= opset), default=min(versions))
    if version in fixed:
        text = schema.get_function_with_opset_version(version)
    else:
        types = [_type_proto(x).SerializeToString() for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    if not (body := onnx.FunctionProto.FromString(text)).output:
        raise ValueError("ONNX does not define it for these inputs and attributes")
    return body


def _type_proto(x: Any) -> onnx.TypeProto:
    if isinstance(x, Value | Narrow):
        shape = [size if isinstance(size, int) else str(size) for size in stored(x).shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(format_of(x)), shape)
    return helper.make_sequence_type_proto(_type_proto(x[0])) if x else onnx.TypeProto()
