"""Lays out what a program's entries share: the file of weights, and the state of a context."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from tcc.codegen.artifact import ALIGNMENT
from tcc.codegen.options import Options
from tcc.relay_ir.formulas import Keys, pieces
from tcc.relay_ir.graph import Constant, Contents, Graph, Input, Value
from tcc.relay_ir.program import State


class Storage:
    """The file starts with the state's first value, except for the parts that are zeros, which come last in a state."""

    def __init__(self, state: Sequence[State]) -> None:
        self.weights: dict[int, Contents] = {}
        """Each array by its aligned byte offset in the file, where it is written row-major."""
        self.weights_bytes = 0
        self._earlier: dict[Hashable, int] = {}  # the offset of each content among earlier entries' weights
        self._fresh: list[int] = []
        self._keys = Keys()
        self.state = {each: self._append(each.first) for each in state if _bytes(each.first).any()}
        """The byte offset of each part."""
        self.state_bytes = self.stored_state_bytes = self.weights_bytes
        for each in state:
            if each not in self.state:
                self.state[each] = self.state_bytes
                self.state_bytes += _room(each.first)

    def start_entry(self) -> None:
        """Passes make new arrays of an entry's weights, so only their contents tell which are those of another."""
        self._earlier |= {self._keys.key(self.weights[offset]): offset for offset in self._fresh}
        self._fresh.clear()

    def add_weights(self, array: Contents) -> int:
        if self._earlier and (offset := self._earlier.get(self._keys.key(array))) is not None:
            return offset
        self._fresh += [self.weights_bytes] * (array.size > 0)
        return self._append(array)

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """The file's contents by their offsets, in order. Each is computed when it is asked for."""
        for offset, contents in self.weights.items():
            for piece in pieces(contents):
                yield offset, piece
                offset += piece.nbytes

    def _append(self, array: Contents) -> int:
        offset = self.weights_bytes
        self.weights[offset] = array
        self.weights_bytes += _room(array)
        return offset


class SharedLayouts:
    """Has a later entry lay out a weight as the first to use it did, so that one copy serves both."""

    def __init__(self) -> None:
        self._taken: dict[Hashable, Hashable] = {}
        self._keys = Keys()

    def pick(self, options: Options, weight: Value, choices: Sequence[Any], layout: Callable[[Any], Hashable]) -> Any:
        ops = [node.op for node in Graph((), (weight,)).nodes]
        if any(isinstance(op, Input) for op in ops):
            return options.pick(choices)
        key = layout, weight.type, *(self._keys.key(op.contents) for op in ops if isinstance(op, Constant))
        choice = options.pick([each for each in choices if layout(each) == self._taken.get(key)] or choices)
        self._taken.setdefault(key, layout(choice))
        return choice


def _room(array: Contents) -> int:
    return -(-array.nbytes // ALIGNMENT) * ALIGNMENT


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)
