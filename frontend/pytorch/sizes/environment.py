"""Torch's `ShapeEnv`, made to say what it is asked and to forget what holds only in a branch."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

_FACTS = ("var_to_range", "replacements", "divisible", "size_like", "axioms")


class Environment(ShapeEnv):
    """Notes each expression that is forced to a plain number, even while guards are suppressed.

    While they are, it also answers questions about data, at the typical values that `guess` gives its symbols.
    """

    def __init__(self, guess: Callable[[Any], int | None]) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False, allow_dynamic_output_shape_ops=True)
        self.forced: list[Any] = []
        self.guess = guess
        self.on_question: Callable[[Any], bool | None] = lambda expr: None
        """Is given a condition on data whose truth is needed at once. It may answer, if it sees to it that it is so."""
        self.on_claim: Callable[[Any], None] = lambda expr: None
        """Is given a condition on data that torch is about to take for granted."""
        self._regions = 0  # that have ended

    @property
    def version(self) -> tuple[int, ...]:
        """It changes whenever something is learnt of the symbols, or forgotten."""
        facts = self.guards, self.replacements, self.divisible, self.size_like
        return self._regions, self.num_deferred_runtime_asserts, *map(len, facts)

    def _get_user_frame(self) -> Any:
        """For torch's own messages, which nobody sees. Its search for one would import all of `torch.export`."""
        return sys._getframe()

    def _make_data_dependent_error(self, expr: Any, *args: Any, **kwargs: Any) -> GuardOnDataDependentSymNode:
        """Torch's own formats the stack, and most of these are answered at once."""
        return GuardOnDataDependentSymNode(expr, "a number that depends on data is not known until the model runs")

    def evaluate_expr(self, expr: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        try:
            result = super().evaluate_expr(expr, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if isinstance(expr, sympy.Expr):
                raise
            if not self._suppress_guards_tls() and (answer := self.on_question(expr)) is not None:
                return sympy.true if answer else sympy.false
            guesses = {symbol: self.guess(symbol) for symbol in expr.free_symbols}
            if not self._suppress_guards_tls() or None in guesses.values():
                raise
            return expr.subs(guesses)
        if isinstance(result, sympy.Number) and expr.free_symbols:
            self.forced.append(sympy.Eq(expr, result, evaluate=False))
        return result

    def guard_or_defer_runtime_assert(self, expr: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        is_known = self._maybe_evaluate_static(expr) is not None
        if not is_known:
            self.on_claim(expr)
        return super().guard_or_defer_runtime_assert(expr, *args, **kwargs)

    def learn(self, expr: Any) -> None:
        """Takes a condition for granted. Sympy's reasoning about floats would overlook NaN."""
        if all(symbol.is_integer for symbol in expr.free_symbols):
            super().guard_or_defer_runtime_assert(expr, "a check")

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Afterwards, as much is known of the symbols from before as was known then."""
        facts, count = {name: copy.copy(getattr(self, name)) for name in _FACTS}, self.num_deferred_runtime_asserts
        claims = {symbol: list(each) for symbol, each in self.deferred_runtime_asserts.items()}
        try:
            yield
        finally:
            self._regions += 1
            facts["var_to_range"] = self.var_to_range | facts["var_to_range"]
            if count != self.num_deferred_runtime_asserts or any(getattr(self, x) != facts[x] for x in _FACTS):
                vars(self).update(facts, deferred_runtime_asserts=claims, _prev_cache_key=(-1,) * 4)
                vars(self).update({name: n + 1 for name, n in vars(self).items() if name.endswith("version_counter")})
                for method in vars(ShapeEnv).values():
                    if hasattr(method, "cache_clear"):
                        method.cache_clear()
