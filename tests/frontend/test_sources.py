"""Every form of model opens to a function with example inputs, and every bad file gets one clear error."""

import pickle
import warnings
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tcc import TccError
from tcc.frontend.pytorch.locations import LAYER
from tcc.frontend.pytorch.sources import open_source


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, pair, table):
        return self.linear(x) + pair[0] * pair[1].sum(), table["used"] * 2


class Product(nn.Module):
    def forward(self, left, right):
        return left @ right


def nested_inputs():
    pair = [torch.randn(2, 3), torch.randn(5)]
    return torch.randn(3, 2).t(), pair, {"used": torch.ones(4, dtype=torch.int32), "unused": torch.ones(1).int()}


def layout(tree):
    return tree_map_only(torch.Tensor, lambda x: f"{x.dtype} {tuple(x.shape)} {x.stride()}", tree)


def saved(model, path):
    if isinstance(model, torch.export.ExportedProgram):
        with path.open("wb") as file:
            torch.export.save(model, file)
    else:
        model.save(path)
    return path


def without_examples(program):
    program.example_inputs = None
    return program


RECORDING_FORMS = {
    "traced": lambda model, args, folder: torch.jit.trace(model, args),
    "traced_file": lambda model, args, folder: saved(torch.jit.trace(model, args), folder / "model.pt"),
    "traced_file_named_pt2": lambda model, args, folder: str(saved(torch.jit.trace(model, args), folder / "é b.pt2")),
    "exported": lambda model, args, folder: torch.export.export(model, args),
    "exported_without_examples": lambda model, args, folder: without_examples(torch.export.export(model, args)),
    "exported_file_without_suffix": lambda model, args, folder: saved(
        torch.export.export(model, args), folder / "model"
    ),
}


@pytest.mark.parametrize("form", RECORDING_FORMS)
def test_recorded_inputs_come_back_with_structure_dtypes_and_strides(form, tmp_path):
    model, args = Nested().eval(), nested_inputs()
    opened = RECORDING_FORMS[form](model, args, tmp_path)
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        source = open_source(opened)
    assert torch.equal(state, torch.get_rng_state())
    assert (layout(source.args), source.kwargs, source.parameters) == (layout(args), {}, ("x", "pair", "table"))
    assert source.dynamic_shapes is None
    torch.testing.assert_close(source.function(*args), model(*args))
    torch.testing.assert_close(source.eager(*args), model(*args))


@pytest.mark.parametrize("in_file", [False, True])
def test_keyword_examples_of_a_trace_return_to_argument_order(in_file, tmp_path):
    traced = torch.jit.trace(Product(), example_kwarg_inputs={"right": torch.ones(3, 4), "left": torch.ones(2, 3)})
    source = open_source(saved(traced, tmp_path / "model.pt") if in_file else traced)
    assert [tuple(arg.shape) for arg in source.args] == [(2, 3), (3, 4)]


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model,
        lambda model: model.forward,
        torch.fx.symbolic_trace,
        torch.jit.script,
        lambda model: torch.export.export(model, (torch.ones(2, 3),), {"right": torch.ones(3, 4)}),
        lambda model: torch.export.export(model, (torch.ones(2, 3), torch.ones(3, 4))),
    ],
)
@pytest.mark.parametrize("pack", [tuple, list, lambda pair: {"right": pair[1], "left": pair[0].numpy()}])
def test_examples_may_be_positional_or_keywords(convert, pack):
    left, right = torch.randn(2, 3), torch.randn(3, 4)
    source = open_source(convert(Product()), pack((left, right)))
    assert source.parameters == ("left", "right")
    torch.testing.assert_close(source.function(*source.args, **source.kwargs), left @ right)


def test_a_function_may_have_no_inputs_or_no_signature():
    assert open_source(lambda: torch.ones(2)).args == ()
    assert open_source(torch.tanh, np.zeros(2, np.float32)).args[0].dtype == torch.float32


def test_symbolic_sizes_of_an_export_become_dynamic_shapes():
    rows, inner = Dim("rows", max=64), Dim("inner", min=3, max=100)
    shapes = {"left": {0: rows, 1: 2 * inner}, "right": {0: 2 * inner}}
    args = torch.ones(3, 8), torch.ones(8, 5)
    found = open_source(torch.export.export(Product(), args, dynamic_shapes=shapes)).dynamic_shapes
    assert (found["left"][0].max, found["left"][1].min, found["left"][1].max) == (64, 6, 200)
    assert found["left"][1].root is found["right"][0].root
    assert list(found["right"]) == [0]


@pytest.mark.parametrize(
    "convert", [torch.fx.symbolic_trace, lambda model: torch.export.export(model, (torch.ones(2),))]
)
def test_graph_nodes_know_their_layer(convert):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(LAYER.get())
            return func(*args, **kwargs)

    source = open_source(convert(nn.Sequential(nn.Tanh(), nn.Sequential(nn.Sigmoid()))), torch.ones(2))
    with Recorder():
        source.function(*source.args)
    assert (seen, LAYER.get()) == (["0 (Tanh)", "1.0 (Sigmoid)"], None)


def traced_file(path):
    return saved(torch.jit.trace(nn.Linear(3, 2), torch.ones(3)), path)


def replace_entry(path, suffix, content):
    with zipfile.ZipFile(path) as archive:
        entries = {name: content if name.endswith(suffix) else archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


def exported_file(path):
    return saved(torch.export.export(nn.Linear(3, 2), (torch.ones(3),)), path)


BAD_FILES = {
    "missing": (lambda path: None, "No such file.*Check the path"),
    "folder": (lambda path: path.mkdir(), "is a folder"),
    "empty": (lambda path: path.touch(), "cut short.*again"),
    "cut": (lambda path: path.write_bytes(traced_file(path).read_bytes()[:900]), "cut short.*again"),
    "text": (lambda path: path.write_text("hello"), "not a TorchScript.*torch.jit.trace"),
    "other_zip": (lambda path: zipfile.ZipFile(path, "w").close(), "holds no TorchScript"),
    "checkpoint": (lambda path: torch.save(nn.Linear(3, 2).state_dict(), path), "checkpoint.*torch.jit.trace"),
    "old_checkpoint": (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "checkpoint"),
    "damaged_trace": (lambda path: replace_entry(traced_file(path), "data.pkl", b"?"), "cannot load.*save it again"),
    "damaged_export": (lambda path: replace_entry(exported_file(path), "model.json", b"?"), "cannot load"),
    "foreign_name_in_traced_inputs": (
        lambda path: replace_entry(traced_file(path), "traced_inputs.pkl", pickle.dumps(len)),
        "refers to builtins.len",
    ),
    "no_shapes": (lambda path: saved(torch.jit.script(nn.ReLU()), path), "does not record.*--input-shapes"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_get_a_cause_and_a_remedy(name, tmp_path, capfd):
    write, message = BAD_FILES[name]
    write(tmp_path / "model.pt")
    with pytest.raises(TccError, match=f"(?s){message}"):
        open_source(tmp_path / "model.pt")
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (lambda: Product, (), "the class Product"),
        (dict, None, "cannot compile a dict"),
        (Product, None, r"does not record the shapes of its inputs \(left, right\)"),
        (Product, torch.ones(2), "missing a required argument: 'right'"),
        (lambda: torch.jit.script(Product()), torch.ones(2), r"takes \(left, right\)"),
        (lambda: torch.export.export(nn.ReLU(), (torch.ones(2),)), torch.ones(3), r"exported as float32 \(2,\)"),
        (lambda: torch.export.export(nn.ReLU(), (torch.ones(2),)), (), "takes 1 inputs"),
    ],
)
def test_models_and_examples_that_do_not_fit_are_refused(model, inputs, message):
    with pytest.raises(TccError, match=message):
        open_source(model(), inputs)
