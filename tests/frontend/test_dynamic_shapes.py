"""One capture with dynamic sizes is right at other sizes, or refuses them; it never fixes a size in silence."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim

from tcc import TccError
from tests.frontend.agreement import Interpreted, assert_agrees

BATCH, LENGTH = Dim("batch"), Dim("length", max=64)


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask).last_hidden_state


def bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    return Hidden(transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)))


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    return Hidden(transformers.GPT2Model(config))


def tokens(batch, length):
    return torch.randint(50, (batch, length)), (torch.arange(length) <= torch.randint(length, (batch, 1))).long()


@pytest.mark.parametrize(
    ("make", "form", "example"),
    [(bert, "plain", (1, 7)), (bert, "traced", (2, 7)), (bert, "exported", (2, 7)), (gpt2, "plain", (2, 2))],
)
def test_a_transformer_takes_any_batch_and_length(make, form, example):
    model, inputs, shapes = make(), tokens(*example), [{0: BATCH, 1: LENGTH}] * 2
    if form == "exported":
        compiled = Interpreted(torch.export.export(model, inputs, dynamic_shapes=shapes))
    else:
        compiled = Interpreted(torch.jit.trace(model, inputs) if form == "traced" else model, inputs, shapes)
    for sizes in [(1, 1), (1, 9), (3, 1), (5, 64)]:
        assert_agrees(compiled, model, tokens(*sizes))


def shifted(x):
    y = torch.zeros_like(x)
    y[:, 1:] = x[:, :-1]
    y[:, 0] += x.shape[1]
    return y


MATRICES = {
    "views": lambda x: (x.t().reshape(-1) + 1, x[:, ::2] * 2, x[:, -1], x.unsqueeze(1).expand(-1, 3, -1).sum(1)),
    "reductions": lambda x: (x.mean(), x.softmax(1), x.argmax(0), x.cumsum(1), x.var(1, correction=0)),
    "sizes as values": lambda x: (x / x.shape[1] ** 0.5 + torch.arange(x.shape[1]), x.shape[0] * 2),
    "joins": lambda x: (torch.cat([x, x[:, :1]], 1), F.pad(x, (1, 2)), x.repeat(2, 1), x.flip(1).roll(1, 0)),
    "writes": shifted,
    "write to the input": lambda x: x[:, -1].mul_(2),
    "products": lambda x: (x @ x.t()).tril(),
    "shared results": lambda x: ((y := x + 1), y[-1], y.t()),
}


@pytest.mark.parametrize("model", MATRICES.values(), ids=MATRICES)
def test_operators_follow_both_sizes(model):
    compiled = Interpreted(model, torch.randn(4, 4), [{0: BATCH, 1: LENGTH}])
    for shape in [(1, 1), (1, 6), (3, 1), (5, 7)]:
        assert_agrees(compiled, model, (torch.randn(shape),))


@pytest.mark.parametrize("traced", [False, True])
def test_a_convolutional_network_takes_any_image(traced):
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.MaxPool2d(2, ceil_mode=True), nn.GroupNorm(2, 4)),
        *(nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.AvgPool2d(3, 2, 1)),
        *(nn.ConvTranspose2d(4, 2, 2, 2), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(18, 2)),
    ).eval()
    x = torch.randn(1, 2, 16, 16)
    compiled = Interpreted(torch.jit.trace(model, x) if traced else model, x, [(BATCH, 2, Dim.AUTO, Dim.DYNAMIC)])
    for shape in [(1, 2, 9, 30), (3, 2, 21, 12)]:
        assert_agrees(compiled, model, (torch.randn(shape),))


def test_derived_sizes():
    def model(x, y):
        return x + y[1:].view(-1, 2).sum(1)

    compiled = Interpreted(model, (torch.randn(3), torch.randn(7)), {"x": [BATCH], "y": [2 * BATCH + 1]})
    assert_agrees(compiled, model, (torch.randn(5), torch.randn(11)))


@pytest.mark.parametrize("example", [0, 1])
def test_an_example_of_size_zero_or_one_does_not_fix_the_size(example):
    model = nn.Linear(3, 2)
    compiled = Interpreted(model, torch.randn(example, 3), [{0: BATCH}])
    for batch in (0, 1, 4):
        assert_agrees(compiled, model, (torch.randn(batch, 3),))


TABLE = torch.randn(10)
ASSUMPTIONS = {
    "a branch": (lambda x: x + 1 if x.shape[0] > 4 else x - 1, 9, 4),
    "a branch at one": (lambda x: x + 1 if x.shape[0] == 1 else x - 1, 2, 1),
    "squeeze": (lambda x: x.squeeze() * 2, 2, 1),
    "divisibility": (lambda x: x.view(-1, 2) + 1, 8, 7),
    "a table's length": (lambda x: x + TABLE[: x.shape[0]], 10, 11),
    "an element": (lambda x: x[3] * 2, 4, 3),
    "a window": (lambda x: F.max_pool1d(x[None], 3), 3, 2),
    "pieces": (lambda x: [piece + 1 for piece in x.split(4)], 8, 9),
}


@pytest.mark.parametrize(("model", "good", "bad"), ASSUMPTIONS.values(), ids=ASSUMPTIONS)
def test_what_tracing_assumed_is_checked_at_the_call(model, good, bad):
    compiled = Interpreted(model, torch.randn(6), [{0: BATCH}])
    assert_agrees(compiled, model, (torch.randn(good),))
    with pytest.raises(TccError, match="needs"):
        compiled(torch.randn(bad))


def test_two_sizes_that_must_agree_are_checked_and_no_others():
    compiled = Interpreted(torch.add, (torch.randn(4, 4), torch.randn(4)), [[Dim.AUTO] * 2, [Dim.AUTO]])
    assert_agrees(compiled, torch.add, (torch.randn(2, 5), torch.randn(5)))
    with pytest.raises(TccError, match="needs"):
        compiled(torch.randn(2, 5), torch.randn(3))


FREEZING = {
    "a constant": lambda x: x + torch.ones(6),
    "int": lambda x: x * int(x.shape[0]),
    "a loop": lambda x: sum(x.unbind()),
    "a view": lambda x: x.view(2, 3),
}


@pytest.mark.parametrize("model", FREEZING.values(), ids=FREEZING)
def test_a_declared_size_is_never_fixed_in_silence(model):
    x = torch.randn(6)
    with pytest.raises(TccError, match="declares batch dynamic, but"):
        Interpreted(model, x, [{0: BATCH}])
    compiled = Interpreted(model, x, [{0: Dim.AUTO}])
    assert compiled.program.sizes == ()
    assert_agrees(compiled, model, (x,))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": {0: BATCH}}, "names 'z'"),
        ([{0: BATCH}], "one entry for each"),
        ({"x": {2: BATCH}}, "has 2 axes"),
        ({"x": {0: 1.5}}, "not a torch.export.Dim"),
        ({"x": [BATCH, BATCH]}, "is both 3 and 5"),
        ({"x": {0: Dim("few", min=4)}}, r"holds few to \[4, inf\]"),
        ({"x": [4, None]}, "fixes axis 0"),
        ({"n": Dim.DYNAMIC}, "not a tensor"),
    ],
)
def test_a_wrong_declaration_is_explained(shapes, message):
    with pytest.raises(TccError, match=message):
        Interpreted(lambda x, n: x * n, (torch.randn(3, 5), 2), shapes)


def test_a_convolution_fixes_only_its_channels_and_kernel():
    def inputs(batch, channels, length):
        return torch.randn(batch, channels, length), torch.randn(3, channels, 2), torch.randn(3)

    compiled = Interpreted(F.conv1d, inputs(2, 4, 9), [[Dim.AUTO] * x.dim() for x in inputs(2, 4, 9)])
    assert_agrees(compiled, F.conv1d, inputs(5, 4, 6))
    with pytest.raises(TccError):
        compiled(*inputs(2, 5, 9))
