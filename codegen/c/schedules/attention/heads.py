"""What the two ways of attending share: heads in groups, and a softmax that is taken a part at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tcc.codegen.c.builder import narrow_exp
from tcc.codegen.memory.access import Access
from tcc.relay_ir.indexing import Index, counters
from tcc.relay_ir.ops.linear import Attention, wide
from tcc.relay_ir.symbolic import Dim, counter
from tcc.relay_ir.terms import Term, nonnegative, scalar


class Heads:
    """Attention's operands, where each `group` of neighbouring heads has the same keys and values."""

    def __init__(self, access: Access, op: Attention, group: int) -> None:
        self.access, self.op, self.group = access, op, group
        self.q, self.k, self.v, *self.biases = access.operands()
        self.dtype, (*self.batch, self.queries, self.outputs) = access.anchor.types[0]
        self.keys, self.depth = self.k.shape[-2:]
        self.groups = [*self.batch[:-1], *(n // group for n in self.batch[-1:])]

    def head(self, at: Sequence[Dim], member: Dim) -> Index:
        return (*at[:-1], *(i * self.group + member for i in at[-1:]))

    def is_grouped(self) -> bool:
        """Whether the heads of a group do read the same elements, be it by broadcasting or through a repeating view."""
        head = self.head(counters("h", self.groups), member := counter("member", self.group))
        return not any(member in x.broadcast((*head, *counters("i", x.shape[-2:]))).free for x in (self.k, self.v))

    def query(self, at: Sequence[Dim], member: Dim, query: Dim, d: Dim) -> Term:
        return wide(self.q[(*self.head(at, member), query, d)])

    def key(self, at: Sequence[Dim], key: Dim, d: Dim) -> Term:
        return wide(self.k.broadcast((*self.head(at, 0), key, d)))

    def value(self, at: Sequence[Dim], key: Dim, e: Dim) -> Term:
        return wide(self.v.broadcast((*self.head(at, 0), key, e)))

    def logit(self, dot: Term, at: Sequence[Dim], member: Dim, query: Dim, key: Dim) -> Term:
        return self.op.logit(dot, (*self.head(at, member), query, key), *self.biases)

    def weight(self, logit: Term, top: Term) -> Term:
        """A part in which a query sees no key weighs nothing, whatever the other parts hold."""
        weight = narrow_exp(logit - top)
        return self.op.unless_void(top, weight) if self.op.nan_is_zero else top.eq(-math.inf).where(0, weight)

    def scale(self, total: Term) -> Term:
        """What a query's sums are multiplied by, given the total of its weights."""
        is_zero = self.op.empty_is_zero or self.op.nan_is_zero
        void = nonnegative(-1 if is_zero else self.keys - 1).where(scalar(math.nan, self.dtype), 0)
        return total.eq(0).where(void, 1 / total)
