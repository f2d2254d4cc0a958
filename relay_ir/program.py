"""A graph together with its edges: how it is called, what it writes to, and what it remembers between calls."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcc.relay_ir.dtypes import DType
from tcc.relay_ir.graph import Graph
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.ops.measures import Measured, measured
from tcc.relay_ir.symbolic import Dim, Symbol

Tree = Any
"""Nested tuples, lists, dicts and `Record`s. A leaf is a `Slot`, or a constant: None, a bool, a number or a string."""


@dataclass(frozen=True)
class Slot:
    """The place of one tensor in a tree. With `is_number`, the caller sees a Python number, not a 0-d tensor."""

    index: int
    is_number: bool = False


@dataclass(frozen=True)
class Record:
    """A named tuple, a dataclass or a dict's subclass, such as a model's output class."""

    kind: str  # "module:qualified.name"
    fields: dict[str, Tree]
    is_tuple: bool = False


@dataclass(frozen=True)
class Result:
    """A tensor that the caller receives: a window onto one of the graph's outputs, or onto one of its inputs.

    Strides and offset count elements from the start of that output, or of that input with its declared strides.
    """

    name: str
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Dim
    source: int
    of_input: bool = False


@dataclass(frozen=True)
class Condition:
    """Something that capture assumed of the sizes: `dim` is zero ("=="), not zero ("!=") or at least zero (">=")."""

    dim: Dim
    relation: str
    text: str  # as shown to a caller who breaks it


@dataclass(frozen=True)
class Write:
    """What a call leaves in a list, dict or dataclass that it was given."""

    path: tuple[Any, ...]
    """An argument's name, then the keys down from it."""
    keys: tuple[Any, ...]
    """All that it has afterwards."""
    new: dict[Any, Tree]
    """What some of them now hold, with slots for the results."""


class Strictness(enum.StrEnum):
    """What must be as in the example, of the things that most models cannot notice."""

    ORDER = "order"  # of the keys of each dict, and of the keywords that `**kwargs` takes
    KINDS = "kinds"  # whether a sequence is a list or a tuple
    IDENTITY = "identity"  # which inputs are one tensor
    STRIDES = "strides"


@dataclass(frozen=True)
class Signature:
    arguments: dict[str, Tree]
    """Each argument by name, with slots for the graph's inputs. Constants are checked at the call."""
    positional: tuple[str, ...]
    """The names that arguments given by position take."""
    defaults: dict[str, Tree]
    """The constant that the model uses for an argument that is left out, where that is known."""
    results: tuple[Result, ...]
    returns: Tree
    """What a call returns, with slots for `results`."""
    conditions: tuple[Condition, ...] = ()
    writes: tuple[Write, ...] = ()
    demands: frozenset[Strictness] = frozenset()
    compacted: frozenset[int] = frozenset()
    """The inputs that the model makes contiguous. Of one that is not, a result is a copy and never a view."""
    gives_arrays: bool = False
    """Whether a call with no tensors, which cannot tell by those, returns numpy arrays and never torch's tensors."""


@dataclass(frozen=True)
class Program:
    """The graph's inputs are the caller's tensors, then the seed if there is one, then the state.

    Its outputs are dense row-major buffers that the caller provides, then one value for each of `updates`.
    """

    graph: Graph
    signature: Signature
    sizes: tuple[Symbol, ...] = ()
    """The dynamic sizes. Each one determines a dimension of some input, as `a * size + b`."""
    seeded: bool = False
    """Whether there is an int64[1] input that must be drawn afresh for each call."""
    state: tuple[np.ndarray, ...] = ()
    """The first values of the inputs that persist in a context. They are dense and row-major."""
    updates: tuple[int, ...] = ()
    """The inputs that the last outputs replace. Every other reader of such an input sees its old value."""

    @property
    def reported_sizes(self) -> list[Measured]:
        """The sizes that depend on data and that a caller needs in order to read the results."""
        buffers = self.graph.outputs[: len(self.graph.outputs) - len(self.updates)]
        windows = [(*each.shape, *each.strides, each.offset) for each in self.signature.results]
        return measured(*(size for sizes in (*(x.shape for x in buffers), *windows) for size in sizes))
