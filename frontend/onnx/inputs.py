"""Gives each of a model's inputs its shape: from the file, from the caller, or as dynamic sizes."""

from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import onnx

from tcc.frontend.onnx.elements import Tensor, numpy_type, storage, tagged
from tcc.frontend.onnx.loading import subgraphs
from tcc.frontend.onnx.operators import full_name
from tcc.frontend.onnx.registry import MICROSOFT
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import placeholder
from tcc.relay_ir.symbolic import Dim, Symbol

# The sizes that kernels are tuned for when there is no example.
_TYPICAL_BATCH, _TYPICAL_LENGTH, _TYPICAL_SIDE = 1, 128, 224
_NO_LIMIT = 2**62
# The inputs of each operator that hold the keys and values of earlier tokens.
_CACHES = {
    "Attention": (4, 5),
    f"{MICROSOFT}.Attention": (4,),
    f"{MICROSOFT}.QAttention": (8,),
    f"{MICROSOFT}.MultiHeadAttention": (6, 7),
    f"{MICROSOFT}.GroupQueryAttention": (3, 4),
}


def cache_axes(graph: onnx.GraphProto) -> set[tuple[str, int]]:
    """Each value that the model appends to, with the axis along which it does. Such a cache starts empty."""
    found = set()
    for node in (node for owner in (graph, *subgraphs(graph.node)) for node in owner.node):
        name = full_name(node.domain, node.op_type)
        found |= {(x, -2) for place, x in enumerate(node.input) if place in _CACHES.get(name, ())}
        found |= {(x, a.i) for x in node.input[:1] for a in node.attribute if name == "Concat"}
    return found


def make_inputs(
    declared: Sequence[onnx.ValueInfoProto],
    sizes: Mapping[str, Any],
    dynamic_shapes: Any,
    caches: Collection[tuple[str, int]],
) -> tuple[dict[str, Any], list[Symbol]]:
    """A placeholder for each input, a list of them for a sequence, or None for an empty optional; and the symbols."""
    names = [x.name for x in declared]
    if isinstance(dynamic_shapes, tuple | list):
        if len(dynamic_shapes) != len(names):
            raise TccError(f"dynamic_shapes needs one entry for each input.\nThe inputs are: {', '.join(names)}.")
        dynamic_shapes = dict(zip(names, dynamic_shapes, strict=True))
    marks = dynamic_shapes if isinstance(dynamic_shapes, Mapping) else {}
    for name in (*sizes, *marks):
        if name not in names:
            raise TccError(f"the model has no input named '{name}'.\nIts inputs are: {', '.join(names) or 'none'}.")
    solver = _Solver(all_dynamic=dynamic_shapes is True)
    types = {x.name: x.type.optional_type.elem_type if x.type.HasField("optional_type") else x.type for x in declared}
    absent = {x.name for x in declared if x.type.HasField("optional_type") and sizes.get(x.name, ()) is None}
    tensors = [name for name in names if types[name].HasField("tensor_type") and name not in absent]
    axes = {name: solver.note(name, types[name].tensor_type, sizes.get(name), marks.get(name)) for name in tensors}
    solver.from_zero = {
        axes[name][axis] for name, axis in caches if name in axes and -len(axes[name]) <= axis < len(axes[name])
    }
    inputs: dict[str, Any] = {}
    for name, kind in types.items():
        if name in axes:
            shape = [solver.size(name, axis, len(axes[name]), key) for axis, key in enumerate(axes[name])]
            inputs[name] = _tensor(name, kind.tensor_type.elem_type, shape)
        elif name in absent:
            inputs[name] = None
        elif kind.sequence_type.elem_type.HasField("tensor_type") and name in sizes:
            code = kind.sequence_type.elem_type.tensor_type.elem_type
            inputs[name] = [_tensor(f"{name}[{n}]", code, shape) for n, shape in enumerate(sizes[name])]
        else:
            raise TccError(
                f"input '{name}' is not a tensor.\nGive an example if it is a sequence. Maps are not supported."
            )
    return inputs, list(solver.symbols.values())


def _tensor(name: str, code: int, shape: Sequence[Dim]) -> Tensor:
    format = numpy_type(code)
    return tagged(placeholder(name, storage(format), shape), format)


class _Solver:
    """Collects what is said of each named dimension, which then holds wherever the model uses that name."""

    def __init__(self, all_dynamic: bool) -> None:
        self.all_dynamic = all_dynamic
        self.examples: dict[str, int] = {}
        self.marks: dict[str, Any] = {}
        self.symbols: dict[str, Symbol] = {}
        self.from_zero: set[int | str] = set()
        self._namesakes: dict[tuple[str, int | None, str | None], str] = {}

    def note(self, name: str, kind: Any, given: Sequence[int | str] | None, marks: Any) -> list[int | str]:
        """Each axis's size if that is settled, or else the name of its dimension."""
        declared: list[Any] = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in kind.shape.dim
        ]
        if not kind.HasField("shape"):
            if given is None:
                raise TccError(f"the model records no shape for input '{name}'.\nGive an example, or --input-shapes.")
            declared = [""] * len(given)
        if given is not None and (
            len(given) != len(declared)
            or any(isinstance(a, int) and a != b for a, b in zip(declared, given, strict=True))
        ):
            raise TccError(
                f"input '{name}' is given the shape {list(given)}, but the model declares "
                f"{[size if size != '' else '?' for size in declared]}.\nGive a shape that fits."
            )
        marks = marks if isinstance(marks, Mapping) else dict(enumerate(marks or ()))
        marks = {axis: mark for axis, mark in marks.items() if _is_dynamic(mark)}
        for axis in marks:
            if not -len(declared) <= axis < len(declared) or isinstance(declared[axis], int):
                raise TccError(
                    f"axis {axis} of input '{name}' cannot be dynamic: the model declares the shape {declared}.\n"
                    "Export the model with that axis dynamic."
                )
        for axis, (key, size) in enumerate(zip_longest(declared, given or ())):
            if isinstance(key, str):
                own, mark = f"{name}_{axis}", marks.get(axis, marks.get(axis - len(declared)))
                example, mark = (None, size) if isinstance(size, str) else (size, mark)
                declared[axis] = self._dimension(own if key in ("", "?") else key, own, example, mark)
        return declared

    def _dimension(self, key: str, own: str, example: int | None, mark: Any) -> str:
        """Exporters give one name to sizes that can differ. An axis whose example or mark says so is set apart."""
        label, first = _label(mark), _label(self.marks.get(key))
        differs = example is not None and example != self.examples.get(key, example)
        if differs or (label and first and label != first):
            shared, key = key, self._namesakes.setdefault((key, example, label), own)
            if mark is None and shared in self.marks:
                mark = True
        if example is not None:
            self.examples[key] = example
        if mark is not None and (label or key not in self.marks):
            self.marks[key] = mark
        return key

    def size(self, name: str, axis: int, rank: int, key: int | str) -> Dim:
        if isinstance(key, int):
            return key
        if key in self.marks or self.all_dynamic:
            mark = self.marks.get(key)
            label = _label(mark) or key
            if hasattr(mark, "root"):
                raise TccError(f"'{label}' is a derived dimension.\nGive each dynamic axis of an ONNX model a name.")
            default = _TYPICAL_BATCH if axis == 0 else _TYPICAL_SIDE if rank > 3 else _TYPICAL_LENGTH
            example = self.examples.get(key, default)
            low = getattr(mark, "min", None)
            low = (0 if key in self.from_zero else min(example, 1)) if low is None else low
            high = getattr(mark, "max", None)
            high = high if isinstance(high, int) and high < _NO_LIMIT else None
            return self.symbols.setdefault(
                label, Symbol(label, low, high, min(max(example, low, 1), high or _NO_LIMIT))
            )
        if key not in self.examples:
            raise TccError(
                f"axis {axis} of input '{name}' has no fixed size: the model calls it '{key}'.\n"
                f'Fix it with example inputs or --input-shapes "{name}:[...]", or keep it dynamic with '
                "dynamic_shapes=True or a name in --input-shapes."
            )
        return self.examples[key]


def _label(mark: Any) -> str | None:
    return mark if isinstance(mark, str) else getattr(mark, "__name__", None)


def _is_dynamic(mark: Any) -> bool:
    """A mark is a name, or what `torch.export` takes: a `Dim`, one of its hints, a number or None."""
    is_static_hint = getattr(getattr(mark, "type", None), "name", "") == "STATIC"
    return mark is True or not (mark is None or isinstance(mark, int) or is_static_hint)
