"""Random operators. They have the distributions that ONNX defines, and a sequence of numbers of their own."""

from collections.abc import Callable, Sequence

from tcc.frontend.onnx.elements import Tensor, dtype_of, stored
from tcc.frontend.onnx.folding import number_if_known
from tcc.frontend.onnx.registry import rule
from tcc.frontend.onnx.rules.shapes import sizes_of
from tcc.relay_ir.dtypes import BOOL, FLOAT32, DType
from tcc.relay_ir.graph import TensorType, Value, as_value
from tcc.relay_ir.ops.random import sample
from tcc.relay_ir.ops.reductions import extreme
from tcc.relay_ir.ops.views import full, reshape, squeeze, unsqueeze

Key = Callable[[float | None], Value]


def _type(like: Tensor | None, shape: Sequence[int], dtype: int | None) -> TensorType:
    x = stored(like)
    result = TensorType(x.dtype if dtype is None else dtype_of(dtype), x.shape if x else tuple(sizes_of(shape)))
    if not result.dtype.is_float:
        raise ValueError(f"it draws floats, not {result.dtype}")
    return result


@rule("RandomNormal", "RandomNormalLike")
def normal(
    like: Tensor | None = None,
    *,
    key: Key,
    mean: float,
    scale: float,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
) -> Value:
    out = _type(like, shape, dtype)
    return (sample("normal", key(seed), *out) * scale + mean).cast(out.dtype)


@rule("RandomUniform", "RandomUniformLike")
def uniform(
    like: Tensor | None = None,
    *,
    key: Key,
    low: float,
    high: float,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
) -> Value:
    out = _type(like, shape, dtype)
    y = (sample("uniform", key(seed), *out) * (high - low) + low).cast(out.dtype).widened()
    return y.eq(out.dtype.convert(high)).where(low, y).cast(out.dtype)


@rule("Bernoulli")
def bernoulli(chances: Value, *, key: Key, dtype: int | None = None, seed: float | None = None) -> Value:
    result: DType = chances.dtype if dtype is None else dtype_of(dtype)
    return (sample("uniform", key(seed), *chances.type) < chances.widened()).cast(result)


@rule("Multinomial")
def multinomial(logits: Value, *, key: Key, sample_size: int, dtype: int, seed: float | None = None) -> Value:
    """By the largest of the logits after Gumbel's noise."""
    rows, classes = logits.shape
    waits = sample("exponential", key(seed), logits.dtype, (rows, sample_size, classes))
    _, chosen = extreme("max", unsqueeze(logits.widened(), 1) - Value.apply("log", waits), [2])
    return squeeze(chosen, [2]).cast(dtype_of(dtype))


@rule("Dropout")
def dropout(
    x: Tensor,
    ratio: Value | float | None = None,
    training: Value | None = None,
    *,
    opset: int,
    key: Key,
    seed: int | None = None,
) -> tuple:
    data, is_off = stored(x), training is None or number_if_known(training) in (False,)
    if training is None or is_off or (isinstance(ratio, Value) and number_if_known(ratio) == 0):
        return x, full(data.shape, 1, BOOL if opset >= 10 else data.dtype)
    if not isinstance(x, Value):
        raise ValueError("it does not train in types such as float8")
    share = reshape(training, ()).where(reshape(as_value(ratio or 0.5, FLOAT32), ()).cast(x.dtype.widened), 0)
    kept = sample("uniform", key(seed), *x.type) >= share
    return (x.widened() * kept.cast(share.dtype) * (1 / (1 - share))).cast(x.dtype), kept
