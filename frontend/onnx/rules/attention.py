"""The Attention operator. Its rarer options are left to the function by which ONNX defines it."""

import math
from typing import Any

from onnx import TensorProto

from tcc.frontend.assumptions import is_at_most
from tcc.frontend.onnx.folding import broadcastable, conform, number
from tcc.frontend.onnx.registry import rule
from tcc.frontend.onnx.rules.shapes import concat
from tcc.relay_ir.dtypes import FLOAT32
from tcc.relay_ir.graph import Value, as_value
from tcc.relay_ir.ops import linear
from tcc.relay_ir.ops.views import iota, reshape, transpose


def _by_heads(x: Value, heads: Any) -> Value:
    return transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2) if x.rank == 3 else x


@rule("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    outputs: list[bool],
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: int = TensorProto.FLOAT,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:
    is_float32 = q.dtype is v.dtype is FLOAT32 and softmax_precision == TensorProto.FLOAT
    if not is_float32 or lengths or softcap or any(outputs[3:]) or max(left_window_size, right_window_size) >= 0:
        return NotImplemented
    queries, k, v = _by_heads(q, q_num_heads), _by_heads(k, kv_num_heads), _by_heads(v, kv_num_heads)
    k, v = (new if past is None else concat(past, new, axis=2) for past, new in ((past_k, k), (past_v, v)))
    k, v = (conform(conform(x, 0, q.shape[0]), 2, k.shape[2]) for x in (k, v))
    if (bias := linear.mask_as_bias(mask, q)) is not None:
        if not is_at_most(k.shape[2], bias.shape[-1]):  # a short mask hides the remaining keys
            return NotImplemented
        bias = broadcastable(conform(bias, -1, k.shape[2]), queries, skip=1)[0]
    if is_causal and past_k:
        later = iota(k.shape[2]) > iota(queries.shape[2], 0, 2) + past_k.shape[2]
        bias = later.where(-math.inf, bias or as_value(0, FLOAT32))
    scale = 1 / math.sqrt(number(as_value(queries.shape[3]))) if scale is None else scale
    y = linear.attention(queries, k, v, bias, scale, bool(is_causal and not past_k))
    return reshape(transpose(y, 1, 2), (*q.shape[:2], y.shape[1] * y.shape[3])) if q.rank == 3 else y, k, v
