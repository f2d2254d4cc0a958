"""The text form of a program and of a graph."""

from __future__ import annotations

import dataclasses

from tcc.relay_ir.graph import Elementwise, Graph, Input, Node, Scalar, Value
from tcc.relay_ir.program import Program


def format_program(program: Program) -> str:
    """Each entry's graph, under its name if there are several."""
    is_named = len(program.entries) > 1
    return "\n".join(f"# {entry.name!r}\n" * is_named + format_graph(entry.graph) for entry in program.entries)


def format_graph(graph: Graph, indent: str = "") -> str:
    names: dict[Value, str] = {}
    for value in graph.inputs:
        assert isinstance(value.op, Input)
        names[value] = f"%{value.op.label if value.op.label.isidentifier() else repr(value.op.label)}"
    lines = [f"{indent}graph({', '.join(f'{names[value]}: {value.type}' for value in graph.inputs)}) {{"]
    for node in graph.nodes:
        if isinstance(node.op, Scalar) and node.op.term.op == "const":
            names[Value(node)] = str(node.op.term.number)
        elif not isinstance(node.op, Input):
            for value in node.results:
                names[value] = f"%{len(names)}"
            results = ", ".join(f"{names[value]}: {value.type}" for value in node.results)
            arguments = ", ".join([names[operand] for operand in node.operands] + _attributes(node))
            comment = f"  # {' '.join(node.location.split())}" if node.location else ""
            lines.append(f"{indent}  {results} = {node.op.name}({arguments}){comment}")
            lines += [format_graph(region, indent + "    ") for region in node.op.regions]
    return "\n".join([*lines, f"{indent}  return {', '.join(names[value] for value in graph.outputs)}", f"{indent}}}"])


def _attributes(node: Node) -> list[str]:
    """Those that the rest of the line does not already show."""
    if isinstance(node.op, Elementwise) or node.op.regions:
        return []
    fields = [field.name for field in dataclasses.fields(node.op)]  # type: ignore[arg-type]
    return [f"{name}={getattr(node.op, name)}" for name in fields if name not in ("contents", "shape", "dtype")]
