"""RNN, GRU and LSTM, as loops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tcc.frontend.aten.checks import check
from tcc.frontend.aten.linear import linear
from tcc.frontend.aten.table import Refusal, aten, widened
from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.movement import Scatter, concat, pad_axis, stack, take
from tcc.relay_ir.ops.pointwise import relu, tanh
from tcc.relay_ir.ops.recurrent import gates, gru_gates, lstm_cell, recur
from tcc.relay_ir.ops.reductions import Scan, fold
from tcc.relay_ir.ops.views import full, iota, narrow, reshape, select, transpose, unsqueeze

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
    cell: Cell,
    x: Value,
    state: list[Value],
    weights: Sequence[Value],
    biased: bool,
    reverse: bool,
    lengths: Value | None,
    product: Product,
) -> list[Value]:
    from_input, from_hidden, *rest = weights
    input_bias, hidden_bias, *projection = rest if biased else (None, None, *rest)

    def step(given: Value, *state: Value) -> list[Value]:
        hidden, *memory = cell(given, product(state[0], from_hidden, hidden_bias), *state)
        return [linear(hidden, projection[0]) if projection and projection[0] else hidden, *memory]

    return recur(step, product(x, from_input, input_bias), state, reverse, lengths)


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
    lengths: Value | None = None,
    product: Product = linear,
) -> list[Value]:
    if dropout and train and layers > 1:
        raise Refusal("dropout between layers")
    x, initial = transpose(x, 0, 1) if batch_first else x, [initial] if isinstance(initial, Value) else initial
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    finals: list[list[Value]] = []
    for layer in range(layers):
        runs = []
        for n in range(layer * directions, (layer + 1) * directions):
            state = [select(s, 0, n) for s in initial]
            runs.append(_run(cell, x, state, weights[n * each :][:each], biased, n % directions == 1, lengths, product))
        x, finals = concat([run[0] for run in runs], 2), finals + [run[1:] for run in runs]
    return [transpose(x, 0, 1) if batch_first else x, *(stack(states, 0) for states in zip(*finals, strict=True))]


def packed(cell: Cell, data: Value, counts: Value, initial: Value | Sequence[Value], *options: Any) -> list[Value]:
    """`counts` has the number of sequences that reach each step, whose rows follow each other in `data`."""
    batch, total = (initial if isinstance(initial, Value) else initial[0]).shape[1], data.shape[0]
    counts = unsqueeze(counts.cast(INT64), 1)
    check(fold("max", counts, [0]).eq(batch), "the hidden state does not have a row for each sequence.")
    is_live = iota(batch) < counts
    rows = is_live.where(Scan("add", 0)(counts) - counts + iota(batch), total)
    padded, lengths = take(pad_axis(data, 0, 0, 1), 0, rows), fold("add", is_live.cast(INT64), [0])
    y, *last = recurrent(cell, padded, initial, *options, False, lengths)  # type: ignore[call-arg]
    y = reshape(y, (rows.numel, y.shape[2]))
    y = Scatter(0)(full((total + 1, y.shape[1]), 0, y.dtype), reshape(rows, (rows.numel, 1)), y)
    return [narrow(y, 0, 0, total), *last]


_CELLS: dict[str, Cell] = {
    "rnn_tanh": lambda given, past, hidden: [tanh(given + past)],
    "rnn_relu": lambda given, past, hidden: [relu(given + past)],
    "gru": _gru,
    "lstm": _lstm,
}
for _name, _cell in _CELLS.items():
    aten(f"{_name}.input")(partial(recurrent, _cell))
    widened(f"{_name}.data")(partial(packed, _cell))
