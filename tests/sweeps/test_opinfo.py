"""A fixed slice of the sweep over PyTorch's operator database: one or two entries for each family of rules."""

import pytest
import torch

from tcc.frontend.aten.table import RULES
from tcc.frontend.pytorch.tracing.operands import find_rule
from tests.sweeps import opinfo

IN_C = """
    add div.floor_rounding pow clamp where nn.functional.hardswish nn.functional.gelu digamma var_mean argmax cumsum
    sort searchsorted unbind as_strided diagonal cat index_add scatter_reduce.amax gather matmul nn.functional.conv2d
    nn.functional.max_pool2d nn.functional.interpolate.bilinear nn.functional.layer_norm
"""
IN_THE_INTERPRETER = """
    addmm addbmm einsum arange full_like bucketize cdist cummax mode kthvalue histc isin index_copy
    index_reduce.mean masked_scatter put take_along_dim roll repeat unfold split tril slice_scatter remainder round
    logsumexp linalg.vector_norm igamma erfinv special.bessel_y1 special.chebyshev_polynomial_v
    _segment_reduce.lengths native_batch_norm nn.functional.group_norm nn.functional.conv_transpose2d
    nn.functional.avg_pool3d nn.functional.adaptive_max_pool2d nn.functional.interpolate.bicubic
    nn.functional.grid_sample nn.functional.pdist nn.functional.embedding_bag nn.functional.pad.reflect
    nn.functional.unfold nn.functional.bilinear equal nn.functional.scaled_dot_product_attention
    nn.functional.cross_entropy
"""
# Torch 2.11 reads a tensor of quantiles in order to check it, so tcc refuses one there.
IN_THE_INTERPRETER += " nanquantile" * (torch.__version__ >= "2.14")
OTHER_DTYPES = ["add", "mul", "maximum", "sum", "cummax", "sort", "scatter_add", "ge"]
GRADIENTS = """
    nn.functional.conv_transpose1d nn.functional.max_pool2d nn.functional.avg_pool2d nn.functional.adaptive_avg_pool2d
    nn.functional.adaptive_max_pool2d nn.functional.interpolate.bilinear nn.functional.batch_norm unfold cdist
    nn.functional.grid_sample nn.functional.pad.replicate nn.functional.embedding_bag nn.functional.multi_margin_loss
"""

SLICE = [
    *((name, "float32", "c", "samples") for name in IN_C.split()),
    *((name, "float32", "interpreter", "samples") for name in IN_THE_INTERPRETER.split()),
    *((name, dtype, "interpreter", "samples") for name in OTHER_DTYPES for dtype in ("int64", "bool", "float16")),
    *((name, "bfloat16", "c", "samples") for name in ("add", "softmax", "matmul")),
    *((name, "float32", "interpreter", "gradients") for name in GRADIENTS.split()),
    *((name, "float32", "interpreter", "extremes") for name in ("igamma", "nn.functional.multi_margin_loss")),
    *((name, "float32", "interpreter", "sizes") for name in ("diagonal", "roll")),
]


@pytest.mark.parametrize(("name", "dtype", "target", "kind"), SLICE)
def test_entry_matches_eager(name, dtype, target, kind):
    outcome = opinfo.check_entry(name, getattr(torch, dtype), target, 40 if kind == "extremes" else 5, kind)
    assert outcome.status == "passes", outcome.detail
    assert outcome.samples > 0


def test_an_entry_that_tcc_lacks_is_refused():
    assert opinfo.check_entry("linalg.eig", target="interpreter", limit=2).status == "refused"


def test_the_sweep_sees_a_wrong_answer(monkeypatch):
    monkeypatch.setitem(RULES, "sin", RULES["cos"])
    find_rule.cache_clear()
    try:
        assert opinfo.check_entry("sin", target="interpreter").status == "wrong"
    finally:
        find_rule.cache_clear()
