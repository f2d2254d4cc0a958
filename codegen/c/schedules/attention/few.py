"""Attention for a few queries, as in decoding, where the time goes to reading the keys and values.

A task reads one part of them, once for all the heads of a group, with lanes along the depth. The parts depend on the
number of keys alone, so any number of threads gives the same bits. A sequel to the kernel joins them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tcc.codegen.c.builder import CpuBuilder
from tcc.codegen.c.schedules.attention.heads import Heads
from tcc.codegen.loops.ir import Address, Buffer
from tcc.codegen.memory.access import Write
from tcc.codegen.memory.plan import aligned
from tcc.codegen.options import Config
from tcc.relay_ir.indexing import Index, flatten_index
from tcc.relay_ir.symbolic import Dim, Symbol, ceil_div, maximum, minimum, product, substitute
from tcc.relay_ir.terms import Term, reduce, scalar

_LINE = 64  # bytes, of the cache


@dataclass(frozen=True)
class Few(Config):
    singly_up_to: int  # the most queries that are not worth a panel
    part: int  # the most keys in one, a multiple of the lanes
    short_part: int = field(repr=False)  # the same, as long as that gives no more than enough parts
    enough_parts: int = field(repr=False)
    keys_abreast: int = field(repr=False)
    vectors_abreast: int = field(repr=False)  # of a value
    streams: int = field(repr=False)  # in which keys and values are prefetched
    unroll: int = field(repr=False)  # of the loop over a key's vectors
    cycles: float = field(repr=False)  # of a task
    joining_cycles: float = field(repr=False)  # for one query of one head


def attend_singly(b: CpuBuilder, heads: Heads, first: Dim, count: Dim, config: Few) -> None:
    """Each part leaves a record for each query: the weighted sum of its values, its largest logit and its total."""
    keys, lanes = minimum(heads.keys, heads.queries) if heads.op.causal else heads.keys, b.width(heads.dtype)
    wanted = maximum(ceil_div(keys, config.part), minimum(ceil_div(keys, config.short_part), config.enough_parts))
    length = maximum(1, ceil_div(keys, maximum(wanted, 1) * lanes)) * lanes
    parts, pitch = ceil_div(keys, length), aligned((heads.outputs + 2) * heads.dtype.size) // heads.dtype.size
    space = [*heads.batch, minimum(heads.queries, config.singly_up_to)]
    records, sequel = b.hand_on("records", heads.dtype, product(space) * parts * pitch)

    for *at, query, part in b.tasks([*heads.groups, count, parts], config.cycles, present=1):
        task = _Part(b, heads, config, tuple(at), first + query, part * length, minimum(length, keys - part * length))

        def record(member: Dim) -> Dim:
            return (flatten_index((*heads.head(at, member), query), space) * parts + part) * pitch

        task.score()
        with b.loop(heads.group, "member") as member:
            for n, statistic in enumerate(task.weigh(member)):
                b.store(records, record(member) + heads.outputs + n, statistic)
        task.mix(records, record, keys)

    for *head, query in sequel.tasks([*heads.batch, count], config.joining_cycles):
        start = Address(records, flatten_index((*head, query), space) * parts * pitch)
        _join(sequel, heads, (*head, first + query), sequel.pointer("own", heads.dtype, start), parts, pitch)


class _Part:
    def __init__(self, b: CpuBuilder, heads: Heads, config: Few, at: Index, query: Dim, start: Dim, count: Dim) -> None:
        self.b, self.heads, self.config, self.at = b, heads, config, at
        self.query, self.start, self.count, self.lanes = query, start, count, b.width(heads.dtype)
        self.scores = b.scratch("scores", heads.dtype, heads.group * config.part)

    def score(self) -> None:
        """A vector's worth of keys at a time, of which the last is repeated if need be. Their values are fetched."""
        b, heads, lanes, abreast = self.b, self.heads, self.lanes, self.config.keys_abreast
        queries = b.scratch("queries", heads.dtype, heads.group * heads.depth)
        dots = b.scratch("dots", heads.dtype, heads.group * lanes * lanes)
        with b.loop(heads.group, "member") as g:
            b.sweep(heads.depth, lambda d: Write(queries, g * heads.depth + d, heads.query(self.at, g, self.query, d)))
        with b.loop(ceil_div(self.count, lanes), "keys") as block, b.lane(lanes, lanes) as own:
            with b.loop(lanes // abreast, "key") as turn:
                first = block * lanes + turn * abreast
                keys = [self.start + minimum(first + n, self.count - 1) for n in range(abreast)]
                for n in range(abreast):
                    later = self.start + self.scattered(first + n)
                    _prefetch(b, heads.outputs, heads.value(self.at, later, 0))
                for member, row in enumerate(self.dots(queries, keys, own)):
                    for n, dot in enumerate(row):
                        b.store(dots, (member * lanes + turn * abreast + n) * lanes + own, dot)
            with b.loop(heads.group, "member") as g:
                sums = _sum_each(b, own, [b.let(dots[(g * lanes + n) * lanes + own]) for n in range(lanes)])
                b.store(self.scores, g * self.config.part + block * lanes + own, sums)

    def scattered(self, key: Dim) -> Dim:
        """An order of fetching that cuts the part into several streams, which memory delivers faster than one."""
        streams = self.config.streams
        return key // streams + key % streams * (self.count // streams)

    def dots(self, queries: Buffer, keys: Sequence[Dim], own: Symbol) -> list[list[Term]]:
        """For each member and key, a vector whose lanes add up to their product."""
        b, heads = self.b, self.heads
        sums = [[b.variable(scalar(0, heads.dtype), own) for _ in keys] for _ in range(heads.group)]
        for d in b.vectors(heads.depth, self.lanes, unroll=self.config.unroll):
            lane = b.lane_of(d)
            assert lane
            elements = [b.let(b.in_use(d).where(heads.key(self.at, key, d), 0)) for key in keys]
            for member, row in enumerate(sums):
                query = b.let(queries[member * heads.depth + d])
                for element, total in zip(elements, row, strict=True):
                    b.assign(total, Term.apply("fma", query, element, substitute(total, {own: lane})))
        return sums

    def weigh(self, member: Dim) -> tuple[Term, Term]:
        """Turns scores into weights. Gives the largest logit and the total weight."""
        b, heads, count = self.b, self.heads, self.count
        row = b.pointer("row", heads.dtype, Address(self.scores, member * self.config.part), written=True)
        b.sweep(count, lambda s: Write(row, s, heads.logit(row[s], self.at, member, self.query, self.start + s)))
        top = b.let(reduce("max", [count], lambda s: row[s[0]]))
        b.sweep(count, lambda s: Write(row, s, heads.weight(row[s], top)))
        return top, b.let(reduce("add", [count], lambda s: row[s[0]]))

    def mix(self, records: Buffer, record: Callable[[Dim], Dim], keys: Dim) -> None:
        """Meanwhile the keys of the next part are fetched."""
        b, heads = self.b, self.heads
        for left, columns in self.columns():
            sums = [[b.variable(scalar(0, heads.dtype), e) for e in columns] for _ in range(heads.group)]
            with b.loop(self.count, "key") as s:
                later = minimum(self.start + self.count + self.scattered(s), keys - 1)
                _prefetch(b, len(columns) * self.lanes, heads.key(self.at, later, left))
                weights = [b.let(self.scores[member * self.config.part + s]) for member in range(heads.group)]
                for n, e in enumerate(columns):
                    for weight, row in zip(weights, sums, strict=True):
                        b.assign(row[n], Term.apply("fma", weight, heads.value(self.at, self.start + s, e), row[n]))
            for member, row in enumerate(sums):
                for e, total in zip(columns, row, strict=True):
                    b.store(records, record(member) + e, total)

    def columns(self) -> Iterator[tuple[Dim, list[Dim]]]:
        """Yields inside loops over the columns of the values: the first of some vectors abreast, and each of them."""
        b, lanes, outputs, step = self.b, self.lanes, self.heads.outputs, self.config.vectors_abreast * self.lanes
        if outputs // step != 0:
            with b.loop(outputs // step, "columns") as turn, b.lane(lanes, lanes) as lane:
                yield turn * step, [turn * step + n + lane for n in range(0, step, lanes)]
        for e in b.vectors(outputs % step, lanes):
            yield outputs // step * step, [outputs // step * step + e]


def _join(b: CpuBuilder, heads: Heads, row: Index, records: Buffer, parts: Dim, pitch: Dim) -> None:
    outputs, weights = heads.outputs, b.scratch("weights", heads.dtype, parts)
    top, total = b.variable(scalar(float("-inf"), heads.dtype)), b.variable(scalar(0, heads.dtype))
    with b.loop(parts, "part") as part:
        b.assign(top, Term.apply("max", top, records[part * pitch + outputs]))
    with b.loop(parts, "part") as part:
        b.store(weights, part, weight := b.let(heads.weight(records[part * pitch + outputs], top)))
        b.assign(total, Term.apply("fma", weight, records[part * pitch + outputs + 1], total))
    scale = b.let(heads.scale(total))

    def mixed(e: Dim) -> Term:
        return reduce("add", [parts], lambda part: weights[part[0]] * records[part[0] * pitch + e])

    b.sweep(outputs, lambda e: heads.access.finish((*row, e), mixed(e) * scale))


def _sum_each(b: CpuBuilder, lane: Symbol, vectors: Sequence[Term]) -> Term:
    """Lane n is the sum of the lanes of vector n. Each level folds two vectors into the halves of one."""
    width = len(vectors)
    while size := len(vectors) // 2:
        near = [n + width if n & size else n for n in range(width)]
        far = [n - size + width if n & size else n + size for n in range(width)]
        pairs = zip(vectors[:size], vectors[size:], strict=True)
        vectors = [b.let(b.shuffle(lane, x, y, near) + b.shuffle(lane, x, y, far)) for x, y in pairs]
    return vectors[0]


def _prefetch(b: CpuBuilder, count: Dim, first: Term) -> None:
    """Asks for the cache lines of a row, if it is simply loaded."""

    first = first.operands[0] if first.op == "cast" else first
    if first.op == "load" and isinstance(count, int):
        for start in range(0, count * first.dtype.size, _LINE):
            b.call("tcc_prefetch", Address(first.operands[0], first.operands[1] + start // first.dtype.size))
