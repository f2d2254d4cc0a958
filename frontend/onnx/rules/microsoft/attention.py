"""ONNX Runtime's attention operators and rotary embedding. Inside, tensors are [batch, heads, length, size]."""

import math
from collections.abc import Sequence
from typing import Any

from tcc.frontend.assumptions import is_equal
from tcc.frontend.onnx.folding import broadcastable, conform, dims, number
from tcc.frontend.onnx.registry import MICROSOFT, computes, refuse
from tcc.frontend.onnx.rules.linear import matmul
from tcc.frontend.onnx.rules.microsoft.fused import plus
from tcc.frontend.onnx.rules.microsoft.quantized import matmul_to_float
from tcc.frontend.onnx.rules.shapes import concat, pieces
from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import linear
from tcc.relay_ir.ops.movement import Scatter, pad_axis, stack, take
from tcc.relay_ir.ops.pointwise import exp, maximum, tanh
from tcc.relay_ir.ops.reductions import fold, softmax
from tcc.relay_ir.ops.resampling import repeat_each
from tcc.relay_ir.ops.views import along, flip, full, iota, narrow, reshape, select, split, transpose, unsqueeze
from tcc.relay_ir.symbolic import Dim
from tcc.relay_ir.symbolic import maximum as larger

_MASKED = -10000.0


def _by_heads(x: Value, heads: Dim) -> Value:
    size = x.shape[2] // heads
    return transpose(reshape(conform(x, 2, heads * size), (*x.shape[:2], heads, size)), 1, 2)


def _joined(y: Value) -> Value:
    return reshape(transpose(y, 1, 2), (y.shape[0], y.shape[2], y.shape[1] * y.shape[3]))


def _scale(q: Value, scale: float) -> float:
    return scale or 1 / math.sqrt(number(as_value(q.shape[-1])))


def _fitted(bias: Value, q: Value, keys: Dim) -> Value:
    """With the sizes of the scores spelled as those are."""
    return broadcastable(conform(bias, -1, keys), q, skip=1)[0]


def _visible(mask: Value, batch: Dim, keys: Dim) -> Value:
    """From flags for each key or each pair; or from the end of each row's keys, and then perhaps their starts."""
    refuse({"a mask of four axes": mask.rank > 3})
    if mask.rank > 1:
        return (unsqueeze(mask, 1) if mask.rank == 3 else unsqueeze(unsqueeze(mask, 1), 1)) > 0
    at, bounds = iota(keys), mask.cast(INT64)
    if is_equal(mask.shape[0], batch):
        return at < along(conform(bounds, 0, batch), 0, 4)
    refuse({"a mask that also has the starts of the queries": not is_equal(mask.shape[0], 2 * batch)})
    end, start = (along(part, 0, 4) for part in pieces(bounds, 0, [batch, batch]))
    return (at >= start) & (at < end)


def _attend(
    q: Value,
    new: Sequence[Value],
    past: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
) -> tuple[Value, Value, Value]:
    """The result with its heads joined, and all keys and values."""
    k, v = (concat(*pair, axis=2) for pair in zip(past, new, strict=True)) if past else new
    k, v = (conform(conform(x, 0, q.shape[0]), 2, k.shape[2]) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    bias = bias and _fitted(bias, q, keys)
    if mask:
        visible = _fitted(_visible(mask, q.shape[0], keys), q, keys)
        bias = plus(visible.where(0, as_value(mask_filter_value, q.dtype)), bias)
    is_square = not past and queries == keys
    if unidirectional and not is_square:
        # A lone query sees every key.
        later = (iota(keys) > iota(queries, 0, 2) + (past[0].shape[2] if past else 0)) & (as_value(queries) > 1)
        bias = later.where(-math.inf, bias or as_value(0, q.dtype))
    return _joined(linear.attention(q, k, v, bias, _scale(q, scale), bool(unidirectional and is_square))), k, v


def _self_attend(
    qkv: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[Dim] = (),
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    **options: Any,
) -> tuple[Value, ...]:
    refuse({"past_present_share_buffer": past_present_share_buffer, "do_rotary": do_rotary})
    q, *new = (_by_heads(x, num_heads) for x in pieces(qkv, 2, qkv_hidden_sizes or [qkv.shape[2] // 3] * 3))
    y, k, v = _attend(q, new, [select(past, 0, n) for n in range(2)] if past else [], mask, bias, **options)
    return (y, stack([k, v], 0)) if k.shape == v.shape else (y,)


@computes(f"{MICROSOFT}.Attention", widen=False)
def attention(
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **options: Any,
) -> tuple[Value, ...]:
    qkv = plus(matmul(x, w), bias)
    return _self_attend(qkv, mask, past and past.widened(), attention_bias and attention_bias.widened(), **options)


@computes(f"{MICROSOFT}.QAttention", widen=False)
def quantized_attention(
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    **options: Any,
) -> tuple[Value, ...]:
    qkv = matmul_to_float(x, w, x_scale.widened(), w_scale.widened(), x_zero, w_zero, bias.widened())
    return tuple(y.cast(bias.dtype) for y in _self_attend(qkv, mask, past and past.widened(), None, **options))


@computes(f"{MICROSOFT}.MultiHeadAttention")
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    *,
    num_heads: int,
    outputs: list[bool],
    **options: Any,
) -> tuple[Value, ...]:
    def unpacked(x: Value) -> list[Value]:
        batch, length, heads, count, size = x.shape
        return [reshape(select(x, 3, n), (batch, length, heads * size)) for n in range(number(as_value(count)))]

    refuse({"the output qk": any(outputs[3:])})
    parts = unpacked(q) if k is None else [q, *unpacked(k)] if v is None else [q, k, v]
    widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in parts]
    # Keys and values that come in heads are a cache, and have their bias already.
    pairs = zip(parts, pieces(bias, 0, widths) if bias else [None] * 3, strict=True)
    q, *new = (_by_heads(plus(x, own), num_heads) if x.rank == 3 else x for x, own in pairs)
    return _attend(q, new, [x for x in (past_k, past_v) if x], mask, attention_bias, **options)


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """For positions [batch, length]. The tables have a column for each pair that turns; the rest of a head stays."""
    pairs, member = cos.shape[1], 4 if interleaved else 3
    turning, rest = split(x, 3, [2 * pairs, x.shape[3] - 2 * pairs])
    cos, sin = (unsqueeze(unsqueeze(take(table, 0, positions), 1), member) for table in (cos, sin))
    paired = reshape(turning, (*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))))
    paired, cos, sin = broadcastable(paired, cos, iota(2, member, 5).eq(0).where(-sin, sin))
    return concat(reshape(paired * cos + flip(paired, member) * sin, turning.shape), rest, axis=3)


@computes(f"{MICROSOFT}.RotaryEmbedding")
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Value:
    refuse({"is_packed_batching": is_packed_batching, "a scale": scale != 1})
    heads = x if x.rank == 4 else _by_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    cos, sin = (narrow(table, 1, 0, (rotary_embedding_dim or heads.shape[3]) // 2) for table in (cos, sin))
    if positions.rank < 2:  # the first of a run
        positions = reshape(positions, (1, 1)) + iota(heads.shape[2])
    y = _rotated(heads, positions, cos, sin, interleaved)
    return y if x.rank == 4 else _joined(y)


@computes(f"{MICROSOFT}.GroupQueryAttention")
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    smooth_softmax: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 0,
    **others: Any,
) -> tuple[Value, ...]:
    """`last` is the place of each row's last token. A cache may have room to spare, which the new tokens then fill."""
    idle: dict[str, Any] = dict.fromkeys(("sliding_window_cache", "qk_output", "kv_cache_bit_width"), 0)
    idle |= dict.fromkeys(("k_quant_type", "v_quant_type"), "NONE")
    refuse({f"the attribute {name}": value != idle.get(name) for name, value in others.items()})
    batch, count = q.shape[:2]
    if k is None or v is None:
        size = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = pieces(q, 2, [num_heads * size, kv_num_heads * size, kv_num_heads * size])
    q = _by_heads(q, num_heads)
    k, v = (_by_heads(conform(conform(x, 0, batch), 1, count), kv_num_heads) for x in (k, v))
    lengths = along(conform(along(last.cast(INT64), 0, 1), 0, batch), 0, 4) + 1
    cached = maximum(lengths - count, 0)  # a prompt that is padded is shorter than its count
    places = cached + iota(count, 0, 2)
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs the tables of cosines and sines")
        at = positions or reshape(places, (batch, count))
        q, k = (_rotated(x, at, cos, sin, rotary_interleaved) for x in (q, k))
    keys = larger(dims(total)[0], past_k.shape[2] if past_k else 0)
    k, v = (_appended(past, new, cached, places, keys) for past, new in ((past_k, k), (past_v, v)))
    visible = (iota(keys) < lengths) & (iota(keys) <= places) if causal else iota(keys) < lengths
    if local_window_size >= 0:
        visible &= iota(keys) > places - local_window_size
    bias = bias and _fitted(pad_axis(bias, 3, 0, keys - bias.shape[3]), q, keys)
    bias = visible.where(bias or as_value(0, q.dtype), -math.inf)
    sinks = along(sinks, 1, 4) if sinks else as_value(0, q.dtype) if smooth_softmax == 1 else None
    if softcap or sinks:
        return _joined(_spelled_out(q, k, v, bias, _scale(q, scale), softcap, sinks)), k, v
    return _joined(linear.attention(q, k, v, bias, _scale(q, scale))), k, v


def _appended(past: Value | None, new: Value, cached: Value, places: Value, size: Dim) -> Value:
    """The tokens that each row has cached, then the new ones, then zeros."""
    if past is None:
        return Scatter(2)(full((*new.shape[:2], size, new.shape[3]), 0, new.dtype), places, new)
    past = pad_axis(conform(conform(past, 0, new.shape[0]), 3, new.shape[3]), 2, 0, size - past.shape[2])
    return Scatter(2)((iota(size, 0, 2) < cached).where(past, 0), places, new)


def _spelled_out(q: Value, k: Value, v: Value, bias: Value, scale: float, softcap: float, sinks: Value | None) -> Value:
    """For what the attention kernel lacks. A sink is a score that takes its share of the softmax, and has no value."""
    k, v = (repeat_each(x, 1, q.shape[1] // x.shape[1]) for x in (k, v))
    scores = linear.matmul(q, transpose(k)) * scale
    scores = (tanh(scores / softcap) * softcap if softcap else scores) + bias
    if sinks is None:
        return linear.matmul(fold("max", bias, [3]).eq(-math.inf).where(0, softmax(scores, 3)), v)
    top = maximum(fold("max", scores, [3]), sinks)
    weights = exp(scores - top)
    return linear.matmul(weights / (fold("add", weights, [3]) + exp(sinks - top)), v)
