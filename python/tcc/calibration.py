"""Calibration: running a model on samples, to learn what its layers read.

A *probe* is the model with more state, in which each call gathers the statistics. So it is called as the model is.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tcc.module import Method, Module
from tcc.relay_ir.dtypes import FLOAT32
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Graph, Node, Value, placeholder
from tcc.relay_ir.indexing import dense_strides
from tcc.relay_ir.ops.linear import Conv, Matmul, matmul
from tcc.relay_ir.ops.movement import concat
from tcc.relay_ir.ops.pointwise import maximum
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import Reshape, Slice, narrow, reshape, transpose
from tcc.relay_ir.passes.precision import Precision
from tcc.relay_ir.passes.precision_codes import Range
from tcc.relay_ir.passes.precision_int4 import Rounder
from tcc.relay_ir.passes.simplify import simplify
from tcc.relay_ir.program import Entry, Result, Role, Signature, State, Update
from tcc.relay_ir.symbolic import product, typical

Build = Callable[..., Module]
"""Makes a module that runs on this CPU from optimised entries."""

_LONGEST_RUN = 2048  # of a layer's inputs whose moments are taken together, since those grow as its square
_EXTREMES, _MOMENTS = "tcc_extremes", "tcc_moments"  # the probe's own entries


@dataclass(frozen=True)
class SampleReader:
    """Calibration data that can be read only once the model's inputs are known. It gives arguments for `Module.run`."""

    read: Callable[[Module], Iterable[Sequence[Any]]]


@dataclass(frozen=True)
class Driver:
    """Calibration by calls that depend on one another.

    `drive` gets a module that has the model's methods and results, in float32 on this CPU. All calls of it count,
    but not those of its other contexts, and `reset` forgets them.
    """

    drive: Callable[[Module], object]


Samples = Iterable[Any] | SampleReader | Driver


def calibrate(
    entries: Sequence[Entry], precision: Precision, rounder: Rounder | None, samples: Samples, build: Build
) -> dict[Node, Range]:
    """The least and the greatest number that each int8 layer reads. For int4, the rounder gets moments instead."""
    probe = _Probe(entries, precision, rounder)
    module = build(*probe.entries(is_whole=isinstance(samples, Driver)))
    if isinstance(samples, Driver):
        samples.drive(module)
        ranges = probe.ranges(module, "the calibration data")
    else:
        ranges = _feed(module, samples, [entry.name for entry in entries], probe)
    if rounder:
        probe.hand_over(module, rounder)
    return {} if rounder else ranges


class _Probe:
    def __init__(self, entries: Sequence[Entry], precision: Precision, rounder: Rounder | None) -> None:
        self._entries, quantizer = entries, precision.quantizer()
        self._inputs: list[dict[Node, Value]] = []
        readers: dict[Hashable, dict[tuple[int, Value], None]] = {}  # the inputs of each matrix, and their entries
        for number, entry in enumerate(entries):
            layers = [node for node in precision.layers(entry.graph) if isinstance(node.op, Matmul | Conv)]
            if rounder:
                layers = [node for node in layers if precision.is_grouped(node) and node.operands[1].rank == 2]
                self._inputs.append({node: _all_rows(node.operands[0]).widened() for node in layers})
                for node, x in self._inputs[-1].items():
                    readers.setdefault(rounder.key(node), {})[number, x] = None
            else:
                self._inputs.append({node: quantizer.input_of(node) for node in layers})
        self._extremes = [State(np.full(2 * len(each) or 1, -np.inf, np.float32)) for each in self._inputs]
        self._readers = {key: tuple(each) for key, each in readers.items()}
        self._moments = {each: _squares(typical(each[0][1].shape[-1])) for each in self._readers.values()}

    def entries(self, is_whole: bool) -> list[Entry]:
        """Unless they are whole, they have no results, and leave the caller's tensors alone."""
        probes = [_gathering(entry, self._updates(n), is_whole) for n, entry in enumerate(self._entries)]
        moments = [state for states in self._moments.values() for state in states]
        return [*probes, _reading(_EXTREMES, self._extremes), *[_reading(_MOMENTS, moments)] * bool(moments)]

    def _updates(self, number: int) -> dict[State, tuple[Value, Value]]:
        """Each state's old and new value. The least numbers are negated, so that all extremes are maxima."""
        updates, inputs = {}, self._inputs[number].values()
        if ends := [reshape(fold("max", end, range(x.rank)), (1,)) for x in inputs for end in (-x, x)]:
            old = _holding(self._extremes[number])
            updates[self._extremes[number]] = old, maximum(old, concat(ends, 0))
        for readers, states in self._moments.items():
            own, start = [reshape(x, (product(x.shape[:-1]), x.shape[-1])) for n, x in readers if n == number], 0
            for state in states if own else ():
                old, runs = _holding(state), [narrow(x, 1, start, len(state.first)) for x in own]
                updates[state] = old, sum((matmul(transpose(x), x) for x in runs), old)
                start += len(state.first)
        return updates

    def ranges(self, module: Module, subject: str) -> dict[Node, Range]:
        """Of the layers that have read anything."""
        found = {}
        for layers, ends in zip(self._inputs, module.methods[_EXTREMES].run(), strict=True):
            for node, low, high in zip(layers, (-ends[::2]).tolist(), ends[1::2].tolist(), strict=False):
                if low > high:
                    continue
                if not (math.isfinite(low) and math.isfinite(high)):
                    raise TccError(
                        f"with {subject}, the input of layer '{node.location}' holds NaN or infinity.\n"
                        "Remove that sample, or name the layer in keep_float32."
                    )
                found[node] = Range(min(low, 0), max(high, 0))
        return found

    def hand_over(self, module: Module, rounder: Rounder) -> None:
        """Moments that overflow or that no sample reached say nothing, and those weights are rounded without."""
        arrays = iter(module.methods[_MOMENTS].run() if self._moments else ())
        moments = {readers: [next(arrays) for _ in states] for readers, states in self._moments.items()}
        for key, readers in self._readers.items():
            if all(0 < square.trace(dtype=np.float64) < math.inf for square in moments[readers]):
                rounder.moments[key] = moments[readers]


def _all_rows(x: Value) -> Value:
    """A layer that reads some rows of a tensor, such as the last token's, can learn from the others too."""
    while isinstance(x.op, Reshape | Slice) and x.operands[0].shape[-1:] == x.shape[-1:]:
        x = x.operands[0]
    return x


def _squares(depth: int) -> list[State]:
    runs = np.array_split(np.arange(depth), -(-depth // _LONGEST_RUN))
    return [State(np.zeros((len(run), len(run)), np.float32)) for run in runs]


def _holding(state: State) -> Value:
    return placeholder("statistics", FLOAT32, state.first.shape)


def _gathering(entry: Entry, updates: Mapping[State, tuple[Value, Value]], is_whole: bool) -> Entry:
    def stays(role: Role | Update) -> bool:
        return is_whole or (isinstance(role, Update) and isinstance(entry.input_roles[role.input], State))

    outputs = [(role, y) for role, y in entry.outputs if stays(role)]
    outputs += [(Update(n), new) for n, (_, new) in enumerate(updates.values(), len(entry.input_roles))]
    inputs = (*entry.graph.inputs, *(old for old, _ in updates.values()))
    return replace(
        entry,
        graph=simplify(replace(entry.graph, inputs=inputs, outputs=tuple(y for _, y in outputs))),
        signature=entry.signature if is_whole else replace(entry.signature, results=(), returns=None, writes=()),
        input_roles=(*entry.input_roles, *updates),
        output_roles=tuple(role for role, _ in outputs),
    )


def _reading(name: str, states: Sequence[State]) -> Entry:
    values = tuple(map(_holding, states))
    results = tuple(Result(f"part{n}", x.dtype, x.shape, dense_strides(x.shape), 0, n) for n, x in enumerate(values))
    signature = Signature({}, (), {}, results, None, gives_arrays=True)
    return Entry(Graph(values, values), signature, tuple(states), (Role.BUFFER,) * len(values), name=name)


def _feed(module: Module, samples: Iterable[Any] | SampleReader, names: list[str], probe: _Probe) -> dict[Node, Range]:
    """With several methods, a sample is the name of one and its inputs."""
    ranges = None
    for number, sample in enumerate(samples.read(module) if isinstance(samples, SampleReader) else samples, 1):
        method: Method = module
        is_named = isinstance(sample, tuple | list) and len(sample) == 2 and isinstance(sample[0], str)
        if is_named and sample[0] in names:
            method, sample = module.methods[sample[0]], sample[1]
        elif len(names) > 1:
            raise TccError(
                f"calibration sample {number} names none of the methods.\n"
                f"Give each sample as a pair: one of {', '.join(map(repr, names))}, and the inputs of that."
            )
        _call(method.run if isinstance(samples, SampleReader) else method, sample, number)
        ranges = probe.ranges(module, f"calibration sample {number}")
    if ranges is None:
        raise TccError("the calibration data is empty.\nPass at least one input, or leave calibration out.")
    return ranges


def _call(method: Callable[..., Any], sample: Any, number: int) -> None:
    def here(x: Any) -> Any:
        return x.cpu() if getattr(x, "is_cuda", False) else x

    try:
        if isinstance(sample, Mapping):
            method(**{name: here(x) for name, x in sample.items()})
        else:
            method(*map(here, sample if isinstance(sample, tuple | list) else [sample]))
    except TccError as error:
        cause = str(error).partition("\n")[0]
        raise TccError(
            f"calibration sample {number} does not suit the model: {cause}\n"
            "Give each sample the arguments, dtypes and shapes of the example inputs."
        ) from error
