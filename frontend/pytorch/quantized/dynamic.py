"""The layers of `quantize_dynamic`, which choose the scale of their input in each call.

That choice is written in the IR, since a recurrent layer makes it inside its loop.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tcc.frontend.aten import linear as products
from tcc.frontend.aten.table import RULES, Operands, Refusal, Rule
from tcc.frontend.pytorch.quantized import weights
from tcc.frontend.pytorch.quantized.codes import Grid, marked
from tcc.frontend.pytorch.quantized.operators import operator
from tcc.relay_ir.dtypes import FLOAT32, FLOAT64, UINT8
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.pointwise import clamp, maximum, minimum, rint
from tcc.relay_ir.ops.quantization import dequantize
from tcc.relay_ir.ops.reductions import fold
from tcc.relay_ir.ops.views import reshape

aten = torch.ops.aten
Apply = Callable[..., Any]
"""Performs an operator, given with its arguments, by another rule than its own."""
DYNAMIC: dict[str, Callable[..., Any]] = {}
"""Each takes an `Apply`, and then its operator's arguments."""

_LEAST_SCALE, _SCALE_OF_ZEROS = 6.1e-5, 0.1


def _quantized(x: Value, reduce_range: bool) -> tuple[Value, Value, Value]:
    """The codes, scale and zero point for a range that covers the tensor and zero."""
    top = 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
    low = minimum(reshape(fold("min", x, range(x.rank)), ()), 0).cast(FLOAT64)
    high = maximum(reshape(fold("max", x, range(x.rank)), ()), 0).cast(FLOAT64)
    exact = high.eq(low).where(_SCALE_OF_ZEROS, (high - low) / top)
    scale, zero = maximum(exact, _LEAST_SCALE).cast(FLOAT32), rint(-low / exact).cast(FLOAT32)
    return rint(clamp(x * (1 / scale) + zero, 0, 255)).cast(UINT8), scale, zero.cast(UINT8)


def _rounded(x: Value, reduce_range: bool) -> Value:
    return dequantize(*_quantized(x, reduce_range))


def _product(weight: weights.Weight, reduce_range: bool) -> Callable[..., Value]:
    if weight.scales is None:  # 16-bit floats
        return products.linear
    return lambda x, *rest: products.linear(_rounded(x, reduce_range), *rest)


def _rule(function: Callable[..., Any]) -> Rule:
    return Rule(function, Operands.KEPT, frozenset())


@operator("quantize_per_tensor_dynamic.default", table=DYNAMIC)
def quantize(apply: Apply, x: Tensor, dtype: torch.dtype, reduce_range: bool) -> Tensor:
    """Only its codes can be read."""
    if dtype != torch.quint8:
        raise Refusal(str(dtype))
    codes = apply(aten._to_copy.default, _rule(lambda x: _quantized(x, reduce_range)[0]), (x,), {"dtype": torch.uint8})
    return marked(codes, Grid(math.nan, 0, dtype))


@operator("quantized::linear_dynamic", "quantized::linear_dynamic_fp16", table=DYNAMIC)
def linear(apply: Apply, x: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    weight = weights.linear_weight(packed)
    if weight.scales is not None:
        x = apply(aten.clone.default, _rule(partial(_rounded, reduce_range=reduce_range)), (x,), {})
    return aten.linear(x, weight.real(), weight.bias)


@operator("quantized::linear_relu_dynamic", "quantized::linear_relu_dynamic_fp16", table=DYNAMIC)
def linear_relu(*args: Any) -> Tensor:
    return linear(*args).relu()


def _recurrent(
    name: str, apply: Apply, x: Tensor, state: Any, cells: list[tuple[list[weights.Weight], bool]], *options: Any
) -> Any:
    flat = []
    for pair, _ in cells:
        flat += [weight.real() for weight in pair]
        flat += [x.new_zeros(each.codes.shape[0]) if each.bias is None else each.bias for each in pair]
    rule = _rule(partial(RULES[f"{name}.input"].function, product=_product(cells[0][0][0], cells[0][1])))
    return apply(getattr(aten, name).input, rule, (x, state, flat, True, *options), {})


def _layers(name: str, apply: Apply, x: Tensor, state: Any, packed: Any, biased: bool, *options: Any, **_: Any) -> Any:
    return _recurrent(name, apply, x, state, list(map(weights.cell_weights, packed)), *options)


def _cell(name: str, apply: Apply, x: Tensor, state: Any, from_input: Any, from_hidden: Any, *biases: Any) -> Any:
    """One step of a layer. The biases are packed with the weights too."""
    cells = [([weights.linear_weight(from_input), weights.linear_weight(from_hidden)], True)]
    first = [each[None] for each in state] if name == "lstm" else state[None]
    _, *last = _recurrent(name, apply, x[None], first, cells, 1, 0.0, False, False, False)
    return tuple(each[0] for each in last) if name == "lstm" else last[0][0]


DYNAMIC |= {f"quantized_{name}.input": partial(_layers, name) for name in ("lstm", "gru")}
DYNAMIC |= {
    f"quantized::quantized_{name}_cell_dynamic": partial(_cell, name)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
