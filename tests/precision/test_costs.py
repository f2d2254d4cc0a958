"""A layer that a lower precision would slow down stays in float32, and the short cuts of narrow types are exact."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import tcc
from tcc.codegen.c.machine import CPUS
from tcc.codegen.c.target import CpuTarget
from tcc.codegen.formats import PRECISIONS
from tcc.codegen.options import Options
from tcc.compiler import capture_model
from tcc.relay_ir.passes import optimize

ZEN, XEON = CPUS["x86-64-v4-bf16"], replace(CPUS["x86-64-v4-bf16"], is_intel=True)
SQUARE, DEEP = (nn.Conv2d(64, 64, 3, padding=1), (1, 64, 56, 56)), (nn.Conv2d(256, 256, 3, padding=1), (1, 256, 7, 7))
NARROW = nn.Conv2d(16, 16, 1), (1, 16, 112, 112)


def lowered(cpu, name, layer, shape, is_calibrated=False, winograd=True):
    graph = optimize(capture_model(layer, torch.zeros(shape), None)[0]).graph
    precision = CpuTarget(cpu, Options(winograd)).precision(PRECISIONS[name], ())
    return precision, replace(precision, is_calibrated=is_calibrated).layers(graph)


@pytest.mark.parametrize(
    ("cpu", "name", "case", "options", "is_lowered"),
    [
        (ZEN, "bf16", SQUARE, {}, False),
        (ZEN, "bf16", SQUARE, {"winograd": False}, True),
        (ZEN, "bf16", DEEP, {}, True),
        (CPUS["x86-64-v4-amx"], "bf16", SQUARE, {}, True),
        (CPUS["x86-64-v3"], "fp16", SQUARE, {}, False),
        (ZEN, "int8", SQUARE, {"is_calibrated": True}, True),
        (ZEN, "int8", NARROW, {"is_calibrated": True}, True),
        (ZEN, "int8", NARROW, {}, False),
        (ZEN, "int8", (nn.Linear(16, 16), (3, 16)), {}, True),
    ],
)
def test_layers_are_lowered_unless_that_is_slower(cpu, name, case, options, is_lowered):
    assert bool(lowered(cpu, name, *case, **options)[1]) == is_lowered


@pytest.mark.parametrize(("cpu", "is_rounded"), [(ZEN, True), (XEON, False), (CPUS["x86-64-v4"], False)])
def test_activations_are_halved_only_for_a_quicker_instruction(cpu, is_rounded):
    precision, (layer,) = lowered(cpu, "bf16", nn.Linear(64, 64), (32, 64))
    assert precision.has_half_products(layer) == is_rounded


def test_narrow_results_have_eager_s_bits():
    def model(x, image):
        pixels = image.permute(0, 2, 3, 1)
        return x.bfloat16(), *(pixels.to(dtype).contiguous() for dtype in (torch.bfloat16, torch.int8, torch.int16))

    torch.manual_seed(0)
    x, image = torch.randint(-(2**31), 2**31, (40, 64), dtype=torch.int32), torch.randn(2, 4, 5, 21) * 30
    x[0], x[1] = x[0] & ~0x7F800000, x[1] & ~0xFFFF | 0x8000  # subnormal numbers, and ties
    inputs = x.view(torch.float32), image.clamp(-127, 127)
    torch.testing.assert_close(tcc.compile(model, inputs)(*inputs), model(*inputs), rtol=0, atol=0, equal_nan=True)
