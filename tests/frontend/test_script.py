"""The TorchScript walker against the TorchScript interpreter, on real tensors and on fake ones with symbolic sizes."""

import copy
import io
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tcc import TccError, UnsupportedOpError
from tcc.frontend.pytorch.locations import LAYER
from tcc.frontend.pytorch.script.walker import ScriptWalker
from tests.frontend.agreement import Interpreted


def reloaded(model):
    return torch.jit.load(io.BytesIO(model.save_to_buffer()))


def describe(tree):
    return tree_leaves(tree_map_only(torch.Tensor, lambda x: str((x.shape, x.dtype)), tree))


def assert_walks_like_torch(model, *args):
    walker = ScriptWalker(model)
    with torch.no_grad():
        expected = model(*copy.deepcopy(args))
        torch.testing.assert_close(walker(*copy.deepcopy(args)), expected, equal_nan=True)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fake = walker(*tree_map_only(torch.Tensor, mode.from_tensor, args))
    assert describe(fake) == describe(expected)


def walk_symbolically(model, *args):
    walker = ScriptWalker(model)
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()) as mode, enable_python_dispatcher():
        fakes = [mode.from_tensor(arg, static_shapes=False) for arg in args]
        mode.static_shapes = True
        return fakes, walker(*fakes)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64
        )
        self.bert = transformers.BertModel(config)

    def forward(self, ids, mask):
        return self.bert(ids, attention_mask=mask).last_hidden_state


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, **options)

    def forward(self, x, memory):
        return self.attention(x, memory, memory)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6)

    def forward(self, x):
        return self.lstm(x)


def bert_inputs():
    return torch.randint(50, (3, 7)), torch.ones(3, 7, dtype=torch.int64)


MODELS = {
    "resnet18": lambda: (torchvision.models.resnet18(), (torch.randn(1, 3, 32, 32),)),
    "attention": lambda: (Attention(), (torch.randn(3, 2, 8), torch.randn(5, 2, 8))),
    "attention_batch_first": lambda: (Attention(batch_first=True), (torch.randn(2, 3, 8), torch.randn(2, 5, 8))),
    "encoder_layer": lambda: (nn.TransformerEncoderLayer(8, 2, 16), (torch.randn(3, 2, 8),)),
    "lstm": lambda: (Recurrent(), (torch.randn(3, 2, 4),)),
    "upsample": lambda: (nn.Upsample(scale_factor=1.7, mode="bilinear"), (torch.randn(1, 2, 5, 6),)),
    "group_norm": lambda: (nn.GroupNorm(2, 4), (torch.randn(2, 4, 3),)),
    "reflection_padding": lambda: (nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (torch.randn(1, 2, 5, 5),)),
}
FORMS = {
    "traced": lambda model, args: torch.jit.trace(model, args, check_trace=False),
    "scripted": lambda model, args: torch.jit.script(model),
    "frozen": lambda model, args: torch.jit.freeze(torch.jit.trace(model, args, check_trace=False)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", MODELS)
def test_models_walk_like_torch_in_memory_and_reloaded(name, form):
    model, args = MODELS[name]()
    script = FORMS[form](model.eval(), args)
    assert_walks_like_torch(script, *args)
    assert_walks_like_torch(reloaded(script), *args)


def test_traced_bert_keeps_batch_and_length_symbolic():
    traced = torch.jit.trace(Bert().eval(), bert_inputs(), check_trace=False)
    for model in (traced, reloaded(traced)):
        assert_walks_like_torch(model, *bert_inputs())
        (ids, _), result = walk_symbolically(model, *bert_inputs())
        assert [size.node.expr for size in result.shape[:2]] == [size.node.expr for size in ids.shape]
        assert all(size.node.expr.free_symbols for size in ids.shape)


SIZE_ARITHMETIC = {
    "product": lambda x: x.reshape(x.size(0) * x.size(1)),
    "floor_division": lambda x: x[:, : x.size(1) // 2],
    "difference": lambda x: x[x.size(0) - 2 :],
    "reversed_difference": lambda x: F.pad(x, (0, 20 - x.size(1))),
    "remainder": lambda x: F.pad(x, (0, (4 - x.size(1) % 4) % 4)),
    "scale": lambda x: x / x.size(1) ** 0.5,
    "divisor": lambda x: x.sum(0) / x.size(0),
    "range": lambda x: torch.arange(x.size(1)) + x,
    "comparison": lambda x: x < x.size(0),
    "count": lambda x: x.view(x.numel(), 1),
}


@pytest.mark.parametrize("name", SIZE_ARITHMETIC)
def test_arithmetic_on_sizes_never_fixes_them(name):
    x = torch.randn(5, 7)
    traced = torch.jit.trace(SIZE_ARITHMETIC[name], x)
    for model in (traced, reloaded(traced)):
        assert_walks_like_torch(model, torch.randn(3, 10))
        (fake,), _ = walk_symbolically(model, x)
        assert all(size.node.expr.free_symbols for size in fake.shape)


class Pair(NamedTuple):
    low: torch.Tensor
    sizes: tuple[int, int]


def loops(x):
    total = torch.zeros_like(x[0])
    for row in range(1, x.size(0), 2):
        if row > 3:
            break
        total = total + x[row]
    count = 0
    while count < 3:
        count += 1
    return total * count


def containers(x):
    pieces = [x]
    pieces.append(x * 2)
    pieces[0] = x + 1
    pieces += [x - 1]
    table = {"first": pieces[0]}
    table["rest"] = torch.cat(pieces[1:])
    for key, value in table.items():
        if key.startswith("re") and "first" in table:
            table[key] = value * len(pieces)
    return table


def named_tuple(x):
    pair = Pair(x.relu(), (x.size(0), max(x.size(1), 9)))
    return Pair(pair.low + pair.sizes[1], pair.sizes)


def dtypes_and_constructors(x):
    y = x.to(torch.float64) if x.dtype == torch.float32 else x
    with torch.no_grad():
        z = torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)
    return y.contiguous(memory_format=torch.contiguous_format), z.to(x.device) + torch.ones(4, dtype=torch.int32)


def optional_and_types(x, bias: torch.Tensor | None = None, scale: float = 2.0):
    if isinstance(bias, torch.Tensor):
        x = x + bias
    return x * scale, float(x.dim()) / 4, bias is None


def forked(x):
    return torch.jit.wait(torch.jit.fork(loops, x))


@pytest.mark.parametrize(
    "function", [loops, containers, named_tuple, dtypes_and_constructors, optional_and_types, forked]
)
def test_scripted_python_is_evaluated(function):
    assert_walks_like_torch(torch.jit.script(function), torch.randn(6, 4))


def test_named_tuples_keep_their_fields():
    assert ScriptWalker(torch.jit.script(named_tuple))(torch.ones(2, 3))._fields == Pair._fields


def test_keywords_and_defaults_bind_by_name():
    x = torch.ones(2)
    assert torch.equal(ScriptWalker(torch.jit.script(optional_and_types))(scale=3, x=x)[0], x * 3)


def test_python_scalars_in_a_trace_promote_as_in_eager():
    assert_walks_like_torch(torch.jit.trace(lambda i: (i * 0.5, 2.5 - i, i // 2), torch.arange(4)), torch.arange(4))


def test_a_write_through_a_view_reaches_a_scalar_tensor():
    def accumulate(x):
        total = torch.tensor(1.0)
        total.view(1).add_(x.sum())
        return total * 2

    x = torch.randn(3)
    # Tracing writes to the constant that it records, so the example adds nothing.
    walker = ScriptWalker(torch.jit.trace(accumulate, torch.zeros(3), check_trace=False))
    for _ in range(2):
        torch.testing.assert_close(walker(x), accumulate(x))


def test_hooks_of_the_top_module_run():
    def double(module, inputs: tuple[torch.Tensor], output: torch.Tensor):
        return output * 2

    model = nn.Linear(3, 2)
    model.register_forward_hook(double)
    assert_walks_like_torch(torch.jit.script(model), torch.randn(3))


def test_traced_autograd_functions_run():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, factor, x):
            return x * factor

    assert_walks_like_torch(torch.jit.trace(lambda x: Scale.apply(3, x), torch.randn(3)), torch.randn(3))


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        previous = self.last
        self.last = x + 1
        return previous


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize("kind", [Delay, Counter])
def test_assignments_are_state_and_never_reach_the_module(kind):
    model, eager = torch.jit.script(kind()), kind()
    compiled = Interpreted(model, torch.ones(3))
    for x in torch.randn(3, 3):
        torch.testing.assert_close([compiled(x), model(x)], [eager(x)] * 2)


class History(nn.Module):
    seen: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x)
        return torch.stack(self.seen).sum(0)


def test_state_in_a_list_is_refused_not_frozen():
    model = torch.jit.script(History())
    with pytest.raises(TccError, match="changes 'seen'"):
        Interpreted(model, torch.ones(3))
    assert model.seen == []


def test_numbers_have_the_types_of_torchscript():
    def scaled(x, n: int):
        return x * n**2, x * max(n, 0.5)

    model = torch.jit.script(scaled)
    torch.testing.assert_close(ScriptWalker(model)(torch.arange(3), 2), model(torch.arange(3), 2))


def test_a_failed_assertion_gives_its_message_and_line():
    def picky(x):
        assert x.dim() == 2, "needs a matrix"
        return x

    with pytest.raises(TccError, match=r"test_script\.py:\d+: .*needs a matrix"):
        ScriptWalker(torch.jit.script(picky))(torch.ones(3))


def test_unknown_primitives_are_reported():
    def mixed(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    with pytest.raises(UnsupportedOpError, match="autocast"):
        ScriptWalker(torch.jit.script(mixed))(torch.ones(3, 3))


@pytest.mark.parametrize("form", ["traced", "scripted"])
def test_each_operator_knows_its_layer(form):
    seen = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[func] = LAYER.get()
            return func(*args, **kwargs)

    x = torch.ones(2, 3)
    walker = ScriptWalker(reloaded(FORMS[form](nn.Sequential(nn.Tanh(), nn.Sequential(nn.ReLU())), (x,))))
    with Recorder():
        walker(x)
    assert seen == {torch.ops.aten.tanh.default: "0 (Tanh)", torch.ops.aten.relu.default: "1.0 (ReLU)"}
    assert LAYER.get() is None
