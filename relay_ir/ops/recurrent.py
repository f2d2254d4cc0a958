"""The cells of recurrent layers, and the loop that runs one. The input's share of all steps is made beforehand."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tcc.relay_ir.errors import InvalidGraphError
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.pointwise import sigmoid, tanh
from tcc.relay_ir.ops.regions import at_step, scan
from tcc.relay_ir.ops.views import along, split
from tcc.relay_ir.symbolic import typical

Activation = Callable[[Value], Value]


def recur(
    cell: Callable[..., list[Value]], shares: Value, state: Sequence[Value], reverse: bool, lengths: Value | None = None
) -> list[Value]:
    """One direction of one layer: the hidden state at every step, then the last state.

    `cell(share, hidden, *rest)` gives the next state. Beyond its length, a row keeps its state and shows zeros.
    """

    def advance(step: Value, *state: Value) -> tuple[list[Value], list[Value]]:
        updated = cell(at_step(shares, 0, step), *state)
        if lengths is None:
            return updated, updated[:1]
        live = step < along(lengths.cast(step.dtype), 0, 2)
        return [live.where(*pair) for pair in zip(updated, state, strict=True)], [live.where(updated[0], 0)]

    last, rows = scan(shares.shape[0], state, advance, reverse)
    return [*rows, *last]


def gru_gates(
    update: Value, reset: Value, new: Value, past: Activation, activations: Sequence[Activation] = (sigmoid, tanh)
) -> tuple[Value, Value]:
    """How much of the hidden state stays, and what replaces the rest. `past(reset)` is its share of the latter."""
    gate, squash = activations
    new = squash(new + past(gate(reset)))
    return gate(update), new


def lstm_cell(
    admit: Value,
    show: Value,
    forget: Value | None,
    new: Value,
    memory: Value,
    activations: Sequence[Activation] = (sigmoid, tanh, tanh),
    peepholes: Sequence[Value] = (),
) -> list[Value]:
    """The next hidden state and memory. Without a gate for that, it forgets as much as it admits."""
    gate, squash, emit = activations

    def opened(x: Value, number: int, seen: Value) -> Value:
        return gate(x + peepholes[number] * seen if peepholes else x)

    admit = opened(admit, 0, memory)
    memory = (1 - admit if forget is None else opened(forget, 2, memory)) * memory + admit * squash(new)
    return [opened(show, 1, memory) * emit(memory), memory]


def gates(x: Value, count: int) -> list[Value]:
    """Equal parts of the last axis."""
    if typical(x.shape[-1]) % count:
        raise InvalidGraphError(f"{x.shape[-1]} columns do not make {count} gates")
    return split(x, x.rank - 1, [x.shape[-1] // count] * count)
