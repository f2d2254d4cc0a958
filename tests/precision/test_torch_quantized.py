"""Models that torch.ao has quantised, against PyTorch's own engine."""

import pytest
import torch
import torch.ao.nn.quantized.functional as QF
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as q
from torch.ao.quantization import quantize_fx
from torch.export import Dim

import tcc
from tests.frontend.agreement import Interpreted
from tests.precision.test_quantized_models import integer_products

pytestmark = pytest.mark.filterwarnings("ignore")
ops, decomposed = torch.ops.quantized, torch.ops.quantized_decomposed
ON = 0.0371, 101
IMAGE = 2, 4, 8, 8


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def other(x):
    return torch.quantize_per_tensor(x.dequantize().flip(1), 0.0213, 90, x.dtype)


CHANNELS = normal(4).abs() + 0.5
SLOPES = torch.quantize_per_tensor(normal(4), 0.01, 128, torch.quint8)
ON_CODES = {
    "views": lambda x: x.permute(0, 2, 3, 1).contiguous().view(2, -1)[1, 3:].chunk(2)[1].unsqueeze(0).flatten(),
    "queries": lambda x: x.int_repr() * x.q_scale() + x.q_zero_point() + x.is_quantized + (x.dtype == torch.quint8),
    "from integers": lambda x: torch._make_per_tensor_quantized_tensor(x.int_repr(), *ON),
    "in place": lambda x: (F.relu(x[0], inplace=True), F.hardtanh(x[1], -1, 0.5, inplace=True), x)[2],
    "relu6": lambda x: ops.relu6(ops.mul_scalar(x, 4)),
    "clamp": lambda x: x.clamp(min=-0.3),
    "threshold": lambda x: F.threshold(x, 0.5, -1),
    "compare": lambda x: (x > other(x)) & (x < 1),
    **{function.__name__: function for function in (torch.sigmoid, torch.tanh, F.hardsigmoid, F.gelu, F.leaky_relu)},
    "hardswish": lambda x: QF.hardswish(x, *ON),
    "elu": lambda x: QF.elu(x, *ON, 0.7),
    "celu": lambda x: QF.celu(x, *ON, 0.7),
    "leaky_relu to a scale": lambda x: ops.leaky_relu(x, 0.2, False, *ON),
    "prelu": lambda x: ops.prelu(x, SLOPES, *ON),
    "softmax": lambda x: ops.softmax(x, 1, 1 / 256, 0),
    "layer_norm": lambda x: ops.layer_norm(x.transpose(1, 3).contiguous(), [4], CHANNELS, CHANNELS, 1e-5, *ON),
    "group_norm": lambda x: ops.group_norm(x, 2, CHANNELS, CHANNELS, 1e-5, *ON),
    "instance_norm": lambda x: ops.instance_norm(x, CHANNELS, CHANNELS, 1e-5, *ON),
    "batch_norm": lambda x: ops.batch_norm2d_relu(x, CHANNELS, CHANNELS, CHANNELS, CHANNELS, 1e-5, *ON),
    "add": lambda x: ops.add_relu(x, other(x), *ON),
    "mul": lambda x: ops.mul(x, other(x)[:, :, :1, :1], *ON),
    "matmul": lambda x: ops.matmul(x, other(x), *ON),
    **{f"add {n}": lambda x, n=n: ops.add_scalar(x, n) for n in (0.4, 9.0, -9.0)},
    **{f"times {n}": lambda x, n=n: ops.mul_scalar(x, n) for n in (0.4, 0.0, -3.0)},
    "cat": lambda x: ops.cat([x, other(x)], 1, *ON),
    "plain cat": lambda x: torch.cat([x, other(x)], 2),
    "pad": lambda x: F.pad(F.pad(x, (1, 2), value=0.5), (1, 1, 2, 0), "reflect"),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "avg_pool channels last": lambda x: F.avg_pool2d(x.contiguous(memory_format=torch.channels_last), 2),
    "avg_pool of many channels": lambda x: F.avg_pool2d(
        torch.cat([x] * 17, 1).contiguous(memory_format=torch.channels_last), 2
    ),
    "avg_pool padded": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, 4),
    "mean": lambda x: x.view(8, 16, 2, 2).mean([2, 3]),
    "avg_pool1d": lambda x: F.avg_pool1d(x.flatten(2), 2),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, size=(11, 13), mode="bilinear"),
    "shuffle": lambda x: F.dropout(F.channel_shuffle(x, 2), 0.5, False),
}


def assert_same_codes(ours, theirs):
    """But for a few that lie on a boundary. No scale here is above 0.1."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    error = (ours.float() - theirs.float()).abs()
    assert error.max() < 0.1 and (error > 1e-5).float().mean() <= 0.01


@pytest.mark.parametrize("name", ON_CODES)
def test_operator_gives_the_same_codes(name):
    def function(x):
        y = ON_CODES[name](torch.quantize_per_tensor(x, 0.0257, 117, torch.quint8))
        return y.dequantize() if y.is_quantized else y

    x = normal(*IMAGE)
    assert_same_codes(Interpreted(function, (x,))(x), function(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.depthwise, self.sum = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), nn.quantized.FloatFunctional()
        self.line, self.head = nn.Conv1d(8, 6, 3, stride=2), nn.Linear(6, 40)

    def forward(self, x):
        x = self.stem(x)
        x = F.max_pool2d(self.sum.add_relu(self.depthwise(x), x), 2)
        return self.head(self.line(x.flatten(2)).transpose(1, 2))


def calibrated(model):
    for seed in range(3):
        model(normal(*IMAGE, seed=seed))
    return model.eval()


def in_eager_mode(trains=False):
    model = q.QuantWrapper(Block()).train(trains)
    (q.fuse_modules_qat if trains else q.fuse_modules)(model.module.stem, ["0", "1", "2"], inplace=True)
    model.qconfig = q.get_default_qat_qconfig() if trains else q.get_default_qconfig()
    return calibrated((q.prepare_qat if trains else q.prepare)(model))


def by_fx():
    prepared = quantize_fx.prepare_fx(Block().eval(), q.get_default_qconfig_mapping(), (normal(*IMAGE),))
    return quantize_fx.convert_fx(calibrated(prepared))


def transposed():
    model = q.QuantWrapper(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)).eval()
    model.qconfig = q.default_qconfig
    return q.convert(calibrated(q.prepare(model)))


STATIC = {
    "eager mode": lambda: q.convert(in_eager_mode()),
    "trained": lambda: q.convert(in_eager_mode(trains=True)),
    "trained, not converted": lambda: in_eager_mode(trains=True).apply(q.disable_observer),
    "fx": by_fx,
    "transposed": transposed,
}
FORMS = {
    "plain": lambda model, inputs: model,
    "traced": lambda model, inputs: torch.jit.trace(model, inputs),
    "scripted": lambda model, inputs: torch.jit.script(model),
    "frozen": lambda model, inputs: torch.jit.freeze(torch.jit.trace(model, inputs)),
}


@pytest.mark.parametrize(
    ("name", "form"), [*((name, "plain") for name in STATIC), *(("eager mode", form) for form in list(FORMS)[1:])]
)
def test_static_model(name, form):
    torch.manual_seed(0)
    model, example, x = STATIC[name](), (normal(*IMAGE),), normal(*IMAGE, seed=9)
    assert_same_codes(Interpreted(FORMS[form](model, example), example)(x), model(x))


def dynamic(layer, dtype=torch.qint8, config=None):
    kinds = {type(layer): config} if config else {type(layer)}
    model = q.quantize_dynamic(nn.Sequential(layer).eval(), kinds, dtype)[0]
    assert "quantized" in type(model).__module__
    return model.eval()


def in_four_bits(layer):
    model = dynamic(layer, config=q.float_qparams_weight_only_qconfig_4bit)
    model.dtype = torch.quint4x2  # which torch forgets to pass on
    return model


IDS, OFFSETS = torch.tensor([[3, 0, 9], [9, 1, 4]]), torch.tensor([0, 1, 1, 4])
DYNAMIC = {
    "linear": lambda: (dynamic(nn.Linear(16, 8)), normal(2, 3, 16)),
    "per channel": lambda: (dynamic(nn.Linear(16, 8, False), config=q.per_channel_dynamic_qconfig), normal(3, 16)),
    "zeros": lambda: (dynamic(nn.Linear(16, 8)), torch.zeros(3, 16)),
    "tiny": lambda: (dynamic(nn.Linear(16, 8, False)), normal(3, 16) / 2000),
    "float16": lambda: (dynamic(nn.Linear(16, 8), torch.float16), normal(3, 16)),
    "lstm": lambda: (dynamic(nn.LSTM(6, 5, 2, bidirectional=True, batch_first=True)), normal(2, 4, 6)),
    "lstm in float16": lambda: (dynamic(nn.LSTM(6, 5), torch.float16), normal(4, 2, 6)),
    "gru": lambda: (dynamic(nn.GRU(6, 5)), normal(4, 2, 6), normal(1, 2, 5)),
    "lstm cell": lambda: (dynamic(nn.LSTMCell(6, 5)), normal(2, 6), (normal(2, 5), normal(2, 5, seed=1))),
    "gru cell": lambda: (dynamic(nn.GRUCell(6, 5)), normal(2, 6), normal(2, 5)),
    "rnn cell": lambda: (dynamic(nn.RNNCell(6, 5, nonlinearity="relu")), normal(2, 6)),
    "embedding": lambda: (dynamic(nn.Embedding(10, 8), config=q.float_qparams_weight_only_qconfig), IDS),
    "4-bit embedding": lambda: (in_four_bits(nn.Embedding(10, 8)), IDS),
    "bags": lambda: (
        dynamic(nn.EmbeddingBag(10, 8, mode="sum"), config=q.float_qparams_weight_only_qconfig),
        *(IDS.flatten(), OFFSETS, normal(6)),
    ),
}


@pytest.mark.parametrize(
    ("name", "form"),
    [*((name, "plain") for name in DYNAMIC), ("linear", "frozen"), ("lstm", "traced"), ("embedding", "scripted")],
)
def test_dynamic_layer(name, form):
    torch.manual_seed(0)
    model, *inputs = DYNAMIC[name]()
    compiled = Interpreted(FORMS[form](model, tuple(inputs)), tuple(inputs))
    torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("target", ["c", "cuda-sim"])
def test_a_saved_static_model_takes_the_integer_kernels_at_any_batch(target, tmp_path):
    torch.manual_seed(0)
    model, example = STATIC["eager mode"](), normal(*IMAGE)
    torch.jit.trace(model, example).save(tmp_path / "model.pt")
    module = tcc.compile(
        torch.jit.load(tmp_path / "model.pt"), example, dynamic_shapes=({0: Dim("batch")},), target=target
    )
    assert target != "c" or integer_products(module) == 4
    assert_same_codes(module(x := normal(3, 4, 8, 8, seed=9)), model(x))


def test_a_dynamic_recurrent_layer_takes_the_integer_kernels():
    torch.manual_seed(0)
    model, x, state = DYNAMIC["gru"]()
    module = tcc.compile(model, (x, state))
    assert integer_products(module) == 2
    torch.testing.assert_close(module(x, state), model(x, state))


@pytest.mark.parametrize("choose", ["choose_qparams_per_token", "choose_qparams_per_token_asymmetric"])
@pytest.mark.parametrize("group", [8, 16, 32])
def test_scales_for_each_token_and_group(choose, group):
    w, count = normal(6, 32, seed=1), 32 // group
    by_group = normal(6, count).abs() / 4 + 0.2, torch.ones(6, count, dtype=torch.int8), -8, 7, torch.int8, group

    def layer(x):
        by_token = *getattr(decomposed, choose)(x, torch.int8), -128, 127, torch.int8
        x = decomposed.dequantize_per_token(decomposed.quantize_per_token(x, *by_token), *by_token, torch.float32)
        codes = decomposed.quantize_per_channel_group(w, *by_group)
        return F.linear(x, decomposed.dequantize_per_channel_group(codes, *by_group, torch.float32))

    module = tcc.compile(layer, x := normal(2, 3, 32))
    assert integer_products(module) == 1 if count == 1 else ("matmul_int4" in module.ir) == (group == 16)
    torch.testing.assert_close(module(x), layer(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.quantize_per_tensor(x, *ON, torch.quint8), "leaves the model; dequantise"),
        (lambda x: torch.quantize_per_tensor(x, *ON, torch.qint32).dequantize(), "qint32"),
        (lambda x: torch.quantize_per_tensor(x, *ON, torch.quint8).sort()[0].dequantize(), "sort .a quantised tensor"),
        (lambda x: torch.quantize_per_tensor(x, x.max(), torch.tensor(0), torch.quint8).dequantize(), "on data"),
        (q.FusedMovingAvgObsFakeQuantize(), "disable_observer"),
    ],
)
def test_what_would_lose_its_meaning_is_refused(function, message):
    with pytest.raises(tcc.UnsupportedOpError, match=message):
        tcc.compile(function, normal(3, 4))
