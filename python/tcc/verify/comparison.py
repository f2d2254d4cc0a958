"""Decides whether a module's results agree with a reference's: in structure, shapes, dtypes and values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Seen = dict[str, Any]
"""All that a caller can see after one call, by name: arrays, and plain values."""
Rerun = Callable[[int], Sequence[Seen]]
"""Results for so many of the first calls, or none."""

# Relative and absolute tolerance. The absolute one is for a result of typical magnitude 1, and scales with that.
TOLERANCES = {"float64": (1e-7, 1e-7), "float32": (1e-4, 1e-5), "float16": (2e-3, 2e-3), "bfloat16": (1.6e-2, 1.6e-2)}
# Beyond this typical magnitude, the absolute tolerance would hide errors in a tensor's small elements.
_LARGEST_SCALE = 1000
# Two equally careful orders of summation do not err by the same amount, only by about the same.
_ROUNDING_SLACK = 2
# What is left after cancellation is a few roundings, which luck can make far smaller on one side.
_NOISE_SLACK = 16
# As a share of the result. A model that rounding moves further has no answer to be held to.
_MOST_EXCUSED = 1e-2


class Mismatch(AssertionError):
    def __init__(self, message: str, call: int = 0) -> None:
        super().__init__(message)
        self.call = call


@dataclass(frozen=True)
class Comparator:
    reference: str
    rtol: float | None = None
    atol: float | None = None
    exact: Rerun = lambda calls: ()
    """The reference's results for the same calls in float64, if it can give them."""
    nudged: Rerun = lambda calls: ()
    """Its results for inputs that are one rounding away, which show its noise where float64 cannot."""
    coarse: Rerun = lambda calls: ()
    """Its results at the lower precision that the model allows, if any."""

    def compare(self, actual: Sequence[Seen], expected: Sequence[Seen]) -> float:
        """The largest difference over calls in a row. Raises Mismatch at the worst element of the first wrong part."""
        largest = 0.0
        for call, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if ours.keys() != theirs.keys():
                sides = f"tcc has {', '.join(ours)}; {self.reference} has {', '.join(theirs)}"
                raise Mismatch(f"the results differ in structure: {sides}", call)
            for name in theirs:
                largest = max(largest, self._compare_part(name, _plain(ours[name]), call, expected))
        return largest

    def agree(self, actual: Sequence[Seen], expected: Sequence[Seen]) -> bool:
        try:
            self.compare(actual, expected)
        except Mismatch:
            return False
        return True

    def departs(self, actual: np.ndarray, expected: np.ndarray, is_coarse: bool) -> bool:
        """Whether one array is wrong. The coarse tolerance is relative to the largest element, not to each."""
        comparator = self
        if is_coarse and is_float(expected) and expected.size:
            rtol, atol = self.tolerance(expected)
            largest = magnitude(expected).max()
            comparator = replace(self, atol=atol + (rtol or TOLERANCES[expected.dtype.name][0]) * largest)
        return not comparator.agree([{"": actual}], [{"": expected}])

    def tolerance(self, expected: np.ndarray, noise: float = 0) -> tuple[float, float]:
        """A result that is small by cancellation keeps the noise of its terms, and so up to the tolerance of 1."""
        rtol, unit = TOLERANCES[expected.dtype.name]
        atol = max(unit * typical(expected), min(_NOISE_SLACK * noise, unit), _least_step(expected.dtype))
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol

    def _compare_part(self, name: str, actual: Any, call: int, run: Sequence[Seen]) -> float:
        expected = _plain(run[call][name])
        if (ours := _describe(actual)) != (theirs := _describe(expected)):
            raise Mismatch(f"{name} is {ours} from tcc, but {theirs} from {self.reference}", call)
        if not isinstance(expected, np.ndarray) or np.array_equal(actual, expected):
            return 0.0
        distance = _distance(actual, expected)
        if is_float(expected):
            tolerance = self.tolerance(expected)
            excess, rule = _excess(actual, expected, *tolerance), "rtol {:.3g}, atol {:.3g}".format(*tolerance)
            # A rerun can be slow, and that of the first call is usually enough.
            if excess.max() <= 1 or any(self._is_rounding(name, actual, call, run, n) for n in (1, len(run))):
                return float(distance.max())
            if any(
                _spread(actual, expected) <= _ROUNDING_SLACK * _spread(rough, true)
                for true, rough in _paired(name, run, self.coarse(len(run))).values()
            ):
                return float(distance.max())
        else:
            # Large integers can differ by less than float64 shows.
            excess, rule = np.where(actual != expected, distance + 2, 0), "must be equal"
        worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        raise Mismatch(
            f"{name} differs from {self.reference} in {(excess > 1).sum()} of {excess.size} elements ({rule}). The "
            f"worst is at {worst}: tcc gives {actual.item(worst)!r}, {self.reference} gives {expected.item(worst)!r}",
            call,
        )

    def _is_rounding(self, name: str, actual: np.ndarray, call: int, run: Sequence[Seen], calls: int) -> bool:
        """Whether the reference's own rounding, at its worst in the first `calls`, accounts for a difference."""
        expected = _plain(run[call][name])
        exact = {} if expected.dtype == np.float64 else _paired(name, run, self.exact(calls))
        pairs = (exact or _paired(name, run, self.nudged(calls))).values()
        noise = max((_distance(*pair).max(initial=0) for pair in pairs), default=0)
        tolerance = self.tolerance(expected, noise)
        beyond = _excess(actual, expected, *tolerance) > 1
        if not beyond.any() or call not in exact or expected.dtype != np.float32 or min(tolerance) < 0:
            return not beyond.any()
        size = magnitude(expected)
        most = _MOST_EXCUSED * (size + max(np.median(size), min(size.max(), 1)))
        if (beyond & (_distance(actual, expected) > most)).any():
            return False
        own = max(_excess(rounded, true, *self.tolerance(rounded, noise)).max(initial=0) for rounded, true in pairs)
        return _excess(actual, exact[call][1], *tolerance).max() <= max(1, _ROUNDING_SLACK * own)


def is_float(x: np.ndarray) -> bool:
    return x.dtype.name in TOLERANCES


def magnitude(x: np.ndarray) -> np.ndarray:
    return np.abs(np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0))


def typical(x: np.ndarray) -> float:
    """The median magnitude. Zeros say nothing of how small a result is, so below 1 they are left out."""
    size = magnitude(x)
    return float(np.clip(np.median(size), min(np.median(size[size > 0]), 1), _LARGEST_SCALE)) if size.any() else 1


def _least_step(dtype: np.dtype) -> float:
    """Between subnormal numbers. bfloat16, which numpy does not know, has the range of float32."""
    return float(np.finfo(dtype if dtype.kind == "f" else np.float32).smallest_subnormal)


def _paired(name: str, run: Sequence[Seen], rerun: Sequence[Seen]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """One part of two runs, by call. Where the first overflows or gives NaN, that is the behaviour to match."""
    pairs = {}
    for call, (first, second) in enumerate(zip(run, rerun, strict=False)):
        a, b = _plain(first.get(name)), second.get(name)
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray | float) and a.shape == np.shape(b):
            pairs[call] = a, np.where(np.isfinite(a) & np.isfinite(b), np.asarray(b, np.float64), a.astype(np.float64))
    return pairs


def _plain(value: Any) -> Any:
    """A Python float in a result is nearly always read from a float32 tensor."""
    return np.asarray(value, np.float32) if isinstance(value, float) else value


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a − b|, where NaN equals NaN and is infinitely far from any number."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(a - b), np.inf, np.abs(a - b)))


def _spread(a: np.ndarray, reference: np.ndarray) -> float:
    """The length of the difference, as a share of the reference's."""
    return float(np.linalg.norm(_distance(a, reference)) / (np.linalg.norm(magnitude(reference)) or 1))


def _excess(a: np.ndarray, reference: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """The distance in units of the tolerance."""
    with np.errstate(over="ignore"):
        return _distance(a, reference) / np.maximum(atol + rtol * magnitude(reference), 1e-200)


def _describe(value: Any) -> str:
    return f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else repr(value)
