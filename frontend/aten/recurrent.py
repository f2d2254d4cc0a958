"""RNN, GRU and LSTM, as loops. The input's share of every step is one product, made before the loop."""

from collections.abc import Callable, Sequence
from functools import partial

from tcc.frontend.aten.linear import linear
from tcc.frontend.aten.table import Refusal, aten
from tcc.frontend.aten.views import split_with_sizes
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.movement import concat, stack
from tcc.relay_ir.ops.pointwise import relu, sigmoid, tanh
from tcc.relay_ir.ops.regions import at_step, scan
from tcc.relay_ir.ops.views import select, transpose

Cell = Callable[..., list[Value]]
"""Takes the gates' shares from the input and from the hidden state, then the state. Gives the next state."""


def _gates(x: Value, count: int) -> list[Value]:
    return split_with_sizes(x, [x.shape[1] // count] * count, 1)


def _gru(given: Value, recurrent: Value, hidden: Value) -> list[Value]:
    (r, z, n), (past_r, past_z, past_n) = _gates(given, 3), _gates(recurrent, 3)
    new = tanh(n + sigmoid(r + past_r) * past_n)
    return [(hidden - new) * sigmoid(z + past_z) + new]


def _lstm(given: Value, recurrent: Value, hidden: Value, memory: Value) -> list[Value]:
    admit, forget, new, show = _gates(given + recurrent, 4)
    memory = sigmoid(forget) * memory + sigmoid(admit) * tanh(new)
    return [sigmoid(show) * tanh(memory), memory]


def _run(
    cell: Cell, x: Value, state: list[Value], weights: Sequence[Value], biased: bool, reverse: bool
) -> list[Value]:
    """One direction of one layer: the hidden state at every step, then the last state."""
    from_input, from_hidden, *rest = weights
    input_bias, hidden_bias, *projection = rest if biased else (None, None, *rest)
    shares = linear(x, from_input, input_bias)

    def advance(step: Value, *state: Value) -> tuple[list[Value], list[Value]]:
        hidden, *memory = cell(at_step(shares, 0, step), linear(state[0], from_hidden, hidden_bias), *state)
        hidden = linear(hidden, projection[0]) if projection and projection[0] else hidden
        return [hidden, *memory], [hidden]

    last, rows = scan(x.shape[0], state, advance, reverse)
    return [*rows, *last]


def recurrent(
    cell: Cell,
    x: Value,
    initial: Value | Sequence[Value],
    weights: Sequence[Value],
    biased: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if dropout and train and layers > 1:
        raise Refusal("dropout between layers")
    x, initial = transpose(x, 0, 1) if batch_first else x, [initial] if isinstance(initial, Value) else initial
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    finals: list[list[Value]] = []
    for layer in range(layers):
        runs = [
            _run(cell, x, [select(s, 0, n) for s in initial], weights[n * each :][:each], biased, n % directions == 1)
            for n in range(layer * directions, (layer + 1) * directions)
        ]
        x, finals = concat([run[0] for run in runs], 2), finals + [run[1:] for run in runs]
    return [transpose(x, 0, 1) if batch_first else x, *(stack(states, 0) for states in zip(*finals, strict=True))]


aten("rnn_tanh.input")(partial(recurrent, lambda given, past, hidden: [tanh(given + past)]))
aten("rnn_relu.input")(partial(recurrent, lambda given, past, hidden: [relu(given + past)]))
aten("gru.input")(partial(recurrent, _gru))
aten("lstm.input")(partial(recurrent, _lstm))
