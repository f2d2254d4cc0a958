"""Runs a module and its reference through the same calls in a row, and judges the outcome."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from tcc.calls.trees import Arguments
from tcc.module import Module
from tcc.relay_ir.errors import TccError
from tcc.verify.comparison import Comparator, Mismatch, Seen, is_float
from tcc.verify.quantizers import Codes
from tcc.verify.reference import Inputs, Reference
from tcc.verify.samples import Samples


@dataclass
class Trial:
    reference: Reference
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        self.calls: list[Inputs] = []
        self._expected: list[Seen] = []
        self._samples = Samples(self.reference)
        self._comparator = Comparator(self.reference.name, self.rtol, self.atol)

    def check_repeats(self) -> None:
        """A model with state does repeat, as each run starts from the same."""
        calls = self.calls or [self.reference.example] * 2
        first = self._expected or self._try(calls)
        if not first or self._comparator.agree(self._try(calls) or [{}] * len(first), first):
            return
        if self.reference.drew_numbers:
            raise AssertionError(
                "the model does not repeat its own answer: it draws random numbers, and tcc draws other ones than "
                f"{self.reference.name}.\nVerify it with the noise passed in as an input."
            )
        raise AssertionError(
            "the model does not repeat its own answer: from the same state, the same calls give other results.\n"
            "It may read a clock, a file, an iterator or a random generator. Pass that value in as an input."
        )

    def judge(self, module: Module, step: Callable[[str], Any] = str) -> float:
        """The largest difference. Raises AssertionError with the worst one and its cause."""
        if not self.calls:
            self._choose_calls(module)
        codes = None
        try:
            actual = self._observe(module.context())
            with suppress(Mismatch):
                return self._comparator.compare(actual, self._expected)
            self.check_repeats()
            # A quantiser inside a loop has no value to return, so that build fails and the tolerance alone decides.
            with suppress(Exception):
                codes = self.reference.codes(module, self.calls)
            return self._compare(actual, codes)
        except Mismatch as error:
            where = self._where(error.call, module)
            step("looking for the first wrong layer")
            raise AssertionError(f"{error}{where}.\n{self._cause(error.call, module.target, codes)}") from None

    def judge_example(self, module: Any) -> float:
        """As `judge`, for one call of any function on the example, and with no search for a cause."""
        self.calls = [self.reference.example]
        self._expected = list(self.reference.run(self.calls))
        return self._compare([self.reference.observe(module, self.reference.example)], None)

    def _compare(self, actual: list[Seen], codes: Codes | None) -> float:
        """With all that the reference's own rounding excuses."""
        expected = list(self.reference.run(self.calls, codes=codes)) if codes else self._expected
        unchecked = codes and replace(codes, comparator=None)
        return replace(
            self._comparator,
            exact=cache(lambda n: self._try(self.calls[:n], True, unchecked)),
            coarse=cache(lambda n: self.reference.run_coarsely(self.calls[:n])),
            nudged=cache(lambda n: self._try(list(map(self._samples.nudged, self.calls[:n])), False, unchecked)),
        ).compare(actual, expected)

    def _observe(self, module: Module) -> list[Seen]:
        actual = []
        for number, inputs in enumerate(self.calls):
            try:
                actual.append(self.reference.observe(module, inputs))
            except TccError as error:
                if not number:
                    raise
                reason = str(error).splitlines()[0].rstrip(".")
                raise Mismatch(f"{self.reference.name} has an answer, but tcc raises: {reason}", number) from error
        return actual

    def _where(self, call: int, module: Module) -> str:
        if not call:
            return ""
        shapes = [tuple(x.shape) for x in Arguments(module.bundle.manifest).tensors(*self.calls[call])]
        sizes = "" if shapes == module.example_shapes else f", with inputs of shape {', '.join(map(str, shapes))}"
        return f", in call {call + 1} of {len(self.calls)} in a row{sizes}"

    def _cause(self, call: int, target: str, codes: Codes | None) -> str:
        if codes and codes.flips:
            return f"That is after allowing for {codes.flips} quantised values that lie on a boundary."
        try:
            return self.reference.diagnose(self.calls[call], target, self._comparator)
        except Exception as error:
            # The disagreement is what matters, and nothing that goes wrong here may hide it.
            return f"The fault could not be traced to a layer: {type(error).__name__}: {error}".splitlines()[0]

    def _choose_calls(self, module: Module) -> None:
        example, is_given = self.reference.example, not self.reference.made_up
        calls, seen = self._valid([example, *self._samples.other_values()])
        if is_given and not (calls and calls[0] is example):
            list(self.reference.run([example]))  # raises the model's own error
        dull = [name for name in _outputs(seen[:1]) if is_given and _is_dull(seen[0][name])]
        silent, count = set(_outputs(seen)) - _telling(seen), len(calls)
        for pair in self._samples.other_ranges() if (silent or not calls) and module.inputs else ():
            pair, results = self._valid(pair)
            if pair and not calls:
                calls, silent = pair, set(_outputs(results))
            elif silent & _telling([*results, *seen]):
                # Early, before a NaN from the others can get into the state.
                calls[is_given:is_given] = pair
            if not (silent := silent - _telling([*results, *seen])) and calls:
                break
        if not calls:
            list(self.reference.run([example]))
        if module.inputs and (dull or silent):
            _warn(dull, sorted(silent))
        resized = list(self._samples.other_sizes(module))
        self.calls, self._expected = self._valid(calls + resized) if len(calls + resized) > count else (calls, seen)

    def _valid(self, calls: list[Inputs]) -> tuple[list[Inputs], list[Seen]]:
        """The calls that the model takes, and its results. One that fails may spoil the state, so all start again."""
        seen: list[Seen] = []
        # Models refuse an input with whatever error they like.
        with suppress(Exception):
            seen.extend(self.reference.run(calls))
        return (calls, seen) if len(seen) == len(calls) else self._valid(calls[: len(seen)] + calls[len(seen) + 1 :])

    def _try(self, calls: Sequence[Inputs], exact: bool = False, codes: Codes | None = None) -> list[Seen]:
        with suppress(Exception):
            return list(self.reference.run(calls, exact, codes))
        return []


def _outputs(seen: Sequence[Seen]) -> list[str]:
    """Those that should tell of the input. Beside floats, integers are often sizes or masks, which need not."""
    parts = {name: np.asarray(x) for each in seen for name, x in each.items() if name.startswith("output")}
    numbers = [name for name, x in parts.items() if x.dtype.kind not in "OU"]
    return [name for name in numbers if is_float(parts[name])] or numbers


def _is_dull(x: Any) -> bool:
    """Whether it is all one number, or holds no finite one. A lone number will do, unless it is a float's zero."""
    x = np.asarray(x)
    finite = x[np.isfinite(x)]
    return not finite.size or bool((x == finite[0]).all() and (x.size > 1 or (is_float(x) and finite[0] == 0)))


def _telling(seen: Sequence[Seen]) -> set[str]:
    """The outputs that are more than a constant in some call, and that are not the same in all."""
    parts = {name: [each[name] for each in seen if name in each] for name in _outputs(seen)}
    return {
        name
        for name, values in parts.items()
        if not all(map(_is_dull, values)) and len({np.asarray(x).tobytes() for x in values}) > 1
    }


def _warn(dull: list[str], silent: list[str]) -> None:
    if dull:
        message = (
            f"{', '.join(dull)} is constant or all NaN for the given inputs, so they verify little of the model. "
            "Give inputs like those that it will see."
        )
    else:
        message = (
            f"{', '.join(silent)} ignores the input, or is constant or all NaN, for every input that was tried, so "
            "little of the model is verified. Check for weights that are still zero, or give other inputs."
        )
    warnings.warn(message, UserWarning, stacklevel=6)
