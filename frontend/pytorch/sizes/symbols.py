"""Translates torch's symbolic numbers, which are sympy expressions, to the IR's sizes and conditions."""

import functools
import math
import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fractions import Fraction
from typing import Any, cast

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, expect_true, free_unbacked_symbols
from torch.utils._sympy.functions import Max

from tcc.frontend.assumptions import fixed, is_at_least, is_equal
from tcc.frontend.aten.table import Refusal
from tcc.frontend.pytorch.sizes.environment import Environment
from tcc.relay_ir.dtypes import BOOL, FLOAT64, INT64
from tcc.relay_ir.graph import Elementwise, Value, as_value
from tcc.relay_ir.indexing import Shape
from tcc.relay_ir.ops import pointwise
from tcc.relay_ir.ops.measures import Measured, measure, measured
from tcc.relay_ir.ops.movement import Concat, concat, wrap_negative
from tcc.relay_ir.ops.views import narrow
from tcc.relay_ir.passes.simplify import number as constant_of
from tcc.relay_ir.symbolic import Binary, Dim, Expr, Symbol, ceil_div, maximum, minimum, product, terms, total, typical

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LARGEST_EXACT_DENOMINATOR = 1024
_LARGEST_MEANT_DENOMINATOR = 2**16  # for sizes below 2^32, its multiples keep further apart than rounding moves them
_TYPICAL_DATUM = 2
_MOST_MEASURED = 4
_TO_INTEGERS = ("TruncToInt", "FloorToInt", "CeilToInt", "RoundToInt")
_DIVISIONS = ("IntTrueDiv", "FloatTrueDiv")
_BINARY: dict[str, Any] = {"//": operator.floordiv, "%": operator.mod, "min": torch.sym_min, "max": torch.sym_max}


def is_rounded(expr: Any) -> bool:
    """Whether a float, as Python computes it, may differ from the exact value of its expression."""
    if expr.is_Float:
        return float(expr).as_integer_ratio()[1] > _LARGEST_EXACT_DENOMINATOR
    if type(expr).__name__ in _DIVISIONS and not (expr.args[1].is_Number and math.frexp(expr.args[1])[0] == 0.5):
        return True
    return not expr.is_integer and any(map(is_rounded, expr.args))


class Sizes:
    """The symbols of one trace: dynamic sizes, and numbers read out of tensors."""

    def __init__(self) -> None:
        self.env = Environment(self._guess)
        self.symbols: dict[Any, Dim] = {}
        self.positions: dict[tuple[Any, Dim], Any] = {}
        self._declared: dict[Symbol, Any] = {}
        self._data: dict[Any, Value] = {}
        self._numbers: dict[Value, Any] = {}
        self._dims: dict[Any, Dim] = {}
        self._short: dict[Dim, Dim] = {}
        self._raised: dict[Any, Any] = {}

    def declare(self, symbol: Symbol) -> Any:
        """The symbol as a `SymInt`."""
        if symbol not in self._declared:
            source = ConstantSource(f"size{len(self.symbols)}")
            # Were torch to take the size for positive, it would decide `size == 0` without recording the question.
            positive = symbol.lo > 0 or None
            made = self.env.create_symbol(
                symbol.typical, source, DimDynamic.DYNAMIC, positive=positive, do_not_specialize_zero_one=True
            )
            self.env.constrain_symbol_range(made, int(symbol.lo), min(symbol.hi, 2**48))
            self.symbols[made] = symbol
            self._declared[symbol] = self.env.create_symintnode(made, hint=symbol.typical, source=source)
        return self._declared[symbol]

    def number(self, dim: Dim) -> Any:
        """A size as torch has it."""
        return sum(math.prod(map(self._atom, atoms)) * factor for atoms, factor in terms(dim))

    def _atom(self, atom: Expr) -> Any:
        if isinstance(atom, Binary):
            return _BINARY[atom.op](self.number(atom.a), self.number(atom.b))
        if not isinstance(atom, Measured):
            return self.declare(cast(Symbol, atom))
        if (symbol := next((each for each, dim in self.symbols.items() if dim is atom), None)) is None:
            with self.env.ignore_fresh_unbacked_symbols():
                symbol = self.env.create_unbacked_symint().node.expr
            self.env.constrain_symbol_range(symbol, 0, 2**48)
            self.symbols[symbol] = atom
        return self.env.create_symintnode(symbol, hint=None)

    def begin(self) -> None:
        """Each run gets new symbols for its numbers, since only the last one checked what torch knows of the old."""
        self._numbers.clear()
        self.positions.clear()

    def unguarded(self) -> AbstractContextManager[Any]:
        """For torch's shape rules, which ask about sizes to choose strides and back ends that mean nothing here."""
        return self.env.suppress_guards() if self.symbols or self._data else nullcontext()

    @contextmanager
    def region(self) -> Iterator[None]:
        """What is learnt of sizes in a branch or a loop is checked only there, so it is forgotten afterwards."""
        dims = dict(self._dims)
        self.positions.clear()
        try:
            with self.env.forgetting():
                yield
        finally:
            self._dims = dims
            self.positions.clear()

    def truth(self, expr: Any) -> Value:
        """One of torch's conditions as a 0-d tensor."""
        return self._value(expr).cast(BOOL)

    def datum(self, value: Value) -> Any:
        """A symbolic Python number that stands for a 0-d tensor's value. `n` and `n + 1` share their symbol."""
        if value.dtype is INT64 and value.op == Elementwise("add") and (step := constant_of(value.operands[1])):
            return self.datum(value.operands[0]) + step
        if value not in self._numbers:
            with self.env.ignore_fresh_unbacked_symbols():
                make = self.env.create_unbacked_symfloat if value.dtype.is_float else self.env.create_unbacked_symint
                self._numbers[value] = number = make()
            self._data[number.node.expr] = value.cast(FLOAT64 if value.dtype.is_float else INT64)
        return self._numbers[value] != 0 if value.dtype is BOOL else self._numbers[value]

    def is_read_from(self, number: Any, value: Value) -> bool:
        return value.dtype is INT64 and value in self._numbers and self._numbers[value].node.expr == number.node.expr

    def depends_on_data(self, number: Any) -> bool:
        return isinstance(number, SYMBOLIC) and bool(free_unbacked_symbols(number.node._expr))

    def is_size(self, expr: Any) -> bool:
        """Whether it depends on the size of a tensor that depends on data, as opposed to a number read out of one."""
        return any(measured(self.symbols.get(x)) for x in expr.free_symbols - self._data.keys())

    def is_new(self, size: Any) -> bool:
        """Whether it holds a symbol that torch has just made up for a size that it cannot tell."""
        return not isinstance(size, int) and bool(size.node.expr.free_symbols - self.symbols.keys() - self._data.keys())

    def adopt(self, shape: Any, value: Value) -> Value:
        """Learns from a rule's result what the new symbols in torch's shape for it stand for."""
        for size, dim in zip(shape, value.shape, strict=True):
            if self.is_new(size) and size.node.expr.is_Symbol:
                self.symbols[size.node.expr] = dim
        return value

    def position(self, index: Any, size: Any) -> Any:
        """An index that depends on data and may count from the end, as one that counts from the start."""
        key = index.node.expr, self.dim(size)
        if key not in self.positions:
            with self.env.ignore_fresh_unbacked_symbols():
                self.positions[key] = number = self.env.create_unbacked_symint()
            expect_true(number >= 0)
            # Its typical value is then 0, which lies inside any axis.
            self.symbols[number.node.expr] = measure(wrap_negative(self.value(index), key[1]) + 1, 1) - 1
        return self.positions[key]

    def dim(self, size: Any) -> Dim:
        if isinstance(size, int):
            return size
        expr = size.node.expr
        if self.is_new(size):
            raise Refusal("a size that depends on data")
        # A number that is raised to at least 0 may itself be negative, so only the result is measured.
        for part in sorted(expr.atoms(Max), key=str):
            is_unmeasured = part in self._raised or part.free_symbols - self.symbols.keys()
            if is_unmeasured and part.is_integer and any(x.is_Integer and x >= 0 for x in part.args):
                expr = expr.xreplace({part: self._raised.get(part) or self._stand_for(part)})
        for each in sorted(expr.free_symbols - self.symbols.keys(), key=str):
            if self._data[each].dtype is INT64:
                self.symbols[each] = measure(self._data[each], _TYPICAL_DATUM)
        if not expr.free_symbols <= self.symbols.keys() and expr not in self._dims:
            self._dims[expr] = measure(self.value(size), _TYPICAL_DATUM)
        return self._dim(expr)

    def _stand_for(self, expr: Any) -> Any:
        self._raised[expr] = self.number(measure(self._value(expr), _TYPICAL_DATUM)).node.expr
        return self._raised[expr]

    def shortened(self, value: Value) -> Value:
        """The same tensor, with one symbol for each size that is made of many. Torch is very slow with those.

        A long concatenation is made in stages, since the place of each part is the sum of all before it.
        """
        parts, step = value.operands, 2 * _MOST_MEASURED
        if isinstance(op := value.op, Concat) and len(parts) > step and len(measured(*value.shape)) > step:
            stages = [self.shortened(concat(parts[n : n + step], op.axis)) for n in range(0, len(parts), step)]
            return self.shortened(concat(stages, op.axis))
        for axis, size in enumerate(value.shape):
            if len(measured(size)) > _MOST_MEASURED:
                if size not in self._short:
                    self._short[size] = measure(as_value(size), max(typical(size), 2))
                value = narrow(value, axis, 0, self._short[size])
        return value

    def shape(self, sizes: Any) -> Shape:
        return tuple(map(self.dim, sizes))

    def value(self, number: Any) -> Value:
        """A symbolic number as a 0-d tensor."""
        dtype = {int: INT64, float: FLOAT64, bool: BOOL}[number.node.pytype]
        return self._value(number.node._expr).cast(dtype)

    def assume_guards(self) -> list[Value]:
        """Turns the answers that the model got to its questions about sizes into assumptions.

        Gives the measures that the graph must take for their sake, whether or not it has tensors of those sizes.
        """
        guards = [*(guard.expr for guard in self.env.guards), *self.env.forced]
        for expr in guards:
            self._holds(expr)
        asked = {x: self._dims[x] for expr in guards for x in expr.atoms(sympy.Function) if x in self._dims}
        scaled = {x: dim for x, dim in asked.items() if isinstance(dim, Measured) and not free_unbacked_symbols(x)}
        for expr in self.env.forced:
            if expr.has(*scaled):
                self._fix(expr)
        return [dim.definition for dim in measured(*scaled.values())]

    def _guess(self, symbol: Any) -> int | None:
        if symbol in self.symbols:
            return typical(self.symbols[symbol])
        return _TYPICAL_DATUM if symbol in self._data and self._data[symbol].dtype is INT64 else None

    def _dim(self, expr: Any) -> Dim:
        if expr not in self._dims:
            try:
                numerator, denominator = self._fraction(expr)
                self._dims[expr] = numerator // denominator
            except Refusal:
                self._dims[expr] = int(self._fix(expr))
        return self._dims[expr]

    def _fix(self, expr: Any) -> Any:
        return expr.xreplace({each: sympy.Integer(fixed(self.symbols[each])) for each in expr.free_symbols})

    def _fraction(self, expr: Any) -> tuple[Dim, Dim]:
        """The expression exactly, as a numerator and a positive denominator."""
        if expr.is_Symbol:
            return self.symbols[expr], 1
        if expr.is_Rational:
            return int(expr.p), int(expr.q)
        if expr.is_Float and (ratio := float(expr).as_integer_ratio())[1] <= _LARGEST_EXACT_DENOMINATOR:
            return ratio
        if type(expr).__name__ in _TO_INTEGERS:
            # One division of whole numbers is never rounded past a whole number.
            (x,) = expr.args
            if any(map(is_rounded, x.args if type(x).__name__ in _DIVISIONS else [x])):
                return self._scaled(expr), 1
        tops, bottoms = zip(*map(self._fraction, expr.args), strict=True) if expr.args else ((), ())
        whole = all(bottom == 1 for bottom in bottoms)
        match type(expr).__name__:
            case "Add":
                common = product(bottoms)
                return total(top * (common // bottom) for top, bottom in zip(tops, bottoms, strict=True)), common
            case "Mul" | "ToFloat" | "Identity":
                return product(tops), product(bottoms)
            case "Pow" | "PowByNatural" if isinstance(tops[1], int) and tops[1] >= 0 and whole:
                return product([tops[0]] * tops[1]), 1
            case "IntTrueDiv" | "FloatTrueDiv" if whole and typical(tops[1]) > 0 and is_at_least(tops[1], 1):
                return tops[0], tops[1]
            case "FloorDiv" | "CleanDiv" if whole and is_at_least(tops[1], 1):
                return tops[0] // tops[1], 1
            case "Mod" | "PythonMod" if whole and is_at_least(tops[1], 1):
                return tops[0] % tops[1], 1
            case "Max" | "Min" if whole:
                return functools.reduce(maximum if type(expr).__name__ == "Max" else minimum, tops), 1
            case "FloorToInt" | "floor":
                return tops[0] // bottoms[0], 1
            case "CeilToInt" | "ceiling":
                return ceil_div(tops[0], bottoms[0]), 1
            case "TruncToInt":
                return (tops[0] // bottoms[0] if is_at_least(tops[0], 0) else ceil_div(tops[0], bottoms[0])), 1
        raise Refusal(f"the size {expr}")

    def _scaled(self, expr: Any) -> Dim:
        """A float that Python has rounded, made a whole number. Where that rounding may cross one, as it does in
        90 * 0.7 and 1 / 49 * 49, generated code does the same sum."""
        factor, rest = expr.args[0].as_coeff_Mul()
        if type(expr).__name__ in ("TruncToInt", "FloorToInt") and type(rest).__name__ == "ToFloat" and factor > 0:
            exact = Fraction(float(factor))
            meant, size = exact.limit_denominator(_LARGEST_MEANT_DENOMINATOR), self._dim(rest.args[0])
            if -(2.0**-54) * meant <= exact - meant <= 2.0**-52 * meant and is_at_least(size, 0):
                return size * meant.numerator // meant.denominator
        if expr not in self._dims:
            if (usual := int(expr.xreplace({x: sympy.Integer(self._guess(x)) for x in expr.free_symbols}))) < 0:
                raise Refusal(f"the size {expr}")
            self._dims[expr] = measure(self._value(expr), max(usual, 1))
        return self._dims[expr]

    def _holds(self, expr: Any) -> bool:
        if isinstance(expr, sympy.And | sympy.Or):
            return (all if isinstance(expr, sympy.And) else any)(map(self._holds, expr.args))
        if isinstance(expr, sympy.Not):
            return not self._holds(expr.args[0])
        try:
            if expr.is_Relational:
                (a, under_a), (b, under_b) = map(self._fraction, expr.args)
                a, b = a * under_b, b * under_a
                if expr.rel_op in ("==", "!="):
                    return is_equal(a, b) == (expr.rel_op == "==")
                a, b = (a, b) if expr.rel_op[0] == ">" else (b, a)
                return is_at_least(a, b if expr.rel_op.endswith("=") else b + 1)
        except Refusal:
            pass
        return bool(self._fix(expr))

    def _value(self, expr: Any) -> Value:
        if expr.is_Symbol:
            return self._data[expr] if expr in self._data else as_value(self.symbols[expr])
        if not expr.args:
            number = bool(expr) if expr.is_Boolean else int(expr) if expr.is_Integer else float(expr)
            return as_value(number, BOOL if expr.is_Boolean else INT64 if expr.is_Integer else FLOAT64)
        name = type(expr).__name__.removeprefix("OpaqueUnaryFn_")
        if name == "Piecewise":
            cases = [(self._value(each.expr), self._value(each.cond)) for each in expr.args]
            return functools.reduce(lambda rest, case: case[1].where(case[0], rest), cases[-2::-1], cases[-1][0])
        args = [self._value(arg) for arg in expr.args]
        if name in _FLOATING or any(arg.dtype is FLOAT64 for arg in args):
            args = [arg.cast(FLOAT64) for arg in args]
        if name not in _FUNCTIONS:
            raise Refusal(f"{name} of a symbolic number")
        return functools.reduce(_FUNCTIONS[name], args) if len(args) > 1 else _FUNCTIONS[name](*args)


_FLOATING: dict[str, Any] = {
    **{name: pointwise.primitive(name) for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "tanh")},
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), pointwise.primitive("div")),
    "FloatPow": pointwise.power,
    "ToFloat": lambda x: x,
    "TruncToFloat": pointwise.trunc,
    "TruncToInt": lambda x: x.cast(INT64),
    "FloorToInt": lambda x: pointwise.floor(x).cast(INT64),
    "CeilToInt": lambda x: pointwise.ceil(x).cast(INT64),
    "RoundToInt": lambda x: pointwise.rint(x).cast(INT64),
}
_FUNCTIONS: dict[str, Any] = {
    **_FLOATING,
    **{name: pointwise.primitive(name.lower()) for name in ("Add", "Mul", "Max", "Min", "Abs", "And", "Or", "Not")},
    **dict.fromkeys(("Pow", "PowByNatural"), pointwise.power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), pointwise.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), pointwise.remainder),
    "Identity": lambda x: x,
    "Equality": Value.eq,
    "Unequality": Value.ne,
    "StrictLessThan": Value.__lt__,
    "LessThan": Value.__le__,
    "StrictGreaterThan": Value.__gt__,
    "GreaterThan": Value.__ge__,
}
