"""Gives each random operator a key of its own, which is new in each call and in each round of a loop."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tcc.frontend.onnx.registry import refuse
from tcc.relay_ir.dtypes import INT64, UINT64
from tcc.relay_ir.graph import Value, as_value, placeholder
from tcc.relay_ir.ops.random import sample
from tcc.relay_ir.ops.views import reshape
from tcc.relay_ir.program import Entry, Role, State, Update


class Randomness:
    """Of one model. A node that has a seed draws the same run of numbers in each context, by the count of its calls."""

    def __init__(self) -> None:
        self._seed, self._calls = placeholder("seed", INT64, (1,)), placeholder("calls", INT64, (1,))
        self._nodes = itertools.count()

    def key(self, rounds: Sequence[Value | None], seed: float | None) -> Value:
        """`rounds` has the counter of each loop around the node, or None for one that has no counter."""
        refuse({"its place inside a Scan": None in rounds})
        if seed is None:
            key, counters = reshape(self._seed, ()), [as_value(next(self._nodes)), *rounds]
        else:
            key, counters = as_value(int(np.float32(seed).view(np.int32))), [as_value(0), self._calls, *rounds]
        for counter in filter(None, counters):
            key = sample("bits", key + reshape(counter, ()), UINT64, ()).cast(INT64)
        return key

    def supply(self, entry: Entry) -> Entry:
        """With the inputs that its keys need."""
        graph, inputs, outputs = entry.graph, entry.input_roles, entry.output_roles
        read = graph.users
        if self._seed in read:
            graph, inputs = replace(graph, inputs=(*graph.inputs, self._seed)), (*inputs, Role.SEED)
        if self._calls in read:
            graph = replace(graph, inputs=(*graph.inputs, self._calls), outputs=(*graph.outputs, self._calls + 1))
            inputs, outputs = (*inputs, State(np.zeros(1, np.int64))), (*outputs, Update(len(inputs)))
        return replace(entry, graph=graph, input_roles=inputs, output_roles=outputs)
