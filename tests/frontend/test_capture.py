"""Capture follows eager through views, writes, state and nesting, changes nothing, and explains what it refuses."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tcc import TccError, UnsupportedOpError
from tcc.relay_ir.program import Record, Slot
from tests.frontend.agreement import Interpreted, assert_agrees, check


def operators(compiled):
    return collections.Counter(node.op.name for node in compiled.program.graph.nodes)


def written(write):
    def model(x):
        base = x * 2
        before = base + 1
        write(base)
        return base, before

    return model


WRITES = {
    "slice": lambda x: x[1:, ::2].mul_(3),
    "permuted": lambda x: x.permute(1, 0)[2].fill_(7),
    "diagonal": lambda x: x.diagonal(1).zero_(),
    "unfold": lambda x: x.unfold(1, 2, 3).add_(1),
    "one row of an expansion": lambda x: x[0].expand(3, 6)[1].neg_(),
    "as_strided": lambda x: x.as_strided((2, 2), (7, 2), 1).sub_(5),
    "as_strided of a transpose": lambda x: x.t()[1:].as_strided((3,), (2,)).sub_(5),
    "chunks": lambda x: [piece.add_(n) for n, piece in enumerate(x.chunk(3, 1))],
    "bits": lambda x: x.view(torch.int32)[0].bitwise_and_(0x7FFFFFFF),
    "bytes": lambda x: x.view(torch.uint8)[:, 3::4].bitwise_and_(0x7F),
    "pairs": lambda x: x[1:].view(torch.int64)[0, :2].copy_(x.view(torch.int64)[0, 1:]),
    "to a deep copy": lambda x: copy.deepcopy(x).zero_(),
    "setitem": lambda x: x.__setitem__((slice(None), 1), x[:, 0] * 5),
    "mask": lambda x: x.__setitem__(x > 0, -1),
    "indices": lambda x: x.__setitem__((torch.tensor([0, -1]), torch.tensor([2, 3])), torch.tensor([1.0, 2.0])),
    "out": lambda x: torch.add(x[0], x[1], out=x[2]),
    "copy with a cast": lambda x: x[0].copy_(torch.arange(6)),
    "through data": lambda x: x.data.clamp_(0, 1),
    "to a reshaped copy": lambda x: x.t().reshape(-1).zero_(),
    "to a clone": lambda x: x.clone().zero_(),
    "after dropout": lambda x: F.dropout(x, training=False).zero_(),
    "after contiguous": lambda x: (x.contiguous()[0].zero_(), x.t().contiguous().zero_()),
    "after unsqueeze_": lambda x: x[1:].unsqueeze_(1).transpose_(0, 2)[3].zero_(),
    "empty": lambda x: x[2:2].add_(1),
    "comparison": lambda x: x.gt_(0),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_reach_the_storage(write):
    check(written(write), torch.randn(4, 6))
    check(lambda x: (write(x), x + 1)[1], torch.randn(4, 6))


RESULTS = {
    "the input": lambda x: (x, x * 1, x.clone(), x.detach(), x.contiguous()),
    "one tensor twice": lambda x: [x + 1] * 2,
    "unbind": lambda x: (x + 1).unbind(1),
    "views of a transposed result": lambda x: (x.transpose(0, 2) * 2).split(2),
    "channels last": lambda x: x[None].contiguous(memory_format=torch.channels_last) + 1,
    "an expansion and its base": lambda x: ((y := x.sum(0)), y.expand(5, 3, 4)),
    "resized out": lambda x: torch.mul(x, 2, out=x.new_empty(0)),
    "the input unsqueezed": lambda x: x[0].unsqueeze_(0),
    "the input unsqueezed and put back": lambda x: (x.unsqueeze_(1) * 2, x.squeeze_(1))[1],
    "an index from data": lambda x: (x[x[:, 0, 0].argmax()], (y := x + 1)[:, x[0, :, 0].argmax()], y),
    "a wider dtype": lambda x: (x[1:].view(torch.int64), (y := -x)[:, 2:].view(torch.float64), y),
    "another dtype": lambda x: (x[1].view(torch.int32), x.view(torch.uint8)[..., 1:], (y := -x).view(torch.int16), y),
}


@pytest.mark.parametrize("model", RESULTS.values(), ids=RESULTS)
def test_results_have_the_storage_and_strides_of_eager(model):
    x = torch.randn(5, 3, 4)[2:]
    got, wanted = check(model, x)(x), model(x)
    for a, b in zip(*([each] if torch.is_tensor(each) else each for each in (got, wanted)), strict=True):
        assert a.stride() == b.stride()


def test_a_window_onto_a_strided_input_reads_only_its_elements():
    x = torch.randn(6, 8)[1::2, :5]
    check(lambda x: x.as_strided((2, 2), (16, 2)) + 1, x)
    with pytest.raises(UnsupportedOpError, match="outside the tensor"):
        Interpreted(lambda x: x.as_strided((8,), (1,)) + 1, x)


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Options:
    gain: torch.Tensor
    shift: int


def test_nested_keyword_and_constant_arguments():
    def model(pair, table, *, options, mode="sum", unused=None):
        total = pair.low * options.gain + table["rows"][1] + options.shift
        return {"pair": Pair(total, pair.high.max(0)), "mode": mode, "rank": total.dim()}

    x = torch.randn(3)
    inputs = {"table": {"rows": [x + 1, x + 2]}, "pair": Pair(x, -x), "options": Options(x * 3, 4)}
    compiled = Interpreted(model, inputs)
    torch.testing.assert_close(compiled(**inputs)["pair"], model(**inputs)["pair"])
    signature = compiled.program.signature
    assert signature.defaults == {"mode": "sum", "unused": None}
    assert signature.arguments["options"].fields == {"gain": Slot(4), "shift": 4}
    maximum = Record("torch.return_types:max", {"values": Slot(1), "indices": Slot(2)}, True)
    pair = Record(f"{__name__}:Pair", {"low": Slot(0), "high": maximum}, True)
    assert signature.returns == {"pair": pair, "mode": "sum", "rank": 1}


def test_a_transformers_output_is_a_record():
    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    compiled = check(transformers.BertModel(config).eval(), torch.randint(9, (2, 5)), torch.ones(2, 5).tril().long())
    returns = compiled.program.signature.returns
    assert returns.kind.startswith("transformers.") and list(returns.fields) == ["last_hidden_state", "pooler_output"]


NUMBERS = {
    "returned": lambda x: (x.sum().item(), x.argmax().item(), (x.sum() > 0).item(), 2.5),
    "used in arithmetic": lambda x: x / (x.abs().max().item() + 1),
    "a list": lambda x: x.tolist(),
    "constant": lambda x: x[: int(torch.arange(3).sum())] if torch.ones(2).all() else -x,
}


@pytest.mark.parametrize("model", NUMBERS.values(), ids=NUMBERS)
def test_numbers_read_from_tensors_follow_the_data(model):
    assert_agrees(check(model, torch.randn(5)), model, (torch.randn(5) - 3,))


def test_a_function_may_have_no_inputs():
    check(lambda: torch.arange(5).cumsum(0) * torch.tensor([1.5]))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3, 2).t())
        self.register_buffer("steps", torch.tensor(0))
        self.previous = torch.ones(3)

    def forward(self, x):
        self.total[1] += x
        self.steps += 1
        old, self.previous = self.previous, self.previous * 0.5 + x
        return self.total.sum(0) / self.steps, old * 1


@pytest.mark.parametrize(
    "make",
    [Counter, lambda: nn.Sequential(nn.Unflatten(0, (3, 1)), nn.BatchNorm1d(1, momentum=0.3))],
    ids=["buffers", "batch norm in training"],
)
@pytest.mark.parametrize("form", [lambda model: model, torch.jit.script], ids=["plain", "scripted"])
def test_state_carries_from_call_to_call_and_the_model_is_left_alone(make, form):
    model = make()
    given = form(copy.deepcopy(model))
    compiled = Interpreted(given, torch.randn(3))
    torch.testing.assert_close(given.state_dict(), model.state_dict())
    for _ in range(3):
        assert_agrees(compiled, model, (torch.randn(3),))
    for buffer in model.buffers():
        assert any(buffer.shape == x.shape and torch.allclose(buffer, torch.tensor(x)) for x in compiled.state)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.seen = None, []

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3).cos()
        self.last = x * self.table
        self.seen.append(self.last)
        return self.last + 1


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "closure"])
def test_caches_and_records_are_put_back(wrap):
    model, x = Remembering(), torch.randn(3)
    random_state = torch.get_rng_state()
    compiled = Interpreted(wrap(model), x)
    assert model.table is None and model.seen == [] and not hasattr(model, "last")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_agrees(compiled, model, (x,))


class Recording(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        self.last = self.function(x)
        return self.last


def doubled_until_large(x):
    return torch.while_loop(lambda y: y.abs().sum() < 50, lambda y: (y * 2,), (x,))[0]


RECORDED = {
    "a recurrent layer": lambda: nn.GRU(3, 2),
    "a loop": lambda: doubled_until_large,
    "a branch": lambda: lambda x: torch.cond(x.sum() > 0, lambda y: y[y > 0].sum(), lambda y: y.prod(), (x,)),
    "a selection": lambda: lambda x: (x[x > 0].cumsum(0), x[x[:, 0].argmax()]),
}


@pytest.mark.parametrize("make", RECORDED.values(), ids=RECORDED)
def test_a_record_is_harmless_beside_regions_and_sizes_from_data(make):
    model = Recording(make())
    assert_agrees(check(model, torch.rand(4, 3)), model, (torch.randn(4, 3) - 0.5,))


def test_tensor_split_takes_constant_indices_under_autograd():
    def gradient(x, places=None):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            a, b, c = x.tensor_split(torch.tensor([1, 3]) if places is None else places, dim=1)
            _, d = torch.tensor_split(c, tensor_indices_or_sections=torch.tensor(2))
            return torch.autograd.grad((a * b).sum() + d.sin().sum(), x)

    check(gradient, torch.randn(4, 6))
    with pytest.raises(UnsupportedOpError, match=r"tensor_split \(sizes that depend on data"):
        Interpreted(gradient, (torch.randn(4, 6), torch.tensor([1, 3])))


def test_weights_are_copied():
    model, x = nn.Linear(3, 2), torch.randn(3)
    compiled, original = Interpreted(model, x), copy.deepcopy(model)
    model.weight.data.zero_()
    assert_agrees(compiled, original, (x,))


def branch(x):
    return x if x.sum() > 0 else -x


SHARED = torch.zeros(6)
REFUSED = {
    "a branch on data": (branch, (SHARED,), r"test_capture.py:\d+ depends on the values"),
    "numpy": (lambda x: torch.from_numpy(x.numpy()), (SHARED,), r"to numpy at test_capture.py:\d+"),
    "overlapping inputs": (lambda a, b: a.add_(1) + b, (SHARED[:4], SHARED[2:]), "'a', which shares memory with .*'b'"),
    "an input that is a closure's": (lambda a: a.add_(1) + SHARED, (SHARED,), "shares memory"),
    "an input's shape": (lambda x: x.unsqueeze_(0) * 2, (SHARED,), "shape or strides of input 'x' in place"),
    "an input's strides": (lambda x: x.t_() * 2, (torch.eye(2),), "shape or strides of input 'x' in place"),
    "wrong example": (nn.Linear(3, 2), (SHARED,), "fails on its example inputs"),
    "an object as input": (lambda x, y: x, (SHARED, object()), "input 'y' is a object"),
    "an object as result": (lambda x: object(), (SHARED,), "result 'output'"),
    "a lossy write": (lambda x: x.long().add_(0.5), (SHARED,), "fails on its example inputs"),
}


@pytest.mark.parametrize(("model", "inputs", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_compiled_is_explained(model, inputs, message):
    with pytest.raises(TccError, match=message):
        Interpreted(model, inputs)


def test_interleaved_inputs_do_not_overlap():
    base = torch.randn(8)
    check(lambda a, b: a.add_(b) * 2, base[::2], base[1::2])


class Exotic(nn.Module):
    def forward(self, x):
        return torch.linalg.ldl_factor_ex(x)[0]


def test_every_missing_operator_is_listed_with_its_place():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(nn.ReLU(), Exotic())

        def forward(self, x):
            return torch.linalg.eigvals(self.blocks(x))

    with pytest.raises(UnsupportedOpError) as caught:
        Interpreted(Model(), torch.eye(3))
    assert caught.value.missing["aten::linalg_ldl_factor_ex"] == ["blocks.1 (Exotic)"]
    assert caught.value.missing["aten::linalg_eigvals"][0].startswith("test_capture.py:")


FORMS = {
    "plain": lambda model, x: model,
    "traced": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "scripted": lambda model, x: torch.jit.script(model),
    "exported": lambda model, x: torch.export.export(model, (x,)),
    "core ATen": lambda model, x: torch.export.export(model, (x,)).run_decompositions(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "a scripted part": lambda model, x: nn.Sequential(torch.jit.script(model)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_operators_and_names_its_layers(form):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Hardswish(True), nn.Flatten(), nn.Linear(27, 2))
    x = torch.randn(2, 2, 5, 5)
    compiled = Interpreted(FORMS[form](model.eval(), x), x)
    assert_agrees(compiled, model, (x,))
    assert (operators(compiled)["conv"], operators(compiled)["matmul"]) == (1, 1)
    conv = next(node for node in compiled.program.graph.nodes if node.op.name == "conv")
    assert conv.location == "0 (Conv2d)" or form == "a scripted part"


@pytest.mark.parametrize("form", ["plain", "traced", "scripted", "exported"])
def test_attention_stays_whole_in_torchs_transformer_layer(form):
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    with torch.no_grad():
        compiled = Interpreted(FORMS[form](model, x), x)
    assert_agrees(compiled, model, (x,))
    assert operators(compiled)["attention"] == 1
