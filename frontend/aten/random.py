"""Random operators. They have eager's distributions, but not its sequence of numbers."""

import math
from collections.abc import Callable
from typing import Any

from tcc.frontend.aten.checks import check
from tcc.frontend.aten.ordering import search
from tcc.frontend.aten.table import Refusal, widened
from tcc.relay_ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType
from tcc.relay_ir.graph import TensorType, Value, as_value
from tcc.relay_ir.ops.ordering import Sort
from tcc.relay_ir.ops.pointwise import ceil, exp, floor, minimum
from tcc.relay_ir.ops.random import integers, permutation, sample
from tcc.relay_ir.ops.reductions import Scan, extreme, fold
from tcc.relay_ir.ops.views import full, narrow
from tcc.relay_ir.symbolic import Dim

_DIGITS = {FLOAT16: 11, BFLOAT16: 8, FLOAT32: 24, FLOAT64: 53}


def sampler(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The rule takes the key and the result's type first."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def rule(*args: Any, random_key: Value, out: TensorType, **options: Any) -> Any:
            if any(type(x).__name__ == "Generator" for x in (*args, *options.values())):
                raise Refusal("a generator of its own; seed with torch.manual_seed")
            options.pop("generator", None)
            return function(random_key, out, *args, **options)

        widened(*names)(rule)
        return function

    return register


def _expect(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(rule)


def _draw(distribution: str, key: Value, out: TensorType, *parameters: Value) -> Value:
    _expect(out.dtype.is_float, f"{distribution} numbers need a floating-point dtype, not {out.dtype}")
    return sample(distribution, key, *out, *parameters)


@sampler("rand", "rand_like")
def rand(key: Value, out: TensorType, *like: Any) -> Value:
    """Rounded down for a 16-bit float, which would otherwise reach 1."""
    u = _draw("uniform", key, out)
    return floor(u * 2.0 ** _DIGITS[out.dtype]) * 2.0 ** -_DIGITS[out.dtype] if out.dtype.is_half else u


@sampler("uniform")
def uniform(key: Value, out: TensorType, x: Value, low: float = 0, high: float = 1) -> Value:
    _expect(low <= high, f"uniform_ needs from <= to, not {low} and {high}")
    result = (_draw("uniform", key, out) * (high - low) + low).cast(out.dtype).widened()
    return (result < out.dtype.convert(high)).where(result, low)


@sampler("randn", "randn_like")
def randn(key: Value, out: TensorType, *like: Any) -> Value:
    return _draw("normal", key, out)


@sampler("normal")
def normal(key: Value, out: TensorType, mean: Value | float, std: Value | float = 1, size: Any = None) -> Value:
    z = _draw("normal", key, out)
    if isinstance(std, Value):
        check(std >= 0, "normal expects all elements of std >= 0.0")
        std = std.cast(z.dtype)
    else:
        _expect(std >= 0, f"normal needs std >= 0, not {std}")
    return z * std + as_value(mean, z.dtype).cast(z.dtype)


@sampler("normal_functional")
def normal_like(key: Value, out: TensorType, x: Value, mean: float = 0, std: float = 1) -> Value:
    return normal(key, out, mean, std)


@sampler("log_normal")
def log_normal(key: Value, out: TensorType, x: Value, mean: float = 1, std: float = 2) -> Value:
    _expect(std > 0, f"log_normal_ needs std > 0, not {std}")
    return exp(normal(key, out, mean, std))


@sampler("exponential")
def exponential(key: Value, out: TensorType, x: Value, rate: float = 1) -> Value:
    _expect(rate > 0, f"exponential_ needs lambda > 0, not {rate}")
    return _draw("exponential", key, out) / rate


@sampler("cauchy")
def cauchy(key: Value, out: TensorType, x: Value, median: float = 0, sigma: float = 1) -> Value:
    _expect(sigma > 0, f"cauchy_ needs sigma > 0, not {sigma}")
    return Value.apply("tan", (_draw("uniform", key, out) - 0.5) * math.pi) * sigma + median


def _real(dtype: DType) -> DType:
    return FLOAT64 if dtype is FLOAT64 else FLOAT32


@sampler("geometric")
def geometric(key: Value, out: TensorType, x: Value, p: float) -> Value:
    _expect(0 < p < 1, f"geometric_ needs 0 < p < 1, not {p}")
    return ceil(sample("exponential", key, _real(out.dtype), out.shape) / -math.log1p(-p))


@sampler("bernoulli")
def bernoulli(key: Value, out: TensorType, x: Value, p: Value | float | None = None) -> Value:
    p = x if p is None else p
    if not isinstance(p, Value):
        _expect(0 <= p <= 1, f"bernoulli needs 0 <= p <= 1, not {p}")
        return sample("uniform", key, FLOAT32, out.shape) < p
    p = p.cast(_real(p.dtype))
    check((p >= 0) & (p <= 1), "bernoulli expects all elements of p between 0 and 1")
    return sample("uniform", key, p.dtype, out.shape) < p


@sampler("native_dropout")
def native_dropout(key: Value, out: TensorType, x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, full(x.shape, True, BOOL)
    kept = bernoulli(key, out, x, 1 - p)
    return x * kept.cast(x.dtype) * (1 / (1 - p) if p < 1 else 0), kept


@sampler("_standard_gamma")
def gamma(key: Value, out: TensorType, shape: Value, generator: None = None) -> Value:
    return _draw("gamma", key, out, shape)


@sampler("poisson")
def poisson(key: Value, out: TensorType, rate: Value, generator: None = None) -> Value:
    check(rate >= 0, "invalid Poisson rate, expected rate to be non-negative")
    return _draw("poisson", key, out, rate)


@sampler("randint", "randint_like")
def randint(key: Value, out: TensorType, *args: Any) -> Value:
    """The overloads put the tensor or the size before or after one or two bounds."""
    if any(isinstance(x, Value) for x in args[1:]):
        raise Refusal("a bound that is a tensor")
    *_, low, high = (0, *(x for x in args if not isinstance(x, Value | list)))
    return random_between(key, out, None, low, high)


@sampler("random.from")
def random_between(key: Value, out: TensorType, x: Any, low: int, high: Dim | None) -> Value:
    largest = 2 ** _DIGITS[out.dtype] if out.dtype.is_float else int(out.dtype.highest)
    high = largest + 1 if high is None else high
    if isinstance(high, int) and isinstance(low, int):
        fits = out.dtype.is_float or (out.dtype.lowest <= low and high <= largest + 1)
        _expect(low < high and fits, f"there are no random {out.dtype} numbers from {low} up to {high}")
        if out.dtype.is_float and max(-low, high - 1) > largest:
            raise Refusal(f"bounds beyond the integers that {out.dtype} holds")
    result = integers(key, out.shape, low, high)
    return result.cast(INT32) if out.dtype.size < 8 and out.dtype.is_float else result


@sampler("random.default", "random.to")
def random_below(key: Value, out: TensorType, x: Value, high: int | None = None) -> Value:
    return random_between(key, out, x, 0, high)


@sampler("randperm")
def randperm(key: Value, out: TensorType, size: Dim) -> Value:
    return permutation(key, out.shape[0])


@sampler("multinomial")
def multinomial(key: Value, out: TensorType, weights: Value, count: Dim, replacement: bool = False) -> Value:
    axis = weights.rank - 1
    top = fold("max", weights, [axis])
    valid = (fold("min", weights, [axis]) >= 0) & (top > 0) & (top < math.inf)
    problem = "multinomial expects weights that are finite, not negative and not all zero"
    check(valid, problem, RuntimeError, IndexError)
    if replacement and count != 1:
        edges = Scan("add", axis)(weights.cast(FLOAT64))
        points = sample("uniform", key, FLOAT64, out.shape) * narrow(edges, axis, edges.shape[axis] - 1, 1)
        return minimum(search(edges, points, right=True), edges.shape[axis] - 1)
    # Each category arrives after an exponential time at its weight's rate, and the earliest are taken.
    speeds = weights / top / sample("exponential", key, weights.dtype, weights.shape)
    if count == 1:
        return extreme("max", speeds, [axis])[1].cast(INT64)
    return narrow(Sort(axis, descending=True).results(speeds)[1], axis, 0, count)
