"""Picks the calls that involve quantised tensors or weights out of a trace, and performs them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch.utils._pytree import tree_map

from tcc.frontend.aten.table import Refusal
from tcc.frontend.pytorch.quantized.codes import adopted, grid, grid_of, marked
from tcc.frontend.pytorch.quantized.dynamic import DYNAMIC, Apply
from tcc.frontend.pytorch.quantized.operators import ON_CODES, OPERATORS, move
from tcc.frontend.pytorch.tracing import variants


class Quantized:
    def __init__(self, apply: Apply) -> None:
        self._apply, self._has_codes = apply, False

    def takes(self, op: Any, args: Sequence[Any]) -> bool:
        if _is_own(op):
            self._has_codes = True
            return True
        given = (x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg]))
        return self._has_codes and any(map(grid_of, given))

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Marks mean nothing to the calls that this makes."""
        defaults = [each.default_value for each in op._schema.arguments if not each.kwarg_only]
        args = [*tree_map(adopted, list(args)), *defaults[len(args) :]]
        if variants.out_names(op):
            raise Refusal("a quantised tensor")
        if function := variants.look_up(DYNAMIC, op):
            return function(self._apply, *args, **kwargs)
        if function := variants.look_up(OPERATORS, op):
            return function(*args, **kwargs)
        plain = variants.functional(op) if op._schema.is_mutable else op
        function = plain and (variants.look_up(ON_CODES, plain) or (move if op.is_view else None))
        if function is None:
            raise Refusal("a quantised tensor")
        result = function(plain, *args, **kwargs)
        return result if plain is op else marked(args[0].copy_(result), grid(result))


@cache
def _is_own(op: Any) -> bool:
    return op.namespace == "quantized" or bool(variants.look_up(OPERATORS, op) or variants.look_up(DYNAMIC, op))
