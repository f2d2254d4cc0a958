"""RNN, GRU and LSTM, as loops. The input's share of every step is one product, made before the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tcc.frontend.onnx.folding import conform
from tcc.frontend.onnx.registry import computes, one_of
from tcc.frontend.onnx.rules.shapes import pieces
from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import pointwise as ops
from tcc.relay_ir.ops.linear import matmul
from tcc.relay_ir.ops.movement import stack
from tcc.relay_ir.ops.regions import at_step, scan
from tcc.relay_ir.ops.views import along, full, narrow, permute, select, transpose

Activation = Callable[[Value], Value]

# Each function, with the defaults of the parameters that it takes: alpha, then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: (x >= alpha).where(x, 0), (1,)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1, 1)),
    "hardsigmoid": (lambda x, alpha, beta: ops.clamp(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "elu": (ops.elu, (1,)),
    "softsign": (lambda x: x / (1 + ops.absolute(x)), ()),
    "softplus": (ops.softplus, ()),
}


@dataclass(frozen=True)
class _Direction:
    number: int
    weights: Value
    bias: Value
    activations: Sequence[Activation]
    limit: float | None

    def recur(self, hidden: Value, first: int, gates: int) -> Value:
        """The hidden state's share of some of the gates."""
        start, size = first * hidden.shape[1], gates * hidden.shape[1]
        return matmul(hidden, transpose(narrow(self.weights, 0, start, size))) + narrow(self.bias, 0, start, size)

    def gate(self, function: int, x: Value) -> Value:
        return self.activations[function](x if self.limit is None else ops.clamp(x, -self.limit, self.limit))


def _split(x: Value, count: int) -> list[Value]:
    return pieces(x, x.rank - 1, [x.shape[-1] // count] * count)


def _functions(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    given = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        function, defaults = one_of(name.lower(), _ACTIVATIONS)
        parameters = [next(source, default) for source, default in zip(given, defaults, strict=False)]
        return lambda x: function(x, *parameters)

    return [bound(name) for name in names]


def _layer(
    cell: Callable[..., list[Value]],
    default_activations: Sequence[str],
    inputs: Sequence[Any],
    *,
    direction: str,
    layout: int = 0,
    hidden_size: int | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
) -> tuple[Value, ...]:
    x, w, r, bias, lengths, *initial = inputs
    x, initial = (transpose(x, 0, 1), [h and transpose(h, 0, 1) for h in initial]) if layout else (x, initial)
    (steps, batch, _), size, each = x.shape, r.shape[2], len(default_activations)
    backwards = one_of(direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    if hidden_size not in (None, size) or w.shape[0] != len(backwards):
        raise ValueError("the weights do not fit hidden_size and direction")
    functions = _functions(activations or [*default_activations] * 2, activation_alpha, activation_beta)

    def run(number: int, reverse: bool) -> list[Value]:
        biases = _split(select(bias, 0, number) if bias else full((2 * w.shape[1],), 0, x.dtype), 2)
        shares = matmul(x, transpose(select(w, 0, number))) + biases[0]
        side = _Direction(number, select(r, 0, number), biases[1], functions[number * each :], clip)

        def advance(step: Value, *state: Value) -> tuple[list[Value], list[Value]]:
            updated = cell(side, at_step(shares, 0, step), *state)
            if lengths is None:
                return updated, updated[:1]
            live = step < along(conform(lengths, 0, batch).cast(INT64), 0, 2)
            return [live.where(*pair) for pair in zip(updated, state, strict=True)], [live.where(updated[0], 0)]

        first = [conform(select(h, 0, number), 0, batch) if h else full((batch, size), 0, x.dtype) for h in initial]
        last, rows = scan(steps, first, advance, reverse)
        return [*rows, *last]

    rows, *states = zip(*(run(*pair) for pair in enumerate(backwards)), strict=True)
    y = stack(rows, 1)
    return permute(y, (2, 0, 1, 3)) if layout else y, *(stack(state, layout) for state in states)


def _padded(inputs: Sequence[Value | None], count: int) -> list[Value | None]:
    return [*inputs, *[None] * (count - len(inputs))]


@computes("RNN")
def rnn(*inputs: Value | None, **options: Any) -> tuple[Value, ...]:
    def cell(side: _Direction, x: Value, hidden: Value) -> list[Value]:
        return [side.gate(0, x + side.recur(hidden, 0, 1))]

    return _layer(cell, ["Tanh"], _padded(inputs, 6), **options)


@computes("GRU")
def gru(*inputs: Value | None, linear_before_reset: int, **options: Any) -> tuple[Value, ...]:
    def cell(side: _Direction, x: Value, hidden: Value) -> list[Value]:
        count = 3 if linear_before_reset else 2
        given, recurrent = _split(x, 3), _split(side.recur(hidden, 0, count), count)
        update, reset = (side.gate(0, given[n] + recurrent[n]) for n in range(2))
        past = reset * recurrent[2] if linear_before_reset else side.recur(reset * hidden, 2, 1)
        return [(1 - update) * side.gate(1, given[2] + past) + update * hidden]

    return _layer(cell, ["Sigmoid", "Tanh"], _padded(inputs, 6), **options)


@computes("LSTM")
def lstm(*inputs: Value | None, input_forget: int, **options: Any) -> tuple[Value, ...]:
    *rest, peepholes = _padded(inputs, 8)

    def cell(side: _Direction, x: Value, hidden: Value, memory: Value) -> list[Value]:
        gates = _split(x + side.recur(hidden, 0, 4), 4)

        def gate(n: int, seen: Value) -> Value:
            peep = peepholes and _split(select(peepholes, 0, side.number), 3)[n] * seen
            return side.gate(0, gates[n] + peep if peep else gates[n])

        admit = gate(0, memory)
        memory = (1 - admit if input_forget else gate(2, memory)) * memory + admit * side.gate(1, gates[3])
        return [gate(1, memory) * side.activations[2](memory), memory]

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], rest, **options)
