"""Methods that are compiled together see each other's effects, in any order of calls."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import tcc


class Pure(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_forward_hook(lambda module, args, result: result + 1)

    def put(self, x):
        return self.layer(x)

    def get(self, x):
        return {"y": x @ self.layer.weight}

    def forward(self, x):
        return x * 2


class Buffer(nn.Module):
    """The reader alone would take the buffer for a constant."""

    def __init__(self):
        super().__init__()
        self.kept = nn.Buffer(torch.ones(4))

    @torch.jit.export
    def put(self, x):
        self.kept.add_(x.sum(0))

    @torch.jit.export
    def get(self, x):
        return x * self.kept

    def forward(self, x):
        return x - self.kept


class Attribute(nn.Module):
    """The writer alone would take the attributes for records."""

    def __init__(self):
        super().__init__()
        self.kept, self.count = torch.ones(4), 0

    @torch.jit.export
    def put(self, x):
        self.kept = x.sum(0)
        self.count += 1

    @torch.jit.export
    def get(self, x):
        return x * self.kept + self.count

    def forward(self, x):
        self.count = 0
        return x


class Started(nn.Module):
    kept = None

    def put(self, x):
        self.kept = x.mean(0)
        return x

    def get(self, x):
        self.kept = self.kept.tanh() + x[0]
        return x * self.kept

    def forward(self, x):
        self.kept = None
        return x


class Switch(nn.Module):
    mode = "up"

    def put(self, x):
        self.mode = "down" if self.mode == "up" else "up"

    def get(self, x):
        return x + 1 if self.mode == "up" else x - 1

    def forward(self, x):
        return x * len(self.mode)


MODELS = {
    **{kind.__name__: kind for kind in (Pure, Buffer, Attribute, Started, Switch)},
    "scripted buffer": lambda: torch.jit.script(Buffer()),
    "scripted attribute": lambda: torch.jit.script(Attribute()),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_any_order_of_calls_matches_eager(make):
    model, x, names = make(), torch.randn(3, 4), ("get", "put", "forward")
    shapes = {name: [{0: Dim("rows", min=1)}] for name in names}
    module = tcc.compile_methods(model, dict.fromkeys(names, x), dynamic_shapes=shapes)
    assert list(module.methods) == ["forward", "get", "put"]
    order = random.Random(0)
    for name in ["get", *order.choices(names, k=40)]:
        x = torch.randn(order.randint(1, 5), 4)
        ours, theirs = (each if name == "forward" else getattr(each, name) for each in (module, model))
        try:
            want = theirs(x)
        except AttributeError:
            with pytest.raises(AttributeError, match="call another one first"):
                ours(x)
        else:
            assert_close(ours(x), want)


def test_a_method_may_take_nothing():
    class Counter(Buffer):
        def clear(self):
            self.kept.zero_()

    module = tcc.compile_methods(Counter(), {"get": (x := torch.randn(3, 4)), "clear": None})
    assert_close(module.get(x), x)
    module.clear()
    assert_close(module.get(x), x * 0)
    assert_close(module.context().get(x), x)
    assert_close(copy.deepcopy(module).get(x), x * 0)


@pytest.mark.parametrize("keep", [lambda x: x * 2, lambda x: x.shape[0], lambda x: torch.ones(x.shape[0], 1)])
def test_what_follows_dynamic_sizes_reaches_another_method_or_is_refused(keep):
    class Leaves(nn.Module):
        kept = 1

        def put(self, x):
            self.kept = keep(x)

        def get(self, x):
            return (x * self.kept).sum()

    model, examples = Leaves(), {"put": torch.randn(3, 4), "get": torch.randn(4)}
    with pytest.raises(tcc.TccError, match="fixed shape"):
        tcc.compile_methods(model, examples, dynamic_shapes={"put": [{0: Dim("rows")}]})
    module = tcc.compile_methods(model, examples)
    for each in (module, model):
        each.put(examples["put"])
    assert_close(module.get(examples["get"]), model.get(examples["get"]))


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        (torch.ones(4), {}, "no methods are named"),
        ({"absent": ()}, {}, "has no method 'absent'"),
        ({"reset": ()}, {}, "cannot have a method 'reset'"),
        ({'a"b': ()}, {}, "cannot have a method"),
        ({"get": torch.ones(4)}, {"dynamic_shapes": {"x": None}}, "does not fit the methods"),
        ({"get": torch.ones(4)}, {"precison": "int8"}, "no option 'precison'"),
        ({"get": torch.ones(5), "put": torch.ones(4)}, {}, "fails on its example inputs"),
    ],
)
def test_mistakes_are_named(examples, options, message):
    with pytest.raises(tcc.TccError, match=message):
        tcc.compile_methods(Pure(), examples, **options)
