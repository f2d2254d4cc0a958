"""A graph recorded at some sizes answers only for the inputs that its guards and ranges allow."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx

from tcc import TccError
from tests.frontend.agreement import Interpreted, assert_agrees


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


def saved(program, folder):
    torch.export.save(program, folder / "m.pt2")
    return folder / "m.pt2"


def pool(x):
    return F.avg_pool1d(F.pad(x, (0, 1)) if x.shape[-1] % 2 else x, 2)


def mean(x):
    return x.sum(1) / x.shape[1]


FORMS = {
    "program": lambda program, folder: program,
    "file": saved,
    "module": lambda program, folder: program.module(),
    "loaded module": lambda program, folder: reloaded(program).module(),
    "unguarded module": lambda program, folder: program.module(check_guards=False),
    "forward": lambda program, folder: program.module().forward,
    "layer": lambda program, folder: Calls(program.module(check_guards=False)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_guard_and_a_range_are_checked_at_the_call(form, tmp_path):
    x = torch.randn(2, 8)
    program = export(Calls(pool), (x,), dynamic_shapes=[{0: Dim("rows", max=5), 1: Dim.AUTO}])
    compiled = Interpreted(form(program, tmp_path), x, [{0: Dim("batch"), 1: Dim("length")}])
    for shape in [(1, 4), (5, 12)]:
        assert_agrees(compiled, pool, (torch.randn(shape),))
    for shape in [(2, 9), (6, 8), (2, 0)]:
        with pytest.raises(TccError, match="needs"):
            compiled(torch.randn(shape))


GUARDS = {
    "parity": (pool, (3, 10), (2, 9)),
    "a size of 1": (lambda x: x * 2 if x.shape[0] > 1 else x, (2, 5), (1, 8)),
    "a size of 0": (lambda x: x.sum() * 2 if x.numel() else x.sum() + 1, (2, 5), (0, 8)),
    "a ratio": (lambda x: x * 2 if x.shape[1] / x.shape[0] <= 3.3 else x, (10, 33), (10, 34)),
    "two sizes": (lambda x: x * 2 if x.shape[0] < x.shape[1] else x, (5, 6), (6, 6)),
    "a product": (lambda x: x * 2 if x.numel() != 30 else x, (5, 7), (5, 6)),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("model", "good", "bad"), GUARDS.values(), ids=GUARDS)
def test_an_export_brings_its_guards(model, good, bad, strict):
    program = export(Calls(model), (torch.randn(4, 8),), dynamic_shapes=[[Dim.AUTO] * 2], strict=strict)
    compiled = Interpreted(program)
    assert_agrees(compiled, model, (torch.randn(good),))
    with pytest.raises(TccError, match="needs"):
        compiled(torch.randn(bad))
    with pytest.raises(TccError, match="export it again"):
        Interpreted(program, torch.randn(bad))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 cannot export this model")
def test_guards_find_nested_and_variadic_inputs():
    class Nested(nn.Module):
        def forward(self, named, *rest, **options):
            return [x * (2 if x.shape[0] % 2 else 3) for x in (named["a"], rest[0], options["z"])]

    inputs, shapes = [torch.randn(size) for size in (4, 6, 8)], torch.export.ShapesCollection()
    for x in inputs:
        shapes[x] = {0: Dim.AUTO}
    compiled = Interpreted(export(Nested(), ({"a": inputs[0]}, inputs[1]), {"z": inputs[2]}, dynamic_shapes=shapes))
    a, b, z = inputs[::-1]
    torch.testing.assert_close(compiled({"a": a}, b, z=z), Nested()({"a": a}, b, z=z))
    for odd in range(3):
        a, b, z = (torch.randn(4 + (n == odd)) for n in range(3))
        with pytest.raises(TccError, match="needs"):
            compiled({"a": a}, b, z=z)


def test_sizes_that_an_export_ties_stay_tied():
    class Joined(nn.Module):
        def forward(self, x, y):
            return x.sum() + y.sum() / y.shape[0]

    inputs, size = (torch.randn(3), torch.randn(7)), Dim("size")
    program = export(Joined(), inputs, dynamic_shapes=[[size], [2 * size + 1]])
    for shapes in (None, [[Dim("a")], [Dim("b")]]):
        compiled = Interpreted(program, inputs, shapes)
        assert_agrees(compiled, Joined(), (torch.randn(4), torch.randn(9)))
        with pytest.raises(TccError, match="needs"):
            compiled(torch.randn(4), torch.randn(8))


STATIC = FORMS | {
    "unflattened": lambda program, folder: torch.export.unflatten(program),
    "make_fx": lambda program, folder: make_fx(mean)(*program.example_inputs[0]),
}


@pytest.mark.parametrize("form", STATIC.values(), ids=STATIC)
def test_a_static_export_takes_no_other_size(form, tmp_path):
    x = torch.randn(2, 4)
    model = form(export(Calls(mean), (x,)), tmp_path)
    with pytest.raises(TccError, match="declares length dynamic, but the model works only where length == 4"):
        Interpreted(model, x, [{1: Dim("length")}])
    with pytest.raises(TccError, match=r"exported as float32 \(2, 4\)|to be equal to 4"):
        Interpreted(model, torch.randn(2, 8))
    compiled = Interpreted(model, x, [[Dim.AUTO] * 2])
    assert compiled.program.sizes == ()
    assert_agrees(compiled, mean, (x,))


@pytest.mark.parametrize("shape", ["x:[1,length]", "x:[batch,4]", "x:[1,8]"])
def test_the_command_line_does_not_resize_a_static_export(shape, tmp_path, cli):
    path = saved(export(Calls(mean), (torch.ones(1, 4),)), tmp_path)
    status, _, errors = cli(f"convert {path} --input-shapes {shape}")
    assert status != 0
    assert "again with" in " ".join(errors.split())
    assert list(tmp_path.iterdir()) == [path]


def test_a_symbolic_make_fx_graph_keeps_its_guards():
    x = torch.randn(2, 8)
    compiled = Interpreted(make_fx(pool, tracing_mode="symbolic")(x), x, [{1: Dim("length")}])
    assert_agrees(compiled, pool, (torch.randn(2, 12),))
    with pytest.raises(TccError, match="needs"):
        compiled(torch.randn(2, 9))


def test_a_converted_module_takes_its_new_dtype():
    module = export(nn.Linear(3, 2), (torch.randn(2, 3),)).module().double()
    x = torch.randn(2, 3).double()
    assert_agrees(Interpreted(module, x), module, (x,))


@pytest.mark.parametrize(
    "text",
    [
        "open({path!r}, 'w').close() is None",
        "__import__('pathlib').Path({path!r}).touch() is None",
        "L['x'].numpy().tofile({path!r}) is None",
        "L['x'].size.__self__.add_(1).size()[0] == 2",
        "9 ** 9 ** 9 ** 9 > 0",
        "'a' * 10 ** 12 == 0",
        "L['y'].size()[0] == 2",
        "1 +",
    ],
)
def test_the_text_of_a_guard_is_never_run(text, tmp_path):
    program = export(Calls(mean), (torch.ones(2, 4),), dynamic_shapes=[{0: Dim.AUTO}])
    program._guards_code = [text.format(path=str(tmp_path / "made"))]
    with pytest.raises(TccError, match="a guard that is not arithmetic"):
        Interpreted(saved(program, tmp_path))
    assert not (tmp_path / "made").exists()
