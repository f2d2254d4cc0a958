"""RNN, GRU and LSTM, as loops."""

from collections.abc import Callable, Sequence
from functools import partial

from tcc.frontend.aten.linear import linear
from tcc.frontend.aten.table import Refusal, aten
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.movement import concat, stack
from tcc.relay_ir.ops.pointwise import relu, tanh
from tcc.relay_ir.ops.recurrent import gates, gru_gates, lstm_cell, recur
from tcc.relay_ir.ops.views import select, transpose

Product = Callable[[Value, Value, Value | None], Value]
Cell = Callable[..., list[Value]]
"""Takes the gates' shares from the input and from the hidden state, then the state. Gives the next state."""


def _gru(given: Value, recurrent: Value, hidden: Value) -> list[Value]:
    (r, z, n), (past_r, past_z, past_n) = gates(given, 3), gates(recurrent, 3)
    update, new = gru_gates(z + past_z, r + past_r, n, lambda reset: reset * past_n)
    return [(hidden - new) * update + new]


def _lstm(given: Value, recurrent: Value, hidden: Value, memory: Value) -> list[Value]:
    admit, forget, new, show = gates(given + recurrent, 4)
    return lstm_cell(admit, show, forget, new, memory)


def _run(
    cell: Cell, x: Value, state: list[Value], weights: Sequence[Value], biased: bool, reverse: bool, product: Product
) -> list[Value]:
    from_input, from_hidden, *rest = weights
    input_bias, hidden_bias, *projection = rest if biased else (None, None, *rest)

    def step(given: Value, *state: Value) -> list[Value]:
        hidden, *memory = cell(given, product(state[0], from_hidden, hidden_bias), *state)
        return [linear(hidden, projection[0]) if projection and projection[0] else hidden, *memory]

    return recur(step, product(x, from_input, input_bias), state, reverse)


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
    product: Product = linear,
) -> list[Value]:
    if dropout and train and layers > 1:
        raise Refusal("dropout between layers")
    x, initial = transpose(x, 0, 1) if batch_first else x, [initial] if isinstance(initial, Value) else initial
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    finals: list[list[Value]] = []
    for layer in range(layers):
        runs = [
            _run(
                cell,
                x,
                [select(s, 0, n) for s in initial],
                weights[n * each :][:each],
                biased,
                n % directions == 1,
                product,
            )
            for n in range(layer * directions, (layer + 1) * directions)
        ]
        x, finals = concat([run[0] for run in runs], 2), finals + [run[1:] for run in runs]
    return [transpose(x, 0, 1) if batch_first else x, *(stack(states, 0) for states in zip(*finals, strict=True))]


aten("rnn_tanh.input")(partial(recurrent, lambda given, past, hidden: [tanh(given + past)]))
aten("rnn_relu.input")(partial(recurrent, lambda given, past, hidden: [relu(given + past)]))
aten("gru.input")(partial(recurrent, _gru))
aten("lstm.input")(partial(recurrent, _lstm))
