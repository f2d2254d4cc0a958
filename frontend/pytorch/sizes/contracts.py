"""What a graph recorded at some sizes, by torch.export or make_fx, asks of its inputs. On others it would be wrong.

A contract is checked under the trace, so that each question that it asks of a dynamic size becomes a check at the call.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten
from torch.utils._sympy.printers import PythonPrinter

from tcc.frontend.pytorch.sizes.guard_text import evaluate
from tcc.relay_ir.errors import TccError

REMEDY = "Give inputs like those it was exported with, or export it again with dynamic_shapes."
_FROM_TWO = "\nTo torch.export, Dim.AUTO and Dim.DYNAMIC start at 2. A named Dim takes 0 and 1 too."
_KEYWORDS = re.compile(r"L\['\w+'\](?=\[')")


@dataclass(frozen=True)
class Contract:
    inputs: Sequence[tuple[str, Any]]
    """The name, and the fake tensor or the constant, of each input."""
    ranges: Mapping[Any, Any]
    guards: Sequence[str] = ()
    paths: Mapping[str, int] = field(default_factory=dict)
    """Which input each of the guards' names for one means."""
    fixes_dtypes: bool = False
    """Not for a module, which `to` can convert."""

    def check(self, *given: Any) -> None:
        for (name, wanted), value in zip(self.inputs, given, strict=True):
            if not _fits(value, wanted) or (self.fixes_dtypes and _dtype(value) != _dtype(wanted)):
                raise TccError(
                    f"input '{name}' is {_describe(value)}, but was exported as {_describe(wanted)}.\n{REMEDY}"
                )
        sizes = list(self._symbolic_sizes(given))
        symbols: dict[str, Any] = {}
        for _, expression, size in sizes:
            if line := linear(expression):
                symbol, scale, offset = line
                symbols.setdefault(symbol.name, size if expression is symbol else (size - offset) // scale)

        def find(path: str) -> Any:
            # `L['kwargs']['mask']` is the input that the graph calls `mask`.
            place = self.paths.get(path, self.paths.get(_KEYWORDS.sub("L", path, count=1)))
            return symbols.get(path) if place is None else given[place]

        for where, expression, size in sizes:
            if bounds := self.ranges.get(expression):
                _check_range(where, size, bounds)
            is_known = all(symbol.name in symbols for symbol in expression.free_symbols)
            if is_known and size != (wanted := evaluate(_text(expression), find)):
                raise TccError(f"{where} is {_hint(size)}, but the export needs {_hint(wanted)} there.\n{REMEDY}")
        for guard in self.guards:
            try:
                holds = bool(evaluate(guard, find))
            except ZeroDivisionError:
                holds = False
            if not holds:
                raise TccError(f"the model was exported for inputs where {guard}, which these are not.\n{REMEDY}")

    def _symbolic_sizes(self, given: Sequence[Any]) -> Iterator[tuple[str, Any, Any]]:
        for (name, wanted), value in zip(self.inputs, given, strict=True):
            if isinstance(wanted, torch.Tensor):
                shape: Any = wanted.shape
                for axis, size in enumerate(shape):
                    if is_symbolic(size):
                        yield f"axis {axis} of input '{name}'", size.node.expr, value.shape[axis]
            elif is_symbolic(wanted):
                yield f"input '{name}'", wanted.node.expr, value


def of_program(program: ExportedProgram, parameters: Sequence[str]) -> Contract:
    inputs = declared_inputs(program)
    args, kwargs = tree_unflatten(range(len(inputs)), program.call_spec.in_spec)
    paths = {f"L['flat_args'][{place}]": place for place in range(len(inputs))}
    for name, argument in (dict(zip(parameters, args, strict=False)) | kwargs).items():
        # The graph calls the first of `*rest` `rest_0`.
        for root in (re.sub(r"(.+)_(\d+)", r"L['\1'][\2]", name), f"L[{name!r}]"):
            paths |= {root + keystr(path): place for path, place in tree_flatten_with_path(argument)[0]}
    return Contract(inputs, program.range_constraints, program._guards_code, paths, fixes_dtypes=True)


def of_graph(module: Any, placeholders: Sequence[torch.fx.Node]) -> Contract:
    """For a module, whose guards are left in the environment of its symbols unless it checks them itself."""
    inputs = [(node.name, node.meta.get("val", ...)) for node in placeholders]
    shapes: list[Any] = [value.shape if isinstance(value, torch.Tensor) else [value] for _, value in inputs]
    sizes = [size.node for shape in shapes for size in shape if is_symbolic(size)]
    if not sizes:
        return Contract(inputs, {})
    env, known = sizes[0].shape_env, {line[0] for size in sizes if (line := linear(size.expr))}
    guards = [] if hasattr(module, "_guards_fn") else [env.replace(guard.expr) for guard in env.guards]
    ranges = getattr(module, "range_constraints", None) or env.var_to_range
    return Contract(inputs, ranges, [_text(guard) for guard in guards if guard.free_symbols <= known])


def declared_inputs(program: ExportedProgram) -> list[tuple[str, Any]]:
    """The name and the fake tensor or constant of each input that the caller gives."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return [
        (node.name, getattr(spec.arg, "value", node.meta.get("val")))
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind is torch.export.graph_signature.InputKind.USER_INPUT
    ]


def is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def linear(expression: Any) -> tuple[Any, int, int] | None:
    """The symbol, the positive scale and the offset, if the expression has that form."""
    if len(expression.free_symbols) != 1:
        return None
    (symbol,) = expression.free_symbols
    offset, rest = expression.as_coeff_Add()
    scale, root = rest.as_coeff_Mul()
    is_linear = root == symbol and scale.is_Integer and scale > 0 and offset.is_Integer
    return (symbol, int(scale), int(offset)) if is_linear else None


def _fits(given: Any, wanted: Any) -> bool:
    if wanted is ... or isinstance(wanted, torch.SymFloat | torch.SymBool):
        return True
    if is_symbolic(wanted):
        return isinstance(given, int | torch.SymInt)
    if not isinstance(wanted, torch.Tensor):
        return not isinstance(given, torch.Tensor) and (given == _hint(wanted) or repr(given) == repr(wanted))
    if not isinstance(given, torch.Tensor) or given.dim() != wanted.dim():
        return False
    axes = zip(given.shape, wanted.shape, strict=True)
    return all(is_symbolic(fixed) or size == _hint(fixed) for size, fixed in axes)


def _dtype(value: Any) -> torch.dtype | None:
    return value.dtype if isinstance(value, torch.Tensor) else None


def _check_range(where: str, size: Any, bounds: Any) -> None:
    if bounds.lower.is_Integer and size < int(bounds.lower):
        note = _FROM_TWO * (int(bounds.lower) == 2)
        raise TccError(f"{where} is {_hint(size)}, but was exported for {bounds.lower} or more.\n{REMEDY}{note}")
    if bounds.upper.is_Integer and size > int(bounds.upper):
        raise TccError(f"{where} is {_hint(size)}, but was exported for at most {bounds.upper}.\n{REMEDY}")


def _text(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))


def _hint(size: Any) -> Any:
    """The example's value, without a question to the symbol's environment."""
    if not isinstance(size, torch.SymInt):
        return size
    return size.node.hint if is_symbolic(size) else int(size.node.expr)


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(map(_hint, value.shape))}"
    return repr(value)
