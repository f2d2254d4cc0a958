"""A program's entries share one copy of their weights and one state."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import tcc
from tcc.compiler import capture_model, compile_program
from tcc.relay_ir.errors import InvalidGraphError
from tcc.relay_ir.program import Program, State

WIDTH = 64


class Memo(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        self.total, self.scale = nn.Buffer(torch.zeros(WIDTH)), nn.Buffer(torch.full((WIDTH,), 2.0))

    def note(self, x):
        self.total += self.layer(x).sum(0)
        return self.scale.add_(1).sum()

    def ask(self, flags, x):
        y = self.layer(x) * self.scale.mul_(0.5) + self.total.neg_()
        return y, flags.nonzero(), flags + 1


def compiled(model, **options):
    rows, x = {0: Dim("rows")}, torch.randn(8, WIDTH)
    shapes = {"note": [rows], "ask": [{0: Dim("count")}, rows]}
    return tcc.compile_methods(model, {"note": x, "ask": (torch.ones(5), x)}, dynamic_shapes=shapes, **options)


def check_rounds(module, model):
    for rows in (8, 3):
        x, flags = torch.randn(rows, WIDTH), torch.arange(rows + 4.0) % 3
        assert_close(module(x), model.note(x))
        assert_close(module.ask(flags, x=x), model.ask(flags, x))
        assert_close(module.methods["note"].run(x), [model.note(x)])


@pytest.mark.parametrize("target", ["c", "cuda-sim"])
def test_entries_share_weights_and_state(target, tmp_path):
    model = Memo()
    fresh = pickle.dumps(model)
    module = compiled(model, target=target)
    assert module.weights_bytes == model.layer.weight.nbytes + model.scale.nbytes
    check_rounds(module, model)
    check_rounds(pickle.loads(pickle.dumps(module)), model)
    module.save(tmp_path)
    module.reset()
    for each in (module, tcc.load(tmp_path)):
        check_rounds(each, pickle.loads(fresh))

    manifest, context = module.bundle.manifest, module._runner.context
    for entry in (manifest, *manifest["other_entries"]):
        state = sorted((each["offset"], each["role"], each["is_stored"]) for each in entry["state"])
        assert state == [(0, "state", True), (model.scale.nbytes, "state", False)]
    assert [context.library.functions.tcc_find_entry(name) for name in (b"note", b"ask", b"as", None)] == [0, 1, -1, -1]
    for number in (-1, 2):
        with pytest.raises(tcc.TccError, match="no such entry"):
            context.library.check(context.function(number)(context.handle, None, None, None))


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (nn.Linear(256, 256), [(1, 256), (4, 256), (100, 256)]),
        (nn.Conv2d(32, 32, 3), [(1, 32, 30, 30), (1, 32, 3, 3), (2, 32, 8, 8)]),
    ],
)
def test_entries_that_would_each_pack_a_weight_in_their_own_way_share_one_copy(layer, shapes):
    inputs = {str(shape): torch.randn(shape) for shape in shapes}
    entries = [replace(capture_model(layer, x, None)[0], name=name) for name, x in inputs.items()]
    module = compile_program(*entries)
    assert module.weights_bytes == compile_program(entries[0]).weights_bytes
    for name, x in inputs.items():
        assert_close(module.methods[name].run(x), [layer(x)], rtol=1e-4, atol=1e-4)


def test_entries_must_have_their_own_names_and_agree_on_state():
    note = capture_model(Memo().note, torch.randn(8, WIDTH), None)[0]
    with pytest.raises(InvalidGraphError, match="distinct names"):
        Program((note, note))
    with pytest.raises(InvalidGraphError, match="is read as"):
        Program((replace(note, input_roles=(*note.input_roles[:-1], State(np.zeros(3)))),))


@pytest.mark.parametrize(("first", "stored"), [(0.0, 0), (-0.0, 4096)])
def test_state_that_starts_as_zeros_is_not_stored(first, stored):
    state = torch.full((1024,), first)
    module = tcc.compile(lambda x: 1 / state.mul_(x), x := torch.full((1024,), -2.0))
    assert module.weights_bytes == stored
    for _ in range(2):
        assert_close(module(x), 1 / (torch.full((1024,), first) * x))
        module.reset()
