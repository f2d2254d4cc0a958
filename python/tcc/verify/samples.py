"""Chooses the inputs of further calls: other values than the example's, and other sizes of its dynamic axes."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np

from tcc.calls.dims import evaluate, evaluate_all
from tcc.calls.tensors import numpy_dtype
from tcc.calls.trees import Arguments
from tcc.module import Module
from tcc.verify.comparison import is_float
from tcc.verify.reference import Inputs, Reference

# Each call's centre and spread for made-up values, and the part of their own range that given values are drawn from.
_DRAWS = [((0, 4), (0, 1)), ((2, 0.5), (0.4, 1)), ((-2, 0.5), (0, 0.6)), ((0, 10), None)]
# Where the usual activations change from one piece to the next.
_KINKS = (0.0, -3.0, 3.0, 6.0, -1.0, 1.0, -8.0, 8.0, -21.0, 21.0)
_OTHER_RANGES = [(0.05, 0.95), (1, 10), (-10, -1), (-0.01, 0.01), (-1e3, 1e3), (1e3, 1e4), (-1e4, -1e3), (-1e8, 1e8)]
# The top of a range is tried up to the first size. The second stands in for it, and leaves a tail after any vector.
_LARGEST_END, _LARGE_SIZE = 4096, 67
# A call is cheap if its inputs are at most so many times the example's, or if it takes so few operations.
_MOST_GROWTH, _LITTLE_WORK = 5, 1e9
_NEIGHBOURS = 64


class Samples:
    def __init__(self, reference: Reference) -> None:
        self._vary = partial(reference.vary, reference.example)
        self._reference, self._random = reference, np.random.default_rng(0)

    def other_values(self) -> list[Inputs]:
        return [self._vary(partial(self._draw, *draw, {})) for draw in _DRAWS]

    def other_sizes(self, module: Module) -> Iterator[Inputs]:
        tensors = Arguments(module.bundle.manifest).tensors(*self._reference.example)
        for shapes in _other_shapes(module):
            yield self._vary(partial(self._draw, *_DRAWS[0], dict(zip(map(id, tensors), shapes, strict=True))))

    def other_ranges(self) -> Iterator[list[Inputs]]:
        """Two calls in each, for a model that the usual values do not stir. Integers come last: most are indices."""

        def draw(kinds: str, low: float, high: float, tensor: Any, x: np.ndarray) -> np.ndarray:
            if not is_float(x) and x.dtype.kind not in kinds:
                return self._shuffled(x, x.shape)
            with np.errstate(all="ignore"):
                return np.asarray(self._random.uniform(low, high, x.shape)).astype(x.dtype)

        for kinds, (low, high) in [*product([""], _OTHER_RANGES), ("iu", (1, 10)), ("iu", (1, 1e3))]:
            yield [self._vary(partial(draw, kinds, low, high)) for _ in range(2)]

    def nudged(self, inputs: Inputs) -> Inputs:
        def nudge(tensor: Any, x: np.ndarray) -> np.ndarray:
            step = self._random.choice([-1, 1], x.shape) * float(ml_dtypes.finfo(x.dtype).eps) if is_float(x) else 0
            return np.asarray(x * (1 + step)).astype(x.dtype)

        return self._reference.vary(inputs, nudge)

    def _draw(self, normal: Any, part: Any, shapes: dict[int, Any], tensor: Any, x: np.ndarray) -> np.ndarray:
        """Given values stay within their range, where the model is known to work. Masks and indices only move."""
        shape = shapes.get(id(tensor), x.shape)
        if is_float(x) and any(tensor is each for each in self._reference.made_up):
            values = np.asarray(self._random.normal(normal[0], normal[1], shape))
            kinks = _KINKS[: values.size // 2 if normal[0] == 0 else 0]
            values.flat[self._random.choice(values.size, len(kinks), replace=False)] = kinks
            return values.astype(x.dtype)
        if not (is_float(x) and part and x.size and np.isfinite(x).all()):
            return self._shuffled(x, shape)
        low, high = float(x.min()), float(x.max())
        if low == high:
            low, high = (low / 2, low) if low else (0, 1)
        elif x.size > 2 and ((x == low) | (x == high)).all():
            return self._shuffled(x, shape)
        return np.asarray(low + (high - low) * self._random.uniform(part[0], part[1], shape)).astype(x.dtype)

    def _shuffled(self, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        values = np.resize(self._random.permutation(x.ravel()), shape)
        # Integers in order may be offsets, which PyTorch trusts to be so.
        return np.sort(values) if x.ndim == 1 and x.dtype.kind == "i" and (np.diff(x) >= 0).all() else values


def _other_shapes(module: Module) -> list[tuple[tuple[int, ...], ...]]:
    """The inputs' shapes as each dynamic size alone, and then all together, go to the ends of the range and between."""
    manifest = module.bundle.manifest
    example = {size["name"]: size["example"] for size in manifest["sizes"]}
    work, elements = sum(k.flops + k.bytes for k in module.kernels), sum(map(math.prod, module.example_shapes))

    def up_to(size: Any, wanted: int) -> int:
        return wanted if size["max"] is None else min(wanted, evaluate(size["max"], example))

    def shapes_for(sizes: dict[str, int]) -> tuple[tuple[int, ...], ...]:
        return tuple(evaluate_all(spec["shape"], example | sizes) for spec in manifest["inputs"])

    def is_usable(shapes: tuple[tuple[int, ...], ...]) -> bool:
        growth = sum(map(math.prod, shapes)) / max(elements, 1)
        arrays = (np.empty(shape, numpy_dtype(spec.dtype)) for shape, spec in zip(shapes, module.inputs, strict=True))
        is_cheap = growth <= _MOST_GROWTH or work * growth <= _LITTLE_WORK
        return is_cheap and all(n >= 0 for shape in shapes for n in shape) and module.accepts(*arrays)

    # Each aims at a value, and moves inwards from there until the module's conditions hold.
    aims: list[Callable[[Any, int], int]] = [
        lambda size, moved: size["min"] + moved,
        lambda size, moved: size["min"] + 1 + moved,
        lambda size, moved: up_to(size, size["example"] * 2 + 1) - moved,
        lambda size, moved: (top if (top := up_to(size, _LARGEST_END + 1)) <= _LARGEST_END else _LARGE_SIZE) - moved,
    ]
    found = []
    for group, aim in product([*([size] for size in manifest["sizes"]), manifest["sizes"]] if example else [], aims):
        near = (shapes_for({size["name"]: aim(size, moved) for size in group}) for moved in range(_NEIGHBOURS))
        found.append(next(filter(is_usable, near), shapes_for({})))
    return [shapes for shapes in dict.fromkeys(found) if shapes != shapes_for({})]
