"""RNN, GRU and LSTM, as loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tcc.frontend.onnx.folding import conform
from tcc.frontend.onnx.registry import computes, one_of
from tcc.frontend.onnx.rules.activations import hard_sigmoid, softsign
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops import pointwise as ops
from tcc.relay_ir.ops.linear import matmul
from tcc.relay_ir.ops.movement import stack
from tcc.relay_ir.ops.recurrent import Activation, gates, gru_gates, lstm_cell, recur
from tcc.relay_ir.ops.views import full, narrow, permute, select, transpose

Product = Callable[[Value, Value], Value]
# Each function, with the defaults of the parameters that it takes: alpha, then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: (x >= alpha).where(x, 0), (1,)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1, 1)),
    "hardsigmoid": (lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "elu": (ops.elu, (1,)),
    "softsign": (softsign, ()),
    "softplus": (ops.softplus, ()),
}


@dataclass(frozen=True)
class _Direction:
    number: int
    weights: Value
    bias: Value
    activations: Sequence[Activation]
    multiply: Product

    def share(self, hidden: Value, first: int, count: int) -> Value:
        """The hidden state's share of some of the gates."""
        start, size = first * hidden.shape[1], count * hidden.shape[1]
        weights = transpose(narrow(self.weights, 0, start, size))
        return self.multiply(hidden, weights) + narrow(self.bias, 0, start, size)


def _functions(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    given = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        function, defaults = one_of(name.lower(), _ACTIVATIONS)
        parameters = [next(source, default) for source, default in zip(given, defaults, strict=False)]
        return lambda x: function(x, *parameters)

    return [bound(name) for name in names]


def _clipped(function: Activation, limit: float | None) -> Activation:
    return function if limit is None else lambda x: function(ops.clamp(x, -limit, limit))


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
    products: Callable[[int], Sequence[Product]] = lambda number: (matmul, matmul),
) -> tuple[Value, ...]:
    """`products` says how each direction multiplies its input, and its hidden state, by their weights."""
    x, w, r, bias, lengths, *initial = inputs
    x, initial = (transpose(x, 0, 1), [h and transpose(h, 0, 1) for h in initial]) if layout else (x, initial)
    (_, batch, _), size, each = x.shape, r.shape[2], len(default_activations)
    backwards = one_of(direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    if hidden_size not in (None, size) or w.shape[0] != len(backwards):
        raise ValueError("the weights do not fit hidden_size and direction")
    functions = _functions(activations or [*default_activations] * 2, activation_alpha, activation_beta)

    def run(number: int, reverse: bool) -> list[Value]:
        biases = gates(select(bias, 0, number) if bias else full((2 * w.shape[1],), 0, x.dtype), 2)
        of_input, of_hidden = products(number)
        shares = of_input(x, transpose(select(w, 0, number))) + biases[0]
        own = functions[number * each :][:each]
        # An LSTM's third function reads its memory, which is not clipped.
        own = [*(_clipped(f, clip) for f in own[:2]), *own[2:]]
        side = _Direction(number, select(r, 0, number), biases[1], own, of_hidden)
        first = [conform(select(h, 0, number), 0, batch) if h else full((batch, size), 0, x.dtype) for h in initial]
        return recur(partial(cell, side), shares, first, reverse, lengths and conform(lengths, 0, batch))

    rows, *states = zip(*(run(*pair) for pair in enumerate(backwards)), strict=True)
    y = stack(rows, 1)
    return permute(y, (2, 0, 1, 3)) if layout else y, *(stack(state, layout) for state in states)


def _padded(inputs: Sequence[Value | None], count: int) -> list[Value | None]:
    return [*inputs, *[None] * (count - len(inputs))]


@computes("RNN")
def rnn(*inputs: Value | None, **options: Any) -> tuple[Value, ...]:
    def cell(side: _Direction, x: Value, hidden: Value) -> list[Value]:
        return [side.activations[0](x + side.share(hidden, 0, 1))]

    return _layer(cell, ["Tanh"], _padded(inputs, 6), **options)


@computes("GRU")
def gru(*inputs: Value | None, linear_before_reset: int, **options: Any) -> tuple[Value, ...]:
    def cell(side: _Direction, x: Value, hidden: Value) -> list[Value]:
        count = 3 if linear_before_reset else 2
        (z, r, n), recurrent = gates(x, 3), gates(side.share(hidden, 0, count), count)

        def past(reset: Value) -> Value:
            return reset * recurrent[2] if linear_before_reset else side.share(reset * hidden, 2, 1)

        update, new = gru_gates(z + recurrent[0], r + recurrent[1], n, past, side.activations)
        return [(1 - update) * new + update * hidden]

    return _layer(cell, ["Sigmoid", "Tanh"], _padded(inputs, 6), **options)


@computes("LSTM")
def lstm(*inputs: Value | None, input_forget: int, **options: Any) -> tuple[Value, ...]:
    *rest, peepholes = _padded(inputs, 8)

    def cell(side: _Direction, x: Value, hidden: Value, memory: Value) -> list[Value]:
        admit, show, forget, new = gates(x + side.share(hidden, 0, 4), 4)
        peeps = gates(select(peepholes, 0, side.number), 3) if peepholes else ()
        return lstm_cell(admit, show, None if input_forget else forget, new, memory, side.activations, peeps)

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], rest, **options)
