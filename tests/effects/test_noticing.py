"""A model that could tell that it is being traced gets eager's answer, or is refused."""

import copy
import dataclasses
import gc
import time

import numpy as np
import pytest
import torch
from torch.export import Dim

import tcc
from tests.effects.models import assert_same_calls, check_calls, make
from tests.frontend.agreement import Interpreted

ANSWERED = {
    "isinstance": "top = x.max().item()\nreturn x / top if isinstance(top, float) else x",
    "an abstract class": "n = x.argmax().item()\nreturn x + n if isinstance(n, numbers.Integral) else x",
    "a bool is an int": "return x * isinstance(x.sum().item() > 0, int)",
    "match": "match x.max().item():\n    case float():\n        return -x\nreturn x",
    "type": "return x * (type(x.max().item()) is float) + (type(x) is torch.Tensor) + isinstance(int, type)",
    "a class's name": "return x * len(type(x.max().item()).__name__)",
    "a NaN less itself": "v = (x / 0 * 0).sum().item()\nreturn x + (v - v), x * (v != v), x + 0 * v, x * (abs(v) >= 0)",
    "a tensor's class": "return x * (x.__class__ is torch.Tensor)",
    "text for a helper": "def check(ok, text):\n    assert ok, text\ncheck(True, f'bad {x}')\nreturn -x",
    "isscalar": "return x * np.isscalar(x.max().item())",
    "an error of the model's own": "try:\n    k = {}['k']\nexcept Exception:\n    k = 2\nreturn x * k",
    "an error that eager has too": "try:\n    y = x + torch.ones(2)\nexcept RuntimeError:\n    y = -x\nreturn y",
    "printing": "print(f'{x.max().item():.2f}', x, x.shape)\nreturn -x",
    "logging": "text = 'top %s' % x.max().item()\nlogging.getLogger('m').debug(text)\nreturn -x",
    "a note": "self.note = str(x.max().item())\nreturn -x",
    "in a branch": "return torch.cond(x.sum() > 0, lambda y: y * len(y.shape), lambda y: y + (type(1) is int), (x,))",
}


@pytest.mark.parametrize("body", ANSWERED.values(), ids=ANSWERED)
def test_questions_get_eagers_answer(body):
    check_calls("", body, calls=3)


REFUSED = {
    "a swallowed question": (
        "try:\n    k = float(x.max())\nexcept RuntimeError:\n    k = 1\nreturn x / k",
        "depends on",
    ),
    "a swallowed branch": (
        "try:\n    if x.max().item() > 0:\n        return -x\nexcept:\n    pass\nreturn x",
        "depends",
    ),
    "swallowed numpy": ("try:\n    return torch.tensor(x.numpy() * 2)\nexcept Exception:\n    return x", "numpy"),
    "a suppressed hash": (
        "with contextlib.suppress(TypeError):\n    x = x * {0: 2}.get(x.argmax().item(), 3)\nreturn x",
        "SymInt",
    ),
    "a number's text": ("return x * len(str(x.argmax().item()))", "makes text"),
    "a key": ("key = f'k{x.argmax().item()}'\nreturn x * {'k0': 2}.get(key, 3)", "makes text"),
    "a tensor's text": ("return x * ('nan' in repr(x))", "makes text"),
    "text in a list": ("words = []\nwords.append(str(x.argmax().item()))\nreturn x * len(words[0])", "makes text"),
    "text in an attribute": ("self.t = str(x.argmax().item())\nreturn x * len(self.t)", "makes text"),
    "a test for NaN": ("v = x.sum().item()\nreturn -x if v != v else x", "depends on"),
    "a float's attribute": ("return x * hasattr(x.sum().item(), 'real')", "`real`"),
    "an address": ("return x * (x.data_ptr() == (x + 1).data_ptr())", "lies in memory"),
    "text that a helper uses": ("def f(y, text):\n    y *= len(text)\nf(x, str(x))\nreturn x", "makes text"),
    "text that is read back": (
        "import io; f = io.StringIO()\nf.write(str(x))\nreturn x * len(f.getvalue())",
        "makes text",
    ),
    "an item is True": ("return -x if (x.sum() > 0).item() is True else x", "`is`"),
    "is True": ("return -x if (x.sum().item() > 0) is True else x", "`is`"),
    "is True, by name": ("same = torch.equal(x, x)\nreturn -x if same is True else x", "`is`"),
    "is True, as an argument": ("return (lambda flag: -x if flag is True else x)(torch.equal(x, x))", "`is`"),
}


@pytest.mark.parametrize(("body", "message"), REFUSED.values(), ids=REFUSED)
def test_other_questions_are_refused_with_their_line(body, message):
    with pytest.raises(tcc.TccError, match=message) as caught:
        Interpreted(make("", body), torch.ones(3))
    assert "model.py:" in str(caught.value)


def test_a_dynamic_size_is_an_int_whose_text_is_unknown():
    axes = ({0: Dim("n")},)
    model = make("", "n = x.shape[0]\nassert n > 0, f'{n}'\nprint(x.shape)\nreturn x * n if isinstance(n, int) else x")
    assert_same_calls(Interpreted(model, torch.ones(3), axes), model, [torch.randn(5)])
    with pytest.raises(tcc.TccError, match="makes text"):
        Interpreted(make("", "return x * len(str(x.shape))"), torch.ones(3), axes)


def test_the_models_globals_are_left_as_they_were():
    model = make("", "return x * len(type(x).__name__) * (time.time() is not None)")
    before = dict(model.forward.__globals__), dict(vars(torch.SymInt))
    Interpreted(model, torch.ones(3))
    assert (model.forward.__globals__, vars(torch.SymInt)) == before


A, B = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 5.0])


def test_the_order_of_keys_is_held_only_where_it_matters():
    by_name = tcc.compile(lambda d: d["a"] - d["b"], ({"a": A, "b": B},))
    assert torch.equal(by_name({"b": B, "a": A}), A - B)
    by_order = tcc.compile(lambda d: torch.cat(list(d.values())), ({"a": A, "b": B},))
    assert torch.equal(by_order({"a": B, "b": A}), torch.cat([B, A]))
    with pytest.raises(tcc.TccError, match=r"in the order \['a', 'b'\]"):
        by_order({"b": B, "a": A})
    by_keyword = tcc.compile(lambda **d: torch.cat(list(d.values())), {"a": A, "b": B})
    assert torch.equal(by_keyword(a=A, b=B), torch.cat([A, B]))
    with pytest.raises(tcc.TccError, match="keyword arguments are in another order"):
        by_keyword(b=B, a=A)


def test_the_first_key_is_noticed_among_many():
    module = tcc.compile(lambda d: d["a"] + (next(iter(d)) == "c"), (dict.fromkeys("abcd", A + 1),))
    with pytest.raises(tcc.TccError, match="another order"):
        module(dict.fromkeys("cabd", A + 1))


def test_one_container_twice_is_refused_where_the_model_writes():
    module = tcc.compile(lambda a, b: (a.update(h=a["h"] + 1), b["h"] * 2)[1], ({"h": A}, {"h": B}))
    with pytest.raises(tcc.TccError, match="same container"):
        module(state := {"h": A}, state)


def test_a_set_of_inputs_is_a_question_of_identity():
    with pytest.raises(tcc.TccError, match="same tensor"):
        tcc.compile(lambda q, k: q * len({q, k}), (A, B))(A, A)


def test_a_list_passes_for_a_tuple_only_where_the_model_cannot_tell():
    assert torch.equal(tcc.compile(lambda xs: torch.cat(list(xs)), ((A, B),))([A, B]), torch.cat([A, B]))
    module = tcc.compile(lambda xs: xs[0] * (2 if isinstance(xs, tuple) else 3), ((A, B),))
    with pytest.raises(tcc.TccError, match="compiled for a tuple"):
        module([A, B])


def test_which_inputs_are_one_tensor_is_held_only_where_it_matters():
    def attend(q, k):
        return q * 2 if q is k else q + k * 3

    def short_cut(q, k):
        return q + (q if q is k else k)

    twins, apart = tcc.compile(attend, (A, A)), tcc.compile(attend, (A, B))
    assert torch.equal(twins(B, B), attend(B, B)) and torch.equal(apart(B, A), attend(B, A))
    with pytest.raises(tcc.TccError, match="the same one as 'q'"):
        twins(A, B)
    with pytest.raises(tcc.TccError, match="same tensor as 'q'"):
        apart(A, A)
    either = tcc.compile(short_cut, (A, A))
    assert torch.equal(either(A, B), A + B) and torch.equal(either(B, B), B + B)


LAYOUTS = {
    "contiguous": lambda x: x.contiguous().sub_(0.5) * 2,
    "reshape": lambda x: (x.reshape(-1).zero_(), x * 2)[1],
    "an intermediate": lambda x: ((y := x * 2).flatten().add_(1), y)[1],
    "an intermediate that is read": lambda x: ((y := x * 2).flatten()[:5].add_(1), y.t() * 1)[1],
    "a copy of a copy": lambda x: ((y := (x * 2).reshape(3, 4)).flatten().add_(1), y)[1],
    "a question": lambda x: x * x.is_contiguous(),
    "as_strided": lambda x: x.as_strided((2,), (1,)) * 2,
}


@pytest.mark.parametrize("function", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("is_dense", [True, False])
def test_a_layout_that_changes_the_answer_is_held(function, is_dense):
    dense, strided = torch.randn(3, 4), torch.randn(4, 3).T
    example, other = (dense, strided) if is_dense else (strided, dense)
    module = tcc.compile(function, example)
    ours, theirs, before = example.clone(), example.clone(), other.clone()
    assert torch.equal(module(ours), function(theirs)) and torch.equal(ours, theirs)
    with pytest.raises(tcc.TccError, match="not laid out as the example was"):
        module(other)
    assert torch.equal(other, before)


def test_a_layout_that_changes_nothing_is_free():
    def function(x):
        return (x * 2).flatten().relu_(), x if x.is_contiguous() else x.contiguous()

    x = torch.randn(4, 3).T
    results = tcc.compile(function, torch.randn(3, 4))(x)
    torch.testing.assert_close(results, function(x))


def test_what_contiguous_gives_is_no_view_of_a_strided_input():
    x = torch.ones(4, 3).T
    tcc.compile(lambda x: x.contiguous(), torch.ones(3, 4))(x).zero_()
    assert x.all()


@dataclasses.dataclass
class Memory:
    h: torch.Tensor
    n: int


def step_dict(x, state):
    state["h"] = state["h"] + x
    return state["h"] * 2


def step_list(x, state):
    state[0], state[1] = state[1], state[0] + x
    return x * 2


def step_record(x, state):
    state.h = state.h * x
    return x * 2


def step_nested(x, state):
    state["inner"][0] = state["inner"][0] - x
    return state


@pytest.mark.parametrize(
    ("step", "state"),
    [(step_dict, {"h": A}), (step_list, [A, B]), (step_record, Memory(A, 1)), (step_nested, {"inner": [A], "k": 2})],
)
def test_writes_reach_the_callers_containers(step, state):
    ours, theirs = copy.deepcopy(state), copy.deepcopy(state)
    module = tcc.compile(step, (A, ours))
    for x in (A, B, A):
        torch.testing.assert_close(module(x, ours), step(x, theirs))
        torch.testing.assert_close(*(getattr(each, "__dict__", each) for each in (ours, theirs)))


def test_keys_are_added_and_removed_and_saved(tmp_path):
    def function(batch):
        batch["y"] = batch.pop("x") * 2
        batch["done"] = True

    tcc.compile(function, ({"x": A},)).save(tmp_path / "m")
    tcc.load(tmp_path / "m")(batch := {"x": B.numpy()})
    assert list(batch) == ["y", "done"] and batch["done"] is True and np.array_equal(batch["y"], B * 2)


def test_a_collection_during_the_trace_is_no_effect_of_the_model():
    collections = []
    gc.callbacks.append(callback := lambda *_: collections.append(time.time() > 0 or None))
    try:
        check_calls("", "garbage = [[] for _ in range(5000)]\nreturn -x", calls=1)
    finally:
        gc.callbacks.remove(callback)
    assert collections and gc.isenabled()
