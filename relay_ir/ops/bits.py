"""Reading a tensor's bytes as another type."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce

from tcc.relay_ir.dtypes import BOOL, DType
from tcc.relay_ir.graph import Op, Operand, TensorType, require
from tcc.relay_ir.indexing import Index
from tcc.relay_ir.symbolic import typical
from tcc.relay_ir.terms import Term, scalar


def _unsigned(dtype: DType) -> DType:
    return DType(f"uint{8 * dtype.size}")


@dataclass(frozen=True)
class Reinterpret(Op):
    """Like `Bitcast`, for bools too and between sizes: the last axis grows or shrinks, in little-endian order."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype.size == self.dtype.size:
            return TensorType(self.dtype, x.shape)
        require(x.shape and typical(x.shape[-1] * x.dtype.size) % self.dtype.size == 0, self, x)
        return TensorType(self.dtype, (*x.shape[:-1], x.shape[-1] * x.dtype.size // self.dtype.size))

    def element(self, index: Index, x: Operand) -> Term:
        old, new = _unsigned(x.dtype), _unsigned(self.dtype)

        def read(index: Index) -> Term:
            return x[index].cast(old) if x.dtype is BOOL else x[index].bitcast(old)

        if old is new:
            bits = read(index)
        elif old.size > new.size:
            count = old.size // new.size
            bits = (read((*index[:-1], index[-1] // count)) >> scalar(index[-1] % count * 8 * new.size, old)).cast(new)
        else:
            count = new.size // old.size
            parts = (read((*index[:-1], index[-1] * count + n)).cast(new) << 8 * old.size * n for n in range(count))
            bits = reduce(operator.or_, parts)
        return bits.ne(0) if self.dtype is BOOL else bits.bitcast(self.dtype)
