"""Choices for Fourier transforms: which lengths one kernel takes whole, and the radices of its stages."""

from __future__ import annotations

from tcc.codegen.c.machine import Cpu
from tcc.codegen.c.schedules.fourier import LaneFourier, Stages, in_lanes
from tcc.codegen.memory.access import Access
from tcc.codegen.options import preferring
from tcc.relay_ir.ops.fourier import Lowering, prime_factors
from tcc.relay_ir.symbolic import typical

FOURIER = Lowering(
    in_lanes,
    longest=4096,  # whose scratch still fits in L2
    largest_prime=17,  # a butterfly's code grows with the square of its radix
)


def stage_choices(cpu: Cpu, access: Access, op: LaneFourier) -> list[Stages]:
    """Radix 4 halves the passes over scratch. The first stage has no factors to multiply by, so it is the largest."""
    primes = prime_factors(typical(access.anchor.operands[0].shape[1]) // 2)
    fours = primes.count(2) // 2
    return preferring(Stages(tuple(sorted([4] * fours + primes[2 * fours :], reverse=True))), [Stages(tuple(primes))])
