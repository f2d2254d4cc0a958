"""Choices for attention: which heads go together, the panels of queries, and the parts of the keys."""

from __future__ import annotations

from dataclasses import replace

from tcc.codegen.c.choices import HABITS
from tcc.codegen.c.choices.matrices import with_tiles
from tcc.codegen.c.choices.products import register_tile
from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.schedules.attention.few import Few
from tcc.codegen.c.schedules.attention.heads import Heads
from tcc.codegen.c.schedules.attention.pairs import PanelsOfPairs
from tcc.codegen.c.schedules.attention.panels import Panels
from tcc.codegen.c.schedules.attention.schedule import Queries
from tcc.codegen.c.schedules.tiles import Tile
from tcc.codegen.instructions import Instruction
from tcc.codegen.memory.access import Access
from tcc.codegen.options import preferring
from tcc.relay_ir.dtypes import BFLOAT16, FLOAT32
from tcc.relay_ir.graph import Node
from tcc.relay_ir.indexing import counters
from tcc.relay_ir.ops.linear import Attention
from tcc.relay_ir.symbolic import Dim, at_most, product, typical

_QUERY_VECTORS = (2, 1, 3)  # two feed both multiply units, and a panel's scores still stay in cache
_SPARSE_PANEL = 4  # one that is emptier than one in so many lanes is done sooner a query at a time
_CLEARLY = 0.85  # of the lanes, since a wider panel makes fewer tasks
_GROUPS = range(8, 1, -1)  # each head of a group takes registers
_WHOLE_KEYS = 256  # up to which one block holds all, since rescaling the sums would cost more than L1 saves
_BLOCK_STRIPS = 16  # in a block of keys, which stays in L1 beside its scores
_FEWEST_TO_PAIR = 64  # keys, below which pairing the operands costs what the products save
_FEWEST_TO_SKIP = 64  # keys, below which looking for hidden ones costs more than it can save
_PART = 256  # keys: some microseconds of work, beside which joining the parts is cheap
_SHORT_PART = 128  # keys, where longer parts would leave many threads without a task
_STREAMS = 4  # as for weights, several are read faster than one
_UNROLLED = 8  # vectors of a key, a loop over which is so short that its own steps would show
_DYNAMIC_KEYS = 256  # at the least, since a cache grows far beyond its example
_JOINING_CYCLES = 2  # for each number of a part's record, which may come from another core


def attention_choices(cpu: Cpu, access: Access, op: Attention) -> list[Queries]:
    alone = Heads(access, op, 1)
    divisors = (Heads(access, op, n) for n in _GROUPS if alone.batch and alone.batch[-1] % n == 0)
    grouped = next((heads for heads in divisors if heads.is_grouped()), alone)
    widths = preferring(_best_width(alone.queries, cpu.lanes(alone.dtype)), _QUERY_VECTORS)
    return [
        Queries(heads.group, panels, _few(cpu, heads, singly))
        for heads in preferring(grouped, [alone])
        for tile in (register_tile(cpu, n, alone.dtype, alone.dtype) for n in widths)
        for panels in _with_pairs(cpu, access.anchor, with_tiles(cpu, access.anchor, _panels(heads, tile)))
        for singly in (tile.columns // _SPARSE_PANEL, 0)
    ]


def _best_width(queries: Dim, lanes: int) -> int:
    """In vectors. Three are taken where they leave clearly fewer lanes idle than two."""
    if not isinstance(queries, int):
        return _QUERY_VECTORS[0]
    if queries <= lanes:
        return 1

    def cost(vectors: int) -> int:
        rest = queries % (vectors * lanes)
        return queries - rest + min(vectors * lanes, rest * _SPARSE_PANEL)

    return 3 if cost(3) < _CLEARLY * cost(2) else 2


def _panels(heads: Heads, tile: Tile) -> Panels:
    keys = heads.keys
    block = keys if isinstance(keys, int) and keys <= _WHOLE_KEYS else _BLOCK_STRIPS * tile.rows
    copies = any(x[counters("i", x.shape)].op != "load" or x.dtype is not heads.dtype for x in (heads.k, heads.v))
    skips = bool(heads.biases) and heads.dtype is FLOAT32 and not at_most(keys, _FEWEST_TO_SKIP - 1)
    return Panels(tile, block, copies, skips, _products(heads, _expected(keys)) * tile.vectors / 2)


def pair_dot(cpu: Cpu, attention: Node) -> Instruction | None:
    """The instruction that would multiply its operands more quickly, if they were bfloats."""
    keys, depth = attention.operands[1].shape[-2:]
    fits = isinstance(depth, int) and depth > 0 and depth % 2 == 0 and attention.types[0].dtype is FLOAT32
    dots = (dot for dot in cpu.dots.values() if dot.operands[0] is BFLOAT16 and cpu.rate(dot) > 1)
    return next(dots, None) if fits and not at_most(keys, _FEWEST_TO_PAIR - 1) else None


def _with_pairs(cpu: Cpu, attention: Node, choices: list[Panels]) -> list[Panels]:
    """The last of the choices is the plain one."""
    *others, plain = choices
    if not (dot := pair_dot(cpu, attention)) or any(x.dtype is not BFLOAT16 for x in attention.operands[:3]):
        return choices
    tile = register_tile(cpu, plain.tile.vectors, FLOAT32, BFLOAT16, dot)
    return [*others, PanelsOfPairs(**vars(replace(plain, tile=tile, copies=False))), plain]


def _few(cpu: Cpu, heads: Heads, singly: int) -> Few:
    """The sums for the keys take up to half of the registers, and those for the values three quarters."""
    lanes, keys = cpu.lanes(heads.dtype), _expected(heads.keys)
    abreast = next((n for n in (4, 2) if n * heads.group <= cpu.registers // 2 and n <= lanes), 1)
    fitting = [n for n in (8, 4, 2) if n * heads.group <= cpu.registers * 3 // 4]
    vectors = next((n for n in fitting if heads.outputs % (n * lanes) == 0), fitting[-1] if fitting else 1)
    joining = -(-keys // _PART) * typical(heads.outputs) * _JOINING_CYCLES
    parts, cycles = (
        -(-HABITS.many_threads // max(1, typical(product(heads.groups[-1:])))),
        _products(heads, min(keys, _PART)) / 2,
    )
    return Few(singly, _PART, _SHORT_PART, parts, abreast, vectors, _STREAMS, _UNROLLED, cycles, joining)


def _expected(keys: Dim) -> int:
    return keys if isinstance(keys, int) else max(typical(keys), _DYNAMIC_KEYS)


def _products(heads: Heads, keys: int) -> int:
    """For one query of a group."""
    return keys * heads.group * typical(heads.depth + heads.outputs)
