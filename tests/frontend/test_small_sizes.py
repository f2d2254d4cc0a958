"""A dynamic size of 0 or 1 gives eager's answer or a refusal, and 1 is accepted wherever a short cut is harmless."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim

from tcc import TccError
from tests.frontend.agreement import Interpreted, assert_agrees
from tests.frontend.test_dynamic_shapes import BATCH, LENGTH, Hidden, tokens

SHAPES = list(itertools.product((0, 1, 2, 5), repeat=2))


def attend(x, is_causal):
    x = x[:, None, :, None].expand(-1, 2, -1, 3)
    return F.scaled_dot_product_attention(x, x, x, is_causal=is_causal)


# Each with the sizes that it refuses.
BRANCHES = {
    "a mean of one": (lambda x: x.mean(0) if x.size(0) != 1 else x[0] * 1, lambda b, n: False),
    "a scan of one": (lambda x: x.cumsum(1) if x.size(1) != 1 else x.clone(), lambda b, n: False),
    "one key": (lambda x: attend(x, bool(x.size(1) > 1)), lambda b, n: n == 0),
    "one element": (lambda x: x.flip(0, 1) if x.numel() != 1 else x.clone(), lambda b, n: False),
    "both in turn": (lambda x: x.flip(1) if x.size(1) != 1 else x + (x.size(0) == 1) * 0, lambda b, n: False),
    "a rare value": (lambda x: x * 2 if x.size(0) > 1 else x.clamp(max=50) * 2, lambda b, n: b < 2),
    "only a long row": (lambda x: x * 2 if x.size(0) != 1 else x[:, :4].mean() * 0 + x * 2, lambda b, n: b == 1),
    "a branch within": (lambda x: x + (1 if x.size(0) != 1 or x.size(1) < 5 else 2), lambda b, n: (b, n) == (1, 5)),
    "one and five": (lambda x: x.flip(0) if x.size(0) % 4 != 1 else x.clone(), lambda b, n: b == 5),
    "one and zero": (lambda x: x.sum(0) if x.size(0) > 1 else x[0] * 1, lambda b, n: b == 0),
    "only both": (lambda x: x + (1 if x.numel() != 1 else 2), lambda b, n: (b, n) == (1, 1)),
    "empty": (lambda x: x.sum() + (1 if x.numel() else 2), lambda b, n: b * n == 0),
    "bounds": (lambda x: x.sum() + torch.sym_max(x.size(0), 1) + torch.sym_min(x.size(1), 2), lambda b, n: False),
}


@pytest.mark.parametrize(("model", "refuses"), BRANCHES.values(), ids=BRANCHES)
def test_a_small_size_is_accepted_on_proof_alone(model, refuses):
    compiled = Interpreted(model, torch.rand(3, 4), [{0: BATCH, 1: LENGTH}])
    for shape in SHAPES:
        if refuses(*shape):
            with pytest.raises(TccError, match="needs"):
                compiled(torch.randn(shape))
        else:
            assert_agrees(compiled, model, (torch.randn(shape) * 100,))


def written_through(flatten):
    def model(x):
        y = x + 1
        flatten(y.t()).mul_(2)
        return y

    return model


@pytest.mark.parametrize("flatten", [torch.Tensor.contiguous, torch.flatten, lambda x: x.reshape(-1)])
def test_a_copy_that_is_a_view_at_one_is_refused_only_where_that_shows(flatten):
    shapes, writes = [{0: BATCH}], written_through(flatten)
    compiled = Interpreted(writes, torch.randn(3, 4), shapes)
    assert_agrees(compiled, writes, (torch.randn(2, 4),))
    with pytest.raises(TccError, match="needs batch != 1"):
        compiled(torch.randn(1, 4))

    def reads(x):
        return flatten((x + 1).t()) * 2

    assert_agrees(Interpreted(reads, torch.randn(3, 4), shapes), reads, (torch.randn(1, 4),))


def test_a_mask_of_ones_in_the_example_proves_nothing():
    def model(x, mask):
        return (x * mask).sum(1) / mask.sum(1) if x.shape[0] > 1 else x.mean(1)

    compiled = Interpreted(model, (torch.randn(4, 3), torch.ones(4, 3)), [{0: BATCH}] * 2)
    assert_agrees(compiled, model, (torch.randn(2, 3), torch.rand(2, 3)))
    with pytest.raises(TccError, match="needs batch >= 2"):
        compiled(torch.randn(1, 3), torch.rand(1, 3))


def test_a_short_cut_may_not_write_to_other_state():
    class Totals(nn.Module):
        def __init__(self):
            super().__init__()
            self.many, self.single = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.zeros(2))

        def forward(self, x):
            return (self.single if x.size(0) == 1 else self.many).add_(x.sum(0)) * 2

    with pytest.raises(TccError, match="needs"):
        Interpreted(Totals(), torch.randn(3, 2), [{0: BATCH}])(torch.randn(1, 2))


def test_sizes_that_must_be_equal_are_one_together():
    def model(x, y):
        assert x.size(0) == y.size(0)
        return (x + y).sum(0) if x.size(0) != 1 else x[0] + y[0]

    compiled = Interpreted(model, (torch.randn(3, 2), torch.randn(3, 2)), [{0: Dim.AUTO}] * 2)
    assert_agrees(compiled, model, (torch.randn(1, 2), torch.randn(1, 2)))
    for rows in ((1, 2), (2, 1)):
        with pytest.raises(TccError, match="needs"):
            compiled(*(torch.randn(each, 2) for each in rows))


def test_a_decoder_with_grouped_heads_takes_one_token():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 16}
    config = transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, use_cache=False, **sizes)
    model = Hidden(transformers.LlamaModel(config))
    compiled = Interpreted(model, tokens(2, 7), [{0: BATCH, 1: LENGTH}] * 2)
    for shape in [(1, 1), (1, 4), (3, 1)]:
        assert_agrees(compiled, model, tokens(*shape))


def test_attention_takes_one_token_where_each_axis_has_its_own_name():
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def model(x, hidden):
        return layer(x, x, x, key_padding_mask=hidden)

    compiled = Interpreted(model, (torch.randn(2, 3, 8), torch.zeros(2, 3)), [{0: Dim.AUTO, 1: Dim.AUTO}] * 2)
    for shape in [(1, 1), (1, 4), (3, 1)]:
        assert_agrees(compiled, model, (torch.randn(*shape, 8), torch.randn(shape)))


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_transformer_layer_takes_one_token(batch_first):
    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first).eval()
    compiled = Interpreted(model, torch.randn(2, 3, 8), [{0: BATCH, 1: LENGTH}])
    for shape in [(1, 1, 8), (1, 4, 8), (3, 1, 8)]:
        assert_agrees(compiled, model, (torch.randn(shape),))
