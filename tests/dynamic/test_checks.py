"""What eager rejects, a call rejects: with eager's kind of error, and only on the way that the data takes."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tcc
from tests.frontend.agreement import Interpreted

GOOD, BAD = torch.tensor([0.25, 0.75]), torch.tensor([0.25, -3.0])
ODD_TEXT = 'a "quote" \\ ??/ */ %s \n é'


def defined(source):
    """Pytest rewrites the `assert`s in this file, but not those in a string."""
    scope = {"torch": torch, "F": F, "ODD_TEXT": ODD_TEXT, "Special": type("Special", (KeyError,), {})}
    exec("def f(x):\n    " + source.replace("\n", "\n    "), scope)
    return scope["f"]


def scripted(source):
    return torch.jit.CompilationUnit("def f(x):\n    " + source.replace("\n", "\n    ") + "\n").f


CHECKS = {
    "assert": ("assert (x > 0).all(), 'negative'", "negative"),
    "assert_not": ("assert not (x < 0).any()", "does not hold"),
    "assert_bool": ("assert bool(x.min() > 0) and x.max() < 1, 'outside'", "outside"),
    "assert_item": ("assert 0 < x.min().item() < 1, f'got {x.min():.2f} here'", r"got \.\.\. here"),
    "assert_count": ("assert x[x > 0].numel() == 2, 'too few'", "too few"),
    "assert_close": ("assert torch.allclose(x, x.abs()), 'differs'", "differs"),
    "if_raise": ("if (x < 0).any():\n    print('oh')\n    text = 'a bad x'\n    raise ValueError(text)", "a bad x"),
    "else_raise": ("if x.min() > 0:\n    x = x + 1\nelse:\n    raise Special('low')", "Special: low"),
    "dotted": ("if x.min() < 0:\n    raise torch.OutOfMemoryError('low')", "OutOfMemoryError: low"),
    "other_except": ("try:\n    assert x.min() > 0, 'low'\nexcept KeyError:\n    pass", "low"),
    "with": ("with torch.no_grad():\n    assert x.min() > 0, 'low'", "low"),
    "torch_assert": ("torch._assert((x > 0).all(), 'negative')", "negative"),
    "async": ("torch._assert_async((x > 0).all())", "does not hold"),
    "async_message": ("torch._assert_async((x > 0).all(), 'negative')", "negative"),
    "check": ("torch._check(x.min().item() > 0, lambda: 'negative')", "negative"),
    "check_value": ("torch._check_value((x < 0).sum().item() == 0, lambda: 'negative')", "negative"),
    "check_all": ("torch._check_tensor_all(x > 0, lambda: 'negative')", "negative"),
    "range": ("torch.sym_constrain_range(x.min().long().item(), min=0, max=5)", "below 0"),
    "bernoulli": ("torch.bernoulli(x)", "between 0 and 1"),
    "bernoulli_": ("torch.empty(2, dtype=torch.bool).bernoulli_(x)", "between 0 and 1"),
    "poisson": ("torch.poisson(x)", "non-negative"),
    "normal": ("torch.normal(torch.zeros(2), x)", "std >= 0"),
    "multinomial": ("torch.multinomial(x, 1)", "not negative"),
    "distribution": ("torch.distributions.Normal(x, x, validate_args=True)", "Expected parameter"),
    "one_hot": ("F.one_hot(x.long(), 2)", "class values"),
    "cross_entropy": ("F.binary_cross_entropy(x, x.abs().clamp(0, 1))", "input should be"),
    "gaussian_loss": ("F.gaussian_nll_loss(x, x, x)", "negative"),
    "quantile": ("x.quantile(x / 4)", "in the range"),
    "number_division": ("x = x * (1 / (x[1].item() + 3))", "by zero"),
    "number_rounding": ("x = x + round(x.log()[1].item())", "to integer"),
    "histc": ("x.log().histc()", "not finite"),
    "bag": ("F.embedding_bag(torch.arange(2), x[:, None], x[1:].long().abs())", "offsets"),
    "repeats": ("torch.repeat_interleave(x.long())", "negative"),
    "unread_gather": ("x[x.long()]", "out of range"),
    "gather_read_in_part": ("x = x.gather(0, x.long())[:1]", "out of range"),
    "unread_scatter": ("x.scatter(0, x.long(), 1)", "out of range"),
    "unread_division": ("5 // (x > 0).long()", "by zero"),
    "unread_element": ("x[x > 0][1]", "out of range"),
    "unread_maximum": ("x[x > 0.5].max()", "out of range"),
    "in_cond": ("x = torch.cond(x[0] > 0, lambda x: x[x.long()], lambda x: x + 1, (x,))", "out of range"),
}
if torch.__version__ < "2.12":
    del CHECKS["quantile"]  # its decomposition reads `q` there, so the operator is refused


def assert_rejects_as_eager(module, function, message, bad=BAD):
    with pytest.raises(Exception) as eager:
        function(bad)
    kind = next(kind for kind in eager.type.__mro__ if kind.__module__ == "builtins")
    with pytest.raises(kind, match=message) as caught:
        module(bad)
    assert isinstance(caught.value, tcc.TccError)
    torch.testing.assert_close(module(GOOD), function(GOOD))


@pytest.mark.parametrize(("source", "message"), CHECKS.values(), ids=CHECKS)
def test_a_check_is_captured(source, message):
    function = defined(f"{source}\nreturn x * 2")
    assert_rejects_as_eager(Interpreted(function, (GOOD,)), function, message)


@pytest.mark.parametrize("name", ["assert", "poisson", "gather_read_in_part", "unread_element"])
def test_a_check_is_made_by_generated_code(name, target):
    source, message = CHECKS[name]
    function = defined(f"{source}\nreturn x * 2")
    assert_rejects_as_eager(tcc.compile(function, GOOD, target=target), function, message)


def test_the_first_failure_is_reported_whole_after_saving(target, tmp_path):
    function = defined("assert x.max() > 0, 'none'\nassert x.min() > 0, ODD_TEXT\nassert x.sum() > 0, 'sum'\nreturn -x")
    tcc.compile(function, GOOD, target=target).save(tmp_path / "m.tcc")
    with pytest.raises(AssertionError) as caught:
        tcc.load(tmp_path / "m.tcc")(BAD)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, AssertionError)
    assert str(copy).startswith(f"{ODD_TEXT}\nThe model's check at <string>:3 ")


def test_a_comparison_with_nan_is_false():
    function = defined("if x.max().item() < 0:\n    raise ValueError\nassert x[0].item() >= 0\nreturn x * 2")
    module = Interpreted(function, (GOOD,))
    torch.testing.assert_close(module(x := torch.tensor([1, torch.nan])), function(x), equal_nan=True)
    assert_rejects_as_eager(module, function, "does not hold", torch.tensor([torch.nan, 1]))


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    assert x.min() > 0\nexcept AssertionError:\n    x = x.abs()",
        "try:\n    torch._assert(x.min() > 0, '')\nexcept (KeyError, AssertionError):\n    x = x.abs()",
        "if x.min() < 0:\n    x.zero_()\n    raise ValueError",
        "if x.min() < 0:\n    x = x.abs()",
    ],
)
def test_a_choice_is_not_taken_for_a_check(source):
    with pytest.raises(tcc.TccError, match="depends on the values in a tensor"):
        Interpreted(defined(f"{source}\nreturn x * 2"), (GOOD,))


def test_an_assertion_under_torch_compile():
    torch._dynamo.reset()
    compiled = torch.compile(function := defined("assert (x > 0).all(), 'negative'\nreturn x * 2"), backend="tcc")
    assert_rejects_as_eager(compiled, function, "negative")


def test_an_exported_check():
    class Model(nn.Module):
        def forward(self, x):
            torch._check((x > 0).sum().item() == 2)
            return x * 2

    assert_rejects_as_eager(Interpreted(torch.export.export(Model(), (GOOD,))), Model(), "assertion failed")


def test_a_scripted_error_has_its_message_and_is_an_index_error():
    function = scripted("if x.min() < 0:\n    raise ValueError('got {}'.format(x.min()))\nreturn x * 2")
    with pytest.raises(ValueError, match=r"got \.\.\.") as caught:
        Interpreted(function, (GOOD,))(BAD)
    assert isinstance(caught.value, IndexError)


GUARDED = {
    "element": "if y.numel() > 0:\n    return y[0]\nreturn torch.zeros(())",
    "negative_size": "if y.numel() > 1:\n    return torch.ones(y.numel() - 2).cumsum(0).sum()\nreturn x.sum()",
    "asked_again": "z = x[0]\nif x[0] > 0:\n    z = y[0]\nif y.numel() > 0:\n    z = z + 1\nreturn z",
    "same_length": "z = x[0]\nif x.min() > 0:\n    z = (x[x != 0] + y).sum()\nreturn z * y.numel()",
    "sampler": "if x.min() > 0:\n    return torch.bernoulli(x.clamp(max=0) + 1)\nreturn x",
    "assertion": "if x[0] > 0:\n    assert x[0] < 5\n    assert y.numel() > 0\nreturn x * y.numel()",
}


@pytest.mark.parametrize("source", GUARDED.values(), ids=GUARDED)
def test_a_branch_that_is_not_taken_checks_nothing(source, target):
    function = scripted(f"y = x[x > 0]\n{source}")
    module = tcc.compile(function, GOOD, target=target)
    for x in (GOOD, -GOOD, BAD):
        torch.testing.assert_close(module(x), function(x))


def test_a_branch_on_a_dynamic_size_guards_what_needs_that_size(target):
    function = scripted("if x.size(0) > 1:\n    return x[1] + x[1:].max()\nreturn x.sum()")
    module = tcc.compile(function, torch.ones(4), dynamic_shapes=({0: torch.export.Dim("n")},), target=target)
    for size in (0, 1, 2, 5):
        torch.testing.assert_close(module(x := torch.randn(size)), function(x))


def test_a_branch_on_data_needs_a_dynamic_size_only_when_taken(target):
    function = scripted("if x.sum() > 0:\n    x[2] = 1\nreturn x.sum()")
    module = tcc.compile(function, torch.ones(4), dynamic_shapes=({0: torch.export.Dim("n")},), target=target)
    for x in (-GOOD, torch.rand(3)):
        torch.testing.assert_close(module(x.clone()), function(x))
    with pytest.raises(IndexError):
        module(GOOD.clone())


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (
            "if x[1] < 0:\n    if x[0] > 0:\n        raise ValueError('a')\n    else:\n        raise KeyError('b')",
            ValueError,
        ),
        ("if x[1] < 0:\n    assert x.dim() == 2\n    x = x * 2", AssertionError),
        ("if x[1] < 0:\n    x.zero_()\n    raise ValueError('a')", ValueError),
    ],
)
def test_a_scripted_branch_that_ends_in_an_error(source, kind):
    function, ours, theirs = scripted(f"{source}\nreturn x + 1"), BAD.clone(), BAD.clone()
    module = tcc.compile(function, GOOD)
    torch.testing.assert_close(module(GOOD), function(GOOD))
    for run, x, error in ((module, ours, kind), (function, theirs, torch.jit.Error)):
        with pytest.raises(error):
            run(x)
    torch.testing.assert_close(ours, theirs)


def test_the_median_of_nothing_is_nan():
    module = tcc.compile(function := lambda x: x[x > 0].median(), GOOD)
    for x in (GOOD, -GOOD, BAD):
        torch.testing.assert_close(module(x), function(x), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
@pytest.mark.parametrize("numbers", [[0, -1, -128, -255, -256, 127, 255, 256, 2**31], [1.5, -1.0, 300.0, float("nan")]])
def test_a_filling_from_data_must_fit_as_in_eager(dtype, numbers):
    def fill(x):
        return torch.ones(2, dtype=dtype).masked_fill(torch.tensor([True, False]), x.item())

    compiled = Interpreted(fill, torch.tensor(numbers[0]))
    for x in map(torch.tensor, numbers):
        try:
            expected = fill(x)
        except RuntimeError:
            with pytest.raises(RuntimeError, match="without overflow"):
                compiled(x)
        else:
            assert torch.equal(compiled(x), expected)
