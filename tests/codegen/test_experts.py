"""A matmul whose weights an index picks from a stack reads them in place, in any precision."""

import pytest
import torch
from torch.export import Dim

import tcc
from tests.codegen.cuda.harness import TARGET

EXPERTS, DEPTH, COLUMNS = 5, 128, 200
SPELLINGS = [
    lambda x, w, chosen: torch.bmm(x, w.mT[chosen]),
    lambda x, w, chosen: x @ w[chosen].mT,
    lambda x, w, chosen: x @ w.index_select(0, chosen).mT,
]


def inputs(tokens):
    return torch.randn(tokens, 1, DEPTH), torch.randint(EXPERTS, (tokens,))


@pytest.mark.parametrize(
    ("target", "precision", "size", "error"),
    [
        ("c", None, 4, 1e-6),
        ("c", "fp16", 2, 1e-3),
        ("c", "int8", 1, 3e-2),
        ("c", "int4", 0.56, 0.12),
        (TARGET, "fp16", 2, 1e-3),
        (TARGET, "int8", 1, 3e-2),
        (TARGET, "int4", 0.56, 0.12),
    ],
)
def test_experts_are_lowered_and_never_copied(target, precision, size, error):
    torch.manual_seed(0)
    spellings = SPELLINGS if precision is None else SPELLINGS[:1]
    stacks = torch.randn(len(spellings), EXPERTS, COLUMNS, DEPTH) * torch.arange(1, EXPERTS + 1)[:, None, None]

    def model(x, chosen):
        return sum(spelling(x, w, chosen) for spelling, w in zip(spellings, stacks, strict=True))

    sizes = [{0: Dim("tokens")}] * 2
    module = tcc.compile(model, inputs(40), dynamic_shapes=sizes, precision=precision, target=target, threads=3)
    assert module.weights_bytes < 1.4 * size * stacks.numel()
    assert module.arena_bytes < 40 * DEPTH * COLUMNS * size / 4
    for x, chosen in (inputs(1), inputs(7)):
        wanted = model(x, chosen)
        assert (module(x, chosen).cpu() - wanted).norm() < error * wanted.norm()
    with pytest.raises(IndexError):
        module(x, chosen + EXPERTS)
