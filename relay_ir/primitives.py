"""The scalar primitives: their types, and their meaning as numpy functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tcc.relay_ir.dtypes import BOOL, DType, Number
from tcc.relay_ir.errors import InvalidGraphError
from tcc.relay_ir.threefry import threefry


@dataclass(frozen=True)
class Primitive:
    function: Callable[..., Any]
    kinds: str  # the operand types that it takes: b(ool), i(nteger), f(loat)
    predicate: bool = False
    cost: int = 1  # roughly, in vector instructions


def _from_math(function: Callable[[float], float]) -> Callable[[Any], Any]:
    def total(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):  # lgamma's poles
            return math.inf

    return lambda x: np.vectorize(total, otypes=[x.dtype])(x)


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _from_libm(**functions: Callable[..., Any]) -> dict[str, Primitive]:
    return {name: Primitive(function, "f", cost=20) for name, function in functions.items()}


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(np.add, "if"),
    "sub": Primitive(np.subtract, "if"),
    "mul": Primitive(np.multiply, "if"),
    "div": Primitive(_divide, "if", cost=5),  # integers round towards zero; a zero divisor is an error
    "fmod": Primitive(np.fmod, "if", cost=20),
    "fma": Primitive(lambda a, b, c: a * b + c, "if"),  # rounds once or twice, as the target prefers
    "neg": Primitive(np.negative, "if"),
    "abs": Primitive(np.abs, "if"),
    "max": Primitive(np.maximum, "bif"),  # max and min give NaN if either operand is NaN
    "min": Primitive(np.minimum, "bif"),
    "lt": Primitive(np.less, "if", predicate=True),
    "le": Primitive(np.less_equal, "if", predicate=True),
    "eq": Primitive(np.equal, "bif", predicate=True),
    "ne": Primitive(np.not_equal, "bif", predicate=True),
    "and": Primitive(np.bitwise_and, "bi"),
    "or": Primitive(np.bitwise_or, "bi"),
    "xor": Primitive(np.bitwise_xor, "bi"),
    "not": Primitive(np.invert, "bi"),
    "shl": Primitive(np.left_shift, "i"),  # the count must be less than the width
    "shr": Primitive(np.right_shift, "i"),
    "floor": Primitive(np.floor, "f"),
    "ceil": Primitive(np.ceil, "f"),
    "trunc": Primitive(np.trunc, "f"),
    "rint": Primitive(np.rint, "f"),
    "sqrt": Primitive(np.sqrt, "f", cost=5),
    **_from_libm(exp=np.exp, expm1=np.expm1, log=np.log, log1p=np.log1p, log2=np.log2, log10=np.log10),
    **_from_libm(sin=np.sin, cos=np.cos, tan=np.tan, asin=np.arcsin, acos=np.arccos, atan=np.arctan),
    **_from_libm(sinh=np.sinh, cosh=np.cosh, tanh=np.tanh, asinh=np.arcsinh, acosh=np.arccosh, atanh=np.arctanh),
    **_from_libm(erf=_from_math(math.erf), erfc=_from_math(math.erfc), lgamma=_from_math(math.lgamma)),
    **_from_libm(pow=np.power, atan2=np.arctan2, hypot=np.hypot, nextafter=np.nextafter),
    "threefry0": Primitive(lambda *words: threefry(*words)[0], "i", cost=110),  # of four uint32s
    "threefry1": Primitive(lambda *words: threefry(*words)[1], "i", cost=10),  # nearly free beside the first
}


def result_dtype(name: str, dtypes: Sequence[DType]) -> DType:
    """The type rule of a primitive or of `where`. Nothing is promoted: the operands must agree."""
    if name == "where":
        if dtypes[0] is BOOL and dtypes[1] is dtypes[2]:
            return dtypes[1]
    else:
        primitive, dtype = PRIMITIVES[name], dtypes[0]
        kind = "f" if dtype.is_float else "i" if dtype.is_integer else "b"
        if kind in primitive.kinds and not dtype.is_half and all(other is dtype for other in dtypes):
            return BOOL if primitive.predicate else dtype
    raise InvalidGraphError(f"{name} does not take ({', '.join(map(str, dtypes))})")


def identity(combine: str, dtype: DType) -> Number:
    """The value with which a reduction starts."""
    return {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest}[combine]


Self = TypeVar("Self", bound="Arithmetic")


def _operator(name: str, swap: bool = False) -> Callable[[Self, Any], Self]:
    return lambda self, other: self.apply(name, *((other, self) if swap else (self, other)))


class Arithmetic:
    """Python's operators for tensors and scalars alike. A plain number takes the other operand's type."""

    @classmethod
    def apply(cls: type[Self], name: str, *operands: Any) -> Self:
        raise NotImplementedError

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self: Self) -> Self:
        return self.apply("neg", self)

    def __invert__(self: Self) -> Self:
        return self.apply("not", self)

    def where(self: Self, chosen: Any, otherwise: Any) -> Self:
        """Selects by this condition. Both sides are computed."""
        return self.apply("where", self, chosen, otherwise)
