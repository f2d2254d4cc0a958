"""Stores a few narrow neighbours as one word, as for an image whose three or four channels are to lie side by side.

A loop over the channels would not fill a vector. With each pixel's channels in one word, the lanes take the pixels.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from tcc.codegen.loops.ir import Buffer
from tcc.relay_ir.dtypes import BOOL, DType
from tcc.relay_ir.spaces import outer_reductions
from tcc.relay_ir.symbolic import Symbol, stride_of, substitute
from tcc.relay_ir.terms import Term


def store_of_words(loops: Sequence[Symbol], stores: Sequence[Term]) -> Term | None:
    """One store that does the work of the innermost loop. Its buffer is the result's memory, in a wider type."""
    if len(loops) < 2 or len(stores) != 1 or outer_reductions(stores):
        return None
    (buffer, offset, term), inner = stores[0].operands, loops[-1]
    run, size, first = inner.extent, buffer.dtype.size, substitute(offset, {inner: 0})
    if not (isinstance(run, int) and size < 4 and run * size in (4, 8)) or buffer.dtype is BOOL:
        return None
    if first % run != 0 or (stride_of(offset, loops[-2]), stride_of(offset, inner)) != (run, 1):
        return None
    bits, word = DType(f"uint{8 * size}"), DType(f"int{8 * size * run}")
    parts = (substitute(term, {inner: n}).bitcast(bits).cast(word) << 8 * size * n for n in range(run))
    return Term("store", word, Buffer("words", word, True), first // run, functools.reduce(operator.or_, parts))
