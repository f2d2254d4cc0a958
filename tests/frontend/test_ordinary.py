"""Models as people write them: stock layers, library paths, packed sequences, and sizes that stay dynamic."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tcc
from tests.frontend.agreement import Interpreted, assert_agrees, check


def test_the_stock_encoder_takes_a_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[4], [2]])
    module = Interpreted(model, {"src": x, "src_key_padding_mask": padding})
    for mask in (padding, padding.flip(1)):
        with torch.no_grad():
            assert_close(module(src=x, src_key_padding_mask=mask)[~mask], model(x, src_key_padding_mask=mask)[~mask])


def test_the_stock_decoder_follows_its_mask_whether_or_not_that_is_causal():
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16, batch_first=True), 1).eval()
    inputs = torch.randn(2, 4, 8), torch.randn(2, 3, 8), nn.Transformer.generate_square_subsequent_mask(4)
    assert_agrees(check(model, *inputs), model, (*inputs[:2], torch.randn(4, 4)))


def test_a_path_for_exporting_is_taken_only_where_the_usual_one_cannot_be():
    def careful(x):
        return x * 2 if torch.compiler.is_exporting() or x.numpy().any() else x

    check(careful, torch.randn(3))
    check(lambda x: x + torch.compiler.is_compiling(), torch.randn(3))
    assert not torch.compiler.is_compiling()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 4), None, None, 12, 12, device="cpu")
    slopes = torch.tensor([0.1, 0.3])

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + (j - i) * slopes[h], mask)

    inputs = torch.randn(3, 1, 2, 12, 16).clone().unbind()
    check(attend, *inputs)
    check(lambda *qkv: flex_attention(*qkv, lambda score, b, h, i, j: score + (j - i) * 0.1, mask), *inputs)
    check(flex_attention, *inputs)


def test_vmap_promotes_numbers_and_copies():
    check(torch.vmap(lambda i: i * 0.1 + 2), torch.arange(4))
    check(torch.vmap(lambda x: x.t().contiguous().reshape(-1) * 2), torch.randn(4, 2, 3))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpointing(reentrant):
    check(lambda x: checkpoint(torch.sin, x, use_reentrant=reentrant), torch.randn(3))


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.level, self.gain = nn.Buffer(torch.ones(3)), nn.Parameter(torch.ones(3))

    def forward(self, x):
        before, y = self.level[1:], x * 2
        self.level.data = 0.5 * self.level + x
        self.gain.data *= 2
        view = y[:2]
        y.data = x.sin()
        return self.level * self.gain, before + view, y


def test_assignment_to_data_leaves_views_with_the_old_values():
    model = Average()
    module = Interpreted(model, torch.randn(3))
    for x in torch.randn(3, 3):
        assert_close(module(x), model(x))


def shares_then_writes(model, x):
    model.level.data = y = x * 2
    y += 1
    return model.level * 1


def shares_with_its_own(model, x):
    model.level.data = model.gain
    model.gain.data += x
    return model.level * 1


@pytest.mark.parametrize("forward", [shares_then_writes, shares_with_its_own, lambda m, x: setattr(x, "data", x + 1)])
def test_assignment_to_data_whose_sharing_shows_is_refused(forward):
    model = Average()
    with pytest.raises(tcc.TccError, match=r"clone|`data`"):
        Interpreted(lambda x: forward(model, x), torch.randn(3))


@pytest.mark.parametrize(("kind", "target"), [(nn.GRU, "c"), (nn.LSTM, "cuda-sim")])
def test_packed_sequences(kind, target):
    layer = kind(4, 5, 1 + (kind is nn.GRU), batch_first=True, bidirectional=True).eval()
    total = 6 if kind is nn.GRU else None

    def tag(x, lengths):
        y, last = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(y, batch_first=True, padding_value=-1, total_length=total), last

    module = tcc.compile(tag, (x := torch.randn(3, 6, 4), torch.tensor([6, 2, 4])), target=target)
    for lengths in map(torch.tensor, ([6, 2, 4], [1, 5, 3], [1, 1, 1])):
        assert_close(module(x, lengths), tag(x, lengths))
    with pytest.raises(RuntimeError, match="length"):
        module(x, torch.tensor([3, 0, 1]))


STAYS_DYNAMIC = {
    "a small factor": (lambda x: F.interpolate(x[None], scale_factor=1 / 30, mode="linear"), (30, 49 * 30, 100)),
    "a factor that rounds down": (lambda x: F.interpolate(x[None], scale_factor=0.7), (90, 170, 10, 33)),
    "an irrational factor": (lambda x: F.interpolate(x[None], scale_factor=2**0.5, mode="linear") + 1, (7, 99)),
    "linspace": (lambda x: x * torch.linspace(-1, x.shape[1], x.shape[1]), (1, 2, 9)),
    "the last few": (lambda x: x[:, -5:] * 2, (3, 5, 14, 1)),
    "the first few": (lambda x: x[:, :100].sum(1), (3, 100, 140)),
    "a stretch": (lambda x: x[:, 4:12:3].exp(), (3, 6, 40)),
    "the shorter of two": (lambda x: x[:, : x.shape[1] // 2 + 8] + 1, (3, 16, 40)),
    "nothing": (lambda x: torch.cat([x, torch.arange(x.shape[1])[None] + x], 1).softmax(1), (0, 1, 5)),
}


@pytest.mark.parametrize(("function", "lengths"), STAYS_DYNAMIC.values(), ids=STAYS_DYNAMIC)
def test_a_size_stays_dynamic(function, lengths):
    module = Interpreted(function, torch.randn(2, 90), [{1: Dim("length", min=0)}])
    for length in lengths:
        assert_agrees(module, function, (torch.randn(2, length),))


@pytest.mark.parametrize(
    ("dynamic_shapes", "shape"),
    [(True, ("input_0", "input_1", 4)), ([{0: "batch", 1: True}], ("batch", "input_1", 4)), ("export", ("n", 3, 4))],
)
def test_ways_to_say_what_is_dynamic(dynamic_shapes, shape):
    model = original = nn.Linear(4, 2)
    if dynamic_shapes == "export":
        model, dynamic_shapes = (
            torch.export.export(model, (torch.randn(2, 3, 4),), dynamic_shapes=[{0: Dim("n")}]),
            True,
        )
    module = tcc.compile(model, torch.randn(2, 3, 4), dynamic_shapes=dynamic_shapes)
    assert module.inputs[0].shape == shape
    assert_close(module(x := torch.randn(5, 3, 4)), original(x))


def test_the_model_is_blamed_only_if_it_fails_in_pytorch():
    model = Average()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(tcc.TccError, match="fails on its example inputs"):
        tcc.compile(model, torch.randn(4))
    assert_close(model.state_dict(), before)

    def roundabout(x):
        return x * len(pickle.loads(pickle.dumps(torch.ones(3))))

    with pytest.raises(tcc.TccError, match="runs in PyTorch, but tracing it stopped at test_ordinary"):
        tcc.compile(roundabout, torch.rand(3))


def test_one_refusal_lists_every_obstacle():
    def exotic(x):
        y = torch.linalg.lstsq(x, x).solution + torch.histogramdd(x, [2, 2]).hist + torch.linalg.ldl_factor_ex(x)[0]
        return y.numpy()

    with pytest.raises(tcc.UnsupportedOpError, match="Besides, the model converts a tensor to numpy") as caught:
        tcc.compile(exotic, torch.randn(2, 2))
    assert len(caught.value.missing) == 3


def test_python_for_each_element_is_refused():
    with pytest.raises(tcc.TccError, match="for each element"):
        tcc.compile(lambda x: x.clone().apply_(abs), torch.ones(3))


@pytest.mark.parametrize("shape", [(12,), (3, 4), (3, -1), (-1, 12), (3, 2, 2), (1, 3, 4)])
@pytest.mark.parametrize("method", ["view", "reshape"])
def test_a_shape_that_is_written_out_is_kept_or_refused(method, shape):
    def reshaped(x):
        return getattr(x, method)(shape) * 2

    x = torch.randn(6, 4)
    try:
        got = Interpreted(reshaped, x[:3], [{0: Dim("rows", min=2)}])(x)
    except tcc.TccError:
        return
    assert_close(got, reshaped(x))
