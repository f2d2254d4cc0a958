"""Opening a model file runs none of its code, and notices damage. The code in these files would make a marker file."""

import collections
import enum
import io
import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._export.serde.serialize import serialize
from torch.export import Dim
from torch.testing import assert_close
from torch.utils import _pytree

import tcc
from tcc.frontend.pytorch.files.archives import read_archive

pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor")
X = torch.randn(5, 4)
CPU = torch.device("cpu")
CODE = "open('marker','w')"
Pair = collections.namedtuple("Pair", "left right")
_pytree._register_namedtuple(Pair, serialized_type_name="untrusted_files.Pair")


class Side(enum.Enum):
    LEFT = 1


class Marker:
    def __reduce__(self):
        return open, ("marker", "w")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift, self.empty = nn.Linear(4, 4), torch.arange(8.0)[4:], nn.Buffer(torch.ones(0, 4))
        self.tied = nn.Parameter(self.layer.weight.detach().t())

    def forward(self, x, *, gain):
        y = torch.cat([self.layer(x) @ self.tied + self.shift, self.empty])
        return {"y": y[: x.shape[0] // 2 + 1] * gain}


@pytest.fixture(autouse=True)
def no_marker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text(CODE)
    yield
    assert not Path("marker").exists()


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Net(), (X,), {"gain": X[0]}, dynamic_shapes={"x": {0: Dim.AUTO}, "gain": None})


def entries_of(save, model):
    save(model, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def written(entries, top="model/"):
    with zipfile.ZipFile("model", "w") as archive:
        for name, content in entries.items():
            archive.writestr(top + name, content)
    return "model"


def pickled():
    torch.save(Marker(), buffer := io.BytesIO())
    return buffer.getvalue()


def in_program(change):
    def edit(entries):
        change(described := json.loads(entries["models/model.json"]))
        return {"models/model.json": json.dumps(described)}

    return edit


def graph(described):
    return described["graph_module"]["graph"]


def signature(described):
    return described["graph_module"]["module_call_graph"][0]["signature"]


def size(text):
    return in_program(lambda p: graph(p)["tensor_values"]["x"]["sizes"][0]["as_expr"].update(expr_str=text))


def target(name):
    return in_program(lambda p: graph(p)["nodes"][-1].update(target=name))


def result_tree(kind, context):
    leaf = {"type": None, "context": None, "children_spec": []}
    tree = json.dumps([1, {"type": kind, "context": context, "children_spec": [leaf]}])
    return in_program(lambda p: signature(p).update(out_spec=tree))


def renamed(old, new):
    return lambda entries: {
        name: content.replace(old.encode(), json.dumps(new)[1:-1].encode())
        for name, content in entries.items()
        if name.endswith(".json")
    }


def payload(kind, file, content):
    def edit(entries):
        listing = json.loads(entries[name := f"data/{kind}/model_{kind}_config.json"])
        next(iter(listing["config"].values())).update(path_name=file, use_pickle=True)
        return {name: json.dumps(listing), f"data/{kind}/{file}": content}

    return edit


FACTORY = {"default_factory_module": "planted", "default_factory_name": "f", "dict_context": ["y"]}
PLANTED = {
    "weight": (payload("weights", "weight_9", pickled()), "pickled Python object"),
    "constant": (payload("constants", "tensor_9", pickled()), "pickled Python object"),
    "custom_object": (payload("constants", "custom_obj_0", pickled()), "pickled object"),
    "opaque_object": (payload("constants", "opaque_obj_0", pickle.dumps(Marker())), "pickled object"),
    "old_weights": (lambda _: {"data/weights/model.pt": pickled()}, "pickled Python object"),
    "old_constants": (lambda _: {"data/constants/model.pt": pickled()}, "pickled Python object"),
    "size": (size(CODE), "place of a size"),
    "string_in_size": (size(f"Max({CODE!r}, 1)"), "place of a size"),
    "symbol_name": (size(f"Symbol({CODE!r})"), "place of a size"),
    "argument": (in_program(lambda p: signature(p).update(forward_arg_names=["x", f"gain={CODE}"])), "of a name"),
    "placeholder": (renamed("p_tied", f"p_tied={CODE}"), "place of a name"),
    "attribute": (renamed("layer.bias", f'layer.bias"+str({CODE})+"'), "weight's name"),
    "enum": (result_tree("builtins.dict", '[{"__enum__": true, "fqn": "planted:E", "name": "A"}]'), "import of"),
    "factory": (result_tree("collections.defaultdict", FACTORY), "import of"),
    "file_operator": (target("torch.ops.aten.save.default"), "call of"),
    "importer": (target("torch.export.custom_ops._call_custom_autograd_function_in_pre_dispatch"), "call of"),
}
UNUSED = {
    "example": lambda _: {"data/sample_inputs/model.pt": pickled()},
    "library": lambda _: {"data/aotinductor/model/model.wrapper.so": b"no library"},
    "second_model": lambda entries: {
        "models/b.json": entries["models/model.json"],
        "data/sample_inputs/b.pt": pickled(),
    },
}


@pytest.mark.parametrize("name", PLANTED)
def test_an_export_that_needs_its_code_run_is_refused(name, program):
    (edit, message), entries = PLANTED[name], entries_of(torch.export.save, program)
    with pytest.raises(tcc.TccError, match=f"{message}.*\n.*torch.export.load"):
        tcc.compile(written(entries | edit(entries)))


@pytest.mark.parametrize("name", UNUSED)
def test_code_that_the_model_does_not_need_is_passed_over(name, program):
    entries = entries_of(torch.export.save, program)
    module = tcc.compile(written(entries | UNUSED[name](entries)))
    assert module.example_shapes == [(5, 4), (4,)]
    assert_close(module(X, gain=X[1]), program.module()(X, gain=X[1]))


def test_guards_stay_text(program):
    entries = entries_of(torch.export.save, program)
    edit = in_program(lambda described: described.update(guards_code=[CODE]))
    assert read_archive(written(entries | edit(entries))).model._guards_code == [CODE]


def test_the_oldest_layout_is_read_in_the_same_way(program):
    parts = serialize(program)
    entries = {f"serialized_{name}.pt": getattr(parts, name) for name in ("state_dict", "constants", "example_inputs")}
    entries |= {"serialized_exported_program.json": parts.exported_program}
    assert_close(tcc.compile(written(entries, ""))(X, gain=X[1]), program.module()(X, gain=X[1]))
    with pytest.raises(tcc.TccError, match="pickled Python object in its weights"):
        tcc.compile(written(entries | {"serialized_state_dict.pt": pickled()}, ""))


class Structured(nn.Module):
    def forward(self, pair):
        y = torch.cond(pair.left.sum() > 0, torch.sin, torch.cos, (pair.right,))
        return {Side.LEFT: y[y > 0].sum() * (pair.left.shape[0] ** 0.5)}, collections.defaultdict(list, y=y)


def test_classes_that_are_already_imported_need_no_trust():
    pair, shapes = Pair(X, X + 1), [Pair({0: Dim.AUTO}, {0: Dim.AUTO})]
    torch.export.save(torch.export.export(Structured(), (pair,), dynamic_shapes=shapes), "model.pt2")
    assert_close(read_archive("model.pt2").model.module()(pair), Structured()(pair))


class Restoring(nn.Module):
    def forward(self, x):
        return x + 1

    @torch.jit.export
    def __getstate__(self) -> tuple[int, bool]:
        return 1, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[int, bool]) -> None:
        torch.save(state[0], "marker")
        self.training = state[1]


class Saving(nn.Module):
    def forward(self, x):
        torch.save(3, "marker")
        return x


class Defaults(nn.Module):
    def __init__(self):
        super().__init__()
        self.save = [2]

    def forward(self, x, k: int = 7, text: str = "f(#", on: torch.device = CPU, pair: tuple[int, int] = (1, 2)):
        return x.to(on) * self.save[0] + k + len(text) + pair[1]


def test_torchscript_runs_nothing_while_it_loads_and_reaches_no_file():
    with pytest.raises(tcc.TccError, match=r"__setstate__.*\n.*torch\.jit\.load"):
        tcc.compile(written(entries_of(torch.jit.save, torch.jit.script(Restoring()))), X)
    with pytest.raises(tcc.UnsupportedOpError, match="save"):
        tcc.compile(written(entries_of(torch.jit.save, torch.jit.script(Saving()))), X)
    entries = entries_of(torch.jit.save, torch.jit.script(Defaults()))
    assert_close(tcc.compile(written(entries), X)(X), Defaults()(X))
    planted = b'k: Optional[int]=torch.save(3, "marker")'
    sources = {name: text.replace(b"k: int=7", planted) for name, text in entries.items() if name.endswith(".py")}
    with pytest.raises(tcc.TccError, match=r"default value that calls torch\.save"):
        tcc.compile(written(entries | sources), X)


@pytest.mark.parametrize("form", ["export", "trace"])
def test_damaged_weights_in_a_model_file_are_noticed(form):
    model, buffer = nn.Linear(4, 4), io.BytesIO()
    if form == "export":
        torch.export.save(torch.export.export(model, (X,)), buffer)
    else:
        torch.jit.save(torch.jit.trace(model, X), buffer)
    Path("model").write_bytes(buffer.getvalue().replace(model.bias.detach().numpy().tobytes(), bytes(16)))
    with pytest.raises(tcc.TccError, match="does not match its checksum"):
        tcc.compile("model", X)
