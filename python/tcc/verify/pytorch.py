"""Decides whether a compiled module agrees with the eager model: in structure, shapes, dtypes, values and writes."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_is_leaf, tree_map_only

# Relative and absolute tolerance. The absolute one is for values of magnitude 1, and grows with larger ones.
_TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (2e-3, 2e-3),
    torch.bfloat16: (1.6e-2, 1.6e-2),
}
# Beyond this typical magnitude, the absolute tolerance would hide errors in a tensor's small elements.
_LARGEST_SCALE = 1000
# Two equally careful orders of summation do not err by the same amount, only by about the same.
_ROUNDING_SLACK = 2


def copy_inputs(inputs: Any) -> Any:
    """A copy that keeps strides, offsets and shared storage, which `Tensor.clone` does not."""
    return copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.detach, inputs))


def copy_model(model: Any) -> Any:
    """A copy of a module, or of a method with its module. A function is returned as it is."""
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, nn.Module):
        return model
    # deepcopy refuses computed tensors, such as the weight that weight_norm leaves on a layer.
    computed = {
        id(value): value.detach().clone()
        for layer in owner.modules()
        for value in vars(layer).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed)


def assert_agrees(
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> float:
    """Call both on copies of the inputs. Returns the largest difference, or raises AssertionError at the worst one."""
    expected = _observe(copy_model(eager), args, kwargs)
    actual = _observe(compiled, args, kwargs)

    @cache
    def exact() -> dict[str, Any]:
        return _observe_in_float64(eager, args, kwargs)

    if actual.keys() != expected.keys():
        raise AssertionError(
            f"the results differ in structure: tcc has {', '.join(actual)}; eager has {', '.join(expected)}"
        )
    return max(_compare(name, actual[name], expected[name], exact, rtol, atol) for name in expected)


def departs(
    actual: torch.Tensor, expected: torch.Tensor, rtol: float | None, atol: float | None, is_coarse: bool
) -> bool:
    """Whether a tensor is beyond the tolerance. The coarse one is relative to the largest element, not to each."""
    if is_coarse and expected.is_floating_point() and expected.numel():
        usual_rtol, usual_atol = _TOLERANCES[expected.dtype]
        atol = (usual_atol if atol is None else atol) + (rtol or usual_rtol) * _magnitude(expected).max().item()
    try:
        _compare("", actual, expected, dict, rtol, atol)
    except AssertionError:
        return True
    return False


def _observe(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All that a caller can see after one call, by name."""
    args, kwargs = copy_inputs((args, kwargs))
    with torch.no_grad():
        seen = dict(_parts("output", model(*args, **kwargs)))
    for key, value in (*enumerate(args), *kwargs.items()):
        for name, part in _parts(f"input {key}", value):
            if isinstance(part, torch.Tensor):
                seen[f"{name} after the call"] = part
    return seen


def _observe_in_float64(eager: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    model = copy_model(eager)
    inputs = tree_map_only(torch.Tensor, lambda x: x.double() if x.dtype == torch.float32 else x, (args, kwargs))
    try:
        if isinstance(owner := getattr(model, "__self__", model), nn.Module):
            owner.double()
        return _observe(model, *inputs)
    except RuntimeError:
        # A model with float32 built into it has no such run, and so the tolerance alone decides.
        return {}


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each leaf of a nested value, and for each container a description that stands for its kind."""
    if isinstance(value, Mapping):
        yield name, "a dict"
        children = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, tuple | list):
        yield name, "a list" if isinstance(value, list) else " ".join(["a tuple", *getattr(value, "_fields", ())])
        children = [(f"[{index}]", item) for index, item in enumerate(value)]
    elif tree_is_leaf(value):
        yield name, value
        return
    else:
        yield name, f"a {type(value).__name__}"
        children = [(keystr(path), item) for path, item in tree_flatten_with_path(value)[0]]
    for suffix, child in children:
        yield from _parts(name + suffix, child)


def _compare(
    name: str, actual: Any, expected: Any, exact: Callable[[], dict[str, Any]], rtol: float | None, atol: float | None
) -> float:
    if isinstance(expected, float) and isinstance(actual, float):
        # A Python float in a result is nearly always read from a float32 tensor.
        actual, expected = torch.tensor(actual), torch.tensor(expected)
    if _describe(actual) != _describe(expected):
        raise AssertionError(f"{name} is {_describe(actual)} from tcc, but {_describe(expected)} from eager")
    if not isinstance(expected, torch.Tensor) or expected.numel() == 0:
        return 0.0
    actual, expected = actual.cpu(), expected.cpu()
    if not expected.is_floating_point():
        if torch.equal(actual, expected):
            return 0.0
        distance = torch.where(actual != expected, _distance(actual, expected).clamp(min=2), 0)
        raise _mismatch(name, actual, expected, distance, "must be equal")

    default_rtol, unit_atol = _TOLERANCES[expected.dtype]
    rtol = default_rtol if rtol is None else rtol
    atol = unit_atol * _magnitude(expected).median().clamp(1, _LARGEST_SCALE).item() if atol is None else atol
    excess = _excess(actual, expected, rtol, atol)
    if excess.max() > 1:
        reference = exact().get(name) if expected.dtype == torch.float32 else None
        if not _as_close_as_eager(actual, expected, reference, rtol, atol):
            raise _mismatch(name, actual, expected, excess, f"rtol {rtol:.3g}, atol {atol:.3g}")
    return _distance(actual, expected).max().item()


def _as_close_as_eager(actual: torch.Tensor, expected: torch.Tensor, exact: Any, rtol: float, atol: float) -> bool:
    if not isinstance(exact, torch.Tensor) or exact.shape != expected.shape:
        return False
    # Where float32 overflows or gives NaN, that is the behaviour to match, not the float64 value.
    exact = torch.where(expected.isfinite() & exact.cpu().isfinite(), exact.cpu(), expected)
    allowed = max(1.0, _ROUNDING_SLACK * _excess(expected, exact, rtol, atol).max().item())
    return _excess(actual, exact, rtol, atol).max().item() <= allowed


def _magnitude(x: torch.Tensor) -> torch.Tensor:
    return x.double().nan_to_num(0, 0, 0).abs()


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """|a − b|, where NaN equals NaN and is infinitely far from any number."""
    a, b = a.double(), b.double()
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))


def _excess(a: torch.Tensor, reference: torch.Tensor, rtol: float, atol: float) -> torch.Tensor:
    """The distance in units of the tolerance."""
    return _distance(a, reference) / (atol + rtol * _magnitude(reference)).clamp(min=1e-100)


def _mismatch(
    name: str, actual: torch.Tensor, expected: torch.Tensor, excess: torch.Tensor, rule: str
) -> AssertionError:
    worst = tuple(int(index) for index in torch.unravel_index(excess.argmax(), excess.shape))
    return AssertionError(
        f"{name} differs from eager in {int((excess > 1).sum())} of {excess.numel()} elements ({rule}). "
        f"The worst is at {worst}: tcc gives {actual[worst].item()!r}, eager gives {expected[worst].item()!r}"
    )


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    return repr(value)
