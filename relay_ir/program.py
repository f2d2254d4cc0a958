"""A program is named entries. Each is a graph with its edges: how it is called, what it writes and what it keeps."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcc.relay_ir.dtypes import DType
from tcc.relay_ir.errors import InvalidGraphError
from tcc.relay_ir.graph import Graph, Value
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
    is_complex: bool = False
    """Whether the caller sees complex numbers, whose two parts are the tensor's last axis."""


@dataclass(frozen=True)
class Record:
    """A named tuple, a dataclass or a dict's subclass, such as a model's output class."""

    kind: str  # "module:qualified.name"
    fields: dict[str, Tree]
    is_tuple: bool = False


CACHES = "transformers.cache_utils"
"""The module of classes whose objects are records too. All their attributes are fields, but for these settings."""
CACHE_SETTINGS = ("device", "dtype", "layer_class_to_replicate")


def is_cache(node: object) -> bool:
    return type(node).__module__ == CACHES


@dataclass(frozen=True)
class Result:
    """A tensor that the caller receives: a window onto one of an entry's buffers, or onto one of its arguments.

    Strides and offset count elements from the start of that buffer, or of that argument with its declared strides.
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
    """Each argument by name, with slots for the entry's arguments. Constants are checked at the call."""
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


class Role(enum.StrEnum):
    ARGUMENT = "argument"  # an input that the caller gives
    SEED = "seed"  # an int64[1] input that is drawn afresh for each call
    BUFFER = "buffer"  # an output into dense row-major memory that the caller provides


@dataclass(frozen=True, eq=False)
class State:
    """The role of an input that persists in a context, dense and row-major. Entries share it by sharing this object."""

    first: np.ndarray
    key: Any = None
    """Tells what it holds, so that the states of entries that were captured apart can be matched."""


@dataclass(frozen=True)
class Update:
    """The role of an output that replaces an argument or state. Every other reader of that sees its old value."""

    input: int


@dataclass(frozen=True)
class Entry:
    """One way to call a program. It is what a front end makes."""

    graph: Graph
    signature: Signature
    input_roles: tuple[Role | State, ...]
    output_roles: tuple[Role | Update, ...]
    sizes: tuple[Symbol, ...] = ()
    """The dynamic sizes. Each one determines a dimension of some argument, as `a * size + b`."""
    name: str = "forward"

    @staticmethod
    def pure(graph: Graph, signature: Signature, sizes: tuple[Symbol, ...] = ()) -> Entry:
        """One that has only arguments and buffers."""
        return Entry(graph, signature, (Role.ARGUMENT,) * len(graph.inputs), (Role.BUFFER,) * len(graph.outputs), sizes)

    @property
    def inputs(self) -> list[tuple[Role | State, Value]]:
        return list(zip(self.input_roles, self.graph.inputs, strict=True))

    @property
    def outputs(self) -> list[tuple[Role | Update, Value]]:
        return list(zip(self.output_roles, self.graph.outputs, strict=True))

    @property
    def arguments(self) -> list[Value]:
        return [x for role, x in self.inputs if role is Role.ARGUMENT]

    @property
    def given(self) -> list[Value]:
        """What the C interface takes as `inputs`: the arguments, and then the seed if there is one."""
        return self.arguments + [x for role, x in self.inputs if role is Role.SEED]

    @property
    def seeded(self) -> bool:
        return Role.SEED in self.input_roles

    @property
    def state(self) -> tuple[np.ndarray, ...]:
        """Its first values."""
        return tuple(role.first for role in self.input_roles if isinstance(role, State))

    @property
    def buffers(self) -> list[Value]:
        return [y for role, y in self.outputs if role is Role.BUFFER]

    @property
    def updates(self) -> dict[Value, Value]:
        """Each input that a call replaces, and its new value."""
        return {self.graph.inputs[role.input]: y for role, y in self.outputs if isinstance(role, Update)}

    @property
    def reported_sizes(self) -> list[Measured]:
        """The sizes that depend on data and that a caller needs in order to read the results."""
        windows = [(*each.shape, *each.strides, each.offset) for each in self.signature.results]
        return measured(*(size for sizes in (*(x.shape for x in self.buffers), *windows) for size in sizes))


@dataclass(frozen=True)
class Program:
    """Entries that are built together. They share their state, and one copy of the weights that they have in common."""

    entries: tuple[Entry, ...]

    def __post_init__(self) -> None:
        names = [entry.name for entry in self.entries]
        if not names or len(set(names)) < len(names):
            raise InvalidGraphError(f"a program needs entries with distinct names, but has {names}")
        for role, x in (each for entry in self.entries for each in entry.inputs):
            if isinstance(role, State) and role.first.nbytes != x.numel * x.dtype.size:
                raise InvalidGraphError(f"state of shape {role.first.shape} is read as {x.dtype} {x.shape}")

    @property
    def state(self) -> list[State]:
        roles = (role for entry in self.entries for role in entry.input_roles)
        return list(dict.fromkeys(role for role in roles if isinstance(role, State)))
