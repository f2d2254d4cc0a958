"""Times the layers of a module beside those of another, on made-up inputs."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tcc.calls.dims import evaluate_all
from tcc.input_shapes import make_arrays
from tcc.module import Module
from tcc.relay_ir.errors import TccError

_ROUNDS = 9  # in which the modules take turns, so that a busy moment slows both
_TURN_SECONDS, _MOST_CALLS = 0.01, 200

Times = Mapping[str, np.ndarray]
"""For each layer, its share of the time in each round. Every workload counts alike."""


def total(times: Times, layers: Iterable[str]) -> np.ndarray:
    return sum((times[layer] for layer in layers if layer in times), np.zeros(_ROUNDS))


class Stopwatch:
    def __init__(self, reference: Module, sizes: Sequence[Mapping[str, int]]) -> None:
        """Each method is called at each of the `sizes` that it takes. Those not named are the example's."""
        self.reference, self._workloads = reference, list[tuple[str, list[np.ndarray], int, float]]()
        for entry in (manifest := reference.bundle.manifest, *manifest["other_entries"]):
            example, name = {size["name"]: size["example"] for size in entry["sizes"]}, entry["name"]
            shapes = (tuple(evaluate_all(x["shape"], example | dict(each)) for x in entry["inputs"]) for each in sizes)
            for each in dict.fromkeys(shapes):
                arrays = make_arrays(zip(each, (x["dtype"] for x in entry["inputs"]), strict=True))
                if reference.methods[name].accepts(*arrays):
                    self._add(name, arrays)

    def _add(self, method: str, arrays: list[np.ndarray]) -> None:
        start = time.perf_counter()
        try:
            seconds = sum(each.seconds for each in self.reference.profile(*arrays, calls=1, method=method))
        except Exception as error:  # a module raises whatever its model would
            raise TccError(
                f"tuning calls the model on made-up inputs, and it fails on them: {str(error).partition(chr(10))[0]}\n"
                "Leave tune out."
            ) from error
        calls = min(_MOST_CALLS, int(2 * _TURN_SECONDS / (time.perf_counter() - start)) + 1)
        self._workloads.append((method, arrays, calls, seconds or 1))

    def race(self, module: Module) -> tuple[Times, Times]:
        """The times of the reference, and those of the module."""
        times = [defaultdict[str, np.ndarray](lambda: np.zeros(_ROUNDS)) for _ in range(2)]
        for number in range(_ROUNDS):
            for method, arrays, calls, whole in self._workloads:
                for each, own in [*zip((self.reference, module), times, strict=True)][:: (-1) ** number]:
                    for kernel, seconds in each.profile(*arrays, calls=calls, method=method):
                        own[kernel.layers[0] if kernel.layers else ""][number] += seconds / whole
        return times[0], times[1]
