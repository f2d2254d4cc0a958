"""Judges a quantised model by its steps.

Rounding may send a value that lies on a boundary either way, and all that follows then differs by far more than any
tolerance. So tcc's codes are checked at each quantiser, and the reference goes on from them. That leaves it an
ordinary run of the model, with its quantisers' inputs moved by no more than their tolerance.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tcc.verify.comparison import TOLERANCES, Comparator, Mismatch, magnitude, typical

_ON_BOUNDARIES = 0.01


@dataclass
class Codes:
    calls: list[list[np.ndarray]]
    """For each call, what each quantiser gives in tcc."""
    comparator: Comparator | None
    """Without one, they are followed unchecked."""
    flips: int = 0
    """How many have rounded the other way."""

    def check(
        self, call: int, number: int, name: str, x: np.ndarray, quantize: Callable[..., np.ndarray], is_exact: bool
    ) -> None:
        """tcc's codes must lie between those of two values within tolerance of `x`, as `quantize` is monotonic.

        With `is_exact`, no rounding comes before the quantiser, so that even a tie must go the same way.
        """
        ours = self.calls[call][number]
        if self.comparator is None or np.array_equal(ours, own := quantize(x)):
            return
        allowed = own
        if not is_exact and ours.shape == own.shape:
            slack = TOLERANCES[x.dtype.name][0] * (magnitude(x) + typical(x))
            ends = [quantize(np.asarray(x + sign * slack).astype(x.dtype)).astype(np.float64) for sign in (-1, 1)]
            low, high = np.minimum(*ends), np.maximum(*ends)
            allowed = np.where(low < high, np.clip(ours.astype(np.float64), low, high).astype(own.dtype), own)
        self._compare(call, name, ours, own, allowed)

    def check_result(self, call: int, number: int, name: str, own: np.ndarray) -> None:
        """For a layer that does not show what it rounds. A few codes, and only a few, may be one step away."""
        ours = allowed = self.calls[call][number]
        if self.comparator is None or np.array_equal(ours, own):
            return
        apart = np.abs(ours.astype(np.int64) - own) if ours.shape == own.shape else np.array(2)
        if apart.max() > 1 or apart.sum() > 1 + own.size * _ON_BOUNDARIES:
            allowed = own
        self._compare(call, name, ours, own, allowed)

    def _compare(self, call: int, name: str, ours: np.ndarray, own: np.ndarray, allowed: np.ndarray) -> None:
        assert self.comparator is not None
        try:
            self.comparator.compare([{f"the quantiser {name}": ours}], [{f"the quantiser {name}": allowed}])
        except Mismatch as error:
            raise Mismatch(str(error), call) from None
        self.flips += int(np.count_nonzero(allowed != own))
