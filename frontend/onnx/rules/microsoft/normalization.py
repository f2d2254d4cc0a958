"""Normalisation layers, with the residual or the embeddings that come before them."""

from collections.abc import Sequence

from onnx import TensorProto

from tcc.frontend.assumptions import is_at_most
from tcc.frontend.onnx.elements import dtype_of
from tcc.frontend.onnx.registry import MICROSOFT, UNOFFICIAL, axis_of, refuse, rule
from tcc.frontend.onnx.rules import normalization
from tcc.frontend.onnx.rules.microsoft.fused import plus
from tcc.relay_ir.dtypes import FLOAT32, INT32
from tcc.relay_ir.graph import Value
from tcc.relay_ir.ops.movement import take
from tcc.relay_ir.ops.normalization import affine, standardize
from tcc.relay_ir.ops.pointwise import rsqrt
from tcc.relay_ir.ops.reductions import fold, mean
from tcc.relay_ir.ops.views import full, narrow, squeeze

_TINY = 1e-12


def _by_root_mean_square(x: Value, axes: Sequence[int], scale: Value, epsilon: float) -> tuple[Value, Value]:
    factor = rsqrt(mean(x * x, axes) + epsilon)
    return x * factor * scale.cast(x.dtype), factor


@rule(f"{UNOFFICIAL}.LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, ...]:
    """As ONNX Runtime has it before opset 17, where the result has the scale's type."""
    y, *statistics = normalization.layer_norm(
        x.widened(), scale, bias, axis=axis, epsilon=epsilon, stash_type=stash_type
    )
    return y.cast(scale.dtype), *statistics


@rule(f"{UNOFFICIAL}.SimplifiedLayerNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = TensorProto.FLOAT
) -> tuple[Value, Value]:
    y, factor = _by_root_mean_square(x.widened(), range(axis_of(axis, x.rank), x.rank), scale, epsilon)
    return y.cast(scale.dtype), factor.cast(dtype_of(stash_type))


@rule(f"{MICROSOFT}.SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _TINY,
) -> tuple[Value, ...]:
    total = plus(plus(x.widened(), bias), skip)
    y, centre, factor = standardize(total, [x.rank - 1], epsilon)
    y = affine(y, scale.widened(), shift and shift.widened())
    return y.cast(x.dtype), centre.cast(FLOAT32), factor.cast(FLOAT32), total.cast(x.dtype)


@rule(f"{MICROSOFT}.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = _TINY
) -> tuple[Value, ...]:
    total = plus(plus(x.widened(), bias), skip)
    y, factor = _by_root_mean_square(total, [x.rank - 1], scale, epsilon)
    return y.cast(x.dtype), full(factor.shape, 0, FLOAT32), factor.cast(FLOAT32), total.cast(x.dtype)


@rule(f"{MICROSOFT}.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = _TINY,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    refuse({f"mask_index_type {mask_index_type}": mask_index_type not in (0, 1)})
    batch, length = ids.shape
    if position_ids is None and not is_at_most(length, positions.shape[0]):
        raise ValueError(f"it has embeddings for only {positions.shape[0]} positions")
    places = narrow(positions, 0, 0, length) if position_ids is None else take(positions, 0, position_ids)
    total = plus(
        plus(take(words, 0, ids).widened(), places), segment_ids and segments and take(segments, 0, segment_ids)
    )
    y = affine(standardize(total, [2], epsilon)[0], scale.widened(), shift.widened())
    lengths = squeeze(fold("add", mask.eq(1).cast(INT32), [1]), [1]) if mask else full((batch,), 0, INT32)
    return y.cast(words.dtype), lengths, total.cast(words.dtype)
