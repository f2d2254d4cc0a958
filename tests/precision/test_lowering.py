"""`precision=` keeps results close to eager's, shrinks the weights, and refuses bad input clearly."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tcc


class Mixed(nn.Module):
    """An embedding table, attention, and convolutions with a residual: dense, strided and depthwise."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(300, 64), nn.Linear(64, 192)
        self.stem, self.block = nn.Conv2d(3, 64, 3, 2, 1), nn.Conv2d(64, 64, 3, padding=1)
        self.depthwise = nn.Conv2d(64, 64, 3, groups=64)
        self.head = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, ids, image):
        x = self.stem(image).relu()
        x = self.depthwise(x + self.block(x)).mean((2, 3))
        words = F.scaled_dot_product_attention(*self.mix(self.table(ids))[:, None].chunk(3, -1))[:, 0]
        return self.head(words + x[:, None])


def sample(batch=2):
    return torch.randint(300, (batch, 7)), torch.randn(batch, 3, 12, 12)


def error(actual, expected):
    return float((actual.double() - expected.detach().double()).norm() / expected.detach().double().norm())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("target", ["c", "cuda-sim"])
@pytest.mark.parametrize(
    ("precision", "calibrated", "tolerance", "size"),
    [
        ("bf16", False, 2**-7, 0.52),
        ("fp16", False, 2**-10, 0.52),
        ("int8", False, 0.02, 0.3),
        ("int8", True, 0.03, 0.3),
    ],
)
def test_results_stay_close_and_weights_shrink(target, precision, calibrated, tolerance, size):
    model, inputs = Mixed().eval(), sample()
    calibration = (sample() for _ in range(8)) if calibrated else None
    module = tcc.compile(model, inputs, target=target, precision=precision, calibration=calibration, winograd=False)
    actual = module(*inputs)
    assert (actual.dtype, module.precision) == (torch.float32, precision)
    assert 1e-5 < error(actual, model(*inputs)) < tolerance
    # The GPU pads the stem's three channels to a whole word, and keeps each channel's sum of weights.
    assert module.weights_bytes < (size + 0.03 * (target != "c")) * sum(x.nbytes for x in model.parameters())


def test_on_the_cpu_half_precision_only_rounds_the_weights():
    model, x = nn.Linear(70, 33), torch.randn(5, 70)
    expected = F.linear(x, model.weight.half().float(), model.bias)
    torch.testing.assert_close(tcc.compile(model, x, precision="fp16")(x), expected)


def test_int8_follows_dynamic_quantize_linear_row_by_row():
    model, x = nn.Linear(70, 33).requires_grad_(False), torch.randint(-55, 201, (5, 70)).float()
    x[:, 0], x[:, 1] = -55, 200
    x *= 2.0 ** torch.arange(5)[:, None]
    model.weight[:, 0], model.weight[:, 1] = torch.linspace(1, 2, 33), 0
    scales = model.weight.abs().amax(1, keepdim=True) / 127
    expected = F.linear(x.double(), ((model.weight / scales).round() * scales).double(), model.bias.double())
    assert error(tcc.compile(model, x, precision="int8")(x), expected) < 1e-6


def test_static_scales_cover_all_samples_and_saturate_beyond_them():
    model = nn.Linear(4, 4, bias=False)
    model.weight.data = torch.eye(4)
    samples = [torch.full((1, 4), -55.0), {"input": torch.full((1, 4), 200.0)}, (torch.zeros(1, 4),)]
    module = tcc.compile(model, samples[0], precision="int8", calibration=samples)
    torch.testing.assert_close(module(torch.tensor([[-99, 0.4, 7.6, 999]])), torch.tensor([[-55.0, 0, 8, 200]]))


def test_a_result_does_not_depend_on_the_rest_of_the_batch():
    batch = Dim("batch")
    module = tcc.compile(Mixed().eval(), sample(), precision="int8", dynamic_shapes=({0: batch}, {0: batch}))
    ids, images = sample(3)
    images[1:] *= 100
    torch.testing.assert_close(module(ids, images)[:1], module(ids[:1], images[:1]))


def test_a_huge_activation_times_a_constant_weight_does_not_drown_the_rest():
    model, x = nn.Linear(48, 500, bias=False), torch.randn(6, 48)
    model.weight.data[:, 5] = -0.2 + 0.001 * torch.randn(500)
    x[:, 5] += 150
    assert error(tcc.compile(model, x, precision="int8")(x).log_softmax(1), model(x).log_softmax(1)) < 1e-3


def test_a_half_precision_model_keeps_its_dtypes_in_int8():
    model, x = nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 32)).bfloat16(), torch.arange(9)
    actual = tcc.compile(model, x, precision="int8")(x)
    assert actual.dtype is torch.bfloat16
    assert error(actual, model(x)) < 0.02


def test_the_weights_of_a_loop_are_lowered():
    model, x = nn.LSTM(16, 128), torch.randn(40, 2, 16)
    module = tcc.compile(model, x, precision="int8", dynamic_shapes=[{0: Dim("length")}])
    assert "while" in module.ir
    assert error(module(x)[0], model(x)[0]) < 0.02
    assert module.weights_bytes < 0.3 * sum(x.nbytes for x in model.parameters())


@pytest.mark.parametrize("calibrated", [False, True])
def test_zero_activations_and_channels_give_no_nan(calibrated):
    model = nn.Sequential(nn.Conv2d(2, 4, 1, bias=False), nn.Flatten(), nn.Linear(16, 3))
    model[0].weight.data[1] = model[2].weight.data[2] = 0
    zeros = torch.zeros(2, 2, 2, 2)
    module = tcc.compile(model, zeros, precision="int8", calibration=[zeros] if calibrated else None)
    for x in (zeros, zeros + 1e-42):
        torch.testing.assert_close(module(x), model(x).detach())


def test_calibration_changes_neither_its_samples_nor_the_state():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.total = nn.Linear(8, 8), nn.Buffer(torch.zeros(8))

        def forward(self, x):
            self.total += 1
            return self.layer(x.mul_(2) + self.total)

    model, x = Counter(), torch.ones(1, 8)
    module = tcc.compile(model, x, precision="int8", calibration=[x, x])
    assert x.eq(1).all()
    eager = copy.deepcopy(model)
    for _ in range(2):
        assert error(module(x.clone()), eager(x.clone())) < 0.02


@pytest.mark.parametrize("keep", ["exact", ["exact.0"], ["ex*"]])
def test_layers_are_kept_by_name(keep):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.exact, self.lowered = nn.Sequential(nn.Linear(16, 16)), nn.Linear(16, 16)

        def forward(self, x):
            return self.exact(x), self.lowered(x)

    model, x = Both(), torch.randn(3, 16)
    kept, lowered = map(error, tcc.compile(model, x, precision="int8", keep_float32=keep)(x), model(x))
    assert kept < 1e-6 < 1e-4 < lowered


ROW = torch.ones(1, 4)


@pytest.mark.parametrize(
    ("options", "weight", "message"),
    [
        ({"precision": "int2"}, 1, "no precision 'int2'.\nChoose one of bf16, fp16, int8"),
        ({"precision": "int8", "calibration": []}, 1, "calibration data is empty"),
        ({"precision": "int8", "calibration": [ROW, torch.ones(1, 5)]}, 1, r"sample 2 does not suit.*\(1, 5\)"),
        ({"precision": "int8", "calibration": [(ROW, ROW)]}, 1, "sample 1 does not suit.*2 were given"),
        ({"precision": "int8", "calibration": [ROW.double()]}, 1, "sample 1 does not suit.*float64"),
        ({"precision": "int8", "calibration": [ROW * torch.nan]}, 1, "sample 1, the input of layer '0.*NaN"),
        ({"precision": "int8", "calibration": ROW}, 1, "is a Tensor, not an iterable of inputs"),
        ({"precision": "bf16", "calibration": [ROW]}, 1, "Choose the precision int8"),
        ({"precision": "int8"}, torch.nan, "weights of layer '0.*NaN or infinity"),
        ({"precision": "bf16"}, -torch.inf, "weights of layer '0.*NaN or infinity"),
        ({"precision": "fp16"}, -7e4, "layer '0.* reach 70000, which overflows float16.\nUse the precision bf16"),
        ({"precision": "int8", "keep_float32": ["head"]}, 1, "names 'head', but the model has no such layer"),
        ({"precision": "int8", "keep_float32": [0]}, 1, "as strings"),
        ({"keep_float32": "0"}, 1, "Choose a precision"),
    ],
)
def test_bad_input_is_explained(options, weight, message):
    model = nn.Sequential(nn.Linear(4, 3))
    model[0].weight.data[1, 2] = weight
    with pytest.raises(tcc.TccError, match=message):
        tcc.compile(model, ROW, **options)
