"""The options that lower a model's precision, and calibration: running the model to learn its activations' ranges."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tcc.codegen.formats import PRECISIONS
from tcc.codegen.target import Target
from tcc.module import Module
from tcc.relay_ir.dtypes import FLOAT32
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Graph, Node, Value
from tcc.relay_ir.ops.linear import Conv, Matmul
from tcc.relay_ir.ops.movement import concat
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import full, reshape
from tcc.relay_ir.passes.precision import Precision, expose_weights, is_named, lower_precision, weights_of
from tcc.relay_ir.passes.precision_int8 import Range
from tcc.relay_ir.program import Entry, Result, Role, Slot, State, Update

Build = Callable[[Entry], Module]
"""Makes a module that runs on this CPU from an optimised entry."""

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class SampleReader:
    """Calibration data that can be read only once the model's inputs are known. It gives arguments for `Module.run`."""

    read: Callable[[Module], Iterable[Sequence[Any]]]


@dataclass(frozen=True)
class Lowering:
    """What the caller asked for."""

    name: str
    calibration: Iterable[Any] | SampleReader | None
    keep: tuple[str, ...]

    def apply(self, entry: Entry, target: Target, build: Build) -> Entry:
        entry = replace(entry, graph=expose_weights(entry.graph))
        precision = self.precision(entry, target)
        return replace(entry, graph=lower_precision(entry.graph, precision, self.ranges(entry, precision, build)))

    def precision(self, entry: Entry, target: Target) -> Precision:
        for pattern in self.keep:
            _check_pattern(pattern, entry.graph)
        return target.precision(PRECISIONS[self.name], self.keep)

    def ranges(self, entry: Entry, precision: Precision, build: Build) -> dict[Node, Range]:
        return {} if self.calibration is None else _calibrate(entry, precision, self.calibration, build)


def check_lowering(precision: Any = None, calibration: Any = None, keep_float32: Any = None) -> Lowering | None:
    if precision is not None and (not isinstance(precision, str) or precision not in PRECISIONS):
        raise TccError(f"tcc has no precision {precision!r}.\nChoose one of {', '.join(PRECISIONS)}, or leave it out.")
    if calibration is not None and precision != "int8":
        raise TccError("calibration sets the scales of int8 activations.\nChoose the precision int8, or leave it out.")
    is_one_input = isinstance(calibration, str | os.PathLike | Mapping) or hasattr(calibration, "shape")
    if calibration is not None and (is_one_input or not _is_iterable(calibration)):
        raise TccError(
            f"calibration is a {type(calibration).__name__}, not an iterable of inputs.\n"
            "Pass a list in which each item is like example_inputs: a tensor, a tuple or a dict."
        )
    is_several = isinstance(keep_float32, Iterable) and not isinstance(keep_float32, str)
    names = tuple(keep_float32) if is_several else () if keep_float32 is None else (keep_float32,)
    if not all(isinstance(each, str) for each in names):
        raise TccError(f"keep_float32 is {keep_float32!r}.\nPass the names of layers, as strings.")
    if names and precision is None:
        raise TccError("keep_float32 exempts layers from a lower precision.\nChoose a precision, or leave it out.")
    return None if precision is None else Lowering(precision, calibration, names)


def _is_iterable(x: Any) -> bool:
    return isinstance(x, Iterable | SampleReader) or hasattr(x, "__getitem__")


def _check_pattern(pattern: str, graph: Graph) -> None:
    nodes = _all_nodes(graph)
    if not any(is_named(node, pattern) for node in nodes):
        names = list(dict.fromkeys(node.location for node in nodes if weights_of(node) and node.location))
        shown = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        raise TccError(
            f"keep_float32 names '{pattern}', but the model has no such layer.\n"
            + (f"Name layers as `tcc inspect` does: {shown}" if names else "Leave it out: no layer has weights.")
        )


def _all_nodes(graph: Graph) -> list[Node]:
    return [*graph.nodes, *(x for node in graph.nodes for region in node.op.regions for x in _all_nodes(region))]


def _calibrate(
    entry: Entry, precision: Precision, samples: Iterable[Any] | SampleReader, build: Build
) -> dict[Node, Range]:
    """The least and the greatest number that each layer reads, over all the samples."""
    layers = [node for node in precision.layers(entry.graph) if isinstance(node.op, Matmul | Conv)]
    inputs = list(map(precision.quantizer().input_of, layers))
    probe = build(_probe(entry, inputs))
    ranges, count = [Range(0, 0)] * len(layers), 0
    call: Callable[..., Any] = probe
    if isinstance(samples, SampleReader):
        samples, call = samples.read(probe), lambda *arrays: probe.run(*arrays)[0]
    for count, sample in enumerate(samples, 1):
        ends = _run(call, sample, count)
        for number, (node, low, high) in enumerate(zip(layers, ends[::2], ends[1::2], strict=False)):
            if low > high:  # the tensor is empty
                continue
            if not (math.isfinite(low) and math.isfinite(high)):
                raise TccError(
                    f"with calibration sample {count}, the input of layer '{node.location}' holds NaN or infinity.\n"
                    "Remove that sample, or name the layer in keep_float32."
                )
            ranges[number] = Range(min(low, ranges[number].low), max(high, ranges[number].high))
    if not count:
        raise TccError("the calibration data is empty.\nPass at least one input, or leave calibration out.")
    return dict(zip(layers, ranges, strict=True))


def _probe(entry: Entry, values: Sequence[Value]) -> Entry:
    """The entry with one result, the values' extremes. It keeps its state, but leaves the caller's tensors alone."""
    ends = [reshape(fold(end, x, range(x.rank)), (1,)) for x in values for end in ("min", "max")]
    result = concat(ends, 0) if ends else full((1,), 0, FLOAT32)
    updates = {role: y for role, y in entry.outputs if isinstance(role, Update)}
    state = {role: y for role, y in updates.items() if isinstance(entry.input_roles[role.input], State)}
    results = (Result("extremes", result.dtype, result.shape, (1,), 0, 0),)
    signature = replace(entry.signature, results=results, returns=Slot(0))
    graph = entry.graph.with_outputs([result, *state.values()])
    return replace(entry, graph=graph, signature=signature, output_roles=(Role.BUFFER, *state))


def _run(probe: Callable[..., Any], sample: Any, number: int) -> list[float]:
    def here(x: Any) -> Any:
        return x.cpu() if getattr(x, "is_cuda", False) else x

    try:
        if isinstance(sample, Mapping):
            return probe(**{name: here(x) for name, x in sample.items()}).tolist()
        return probe(*map(here, sample if isinstance(sample, tuple | list) else [sample])).tolist()
    except TccError as error:
        cause = str(error).partition("\n")[0]
        raise TccError(
            f"calibration sample {number} does not suit the model: {cause}\n"
            "Give each sample the arguments, dtypes and shapes of the example inputs."
        ) from error
