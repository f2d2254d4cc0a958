"""MXNet's opperf rows, each written as its PyTorch equivalent."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.distributions import assert_same_distribution
from benchmarks.operators.cases import Function, Row, noise, read_rows

_TENSORS = ("data", "lhs", "rhs", "weight", "bias", "gamma", "beta", "moving_mean", "moving_var")
_STATISTICS = ("moving_mean", "moving_var")
_SMALLER = {10: 6, 32: 2, 100: 20, 256: 12, 1000: 30, 1024: 35, 10000: 301, 196608: 3 * 12 * 12}


def _dot(lhs: Tensor, rhs: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return (lhs.mT if transpose_a else lhs) @ (rhs.mT if transpose_b else rhs)


def _leaky_relu(data: Tensor, gamma: Any = None, *, act_type: str, slope: float = 0.25) -> Tensor:
    if act_type == "prelu":
        return F.prelu(data, gamma.flatten())
    return F.selu(data) if act_type == "selu" else (F.elu if act_type == "elu" else F.leaky_relu)(data, slope)


def _prod(data: Tensor, axis: Any) -> Tensor:
    return data.prod(axis) if isinstance(axis, int) else data.prod()


def _cbrt(data: Tensor) -> Tensor:
    return data.sign() * data.abs().pow(1 / 3)


_FUNCTIONS: dict[str, Function] = {
    "BatchNorm": lambda data, gamma, beta, mean, variance: F.batch_norm(data, mean, variance, gamma, beta, True),
    "Convolution": lambda data, weight, bias, *, stride, pad, dilate: F.conv1d(data, weight, bias, stride, pad, dilate),
    "Dropout": lambda data, *, p: F.dropout(data, p),
    "FullyConnected": lambda data, weight, bias, *, flatten: F.linear(data.flatten(1 if flatten else -1), weight, bias),
    "LeakyReLU": _leaky_relu,
    "Pooling": lambda data, *, kernel, stride, pad: F.avg_pool1d(data, kernel, stride, pad),
    "argmax_channel": lambda data: data.argmax(1),
    "cbrt": _cbrt,
    "rcbrt": lambda data: _cbrt(data).reciprocal(),
    "gamma": lambda data: data.lgamma().exp(),
    "hard_sigmoid": lambda data, *, alpha, beta: (data * alpha + beta).clamp(0, 1),
    "softmax": lambda data, *, axis, temperature: (data / temperature).softmax(axis),
    "log_softmax": lambda data, *, axis, temperature: (data / temperature).log_softmax(axis),
    "softsign": F.softsign,
    "mean": lambda data, *, axis: data.mean(axis),
    "nansum": lambda data, *, axis: data.nansum(axis),
    "prod": _prod,
    "nanprod": lambda data, *, axis: _prod(torch.where(data.isnan(), 1, data), axis),
    "shuffle": lambda data: data[torch.randperm(len(data))],
    "size_array": lambda data: torch.tensor([data.numel()]),
    **dict.fromkeys(("max", "max_axis"), lambda data, *, axis: data.amax(axis)),
    **dict.fromkeys(("min", "min_axis"), lambda data, *, axis: data.amin(axis)),
    **dict.fromkeys(("sum", "sum_axis"), lambda data, *, axis: data.sum(axis)),
    **dict.fromkeys(("dot", "batch_dot"), _dot),
    **dict.fromkeys(("Flatten", "flatten"), lambda data: data.flatten(1)),
}
# The other operators have a function in torch, by this name or by their own.
_NAMES = {
    "BlockGrad": "detach", "stop_gradient": "detach", "make_loss": "clone", "identity": "clone", "gammaln": "lgamma",
    "degrees": "rad2deg", "radians": "deg2rad", "rint": "round", "plus": "add", "minus": "sub", "mod": "fmod",
    "power": "pow", "equal": "eq", "lesser": "lt", "lesser_equal": "le",
}  # fmt: skip

# Each maps normal numbers into an operator's domain.
_DOMAINS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("arccos", "arcsin", "arctanh"), lambda x: x.sin() * 0.99),
    **dict.fromkeys(("log", "log10", "log1p", "log2", "sqrt", "rsqrt", "power"), lambda x: x.abs() + 0.01),
    **dict.fromkeys(("gamma", "gammaln", "moving_var"), lambda x: x.abs() * 2 + 0.01),
    **dict.fromkeys(("equal", "not_equal", "logical_and", "logical_or", "logical_xor", "logical_not"), torch.round),
    **dict.fromkeys(("div", "mod", "reciprocal", "rcbrt", "Dropout"), lambda x: x + x.sign() * 0.01),
    "arccosh": lambda x: x.abs() + 1.01,
    "prod": lambda x: (x / 1000).exp(),
    "nanprod": lambda x: torch.where(x.abs() > 2, torch.nan, (x / 1000).exp()),
    "nansum": lambda x: torch.where(x.abs() > 2, torch.nan, x),
}


def _gamma(size: Sequence[int], alpha: Tensor, beta: Tensor) -> Tensor:
    return torch._standard_gamma(alpha.expand(size)) * beta


def _generalized_negative_binomial(size: Sequence[int], mu: Tensor, alpha: Tensor) -> Tensor:
    return torch.poisson(torch.where(alpha > 0, _gamma(size, 1 / alpha.clamp(min=1e-6), alpha * mu), mu))


# With MXNet's defaults. The parameters are the inputs, so nothing about them is known at compile time.
_SAMPLERS: dict[str, tuple[Function, dict[str, float]]] = {
    "uniform": (lambda size, low, high: torch.rand(size) * (high - low) + low, {"low": 0, "high": 1}),
    "normal": (lambda size, mu, sigma: torch.randn(size) * sigma + mu, {"mu": 0, "sigma": 1}),
    "exponential": (lambda size, lam: torch.empty(size).exponential_() / lam, {"lam": 1}),
    "gamma": (_gamma, {"alpha": 1, "beta": 1}),
    "poisson": (lambda size, lam: torch.poisson(lam.expand(size)), {"lam": 1}),
    "negative_binomial": (lambda size, k, p: torch.poisson(_gamma(size, k, (1 - p) / p)), {"k": 1, "p": 1}),
    "generalized_negative_binomial": (_generalized_negative_binomial, {"mu": 1, "alpha": 1}),
}


def rows(small: bool) -> list[Row]:
    """A row that lists several pairs of shapes gives one for each."""
    return [row for logged in read_rows("opperf.jsonl") for row in _rows(logged, small)]


def _rows(logged: dict[str, Any], small: bool) -> Iterator[Row]:
    operator, given = logged["op"], logged["inputs"]
    if operator.startswith(("random_", "sample_")):
        yield _sampler(operator, given | {"shape": _sized(given["shape"], small)})
    elif isinstance(given.get("lhs", [0])[0], list):
        for lhs, rhs in zip(given["lhs"], given["rhs"], strict=True):
            yield _operator(operator, {"lhs": lhs, "rhs": rhs}, logged["has_backward"], small)
    else:
        yield _operator(operator, given, logged["has_backward"], small)


def _sized(shape: Sequence[int], small: bool) -> list[int]:
    return [_SMALLER.get(n, n) if small else n for n in shape]


def _describe(given: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}".replace(" ", "") for name, value in given.items())


def _operator(operator: str, given: dict[str, Any], has_backward: bool, small: bool) -> Row:
    name = operator.removeprefix("broadcast_").removeprefix("elemwise_")
    shapes = {key: _sized(given[key], small) for key in _TENSORS if isinstance(given.get(key), list)}
    options = {}
    if function := _FUNCTIONS.get(name):
        options = {key: given[key] for key in inspect.signature(function).parameters if key in given.keys() - shapes}
    function = function or getattr(torch, _NAMES.get(name, name))

    def inputs() -> tuple[Tensor, ...]:
        domains = [_DOMAINS.get(key if key in _STATISTICS else name, lambda x: x) for key in shapes]
        return tuple(domains[n](noise(shape, seed=n)) for n, shape in enumerate(shapes.values()))

    differentiated = len(shapes.keys() - _STATISTICS) if has_backward else 0
    compare = {"Dropout": _compare_dropout, "shuffle": _compare_shuffle}.get(name)
    detail = _describe(shapes | options)
    return Row("opperf", operator, detail, lambda *args: function(*args, **options), inputs, differentiated, compare)


def _sampler(operator: str, given: dict[str, Any]) -> Row:
    family, _, name = operator.partition("_")
    shape = given["shape"]
    if name == "randint":
        function, parameters = lambda size: torch.randint(given["low"], given["high"], size), dict[str, float]()
    else:
        function, parameters = _SAMPLERS[name]

    def inputs() -> tuple[Tensor, ...]:
        values = (given.get(key, default) for key, default in parameters.items())
        return tuple(torch.tensor(value, dtype=torch.float32).view(-1, 1, 1) for value in values)

    count = len(given[next(iter(parameters))]) if family == "sample" else 1
    return Row("opperf", operator, _describe(given), partial(function, [count, *shape]), inputs, 0, _compare_draws)


def _compare_draws(actual: Tensor, expected: Tensor, inputs: Sequence[Tensor]) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_distribution(ours, theirs)


def _compare_dropout(actual: Tensor, expected: Tensor, inputs: Sequence[Tensor]) -> None:
    ours, theirs = actual / inputs[0], expected / inputs[0]
    assert ours.unique().equal(theirs.unique()), "the elements are scaled by other factors"
    assert_same_distribution(ours, theirs)


def _compare_shuffle(actual: Tensor, expected: Tensor, inputs: Sequence[Tensor]) -> None:
    assert actual.unique(dim=0).equal(expected.unique(dim=0)), "the rows are not the input's"
    places = [inputs[0][:, 0].argsort()[x[:, 0].argsort().argsort()] for x in (actual, expected)]
    assert_same_distribution(*(each - torch.arange(len(each)) for each in places))
