"""An operator from `torch.library` compiles once it is defined in terms of others, in every form of model."""

import pytest
import torch
from torch import Tensor, nn

import tcc

X = torch.linspace(-4, 4, 12).reshape(3, 4)


def in_numpy(x, beta):
    return torch.from_numpy(x.numpy() / (1 + 2.718281828459045 ** (-beta * x.numpy())))


@torch.library.custom_op("tcc_tests::swish", mutates_args=())
def swish(x: Tensor, beta: float = 1.5) -> Tensor:
    return in_numpy(x.detach(), beta)


@torch.library.custom_op("tcc_tests::late", mutates_args=())
def late(x: Tensor) -> Tensor:
    return x.clone()


@torch.library.custom_op("tcc_tests::double_", mutates_args=("x",))
def double_(x: Tensor) -> None:
    x.numpy()[...] *= 2


swish.register_fake(lambda x, beta=1.5: torch.empty_like(x))
tcc.define_operator(swish)(lambda x, beta: x * torch.sigmoid(beta * x))
tcc.define_operator(torch.ops.tcc_tests.double_)(lambda x: (x.mul_(2), None)[1])


class Net(nn.Module):
    def forward(self, x):
        return torch.ops.tcc_tests.swish(x + 1) * torch.ops.tcc_tests.swish(x, 0.5)


@pytest.mark.parametrize("form", [lambda m: m, torch.jit.script, lambda m: torch.export.export(m, (X,))])
def test_a_defined_operator_fuses_like_any_other(form):
    module = tcc.compile(form(Net()), X)
    torch.testing.assert_close(module(X), Net()(X))
    assert len(module.kernels) == 1


def test_an_operator_that_writes_to_its_argument_does():
    tcc.verify_model(lambda x: (double_(x[1]), x + 1)[1], X, targets="c")


def test_an_operator_is_refused_until_it_is_defined_and_its_result_is_fresh():
    with pytest.raises(tcc.UnsupportedOpError, match=r"(?s)tcc_tests::late.*define_operator"):
        tcc.compile(lambda x: late(x), X)
    tcc.define_operator("tcc_tests::late")(lambda x: x)
    tcc.verify_model(lambda x: late(x).add_(1), X, targets="c")


@pytest.mark.parametrize(("name", "message"), [("tcc_tests::absent", "no operator"), ("aten::relu", "already")])
def test_a_wrong_name_is_refused(name, message):
    with pytest.raises(tcc.TccError, match=message):
        tcc.define_operator(name)(torch.abs)
